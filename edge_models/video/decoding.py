"""Decoding a video file with FFmpeg, and converting its frames to RGB."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from edge_models import MAX_PIXELS
from edge_models.errors import VideoError
from edge_models.schema import Array
from edge_models.video.containers import (
    InvalidVideoError,
    Packet,
    demux_file,
    is_bare_stream,
    is_unreadable_concatenation,
    list_video_streams,
    open_file,
    select_video_stream,
)
from edge_models.video.damage import DamageCounter
from edge_models.video.frame_loss import TimedLossDetector, UntimedLossDetector
from edge_models.video.frame_sampling import MAX_PLAUSIBLE_RATE_HZ, TIMESTAMP_ROUNDING_S
from edge_models.video.image_files import read_image
from edge_models.video.redaction import redact_path
from edge_models.video.source import TimeSpan, is_image_file, is_ros1_bag
from edge_models.video.timeline import (
    FALLBACK_FRAME_RATE_HZ,
    ClockCorrector,
    TimedFrames,
    allows_discontinuities,
    enforce_monotonic_times,
    has_collapsed_timestamps,
    peek_packets,
    seek_packets,
)

# Without an index, as in MPEG-TS, a seek may land after the required key frame. It is then repeated from
# each of these distances before the target.
_SEEK_BACKOFFS_S = (0, 3, 15, 60, math.inf)

# Values of FFmpeg's AVColorSpace. It refuses to convert from any but these, whereas players ignore the tag.
_CONVERTIBLE_COLORSPACES = {0, 1, 2, 4, 5, 6, 7, 9}
_UNSPECIFIED = 2
_BT2020 = 9
_BT2020_CONSTANT_LUMINANCE = 10

log = logging.getLogger(__name__)


def decode_frames(
    path: Path,
    span: TimeSpan | None = None,
    frame_rate_hz: float | None = None,
    damage: DamageCounter | None = None,
) -> TimedFrames:
    """Yield each frame of a video or an image with its time in seconds from the first frame.

    Args:
        path: The file. An image has one frame.
        span: Frames before it may be omitted, except the one that is displayed at its start.
        frame_rate_hz: The frame rate of a file without usable timestamps. None takes a bare stream's from
            its codec's header.
        damage: Counts the damaged frames in `span`. Those that the decoder cannot conceal are omitted.

    Raises:
        VideoError: The file is missing, unreadable or truncated.
    """
    if not path.is_file():
        raise VideoError(f"There is no file at {redact_path(path)}.", hint="Check the path.")
    if is_image_file(path):
        yield 0.0, av.VideoFrame.from_ndarray(read_image(path), format="rgb24")
        return
    if is_ros1_bag(path):
        raise VideoError(
            f"{path} is a ROS 1 bag, and only ROS 2 bags are read.",
            hint="Convert it with `rosbags-convert --src FILE --dst DIRECTORY`.",
        )
    try:
        yield from _seek_and_decode(path, span or (0, math.inf), frame_rate_hz, damage or DamageCounter())
    except (av.FFmpegError, InvalidVideoError) as error:
        cause = error.strerror if isinstance(error, av.FFmpegError) else error
        raise VideoError(
            f"{path} cannot be read as video ({cause}).", hint="Check that a video player opens it."
        ) from error


def decode_packet(decoder: av.VideoCodecContext, packet: Packet | None) -> list[av.VideoFrame]:
    """Return the frames that `packet` completes. None or an empty packet drains `decoder`.

    Raises:
        VideoError: The packet is damaged. The decoder remains usable.
    """
    try:
        return decoder.decode(packet)
    except av.FFmpegError as error:
        raise VideoError(f"A frame cannot be decoded as {decoder.name} ({error.strerror}).") from error


def convert_to_rgb(frame: av.VideoFrame) -> Array:
    """Convert `frame` to uint8 RGB [height, width, 3], rotated and mirrored as a player displays it.

    This overwrites the colour tags of `frame` that FFmpeg would refuse to convert.
    """
    if frame.colorspace not in _CONVERTIBLE_COLORSPACES:
        frame.colorspace = _BT2020 if frame.colorspace == _BT2020_CONSTANT_LUMINANCE else _UNSPECIFIED
    # These tags change no pixel here, but PyAV 17, the last release for Python 3.10, refuses some values.
    frame.color_trc = _UNSPECIFIED
    frame.color_primaries = _UNSPECIFIED
    rgb = frame.to_ndarray(format="rgb24")
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is not None:
        rgb = _apply_display_matrix(rgb, bytes(display_matrix))
    return np.ascontiguousarray(rgb)


def get_duration_s(path: Path) -> float | None:
    """Return the duration in the file's header, or None. It may be wrong, so use it only to show progress."""
    try:
        with open_file(path) as container:
            return container.duration / av.time_base if container.duration else None
    except (av.FFmpegError, OSError):
        return None


