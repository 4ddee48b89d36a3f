"""A camera's `detections_topic`: its subscription, its messages and its health."""

from typing import Any

from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.node import Node

from cefhri.recognition.external_detections import (
    PERSON_CLASS_IDS,
    ExternalDetection,
    ExternalDetectionSource,
)
from cefhri_ros.transport.adaptive_subscription import AdaptiveSubscription
from cefhri_ros.transport.diagnostics import Health
from cefhri_ros.transport.messages import stamp_to_seconds
from edge_models.errors import ConfigError
from edge_models.roi import Region
from edge_models.video.scene_analysis import MAX_DETECTION_AGE_S


def import_detection_types() -> dict[str, type]:
    """Return the accepted message class by its ROS type name. Only `detections_topic` needs vision_msgs.

    Raises:
        ConfigError: vision_msgs is not installed.
    """
    try:
        from vision_msgs.msg import Detection2DArray
    except ImportError as error:
        raise ConfigError(
            f"`detections_topic` needs the ROS package vision_msgs, which cannot be imported ({error}).",
            hint="Install ros-$ROS_DISTRO-vision-msgs, or remove `detections_topic`.",
        ) from error
    return {"vision_msgs/msg/Detection2DArray": Detection2DArray}


class DetectionSubscriber:
    """Passes the messages of a `vision_msgs/Detection2DArray` topic to `source`, on the executor's thread."""

    def __init__(self, node: Node, topic: str, region: Region) -> None:
        """`region` is the camera's region of interest. No message is received before `subscribe`."""
        self.source = ExternalDetectionSource(region)
        self._node = node
        self._topic = topic
        self._subscription: AdaptiveSubscription | None = None

    def subscribe(self) -> None:
        """Subscribe to the topic, with the reliability of its publishers."""
        self._subscription = AdaptiveSubscription(
            self._node, self._topic, import_detection_types(), self._on_detections, depth=10
        )

    def unsubscribe(self) -> None:
        """Unsubscribe from the topic, if subscribed."""
        if self._subscription:
            self._subscription.close()
        self._subscription = None

    def find_fault(self, *, is_scene_known: bool) -> Health | None:
        """Return why the topic gives no usable detections, or None if it does."""
        topic_name = self._node.resolve_topic_name(self._topic)
        if not is_scene_known and self.source.message_age_s > MAX_DETECTION_AGE_S:
            return Health(
                DiagnosticStatus.ERROR,
                f"No detections on {topic_name}, so decisions are `unknown`. "
                "Check the detector, which must also publish when it finds nothing.",
            )
        if not is_scene_known:
            return Health(
                DiagnosticStatus.WARN,
                f"No detections on {topic_name} match a recent frame, so decisions are `unknown`. "
                "Check the detector's latency, and that it copies each image's stamp.",
            )
        # A class without a name may be a person under another numbering.
        unnamed_ids = sorted(name for name in self.source.ignored_class_ids if not name or name.isdecimal())
        if unnamed_ids and not self.source.has_received_person:
            return Health(
                DiagnosticStatus.WARN,
                f"{topic_name} has had the class ids {unnamed_ids} and no person. "
                f"A person's `class_id` must be one of {list(PERSON_CLASS_IDS)}.",
            )
        return None

    def _on_detections(self, message: Any) -> None:
        """Add a `Detection2DArray` to `source`."""
        self.source.add_message(
            stamp_to_seconds(message.header.stamp), map(_convert_detection, message.detections)
        )


def _convert_detection(detection: Any) -> ExternalDetection:
    """Convert a `Detection2D`. Its class is that of its top-scoring hypothesis, or empty without any."""
    hypotheses = [result.hypothesis for result in detection.results]
    class_id = max(hypotheses, key=lambda hypothesis: hypothesis.score).class_id if hypotheses else ""
    box, center = detection.bbox, detection.bbox.center
    return ExternalDetection(
        class_id, center.position.x, center.position.y, box.size_x, box.size_y, center.theta
    )
