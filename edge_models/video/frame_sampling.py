"""Frame sampling: selecting frames by their timestamps, for files and cameras alike."""

import math
from typing import NamedTuple

# A longer interval between two frames is a discontinuity. This admits a camera that runs at 1 Hz.
MAX_FRAME_GAP_S = 1.2
# At low sample rates, the gap must also exceed this many sample periods.
_MAX_GAP_PERIODS = 2.5
# Keeps rounding error from deciding a tie between two frames.
_TIE_MARGIN_S = 1e-4
# Containers round their timestamps to milliseconds.
TIMESTAMP_ROUNDING_S = 1e-3
# A higher frame rate comes from a wrong time base, such as frame numbers stored as milliseconds.
MAX_PLAUSIBLE_RATE_HZ = 500
_MIN_RATE_FRAME_COUNT = 10


def is_rate_implausible(frame_count: int, duration_s: float) -> bool:
    """Return whether `frame_count` is enough to measure a rate, and that is over `MAX_PLAUSIBLE_RATE_HZ`."""
    return frame_count >= _MIN_RATE_FRAME_COUNT and frame_count > MAX_PLAUSIBLE_RATE_HZ * duration_s


class SamplingResult(NamedTuple):
    """The sampler's verdict on one frame.

    Attributes:
        step_count: How many samples the frame represents: 0 to skip it, more than 1 if the camera is slow.
        is_restart: Whether a discontinuity separates the frame from the earlier ones.
    """

    step_count: int
    is_restart: bool


class FrameSampler:
    """Selects the frame nearest to each tick of a `rate_hz` clock that starts at the first frame.

    Attributes:
        max_gap_s: The longest interval between two frames that does not restart the clock.
    """

    def __init__(self, rate_hz: float) -> None:
        self._period_s = 1 / rate_hz
        self.max_gap_s = max(MAX_FRAME_GAP_S, _MAX_GAP_PERIODS * self._period_s)
        self._origin_s = 0.0
        self._previous_time_s = math.inf
        self._last_tick = 0

    def select_frame(self, time_s: float) -> SamplingResult:
        """Decide how many samples the next frame, captured at `time_s`, represents.

        The first frame, a gap over `max_gap_s` and a backward jump each restart the clock.
        """
        interval_s = time_s - self._previous_time_s
        self._previous_time_s = time_s
        if not 0 <= interval_s <= self.max_gap_s:
            self._origin_s = time_s
            self._last_tick = 0
            return SamplingResult(1, is_restart=True)
        # The frame is the nearest one for ticks up to halfway to the expected next frame.
        covered_until_s = time_s + min(interval_s, self._period_s) / 2
        tick = math.floor((covered_until_s - self._origin_s - _TIE_MARGIN_S) / self._period_s)
        step_count = max(0, tick - self._last_tick)
        self._last_tick += step_count
        return SamplingResult(step_count, is_restart=False)
