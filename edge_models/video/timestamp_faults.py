"""Detecting camera timestamps that disagree with the frames' arrival times."""

import enum
import itertools
import math
import statistics
from collections import deque
from typing import NamedTuple

from edge_models.video.frame_sampling import MAX_FRAME_GAP_S

# The arrival time after which any fault has been detected, except a rate error below about 25%.
DETECTION_TIME_S = 5.0
# A smaller step of the timestamps, forwards or backwards, is jitter and not a discontinuity.
MIN_JUMP_S = 0.5

# Timestamps are stalled if this many of the recent intervals are shorter than `_MIN_INTERVAL_S`.
_RECENT_INTERVAL_COUNT = 16
_MIN_STALLED_COUNT = 5
_MIN_INTERVAL_S = 5e-4
# This many jumps within `DETECTION_TIME_S` are a fault. An outlier is two jumps, and a player also loops.
_MIN_JUMP_COUNT = 3
_MIN_PLAYBACK_JUMP_COUNT = 10

# The offset between the clocks is measured once in each bucket of this duration.
_BUCKET_DURATION_S = 0.5
# It drifts if it changes by this fraction of the elapsed time.
_MIN_DRIFT_RATE = 0.1
# A rate error needs this many drifting buckets, and this much drift in total.
_MIN_DRIFT_BUCKET_COUNT = 3
_MIN_DRIFT_S = 0.7
# It ends after this many buckets without drift.
_RECOVERY_BUCKET_COUNT = 6
# The longest delay from which a backlog of frames is expected to drain.
_MAX_BACKLOG_S = 10.0

# The frame intervals of a typical camera and of a high-speed one are at least these.
_MIN_TYPICAL_INTERVAL_S = 1 / 65
_MIN_CAMERA_INTERVAL_S = 1 / 250
# Timestamps at the rate of ordinary video are more credible than recording times at under 4 Hz.
_MAX_VIDEO_INTERVAL_S = 1 / 12
_SLOW_ARRIVAL_INTERVAL_S = 1 / 4
# Two frame rates differ if their ratio is beyond this.
_MAX_RATE_RATIO = 1.25
# The mean arrival interval is taken over this many frames, which span several bursts.
_HISTORY_LENGTH = 256
# A timestamp after September 2001 is a date. One that is over a day old is from an earlier recording.
_MIN_DATE_S = 1e9
_MIN_RECORDING_AGE_S = 24 * 3600


class TimestampFault(enum.Enum):
    """What is wrong with a camera's timestamps. Each value completes "The timestamps ..."."""

    ZERO = "are zero"
    STALLED = "repeat or hardly advance"
    ERRATIC = "jump or run backwards"
    FAST = "run faster than the clock"
    SLOW = "run slower than the clock"


class FrameTimes(NamedTuple):
    """A time or an interval, by a frame's timestamp and by the receiver's clock."""

    timestamp_s: float
    arrival_s: float


def is_arrival_rate_implausible(frame: FrameTimes, interval: FrameTimes, *, is_live: bool) -> bool:
    """Return whether the timestamps have a camera's frame rate, and the arrivals that of a converter.

    Args:
        frame: The times of any one frame.
        interval: The typical interval between two frames.
        is_live: Whether the arrivals are observed, and not read from a file.
    """
    if not _is_camera_interval(interval.timestamp_s) or not _has_rate_error(interval):
        return False
    is_typical = interval.timestamp_s >= _MIN_TYPICAL_INTERVAL_S
    is_video_rate = is_typical and interval.timestamp_s < _MAX_VIDEO_INTERVAL_S
    max_arrival_interval_s = _SLOW_ARRIVAL_INTERVAL_S if is_video_rate else MAX_FRAME_GAP_S
    is_replayed = _MIN_DATE_S < frame.timestamp_s < frame.arrival_s - _MIN_RECORDING_AGE_S
    return (
        interval.arrival_s < (_MIN_TYPICAL_INTERVAL_S if is_typical else _MIN_CAMERA_INTERVAL_S)
        or (is_typical and is_replayed)
        or (interval.arrival_s > max_arrival_interval_s and not is_live)
    )


