"""Estimating when a live camera captured each packet."""

import logging
import math

# A packet that arrives this long after its capture is late, and its frame is not published.
MAX_FRAME_AGE_S = 1.0
# A backlog drains much sooner. A longer delay means that the stream's clock is slow or has stopped.
MAX_LATE_DURATION_S = 2.0
# How much slower than this machine's clock a camera's may run, as a fraction.
_MAX_DRIFT = 0.01

log = logging.getLogger(__name__)


class CaptureClock:
    """Maps the timestamps of one connection onto this machine's monotonic clock.

    The packet with the least delay defines the offset between the clocks. A packet that waited in a buffer,
    while the network or this process was paused, therefore keeps its age.
    """

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._offset_s = math.inf
        self._previous_timestamp_s = -math.inf
        self._previous_arrival_s = 0.0
        self._late_since_s: float | None = None
        self._is_reliable = True

    def estimate_capture_time(self, timestamp_s: float | None, arrival_s: float) -> float:
        """Return a time of at most `arrival_s` for the next packet, whose DTS is `timestamp_s` or unknown."""
        if timestamp_s is None or not self._is_reliable:
            return arrival_s
        if timestamp_s < self._previous_timestamp_s:
            self._offset_s = math.inf
        drift_s = _MAX_DRIFT * (arrival_s - self._previous_arrival_s)
        self._offset_s = min(self._offset_s + drift_s, arrival_s - timestamp_s)
        self._previous_timestamp_s, self._previous_arrival_s = timestamp_s, arrival_s
        capture_s = timestamp_s + self._offset_s
        if arrival_s - capture_s <= MAX_FRAME_AGE_S:
            self._late_since_s = None
        elif self._late_since_s is None:
            self._late_since_s = arrival_s
        elif arrival_s - self._late_since_s > MAX_LATE_DURATION_S:
            self._is_reliable = False
            log.warning(
                "The timestamps of %s are %.1f s behind the frames' arrival, so frames are now stamped on "
                "arrival. Either its clock is slow, or the network is too slow for its bit rate.",
                self._source_name,
                arrival_s - capture_s,
            )
            return arrival_s
        return capture_s
