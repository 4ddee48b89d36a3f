"""Choosing the time by which a camera's frame is sampled: its timestamp, or else its arrival time."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from edge_models.video.frame_sampling import MAX_FRAME_GAP_S
from edge_models.video.timestamp_faults import (
    DETECTION_TIME_S,
    MIN_JUMP_S,
    FrameTimes,
    TimestampFault,
    TimestampMonitor,
)

# A recording is read `DETECTION_TIME_S` ahead while its two clocks disagree, within these limits.
MAX_LOOKAHEAD_BYTES = 256 * 2**20
MAX_LOOKAHEAD_FRAME_COUNT = 1000
# They agree if they measure an interval of at least this length to within this fraction.
_MIN_AGREEMENT_S = 0.2
_MAX_AGREEMENT_ERROR = 0.05

Payload = TypeVar("Payload")

log = logging.getLogger(__name__)


class LiveTimeResolver:
    """Times the frames of a live camera.

    Attributes:
        monitor: Has the current fault of the timestamps.
    """

    def __init__(self) -> None:
        self.monitor = TimestampMonitor(is_live=True)
        self._previous_time_s = -math.inf
        self._is_jump_pending = False

    def resolve_time(self, timestamp_s: float, arrival_s: float) -> float:
        """Return the next frame's time. For an outlier it is the previous frame's, which skips the frame."""
        monitor = self.monitor
        monitor.add_frame(FrameTimes(timestamp_s, arrival_s))
        # Only the next frame shows whether a jump is an outlier. A player's jump is always a discontinuity.
        self._is_jump_pending = (
            monitor.is_jump and not self._is_jump_pending and not monitor.fault and not monitor.is_playback
        )
        if not self._is_jump_pending:
            time_s = arrival_s if monitor.fault else timestamp_s
            self._previous_time_s = _suppress_jitter(time_s, self._previous_time_s)
        return self._previous_time_s


@dataclass
class _BufferedFrame(Generic[Payload]):
    """A frame in the lookahead buffer, with the monitor's verdicts on it."""

    times: FrameTimes
    byte_count: int
    payload: Payload
    is_jump: bool
    fault: TimestampFault | None = None


def resolve_recorded_times(
    frames: Iterable[tuple[FrameTimes, int, Payload]], source: object, *, is_playback: bool = False
) -> Iterator[tuple[float, Payload]]:
    """Yield each payload after its frame's time, which has an arbitrary origin.

    It reads ahead, so a fault also applies to the frames before its detection. A change between timestamps
    and arrival times is no discontinuity.

    Args:
        frames: For each frame, its times, the memory that it holds in bytes, and the payload.
        source: The recording's name, for the warning about its timestamps.
        is_playback: Whether a simulator or a player set the pace of the recording.
    """
    judged_frames = _judge_frames(frames, TimestampMonitor(is_live=False, is_playback=is_playback))
    previous: _BufferedFrame[Payload] | None = None
    time_s = sampled_time_s = 0.0
    fault = None
    for index, (frame, following) in enumerate(itertools.pairwise(itertools.chain(judged_frames, [None]))):
        assert frame is not None
        if previous:
            interval_s = frame.times.timestamp_s - previous.times.timestamp_s
            # A wrong timestamp is two jumps, or one in the first or the last frame.
            is_outlier = frame.is_jump and (
                previous.is_jump or index == 1 or not following or following.is_jump
            )
            is_short_jump = frame.is_jump and 0 < interval_s <= MAX_FRAME_GAP_S
            if frame.fault or previous.fault or is_outlier or is_short_jump:
                interval_s = frame.times.arrival_s - previous.times.arrival_s
            time_s += interval_s
            sampled_time_s = _suppress_jitter(time_s, sampled_time_s)
            fault = fault or frame.fault
        previous = frame
        yield sampled_time_s, frame.payload
    if fault:
        log.warning(
            "The timestamps of %s %s. Those frames are timed by when they were recorded.", source, fault.value
        )


def _judge_frames(
    frames: Iterable[tuple[FrameTimes, int, Payload]], monitor: TimestampMonitor
) -> Iterator[_BufferedFrame[Payload]]:
    """Yield `frames`, each with the first fault that `monitor` reports while it is in the buffer."""
    buffer: deque[_BufferedFrame[Payload]] = deque()
    buffered_bytes = 0
    for times, byte_count, payload in frames:
        monitor.add_frame(times)
        buffer.append(_BufferedFrame(times, byte_count, payload, monitor.is_jump))
        buffered_bytes += byte_count
        _assign_fault(buffer, monitor.fault)
        while len(buffer) > 1 and (
            times.arrival_s - buffer[0].times.arrival_s > DETECTION_TIME_S
            or buffered_bytes > MAX_LOOKAHEAD_BYTES
            or len(buffer) > MAX_LOOKAHEAD_FRAME_COUNT
            or _do_clocks_agree(buffer)
        ):
            buffered_bytes -= buffer[0].byte_count
            yield buffer.popleft()
    monitor.finish_short_stream()
    _assign_fault(buffer, monitor.fault)
    yield from buffer


def _do_clocks_agree(buffer: deque[_BufferedFrame[Payload]]) -> bool:
    """Return whether both clocks agree across `buffer`, so that its oldest frame needs no verdict."""
    first, last = buffer[0].times, buffer[-1].times
    elapsed_s = last.arrival_s - first.arrival_s
    error_s = abs(last.timestamp_s - first.timestamp_s - elapsed_s)
    return (
        elapsed_s >= _MIN_AGREEMENT_S
        and error_s <= _MAX_AGREEMENT_ERROR * elapsed_s
        and all(
            later.times.timestamp_s > earlier.times.timestamp_s and not later.is_jump
            for earlier, later in itertools.pairwise(buffer)
        )
    )


def _assign_fault(buffer: deque[_BufferedFrame[Payload]], fault: TimestampFault | None) -> None:
    """Set `fault` on the frames of `buffer` that follow its last frame with a fault."""
    if fault:
        for frame in itertools.takewhile(lambda frame: not frame.fault, reversed(buffer)):
            frame.fault = fault


def _suppress_jitter(time_s: float, previous_time_s: float) -> float:
    """Return `time_s`, or `previous_time_s` in place of a backward step that is too small to be a jump."""
    return previous_time_s if 0 < previous_time_s - time_s < MIN_JUMP_S else time_s
