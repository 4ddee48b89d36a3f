"""Decoding the messages of one camera topic, whether images or video packets, without importing ROS."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from edge_models.errors import VideoError
from edge_models.schema import Array
from edge_models.video.bit_depth import BitDepthEstimator
from edge_models.video.image_files import has_image_markers
from edge_models.video.image_messages import decode_image_message
from edge_models.video.video_packets import PacketDecoder, convert_packet_frame, find_decoder_name

if TYPE_CHECKING:
    import av

RAW_IMAGE_TYPE = "sensor_msgs/msg/Image"
FFMPEG_PACKET_TYPE = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
COMPRESSED_VIDEO_TYPE = "foxglove_msgs/msg/CompressedVideo"
CAMERA_TYPES = (RAW_IMAGE_TYPE, "sensor_msgs/msg/CompressedImage", FFMPEG_PACKET_TYPE, COMPRESSED_VIDEO_TYPE)


class CameraFrame(NamedTuple):
    """A frame whose pixels are converted only on demand.

    Attributes:
        message: The message that held it.
        context: What the caller passed with that message.
        read: Returns uint8 RGB [height, width, 3], or raises `VideoError`.
        byte_count: About how much memory it holds.
    """

    message: Any
    context: Any
    read: Callable[[], Array]
    byte_count: int


def get_stamp(message: Any) -> Any:
    """Return the `builtin_interfaces/Time` of a message. Foxglove's has no header."""
    return message.header.stamp if hasattr(message, "header") else message.timestamp


def get_timestamp_s(message: Any) -> float:
    """Return the timestamp of a message in seconds."""
    stamp = get_stamp(message)
    return float(stamp.sec + stamp.nanosec / 1e9)


def get_encoding(message: Any) -> str:
    """Return the field of a message that names its pixel format or its codec."""
    return str(message.encoding if hasattr(message, "encoding") else message.format)


def is_video_packet(message: Any) -> bool:
    """Return whether `message` can depend on earlier messages."""
    if hasattr(message, "step"):
        return False
    is_compressed_image = hasattr(message, "header") and hasattr(message, "format")
    return not is_compressed_image or find_decoder_name(message.format) not in (None, "mjpeg")


def is_message_intact(message: Any) -> bool:
    """Return whether an image's size or markers show no damage. A video packet is judged by its decoder."""
    if hasattr(message, "step"):
        return bool(0 < message.height * message.step == len(message.data))
    return is_video_packet(message) or has_image_markers(message.data)


class CameraDecoder:
    """Turns the messages of one topic, of any of `CAMERA_TYPES`, into frames. It must receive them all.

    Attributes:
        bit_depth_estimator: Scales the topic's 16-bit images.
    """

    def __init__(
        self,
        on_frame_lost: Callable[[Any, VideoError], None] = lambda context, error: None,
        bit_depth_estimator: BitDepthEstimator | None = None,
    ) -> None:
        """`on_frame_lost` receives the context of each video packet that gives no frame, and the cause."""
        self.bit_depth_estimator = bit_depth_estimator or BitDepthEstimator()
        error = VideoError("A video packet is damaged, or depends on one that is lost.")
        self._packet_decoder = PacketDecoder[tuple[Any, Any]](lambda packet: on_frame_lost(packet[1], error))
        self._is_video = False

    @property
    def needs_key_frame(self) -> bool:
        """Whether the latest messages are video packets that cannot be decoded without a key frame."""
        return self._is_video and self._packet_decoder.needs_key_frame

    def decode_message(self, message: Any, context: Any = None) -> list[CameraFrame]:
        """Return the frames that `message` completes: one for an image, and any number for a video packet.

        Raises:
            VideoError: The packet's codec is unsupported.
        """
        self._is_video = is_video_packet(message)
        if not self._is_video:
            read = functools.partial(decode_image_message, message, self.bit_depth_estimator)
            return [CameraFrame(message, context, read, len(message.data))]
        frames = self._packet_decoder.decode_packet(
            bytes(message.data), get_encoding(message), (message, context)
        )
        return [_create_video_frame(frame, *packet) for frame, packet in frames]

    def flush(self) -> list[CameraFrame]:
        """End the stream, and return the frames that a video codec was holding back."""
        return [_create_video_frame(frame, *packet) for frame, packet in self._packet_decoder.flush()]


def _create_video_frame(frame: "av.VideoFrame", message: Any, context: Any) -> CameraFrame:
    """Wrap a `frame` that was decoded from the packet in `message`."""
    read = functools.partial(convert_packet_frame, frame, get_encoding(message))
    return CameraFrame(message, context, read, sum(plane.buffer_size for plane in frame.planes))
