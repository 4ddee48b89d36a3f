"""Debouncing per-frame predictions into segments of one action."""

from dataclasses import dataclass, replace

from edge_models.schema import UNKNOWN, WINDOW_LENGTH

# The number of consecutive predictions that start or end a segment.
DEBOUNCE_COUNT = 4
# A prediction covers its whole window, so it changes this many frames after the action does.
LAG_FRAME_COUNT = WINDOW_LENGTH // 2


@dataclass(frozen=True)
class Segment:
    """A time interval with one action.

    Attributes:
        label: The action's name.
        start_s: The time of its first prediction, corrected for the window's lag.
        end_s: The same for its latest prediction.
        score: The mean score of its predictions.
        prediction_count: The number of predictions with its label.
        ended: False when the segment is reported at its start, and True at its end.
    """

    label: str
    start_s: float
    end_s: float
    score: float
    prediction_count: int = 1
    ended: bool = False

    def with_prediction(self, time_s: float, score: float) -> "Segment":
        """Return a copy that extends to `time_s`, with `score` included in the running mean."""
        prediction_count = self.prediction_count + 1
        mean_score = self.score + (score - self.score) / prediction_count
        return replace(self, end_s=time_s, score=mean_score, prediction_count=prediction_count)


class SegmentDebouncer:
    """Turns one stream's predictions into segment start and end events.

    A segment starts after `DEBOUNCE_COUNT` consecutive predictions of its label, and ends after as many
    consecutive predictions of other labels. `unknown` ends a segment, but never starts one.
    """

    def __init__(self, period_s: float) -> None:
        """Create a debouncer for predictions that are `period_s` seconds apart."""
        self._lag_s = LAG_FRAME_COUNT * period_s
        self._first_time_s: float | None = None
        self._active: Segment | None = None
        self._candidate: Segment | None = None
        self._mismatch_count = 0

    def add_prediction(self, time_s: float, label: str, score: float) -> list[Segment]:
        """Add the next prediction, and return the segments that end or start with it, in that order."""
        if self._first_time_s is None:
            self._first_time_s = time_s
        action_time_s = max(self._first_time_s, time_s - self._lag_s)
        if self._active and label == self._active.label:
            self._set_active_segment(self._active.with_prediction(action_time_s, score))
            return []

        self._mismatch_count += 1
        if self._candidate and label == self._candidate.label:
            candidate = self._candidate.with_prediction(action_time_s, score)
        else:
            candidate = Segment(label, action_time_s, action_time_s, score)
        events = self._end_active_segment() if self._mismatch_count >= DEBOUNCE_COUNT else []
        if candidate.prediction_count >= DEBOUNCE_COUNT and label != UNKNOWN:
            self._set_active_segment(candidate)
            events.append(candidate)
        else:
            self._candidate = candidate
        return events

    def flush(self) -> list[Segment]:
        """End the active segment because the video stopped, and return it if there is one."""
        self._first_time_s = None
        return self._end_active_segment()

    def _end_active_segment(self) -> list[Segment]:
        """Clear the active segment, and return its end event if there is one."""
        events = [replace(self._active, ended=True)] if self._active else []
        self._set_active_segment(None)
        return events

    def _set_active_segment(self, segment: Segment | None) -> None:
        """Replace the active segment, and discard the candidate and the mismatch count."""
        self._active = segment
        self._candidate = None
        self._mismatch_count = 0