def _apply_display_matrix(rgb: Array, display_matrix: bytes) -> Array:
    """Return a view of `rgb` with the quarter turns and mirroring of FFmpeg's 3x3 int32 display matrix."""
    # A stored pixel at (x, y) is displayed at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(display_matrix, np.int32, 5).tolist()
    if abs(b) > abs(a):
        rgb = rgb.swapaxes(0, 1)
        horizontal_scale, vertical_scale = c, b
    else:
        horizontal_scale, vertical_scale = a, d
    if vertical_scale < 0:
        rgb = rgb[::-1]
    if horizontal_scale < 0:
        rgb = rgb[:, ::-1]
    return rgb


def _seek_and_decode(
    path: Path, span: TimeSpan, frame_rate_hz: float | None, damage: DamageCounter
) -> TimedFrames:
    """Open `path`, seek ever earlier until the first frame precedes `span`, and decode on."""
    start_s, end_s = span
    for backoff_s in _SEEK_BACKOFFS_S:
        with open_file(path) as container:
            if is_unreadable_concatenation(path, container):
                raise VideoError(
                    f"{path} is several files concatenated, which its format does not allow.",
                    hint="Keep them separate, or join them with FFmpeg's concat demuxer.",
                )
            decoder = _FileDecoder(path, container, frame_rate_hz)
            seek_s = max(0, start_s - backoff_s)
            frames = decoder.decode_from(seek_s)
            first = next(frames, None)
            if first is None or (seek_s and first[0] > start_s):
                continue
            # The final None collects the damage after the last frame.
            for timed_frame in itertools.chain([first], frames, [None]):
                for time_s in decoder.pop_damage_times():
                    if start_s <= time_s + TIMESTAMP_ROUNDING_S < end_s:
                        damage.record_frame(VideoError(f"The last is at {time_s:.2f} s."))
                if timed_frame:
                    yield timed_frame
            return


@functools.lru_cache(1024)
def _warn_once(message: str) -> None:
    """Log `message` as a warning, unless it has been logged: a file is opened again for each of its spans."""
    log.warning("%s", message)


