"""Opening a container with FFmpeg, selecting its video stream, and demultiplexing it."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from edge_models import MAX_PIXELS

# The class is generic only in PyAV's stubs.
if TYPE_CHECKING:
    Packet = av.Packet[Any]
else:
    Packet = av.Packet

DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
# With `merge_pmt_versions`, a joined MPEG-TS segment continues the video stream even under another PID.
_DEMUXER_OPTIONS = {"merge_pmt_versions": "1"}
_PICTURE_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails
# Demuxers that invent timestamps, although they lack the flag `no_timestamps`.
_BARE_FORMAT = re.compile(r"m4v|image2(pipe)?|(?!gif|webp).*_pipe")
# A track that lasts less than this fraction of the longest one is a thumbnail or a preview.
_MIN_DURATION_FRACTION = 0.5
_MAX_BOUNDARY_BYTES = 256
_EBML_HEADER_ID = b"\x1a\x45\xdf\xa3"
# By format, the start of a segment or of a video packet, and how many after the last packet show lost video.
_VIDEO_MARKERS = {"flv": (b"FLV\x01", 1), "mpegts": (b"\x00\x00\x01\xe0", 5)}
_MAX_TAIL_BYTES = 4 * 2**20


class InvalidVideoError(Exception):
    """FFmpeg opened the container, but its video is unusable. The argument is the cause, as a clause."""


def open_input(address: str, **arguments: Any) -> InputContainer:
    """Call `av.open` for reading, and tolerate tags that are not UTF-8."""
    open_container: Callable[..., InputContainer] = av.open
    try:
        return open_container(address, **arguments)
    except UnicodeDecodeError:
        # PyAV 17, the last release for Python 3.10, needs this argument, which PyAV 19 rejects.
        return open_container(address, **arguments, metadata_errors="replace")


def demux_packets(container: InputContainer) -> Iterator[Packet]:
    """Yield the remaining packets of the streams that `container` had when it was opened."""
    # At the end of the input, PyAV 17 may try to flush a stream that appeared later.
    with suppress(IndexError):
        yield from container.demux()


def open_file(path: Path) -> InputContainer:
    """Open the video file at `path`, or raise `av.FFmpegError`."""
    # FFmpeg would interpret a relative path that contains a colon as a URL.
    return open_input(str(path.absolute()), options=DECODER_OPTIONS | _DEMUXER_OPTIONS)


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """List the video streams that have a decoder, without cover art, thumbnails and other short tracks."""
    streams = [
        stream
        for stream in container.streams.video
        if stream.codec_context is not None and not stream.disposition & _PICTURE_DISPOSITIONS
    ]
    streams = [stream for stream in streams if stream.frames != 1] or streams
    durations_s = [_get_stream_duration_s(stream) for stream in streams]
    min_duration_s = _MIN_DURATION_FRACTION * max(filter(None, durations_s), default=0)
    return [
        stream
        for stream, duration_s in zip(streams, durations_s, strict=True)
        if duration_s is None or duration_s >= min_duration_s
    ]


def select_video_stream(container: InputContainer) -> av.VideoStream:
    """Return the largest of `list_video_streams`: among equals the default one, and then the first.

    Raises:
        InvalidVideoError: There is none.
    """
    streams = list_video_streams(container)
    if not streams:
        has_unknown_codec = any(stream.codec_context is None for stream in container.streams.video)
        raise InvalidVideoError("its codec is not supported" if has_unknown_codec else "it has no video")
    stream = max(
        streams,
        key=lambda stream: (
            stream.codec_context.width * stream.codec_context.height,
            Disposition.default in stream.disposition,
        ),
    )
    stream.codec_context.options.update(DECODER_OPTIONS)
    return stream


def is_bare_stream(container: InputContainer) -> bool:
    """Return whether `container` is a sequence of coded frames with no timestamps, such as raw H.264."""
    has_no_timestamps = container.format.flags & av.format.Flags.no_timestamps.value
    return bool(has_no_timestamps or _BARE_FORMAT.fullmatch(container.format.name))


def demux_file(container: InputContainer, stream: av.VideoStream) -> Iterator[Packet]:
    """Yield the remaining packets of `stream`. The last is empty, which drains a decoder.

    Raises:
        InvalidVideoError: The file is truncated, or ends with a stream that was not found when it was opened.
            This follows its last packet.
    """
    is_truncated = False
    end_s = 0.0
    end_position = 0
    try:
        for packet in demux_packets(container):
            if packet.size:
                is_truncated = packet.is_corrupt
                end_ticks = (packet.pts or 0) + (packet.duration or 0)
                end_s = max(end_s, float(end_ticks * (packet.time_base or 0)))
                end_position = max(end_position, (packet.pos or 0) + packet.size)
            if packet.stream is stream:
                yield packet
    except av.InvalidDataError:
        # FFmpeg rejects the boundary that ends multipart JPEG.
        if container.format.name != "mpjpeg" or (container.size or 0) - end_position > _MAX_BOUNDARY_BYTES:
            raise
    # Matroska's duration is written last, from the frames themselves. Other headers may simply be wrong.
    if "matroska" in container.format.name and end_s:
        missing_s = (container.duration or 0) / av.time_base - end_s
        is_truncated |= missing_s > max(1, 0.02 * end_s)
    if "mp4" in container.format.name and len(stream.index_entries):
        is_truncated |= stream.index_entries[len(stream.index_entries) - 1].pos >= (container.size or 0)
    if is_truncated:
        raise InvalidVideoError("it is cut off")
    if end_position and _has_video_after(container, end_position):
        raise InvalidVideoError("it is joined from segments whose streams differ")


def is_unreadable_concatenation(path: Path, container: InputContainer) -> bool:
    """Return whether `path` is several MP4 or Matroska files in a row, of which FFmpeg would lose frames."""
    with path.open("rb") as file:
        if "mp4" in container.format.name:
            box_types = _list_mp4_box_types(file)
            return box_types.count(b"ftyp") > 1 and box_types.count(b"moov") > 1
        if "matroska" in container.format.name:
            # Skip the EBML header and the segment. An element is a 4-byte id and a variable-length size.
            for _ in range(2):
                header = file.read(5).ljust(5, b"\0")
                extra_length = 8 - header[4].bit_length()
                size = int.from_bytes(header[4:] + file.read(extra_length), "big") % 128 ** (extra_length + 1)
                file.seek(min(file.tell() + size, container.size or 0))
            return file.read(4) == _EBML_HEADER_ID
    return False


def contains_video(path: Path) -> bool:
    """Return whether FFmpeg finds at least two video frames in the file at `path`, whatever its suffix."""
    try:
        with open_file(path) as container:
            stream = select_video_stream(container)
            packets = (
                packet for packet in demux_packets(container) if packet.stream is stream and packet.size
            )
            return all(next(packets, None) is not None for _ in range(2))
    except (av.FFmpegError, InvalidVideoError, UnicodeError):
        return False


def _has_video_after(container: InputContainer, position: int) -> bool:
    """Return whether the file of `container` has more video after the byte offset `position`."""
    if container.format.name not in _VIDEO_MARKERS:
        return False
    marker, min_count = _VIDEO_MARKERS[container.format.name]
    with Path(container.name).open("rb") as file:
        file.seek(position)
        return file.read(_MAX_TAIL_BYTES).count(marker) >= min_count


def _get_stream_duration_s(stream: av.VideoStream) -> float | None:
    """Return the duration of `stream` from its header or from Matroska's `DURATION` tag, or None."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
    return 3600 * float(tag[1]) + 60 * float(tag[2]) + float(tag[3]) if tag else None


def _list_mp4_box_types(file: BinaryIO) -> list[bytes]:
    """List the types of the top-level boxes of an MP4 file, up to its end or the first invalid size."""
    box_types = []
    position = 0
    file_size = file.seek(0, os.SEEK_END)
    while position + 16 <= file_size:
        file.seek(position)
        size, box_type, large_size = struct.unpack(">I4sQ", file.read(16))
        box_types.append(box_type)
        size = large_size if size == 1 else size
        position += size if size >= 8 else file_size
    return box_types
