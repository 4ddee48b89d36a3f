"""The doctor node: it subscribes to each camera as the recognizer does, and prints its observations."""

import time
from argparse import Namespace

from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import ReliabilityPolicy

from cefhri.config.settings import Config
from cefhri.doctor.camera import CameraObservation
from cefhri.errors import describe_error
from cefhri.recognition.stream_monitor import BLACK_IMAGE_WARNING, is_black_image, list_driver_warnings
from cefhri_ros.transport.camera_subscription import KEY_FRAME_TIMEOUT_S, CameraSubscription
from cefhri_ros.transport.network import get_camera_hint
from cefhri_ros.transport.publisher_scope import detect_publisher_scope
from edge_models.errors import VideoError
from edge_models.video.camera_messages import CAMERA_TYPES, CameraFrame, get_encoding, get_timestamp_s
from edge_models.video.timestamp_faults import FrameTimes, TimestampMonitor

FIRST_FRAME_TIMEOUT_S = 5.0
MEASUREMENT_DURATION_S = 3.0
SPIN_TIMEOUT_S = 0.05


class CameraObserver:
    """Records the frames on one camera's topic, for `MEASUREMENT_DURATION_S` after the first."""

    def __init__(self, node: Node, topic: str) -> None:
        self._start_s = time.monotonic()
        self._node = node
        self._arrival_times_s: list[float] = []
        self._last_frame: CameraFrame | None = None
        self._packet_errors: list[VideoError] = []
        self._timestamp_monitor = TimestampMonitor(is_live=True)
        self._subscription = CameraSubscription(node, topic, self._on_frame, self._packet_errors.append)

    @property
    def deadline_s(self) -> float:
        """When the measurement ends or the wait for a first frame times out, by the monotonic clock."""
        if self._arrival_times_s:
            return self._arrival_times_s[0] + MEASUREMENT_DURATION_S
        needs_key_frame = self._subscription.find_missing_key_frame() is not None
        return self._start_s + (KEY_FRAME_TIMEOUT_S if needs_key_frame else FIRST_FRAME_TIMEOUT_S)

    def create_observation(self, ros_network: str) -> CameraObservation:
        """Describe the topic's publishers, and the frames that have arrived."""
        topic_name = self._subscription.topic_name
        publishers = self._subscription.list_publishers()
        local_gid = self._get_subscription_gid()
        domain_id = self._node.context.get_domain_id()
        observation = CameraObservation(
            topic=topic_name,
            publisher_scopes=[
                detect_publisher_scope(bytes(publisher.endpoint_gid), local_gid, domain_id)
                for publisher in publishers
            ],
            is_reliable=all(
                publisher.qos_profile.reliability == ReliabilityPolicy.RELIABLE for publisher in publishers
            ),
            other_image_topics=self._list_image_topics(),
            network_hint=get_camera_hint(ros_network),
            frame_count=len(self._arrival_times_s),
        )
        try:
            self._describe_frames(observation)
        except VideoError as error:
            observation.error_message, observation.error_hint = describe_error(error)
        return observation

    def _describe_frames(self, observation: CameraObservation) -> None:
        """Fill in the fields about the frames, or raise `VideoError` if the last one cannot be decoded."""
        subscription, frame = self._subscription, self._last_frame
        if frame is None:
            errors = [subscription.find_missing_package(), subscription.find_missing_key_frame()]
            if error := next(filter(None, errors + self._packet_errors), None):
                raise error
            return
        observation.frame_bytes = len(frame.message.data)
        observation.rate_hz = self._compute_frame_rate_hz()
        rgb = frame.read()
        observation.image_format = f"{rgb.shape[1]}x{rgb.shape[0]} {get_encoding(frame.message)}"
        self._timestamp_monitor.finish_short_stream()
        observation.warnings = list_driver_warnings(self._timestamp_monitor.fault, subscription.bit_depth)
        if is_black_image(rgb):
            observation.warnings.append(BLACK_IMAGE_WARNING)

    def _on_frame(self, frame: CameraFrame) -> None:
        """Record the arrival of `frame`. The first one starts the measurement."""
        self._last_frame = frame
        self._arrival_times_s.append(time.monotonic())
        self._timestamp_monitor.is_playback = self._subscription.detect_playback()
        self._timestamp_monitor.add_frame(
            FrameTimes(get_timestamp_s(frame.message), self._subscription.get_arrival_time_s())
        )

    def _get_subscription_gid(self) -> bytes:
        """Return the GID of this node's subscription to the topic."""
        subscriptions = self._node.get_subscriptions_info_by_topic(self._subscription.topic_name)
        return next(
            bytes(subscription.endpoint_gid)
            for subscription in subscriptions
            if subscription.node_name == self._node.get_name()
        )

    def _list_image_topics(self) -> list[str]:
        """Return all image topics that have a publisher."""
        return [
            topic_name
            for topic_name, type_names in self._node.get_topic_names_and_types()
            if set(type_names).intersection(CAMERA_TYPES) and self._node.count_publishers(topic_name)
        ]

    def _compute_frame_rate_hz(self) -> float:
        """Return the rate of the frames that arrived within `MEASUREMENT_DURATION_S` after the first."""
        start_s = self._arrival_times_s[0]
        frame_count = sum(0 < time_s - start_s <= MEASUREMENT_DURATION_S for time_s in self._arrival_times_s)
        return frame_count / MEASUREMENT_DURATION_S


def run_node(config: Config, arguments: Namespace) -> None:
    """Observe all cameras at once, then print one `CameraObservation` for each, as a line of JSON."""
    node = Node("doctor")
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    observers = [CameraObserver(node, camera.topic) for camera in config.cell.effective_cameras]
    while time.monotonic() < max(observer.deadline_s for observer in observers):
        executor.spin_once(timeout_sec=SPIN_TIMEOUT_S)
    for observer in observers:
        print(observer.create_observation(config.cell.ros_network).model_dump_json(), flush=True)
