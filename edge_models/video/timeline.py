"""A continuous timeline for a recording whose clock restarts, wraps or jumps, and seeking in it."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer

from edge_models.utils.files import get_file_fingerprint
from edge_models.video.containers import (
    InvalidVideoError,
    Packet,
    demux_file,
    is_bare_stream,
    open_file,
    select_video_stream,
)
from edge_models.video.frame_sampling import MAX_PLAUSIBLE_RATE_HZ, is_rate_implausible

# In a format that allows discontinuities, a longer step is a jump of the clock, and a shorter one is lost
# video. FFmpeg's command line uses the same threshold.
MAX_FORWARD_STEP_S = 10.0
FALLBACK_FRAME_RATE_HZ = 25
# A timestamp is judged by its two neighbours only if they are at most this far apart.
_MAX_NEIGHBOUR_DISTANCE_S = 1.0
# A smaller backward step between two decoded frames is jitter.
_MAX_JITTER_S = 0.5
_CACHED_INDEX_COUNT = 64
# A stream that is stamped on arrival starts with a burst of buffered packets, of fewer than this.
_MAX_BURST_PACKET_COUNT = 250
_MAX_BURST_DURATION_S = _MAX_BURST_PACKET_COUNT / MAX_PLAUSIBLE_RATE_HZ

TimedFrames = Iterator[tuple[float, av.VideoFrame]]
"""Decoded frames, each after its time in seconds."""


class _Keyframe(NamedTuple):
    """A packet at which decoding can start. Times are in the stream's time base.

    Attributes:
        pts: Its presentation time on the continuous timeline.
        position: Its byte offset in the file.
        stored_dts: Its decoding time as the file has it.
        offset: What `ClockCorrector` adds to its stored timestamps.
    """

    pts: int
    position: int
    stored_dts: int
    offset: int


class ClockCorrector:
    """Rewrites the timestamps of packets, so that each segment continues where the previous one ends.

    Attributes:
        offset: What is added to the stored timestamps of the current segment, in the stream's time base.
        jump_count: The number of discontinuities so far.
    """

    def __init__(self, stream: av.VideoStream, offset: int = 0) -> None:
        self.offset = offset
        self.jump_count = 0
        self._ticks_per_s = 1 / float(stream.time_base or 1)
        self._period = round(self._ticks_per_s / float(stream.guessed_rate or FALLBACK_FRAME_RATE_HZ))
        # Ogg omits the repeated frames of a static scene, so its forward steps are real.
        has_pauses = stream.container.format.name == "ogg"
        self._max_step = math.inf if has_pauses else MAX_FORWARD_STEP_S * self._ticks_per_s + self._period
        # In MPEG-PS, FFmpeg guesses many presentation times, and wrongly at the end of a segment.
        self._has_stored_pts = stream.container.format.name != "mpeg"
        self._previous_dts: int | None = None
        self._end_pts: int | None = None

    def correct_packets(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        """Yield `packets`, which end with an empty one. An implausible timestamp becomes None."""
        pending = None
        for packet in packets:
            if pending is not None:
                self._correct_packet(pending, packet.dts)
                yield pending
            pending = packet if packet.size else None
            if pending is None:
                yield packet

    def _correct_packet(self, packet: Packet, next_dts: int | None) -> None:
        """Shift `packet` onto the continuous timeline. `next_dts` is the stored one of its successor."""
        pts, dts = packet.pts, packet.dts
        # A packet's duration comes from the codec's header, which may hold a time base as its frame rate.
        duration = max(packet.duration or 0, self._period)
        if _is_outlier(self._previous_dts, dts, next_dts, _MAX_NEIGHBOUR_DISTANCE_S * self._ticks_per_s):
            pts = dts = None
        if dts is not None:
            if pts is not None and abs(pts - dts) > self._max_step:
                pts = None
            if self._previous_dts is not None and not 0 <= dts - self._previous_dts <= self._max_step:
                self.jump_count += 1
                # A new segment may have another reordering delay, so its key frame is aligned by its PTS.
                if (
                    self._has_stored_pts
                    and packet.is_keyframe
                    and pts is not None
                    and self._end_pts is not None
                ):
                    self.offset = self._end_pts - pts
                else:
                    self.offset += self._previous_dts + duration - dts
            self._previous_dts = dts
        packet.dts = None if dts is None else dts + self.offset
        packet.pts = None if pts is None else pts + self.offset
        if pts is not None:
            end_pts = pts + self.offset + duration
            self._end_pts = end_pts if self._end_pts is None else max(self._end_pts, end_pts)


def allows_discontinuities(container: InputContainer) -> bool:
    """Return whether files of this format can be concatenated, so that a timestamp may occur twice."""
    has_flag = container.format.flags & av.format.Flags.ts_discont.value
    return bool(has_flag) and not is_bare_stream(container)


def peek_packets(packets: Iterator[Packet]) -> tuple[list[Packet], Iterator[Packet]]:
    """Return enough leading packets for `has_collapsed_timestamps`, and an iterator over all `packets`."""
    head: list[Packet] = []
    try:
        for packet in itertools.islice(packets, _MAX_BURST_PACKET_COUNT):
            head.append(packet)
            if packet.pts is None or _get_duration_s([head[0], packet]) > _MAX_BURST_DURATION_S:
                break
    except (av.FFmpegError, InvalidVideoError) as error:
        # The frames before a truncation are decoded before it is reported.
        return head, _raise_after(head, error)
    return head, itertools.chain(head, packets)


def has_collapsed_timestamps(packets: list[Packet]) -> bool:
    """Return whether the timestamps of `packets` repeat, or are too close together for a camera's."""
    timed_packets = [packet for packet in packets if packet.pts is not None]
    return is_rate_implausible(len(timed_packets), _get_duration_s(timed_packets))