class _DriftDetector:
    """Detects a clock rate error from the offset `arrival_s - timestamp_s`.

    Delays only increase the offset. So it follows the minimum of each bucket, which bursts do not change.

    Attributes:
        fault: `FAST`, `SLOW` or None.
    """

    def __init__(self) -> None:
        self.fault: TimestampFault | None = None
        self._bucket_start_s = -math.inf
        self._minimum: tuple[float, float] | None = None
        self._previous_minimum: tuple[float, float] | None = None
        self._baseline_s = math.inf
        self._drifts_s: deque[float] = deque(maxlen=_HISTORY_LENGTH)
        self._drift_start_offset_s = 0.0
        self._steady_bucket_count = self._healthy_bucket_count = 0

    def add_frame(self, frame: FrameTimes) -> None:
        """Add the times of the next frame."""
        sample = (frame.arrival_s - frame.timestamp_s, frame.arrival_s)
        if self._minimum and abs(frame.arrival_s - self._bucket_start_s) < _BUCKET_DURATION_S:
            self._minimum = min(self._minimum, sample)
            return
        if self._minimum and self._previous_minimum:
            previous_offset_s, previous_arrival_s = self._previous_minimum
            offset_s, arrival_s = self._minimum
            elapsed_s = max(arrival_s - previous_arrival_s, _BUCKET_DURATION_S)
            self._add_bucket(previous_offset_s, offset_s, _MIN_DRIFT_RATE * elapsed_s)
        self._previous_minimum, self._minimum = self._minimum, sample
        self._bucket_start_s = frame.arrival_s

    def _add_bucket(self, previous_offset_s: float, offset_s: float, tolerance_s: float) -> None:
        """Update `fault` with the minimum offsets of the last two buckets."""
        self._baseline_s = max(min(self._baseline_s, previous_offset_s), offset_s - _MAX_BACKLOG_S)
        step_s = offset_s - previous_offset_s
        # A backlog that drains returns the offset to its baseline. Only a fast clock takes it lower.
        drift_s = step_s if step_s > 0 else min(0, offset_s - self._baseline_s)
        is_steady = abs(step_s) <= tolerance_s
        self._steady_bucket_count = self._steady_bucket_count + 1 if is_steady else 0
        self._healthy_bucket_count += 1
        if self._steady_bucket_count >= _RECOVERY_BUCKET_COUNT:
            self._drifts_s.clear()
            self._baseline_s = offset_s
        if not is_steady and self._drifts_s and self._drifts_s[-1] * step_s < 0:
            self._drifts_s.clear()
        if abs(drift_s) > tolerance_s:
            if not self._drifts_s:
                self._drift_start_offset_s = offset_s - drift_s
            self._drifts_s.append(drift_s)
            # The largest step is left out, so that one jump and some jitter are not a rate error.
            total_s = abs(offset_s - self._drift_start_offset_s) - max(map(abs, self._drifts_s))
            if len(self._drifts_s) >= _MIN_DRIFT_BUCKET_COUNT and total_s >= _MIN_DRIFT_S:
                self.fault = TimestampFault.SLOW if drift_s > 0 else TimestampFault.FAST
                self._healthy_bucket_count = 0
        if self._healthy_bucket_count >= _RECOVERY_BUCKET_COUNT:
            self.fault = None