class _FileDecoder:
    """Decodes the video stream of one open file, and gives each frame a time on a continuous timeline."""

    def __init__(self, path: Path, container: InputContainer, frame_rate_hz: float | None) -> None:
        self._path = path
        self._container = container
        self._stream = stream = select_video_stream(container)
        if (stream_count := len(list_video_streams(container))) > 1:
            _warn_once(
                f"{path} has {stream_count} video streams. Only stream {stream.index}, of "
                f"{stream.codec_context.width}x{stream.codec_context.height} pixels, is read."
            )
        is_bare = is_bare_stream(container)
        if is_bare and not frame_rate_hz and not stream.codec_context.framerate:
            _warn_once(
                f"{path} has no timestamps, and is read at {FALLBACK_FRAME_RATE_HZ} frames a second. "
                "If that is wrong, give --frame-rate."
            )
        head, self._packets = peek_packets(demux_file(container, stream))
        is_collapsed = not is_bare and has_collapsed_timestamps(head)
        if is_collapsed and not frame_rate_hz:
            raise VideoError(
                f"{path} has unusable timestamps: they repeat, or give over {MAX_PLAUSIBLE_RATE_HZ} frames "
                "a second.",
                hint="Give its true rate as --frame-rate.",
            )
        requested_rate_hz = frame_rate_hz if is_bare or is_collapsed else None
        self._has_fixed_rate = bool(requested_rate_hz) or (
            is_bare and all(packet.pts is None for packet in head)
        )
        self._period_s = 1 / float(requested_rate_hz or stream.guessed_rate or FALLBACK_FRAME_RATE_HZ)
        self._is_avi = container.format.name == "avi"
        self._origin_s = 0.0
        self._damage_timestamps_s: list[float] = []

    def decode_from(self, seek_s: float) -> TimedFrames:
        """Return the frames from where a seek to `seek_s` lands, or raise `InvalidVideoError`."""
        container, stream = self._container, self._stream
        frames = (self._decode_at_fixed_rate if self._has_fixed_rate else self._decode_packets)(self._packets)
        first = next(frames, None)
        if first is None:
            raise InvalidVideoError(f"it has no undamaged frames of up to {MAX_PIXELS:,} pixels")
        first_timestamp_s, first_frame = first
        # Time starts at the first frame even if that is damaged, so that no span is shifted.
        self._origin_s = min([first_timestamp_s, *self._damage_timestamps_s])
        is_seekable = self._get_timestamp_s(first_frame) is not None and container.format.name != "mpjpeg"
        if seek_s and is_seekable and stream.time_base:
            self._damage_timestamps_s.clear()
            target_pts = math.floor((self._origin_s + seek_s) / stream.time_base)
            frames = itertools.dropwhile(
                lambda timed_frame: self._get_timestamp_s(timed_frame[1]) is None,
                self._decode_packets(*seek_packets(self._path, container, stream, target_pts)),
            )
        else:
            frames = itertools.chain([first], frames)
        frames = ((timestamp_s - self._origin_s, frame) for timestamp_s, frame in frames)
        return enforce_monotonic_times(frames, self._period_s, self._warn_of_clock_jump)

    def pop_damage_times(self) -> list[float]:
        """Return the times of the damaged frames that were found since the last call."""
        times_s = [timestamp_s - self._origin_s for timestamp_s in self._damage_timestamps_s]
        self._damage_timestamps_s.clear()
        return times_s

    def _decode_packets(self, packets: Iterator[Packet], clock_offset: int = 0) -> TimedFrames:
        """Yield the frames of `packets` with their timestamps. One that has none follows its predecessor."""
        corrector = ClockCorrector(self._stream, clock_offset)
        if allows_discontinuities(self._container):
            packets = corrector.correct_packets(packets)
        expected_s = 0.0
        loss_detector = TimedLossDetector()
        for packet in packets:
            if corrector.jump_count or clock_offset:
                self._warn_of_clock_jump()
            timestamp_s = self._get_timestamp_s(packet)
            try:
                frames = decode_packet(self._stream.codec_context, packet)
            except VideoError:
                self._damage_timestamps_s.append(expected_s if timestamp_s is None else timestamp_s)
                expected_s += self._period_s
                loss_detector.record_error()
                continue
            loss_detector.add_packet(packet, timestamp_s)
            for frame in frames:
                timestamp_s = self._get_timestamp_s(frame)
                timestamp_s = expected_s if timestamp_s is None else timestamp_s
                expected_s = timestamp_s + self._period_s
                if frame.is_corrupt:
                    self._damage_timestamps_s.append(timestamp_s)
                self._damage_timestamps_s += loss_detector.add_frame(timestamp_s)
                yield timestamp_s, frame
        self._damage_timestamps_s += loss_detector.add_frame(math.inf)

    def _decode_at_fixed_rate(self, packets: Iterator[Packet]) -> TimedFrames:
        """Yield the frames of `packets` one period apart, counting the lost ones too."""
        times_s = (index * self._period_s for index in itertools.count())
        loss_detector = UntimedLossDetector()
        for packet in packets:
            loss_detector.add_packet(packet)
            try:
                frames = decode_packet(self._stream.codec_context, packet)
            except VideoError:
                self._damage_timestamps_s.append(next(times_s))
                loss_detector.record_error()
                continue
            for frame in frames:
                self._damage_timestamps_s += itertools.islice(times_s, loss_detector.add_frame(frame))
                time_s = next(times_s)
                if frame.is_corrupt:
                    self._damage_timestamps_s.append(time_s)
                yield time_s, frame

    def _get_timestamp_s(self, item: av.VideoFrame | Packet) -> float | None:
        """Return the presentation time of a frame or a packet, or None if it has none that applies."""
        # AVI stores no presentation times, and FFmpeg's guesses are out of order around B-frames.
        ticks = item.dts if self._is_avi else item.pts
        if ticks is None or self._has_fixed_rate or not self._stream.time_base:
            return None
        return float(ticks * self._stream.time_base)

    def _warn_of_clock_jump(self) -> None:
        """Log once that the file's timestamps are not used as they are stored."""
        _warn_once(
            f"The timestamps of {self._path} restart or jump. Its parts are read one after another, and "
            "times count from its first frame."
        )
