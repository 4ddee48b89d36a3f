"""The daily time window in which a training run may take place."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo

MIN_WINDOW_DURATION = timedelta(minutes=10)
# Training stops this long before the end, or a quarter of a short window, to leave time for the evaluation.
EVALUATION_RESERVE_S = 900.0

_TIME_PATTERN = r"\s*([01]?\d|2[0-4]):([0-5]\d)\s*"
_SEPARATOR_PATTERN = "(?:[-\u2013\u2014]|to)"


@dataclass(frozen=True)
class WindowOccurrence:
    """The window on one date. `start` and `end` are Unix times in seconds."""

    name: str
    """The ISO date on which it opens. It identifies the occurrence even if the clock is set back."""
    start: float
    end: float

    @property
    def training_deadline(self) -> float:
        """The Unix time at which training must stop, so that the evaluation ends within the window."""
        return self.end - min(EVALUATION_RESERVE_S, (self.end - self.start) / 4)


@dataclass(frozen=True)
class TrainingWindow:
    """A window that opens every day at the same local time."""

    start_time: time
    duration: timedelta
    """In local time, so an occurrence is longer or shorter when daylight saving time changes."""
    zone: tzinfo | None = None
    """None is the machine's time zone."""

    @classmethod
    def parse(cls, text: str, zone: tzinfo | None = None) -> "TrainingWindow":
        """Parse a range such as "22:00-06:00".

        Raises:
            ValueError: `text` is malformed or the range is too short. The message is a predicate, which the
                config's validator appends to the name of the key.
        """
        match = re.fullmatch(_TIME_PATTERN + _SEPARATOR_PATTERN + _TIME_PATTERN, text)
        if not match:
            raise ValueError("must be two times of a 24-hour clock, such as 22:00-06:00, or `any`")
        start_hour, start_minute, end_hour, end_minute = map(int, match.groups())
        start = timedelta(hours=start_hour, minutes=start_minute)
        end = timedelta(hours=end_hour, minutes=end_minute)
        duration = (end - start) % timedelta(days=1)
        if duration < MIN_WINDOW_DURATION:
            raise ValueError("must be at least 10 minutes and under 24 hours long, or `any`")
        return cls((datetime.min + start).time(), duration, zone)

    def get_current_or_next(self, wall_time_s: float) -> WindowOccurrence:
        """Return the occurrence that is open at the Unix time `wall_time_s`, or else the next one."""
        today = datetime.fromtimestamp(wall_time_s, self.zone).date()
        occurrences = (self._get_occurrence(today + timedelta(days)) for days in (-1, 0, 1))
        return next(occurrence for occurrence in occurrences if wall_time_s < occurrence.end)

    def get_next(self, wall_time_s: float) -> WindowOccurrence:
        """Return the first occurrence that opens after the Unix time `wall_time_s`."""
        occurrence = self.get_current_or_next(wall_time_s)
        return occurrence if occurrence.start > wall_time_s else self.get_current_or_next(occurrence.end)

    def _get_occurrence(self, day: date) -> WindowOccurrence:
        """Return the occurrence that opens on `day`."""
        local_start = datetime.combine(day, self.start_time, self.zone)
        start = local_start.timestamp()
        end = (local_start + self.duration).timestamp()
        # A short window may begin in the hour that daylight saving time skips.
        if end <= start:
            end = start + self.duration.total_seconds()
        return WindowOccurrence(day.isoformat(), start, end)
