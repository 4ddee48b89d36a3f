"""A subscription to a camera's topic, which may have images or video packets."""

import functools
import importlib
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rclpy.node import Node
from std_msgs.msg import Header

from cefhri_ros.transport.adaptive_subscription import AdaptiveSubscription
from edge_models.errors import VideoError
from edge_models.video.bit_depth import BitDepthEstimator
from edge_models.video.camera_messages import (
    CAMERA_TYPES,
    RAW_IMAGE_TYPE,
    CameraDecoder,
    CameraFrame,
    get_stamp,
)

RAW_QUEUE_DEPTH = 10
# A video packet that the queue drops damages the frames up to the next key frame, and packets are small.
COMPRESSED_QUEUE_DEPTH = 60
# How long to wait for a first frame while packets arrive. x264's default is a key frame in 250 frames.
KEY_FRAME_TIMEOUT_S = 12.0
# The node name of `ros2 bag play`.
_PLAYER_NODE_NAME = "rosbag2_player"


@functools.cache
def import_camera_types() -> dict[str, type]:
    """Return the message class of each of `CAMERA_TYPES` whose package is installed."""
    message_types = {}
    for type_name in CAMERA_TYPES:
        package_name, _, class_name = type_name.split("/")
        with suppress(ImportError, AttributeError):
            message_types[type_name] = getattr(importlib.import_module(f"{package_name}.msg"), class_name)
    return message_types


def get_header(message: Any) -> Header:
    """Return the header of a camera's message, or an equivalent if it has none."""
    if hasattr(message, "header"):
        return message.header
    return Header(stamp=get_stamp(message), frame_id=message.frame_id)


class CameraSubscription:
    """Receives every message of a camera's topic, and passes on its frames.

    Attributes:
        topic_name: The fully qualified topic name, after remapping.
        last_message: The latest message, or None before the first.
    """

    def __init__(
        self,
        node: Node,
        topic: str,
        on_frame: Callable[[CameraFrame], None],
        on_error: Callable[[VideoError], None],
        bit_depth_estimator: BitDepthEstimator | None = None,
    ) -> None:
        """`on_error` receives the cause of each video packet that gives no frame."""
        self.last_message: Any = None
        self._last_arrival_s = -math.inf
        self._node = node
        self._on_frame = on_frame
        self._on_error = on_error
        self._decoder = CameraDecoder(lambda _, error: on_error(error), bit_depth_estimator)
        depths = dict.fromkeys(CAMERA_TYPES, COMPRESSED_QUEUE_DEPTH) | {RAW_IMAGE_TYPE: RAW_QUEUE_DEPTH}
        self._subscription = AdaptiveSubscription(
            node, topic, import_camera_types(), self._on_message, depth=depths
        )
        self.topic_name = self._subscription.topic_name

    @property
    def bit_depth(self) -> int | None:
        """The significant bits of the latest 16-bit image, or None if there was none."""
        return self._decoder.bit_depth_estimator.bit_depth

    @property
    def message_age_s(self) -> float:
        """The time since the last message arrived, which is infinite before the first."""
        return time.monotonic() - self._last_arrival_s

    def close(self) -> None:
        """Unsubscribe."""
        self._subscription.close()

    def list_publishers(self) -> list[Any]:
        """Return the `TopicEndpointInfo` of each publisher of a camera type, installed or not."""
        publishers = self._node.get_publishers_info_by_topic(self.topic_name)
        return [publisher for publisher in publishers if publisher.topic_type in CAMERA_TYPES]

    def get_arrival_time_s(self) -> float:
        """Return the node's current time, which under `use_sim_time` is simulated once `/clock` has one."""
        return float(self._node.get_clock().now().nanoseconds / 1e9) or time.time()

    def detect_playback(self) -> bool:
        """Return whether a simulator or a player sets the camera's pace, and the node's clock ignores it."""
        if self._node.get_parameter("use_sim_time").value:
            return False
        return bool(self._node.count_publishers("/clock")) or any(
            publisher.node_name.startswith(_PLAYER_NODE_NAME) for publisher in self.list_publishers()
        )

    def find_missing_package(self) -> VideoError | None:
        """Return an error if the topic's message type is not installed, or else None."""
        type_names = {publisher.topic_type for publisher in self.list_publishers()}
        if not type_names or type_names & import_camera_types().keys():
            return None
        type_name = min(type_names)
        package_name = type_name.partition("/")[0]
        return VideoError(
            f"{self.topic_name} has {type_name}, and the ROS package {package_name} is not installed.",
            hint=f"Install ros-$ROS_DISTRO-{package_name.replace('_', '-')}, and restart.",
        )

    def find_missing_key_frame(self) -> VideoError | None:
        """Return an error if the latest messages are video packets that cannot be decoded, or else None."""
        if not self._decoder.needs_key_frame:
            return None
        return VideoError(
            f"The video packets on {self.topic_name} cannot be decoded until a key frame arrives.",
            hint="Make the encoder send one, with its parameter sets, about once a second.",
        )

    def _on_message(self, message: Any) -> None:
        """Decode a video packet now, since later ones depend on it. Pixels are converted on demand."""
        self.last_message, self._last_arrival_s = message, time.monotonic()
        try:
            frames = self._decoder.decode_message(message)
        except VideoError as error:
            self._on_error(error)
            return
        for frame in frames:
            self._on_frame(frame)
