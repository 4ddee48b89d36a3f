"""Decoding a video stream that arrives as one packet in each ROS message."""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import av

from edge_models import MAX_PIXELS
from edge_models.errors import VideoError
from edge_models.schema import Array
from edge_models.video.decoding import convert_to_rgb
from edge_models.video.frame_loss import MAX_REORDER_DEPTH
from edge_models.video.image_messages import decode_raw_image

# Each pattern matches a codec's name, and those of its encoders, such as `libx264` and `hevc_nvenc`.
_DECODER_PATTERNS = {
    "h264": "264|avc",
    "hevc": "265|hevc",
    "vp9": "vp9",
    "vp8": "vp8|libvpx",
    "libdav1d": "av1",
    "mpeg4": "mpeg4|xvid",
    "mpeg2video": "mpeg2",
    "mjpeg": "mjpeg",
}
# The start of an H.265 video parameter set. H.264 has no such NAL unit.
_HEVC_PARAMETER_SET = b"\x00\x00\x01\x40\x01"

Context = TypeVar("Context")


def find_decoder_name(encoding: str) -> str | None:
    """Return FFmpeg's decoder for a message's `encoding` or `format`, or None if it names no video codec."""
    names = (name for name, pattern in _DECODER_PATTERNS.items() if re.search(pattern, encoding, re.I))
    return next(names, None)


def convert_packet_frame(frame: av.VideoFrame, encoding: str) -> Array:
    """Convert a frame that was decoded from packets of `encoding` to uint8 RGB [height, width, 3].

    Raises:
        VideoError: FFmpeg cannot convert the frame's pixel format.
    """
    # ffmpeg_image_transport writes "codec;encoder's pixel format;its input's encoding;camera's encoding".
    # It stores a single-channel input as the luma plane, with invalid chroma.
    if match := re.match(r"[^;]*;(?:nv12|yuv420p);(mono8|bayer_[rgb]{4}8)(;|$)", encoding):
        luma = frame.planes[0]
        return decode_raw_image(bytes(luma), match[1], frame.width, frame.height, luma.line_size)
    try:
        return convert_to_rgb(frame)
    except av.FFmpegError as error:
        raise VideoError(f"A {frame.format.name} frame cannot be converted to RGB ({error}).") from error


class PacketDecoder(Generic[Context]):
    """Decodes one stream, which may start between key frames, lose packets and change its codec."""

    def __init__(self, on_frame_lost: Callable[[Context], None]) -> None:
        """`on_frame_lost` receives the context of each packet after the first frame that gives no frame."""
        self._on_frame_lost = on_frame_lost
        self._declared_name: str | None = None
        self._codec: av.VideoCodecContext | None = None
        self._packet_indices = itertools.count()
        self._pending_contexts: dict[int, Context] = {}
        self._first_frame_index: int | None = None
        self._packets_since_frame = 0

    @property
    def needs_key_frame(self) -> bool:
        """Whether packets have arrived, and the latest ones cannot be decoded without a key frame."""
        return self._packets_since_frame > (0 if self._first_frame_index is None else MAX_REORDER_DEPTH)

    def decode_packet(
        self, data: bytes, encoding: str, context: Context
    ) -> list[tuple[av.VideoFrame, Context]]:
        """Return the frames that `data` completes, in display order, each with its own packet's context.

        Raises:
            VideoError: `encoding` is not a supported codec.
        """
        codec = self._select_codec(data, encoding)
        index = next(self._packet_indices)
        if _has_picture(data, codec.name):
            self._pending_contexts[index] = context
        self._packets_since_frame += 1
        frames = []
        # An empty packet would end the stream.
        if data:
            packet = av.Packet(len(data))
            packet.update(data)
            packet.pts = index
            frames = self._receive_frames(packet)
        self._expire_packets(index - 2 * MAX_REORDER_DEPTH)
        return frames

    def flush(self) -> list[tuple[av.VideoFrame, Context]]:
        """End the stream, and return the frames that the codec was holding back."""
        frames = self._receive_frames(None)
        self._expire_packets(next(self._packet_indices))
        return frames

    def _select_codec(self, data: bytes, encoding: str) -> av.VideoCodecContext:
        """Return the codec context for a packet, which is a new one if the stream's codec has changed."""
        name = declared_name = find_decoder_name(encoding)
        if name is None:
            raise VideoError(
                f"The video encoding is {encoding[:40]!r}.", hint="Publish H.264, H.265, VP9 or AV1."
            )
        # foxglove_compressed_video_transport declares `h264` whichever encoder it uses.
        if name == "h264" and _HEVC_PARAMETER_SET in data[:32]:
            name = "hevc"
        if (
            self._codec is None
            or declared_name != self._declared_name
            or (name != declared_name and name != self._codec.name)
        ):
            codec = av.CodecContext.create(name, "r")
            assert isinstance(codec, av.VideoCodecContext)
            codec.options = {"max_pixels": str(MAX_PIXELS)}
            if name == "libdav1d":
                # Its frame threads would each delay the output by one frame.
                codec.options["max_frame_delay"] = "1"
            self._codec, self._declared_name = codec, declared_name
        return self._codec

    def _receive_frames(self, packet: "av.Packet[Any] | None") -> list[tuple[av.VideoFrame, Context]]:
        """Send `packet` to the codec, and return its output. A rejected packet stays pending, and expires."""
        frames = []
        with suppress(av.FFmpegError):
            for frame in self._codec.decode(packet) if self._codec else ():
                if frame.pts in self._pending_contexts:
                    frames.append((frame, self._pending_contexts.pop(frame.pts)))
                    self._packets_since_frame = 0
                    if self._first_frame_index is None:
                        self._first_frame_index = frame.pts
        return frames

    def _expire_packets(self, stop_index: int) -> None:
        """Discard the pending packets before `stop_index`, and report those that follow the first frame."""
        for index in list(itertools.takewhile(lambda index: index < stop_index, self._pending_contexts)):
            context = self._pending_contexts.pop(index)
            if self._first_frame_index is not None and index > self._first_frame_index:
                self._on_frame_lost(context)


def _has_picture(data: bytes, codec_name: str) -> bool:
    """Return False for a packet of only parameter sets, which some encoders send before a key frame."""
    if codec_name not in ("h264", "hevc"):
        return True
    # The NAL unit types of slices are 1 to 5 in H.264, and below 32 in H.265.
    headers = (match[1][0] for match in re.finditer(rb"\x00\x00\x01(.)", data, re.DOTALL))
    are_slices = (1 <= header & 0x1F <= 5 if codec_name == "h264" else header < 64 for header in headers)
    return next(are_slices, True) or any(are_slices)