def seek_packets(
    path: Path, container: InputContainer, stream: av.VideoStream, pts: int
) -> tuple[Iterator[Packet], int]:
    """Seek to a key frame near `pts` on the continuous timeline.

    A file that `allows_discontinuities` is indexed on first use, by demultiplexing it without decoding.

    Returns:
        The packets from there on, with their stored timestamps, and the `offset` for a `ClockCorrector`.
        There may be no packet if the seek failed.
    """
    keyframes = (
        _index_keyframes(path, get_file_fingerprint(path)) if allows_discontinuities(container) else None
    )
    if keyframes is None:
        container.seek(pts, stream=stream)
        return demux_file(container, stream), 0
    index = bisect.bisect_right(keyframes, pts, key=lambda keyframe: keyframe.pts) - 1
    if index < 0 or container.format.flags & av.format.Flags.no_byte_seek.value:
        return iter(()), 0
    target = keyframes[index]
    # Starting one key frame earlier lets the parser find the packet boundaries again.
    container.seek(keyframes[max(0, index - 1)].position, unsupported_byte_offset=True)
    packets = itertools.dropwhile(
        lambda packet: (packet.pos, packet.dts) != (target.position, target.stored_dts),
        demux_file(container, stream),
    )
    return packets, target.offset


def enforce_monotonic_times(frames: TimedFrames, period_s: float, on_jump: Callable[[], None]) -> TimedFrames:
    """Yield `frames` with times that never decrease, in any container.

    An isolated wrong time is replaced. After a restart of the clock, `on_jump` is called and time continues.
    """
    current = next(frames, None)
    previous_s = None
    offset_s = 0.0
    while current is not None:
        time_s, frame = current
        current = next(frames, None)
        if previous_s is not None:
            if current and _is_outlier(previous_s, time_s, current[0], _MAX_NEIGHBOUR_DISTANCE_S):
                time_s = (previous_s + current[0]) / 2
            elif time_s < previous_s - _MAX_JITTER_S:
                offset_s += previous_s + period_s - time_s
                on_jump()
            else:
                time_s = max(time_s, previous_s)
        previous_s = time_s
        yield time_s + offset_s, frame


def _get_duration_s(packets: list[Packet]) -> float:
    """Return the range of the presentation times of `packets`."""
    times_s = [float((packet.pts or 0) * (packet.time_base or 0)) for packet in packets]
    return max(times_s, default=0) - min(times_s, default=0)


def _raise_after(packets: list[Packet], error: Exception) -> Iterator[Packet]:
    """Yield `packets`, and then raise `error`."""
    yield from packets
    raise error


def _is_outlier(
    previous: float | None, current: float | None, following: float | None, max_distance: float
) -> bool:
    """Return whether `current` is not between its neighbours, although they agree with each other."""
    if previous is None or current is None or following is None:
        return False
    return 0 <= following - previous <= max_distance and not previous <= current <= following


@functools.lru_cache(_CACHED_INDEX_COUNT)
def _index_keyframes(path: Path, fingerprint: object) -> list[_Keyframe] | None:
    """List the key frames of `path`, or return None if its clock never jumps. `fingerprint` is a key."""
    keyframes = []
    with open_file(path) as container:
        stream = select_video_stream(container)
        corrector = ClockCorrector(stream)
        # A truncation is reported by the reader that reaches it.
        with suppress(InvalidVideoError, av.FFmpegError):
            for packet in corrector.correct_packets(demux_file(container, stream)):
                pts, dts, position = packet.pts, packet.dts, packet.pos
                if packet.is_keyframe and pts is not None and dts is not None and position is not None:
                    keyframes.append(_Keyframe(pts, position, dts - corrector.offset, corrector.offset))
    return keyframes if corrector.jump_count else None