class TimestampMonitor:
    """Decides, frame by frame, whether one stream's arrival times are better than its timestamps.

    A constant offset, frames that arrive in bursts, gaps and a single jump are not faults.

    Attributes:
        is_playback: Whether a simulator or a player sets the pace, so that a rate error is no fault.
        fault: Why the timestamps are unusable at the latest frame, or None.
        is_jump: Whether the latest timestamp is discontinuous with the previous one, unlike its arrival.
    """

    def __init__(self, *, is_live: bool, is_playback: bool = False) -> None:
        """`is_live` is false if the arrival times come from a file, whose writer may have invented them."""
        self.is_playback = is_playback
        self.fault: TimestampFault | None = None
        self.is_jump = False
        self._is_live = is_live
        self._previous_frame: FrameTimes | None = None
        self._intervals: deque[FrameTimes] = deque(maxlen=_HISTORY_LENGTH)
        self._stall_durations_s: deque[float] = deque(maxlen=_RECENT_INTERVAL_COUNT)
        self._jump_times_s: deque[float] = deque(maxlen=_MIN_PLAYBACK_JUMP_COUNT)
        self._drift_detector = _DriftDetector()

    def add_frame(self, frame: FrameTimes) -> None:
        """Update `fault` and `is_jump` with the times of the next frame."""
        previous, self._previous_frame = self._previous_frame, frame
        self._drift_detector.add_frame(frame)
        if previous:
            interval = FrameTimes(
                frame.timestamp_s - previous.timestamp_s, frame.arrival_s - previous.arrival_s
            )
            self.is_jump = self._is_discontinuous(interval)
            if self.is_jump:
                self._jump_times_s.append(frame.arrival_s)
            self._intervals.append(interval)
            is_stalled = abs(interval.timestamp_s) < _MIN_INTERVAL_S < interval.arrival_s / 2
            self._stall_durations_s.append(interval.arrival_s if is_stalled else 0)
        # A recording may count from zero, and its reader can wait for the second frame.
        if not frame.timestamp_s and (not previous.timestamp_s if previous else self._is_live):
            self.fault = TimestampFault.ZERO
            return
        fault = self._find_fault(frame)
        if (fault or self.is_jump) and self._has_implausible_arrivals(frame):
            fault, self.is_jump = None, False
        self.fault = fault

    def finish_short_stream(self) -> None:
        """Update `fault` at the end of a stream that is too short for the other tests of its rate."""
        intervals = self._intervals
        if self.fault or self.is_playback or not self._previous_frame or len(intervals) < 2:
            return
        timestamps_s, arrivals_s = zip(*intervals, strict=True)
        median = FrameTimes(statistics.median(timestamps_s), statistics.median(arrivals_s))
        total = FrameTimes(sum(timestamps_s), sum(arrivals_s))
        has_bursts = _has_rate_error(FrameTimes(median.arrival_s * len(intervals), total.arrival_s))
        if (
            total.arrival_s < DETECTION_TIME_S
            and not has_bursts
            and _has_rate_error(median)
            and _has_rate_error(total)
            and not self._has_implausible_arrivals(self._previous_frame)
        ):
            self.fault = TimestampFault.FAST if total.timestamp_s > total.arrival_s else TimestampFault.SLOW

    def _is_discontinuous(self, interval: FrameTimes) -> bool:
        """Return whether `interval` goes back, or advances much further than its arrival times do."""
        excess_s = interval.timestamp_s - interval.arrival_s
        if interval.timestamp_s < 0 or excess_s > MAX_FRAME_GAP_S:
            return True
        if excess_s <= MIN_JUMP_S or not self._intervals:
            return False
        # Within a burst, such an interval is that of a slow camera, or of frames that were lost.
        typical_s = self._get_typical_interval_s()
        return interval.timestamp_s > 4 * typical_s and interval.arrival_s > typical_s / 2

    def _find_fault(self, frame: FrameTimes) -> TimestampFault | None:
        """Return the fault that the recent frames show. A fault lasts until its evidence has expired."""
        stalled_count = len(self._stall_durations_s) - self._stall_durations_s.count(0)
        min_stalled_count = 1 if self.fault is TimestampFault.STALLED else _MIN_STALLED_COUNT
        if stalled_count >= min_stalled_count or sum(self._stall_durations_s) > MAX_FRAME_GAP_S:
            return TimestampFault.STALLED
        while self._jump_times_s and abs(frame.arrival_s - self._jump_times_s[0]) > DETECTION_TIME_S:
            self._jump_times_s.popleft()
        min_jump_count = _MIN_PLAYBACK_JUMP_COUNT if self.is_playback else _MIN_JUMP_COUNT
        if len(self._jump_times_s) >= (1 if self.fault is TimestampFault.ERRATIC else min_jump_count):
            return self._drift_detector.fault or TimestampFault.ERRATIC
        fault = self._drift_detector.fault
        if fault and self.is_playback and _is_camera_interval(self._get_typical_interval_s()):
            return None
        return fault

    def _get_typical_interval_s(self) -> float:
        """Return the median interval between the recent timestamps."""
        recent = itertools.islice(reversed(self._intervals), _RECENT_INTERVAL_COUNT)
        return statistics.median(interval.timestamp_s for interval in recent)

    def _has_implausible_arrivals(self, frame: FrameTimes) -> bool:
        """Return whether the arrival times are no substitute for the timestamps."""
        # The limit keeps one long gap from dominating the mean.
        mean_arrival_s = statistics.fmean(
            min(interval.arrival_s, 2 * MAX_FRAME_GAP_S) for interval in self._intervals
        )
        recent = itertools.islice(reversed(self._intervals), _RECENT_INTERVAL_COUNT)
        if sum(interval.timestamp_s < 0 for interval in recent) >= _MIN_JUMP_COUNT:
            # Such timestamps have no frame rate to compare with.
            return mean_arrival_s < _MIN_CAMERA_INTERVAL_S
        typical = FrameTimes(self._get_typical_interval_s(), mean_arrival_s)
        return is_arrival_rate_implausible(frame, typical, is_live=self._is_live)


def _is_camera_interval(interval_s: float) -> bool:
    """Return whether a camera's frames can be `interval_s` apart."""
    return _MIN_CAMERA_INTERVAL_S <= interval_s <= MAX_FRAME_GAP_S


def _has_rate_error(interval: FrameTimes) -> bool:
    """Return whether the two clocks disagree about the length of `interval`."""
    return max(interval) > _MAX_RATE_RATIO * min(interval)
