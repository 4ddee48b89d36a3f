"""The topics and the `label` service of one camera."""

import logging
import time
from collections.abc import Iterable

from cefhri_msgs import msg, srv
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from rclpy.task import Future
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from cefhri.config.cell import CameraConfig, CellConfig
from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.recognition.camera_pipeline import CameraPipeline, QueuedFrame
from cefhri.recognition.mqtt_publisher import MqttPredictionPublisher
from cefhri.recognition.recorder import ClipRecorder
from cefhri.recognition.scene_monitor import SceneMonitor
from cefhri.recognition.stream_monitor import list_driver_warnings
from cefhri_ros.recognition.detection_subscriber import DetectionSubscriber
from cefhri_ros.transport.camera_subscription import CameraSubscription, get_header
from cefhri_ros.transport.diagnostics import Health
from cefhri_ros.transport.endpoints import Endpoints, PublisherSpec, PublisherSpecs
from cefhri_ros.transport.messages import (
    create_action_message,
    create_image_message,
    create_people_message,
    create_segment_message,
    stamp_to_seconds,
)
from cefhri_ros.transport.network import get_camera_hint
from edge_models.errors import CefhriError
from edge_models.inference.scene_recognizer import WHOLE_FRAME_TRACK_ID
from edge_models.inference.segments import Segment
from edge_models.inference.stream import Prediction
from edge_models.schema import Array, Manifest
from edge_models.tracking.detection import DetectionSource
from edge_models.video.camera_messages import CameraFrame, get_timestamp_s
from edge_models.video.overlay import PersonAnnotation, draw_caption, draw_people, draw_zone_map

# How long diagnostics report a frame that failed. Further errors within this time are not logged.
FRAME_ERROR_DURATION_S = 3.0
# How often the ROS graph is searched for a simulator or a player.
PLAYBACK_CHECK_PERIOD_S = 0.5

_PUBLISHER_SPECS = {
    "action": PublisherSpec(msg.Action, depth=1),
    "people": PublisherSpec(msg.People, depth=1),
    "segments": PublisherSpec(msg.Segment, depth=10),
}

log = logging.getLogger(__name__)


def get_publisher_specs(cameras: Iterable[CameraConfig]) -> PublisherSpecs:
    """Return the topics that the interfaces of `cameras` publish through their `Endpoints`."""
    return {
        camera.qualify_name(topic): spec for camera in cameras for topic, spec in _PUBLISHER_SPECS.items()
    }


class _MonitoredPipeline(CameraPipeline[Header]):
    """A pipeline that adds the scene of each prediction to its `scene_monitor`."""

    def __init__(
        self,
        manifest: Manifest,
        recorder: ClipRecorder,
        listener: "CameraInterface",
        cell_config: CellConfig,
        camera: CameraConfig,
        detection_source: DetectionSource | None,
    ) -> None:
        super().__init__(manifest, recorder, listener, cell_config, camera, detection_source)
        self.scene_monitor = SceneMonitor(self.tracking_options)
        self._sample_period_s = 1 / manifest.preprocessing.sample_rate_hz

    def publish_prediction(self, queued_frame: QueuedFrame[Header], prediction: Prediction) -> None:
        """Add the frame's scene to `scene_monitor`, and publish `prediction`."""
        duration_s = queued_frame.step_count * self._sample_period_s
        self.scene_monitor.add_scene(queued_frame.frame.scene, duration_s)
        super().publish_prediction(queued_frame, prediction)


class CameraInterface:
    """Submits one camera's image messages to its pipeline, and publishes the results.

    It is the pipeline's `PredictionListener`, so `on_prediction` and `on_segment` run on the inference
    thread. Everything else runs on the executor's thread.
    """

    def __init__(
        self,
        node: Node,
        camera: CameraConfig,
        cell_config: CellConfig,
        *,
        manifest: Manifest,
        recorder: ClipRecorder,
        endpoints: Endpoints,
        mqtt_publisher: MqttPredictionPublisher | None,
    ) -> None:
        self.camera = camera
        self.recorder = recorder
        self._detection_subscriber: DetectionSubscriber | None = None
        if topic := cell_config.get_detections_topic(camera):
            self._detection_subscriber = DetectionSubscriber(node, topic, cell_config.get_region(camera))
        detection_source = self._detection_subscriber.source if self._detection_subscriber else None
        self.pipeline = _MonitoredPipeline(manifest, recorder, self, cell_config, camera, detection_source)
        self._node = node
        self._ros_network = cell_config.ros_network
        self._endpoints = endpoints
        self._mqtt_publisher = mqtt_publisher
        self._image_subscription: CameraSubscription | None = None
        self._playback_check_time_s = float("-inf")
        self._frame_error_message = ""
        self._frame_error_time_s = float("-inf")
        self._reported_drop_count = 0
        self._last_prediction_time_s = float("-inf")
        self._annotated_publisher = node.create_publisher(Image, camera.qualify_name("image_annotated"), 1)
        # The service has its own callback group, so that images are still received while a clip is saved.
        self._label_service = node.create_service(
            srv.Label,
            camera.qualify_name("label"),
            self._on_label_request,
            callback_group=ReentrantCallbackGroup(),
        )

    @property
    def is_predicting(self) -> bool:
        """Whether the last prediction is more recent than the pipeline's `max_gap_s`."""
        return time.monotonic() - self._last_prediction_time_s < self.pipeline.max_gap_s

    @property
    def _has_recent_frame_error(self) -> bool:
        return time.monotonic() - self._frame_error_time_s < FRAME_ERROR_DURATION_S

    def subscribe(self) -> str:
        """Subscribe to the camera's images and detections, and return the image topic's qualified name."""
        if self._detection_subscriber:
            self._detection_subscriber.subscribe()
        self._image_subscription = CameraSubscription(
            self._node, self.camera.topic, self._on_frame, self._on_frame_error
        )
        return self._image_subscription.topic_name

    def unsubscribe(self) -> None:
        """Unsubscribe from the camera's images and detections, if subscribed."""
        if self._detection_subscriber:
            self._detection_subscriber.unsubscribe()
        if self._image_subscription:
            self._image_subscription.close()
        self._image_subscription = None

    def close(self) -> None:
        """Store the pending clips, and destroy the `label` service and the `image_annotated` publisher."""
        self.recorder.close()
        self._node.destroy_service(self._label_service)
        self._node.destroy_publisher(self._annotated_publisher)

    def on_prediction(self, prediction: Prediction, header: Header, rgb: Array, /) -> None:
        """Publish `prediction`, and draw it on the frame `rgb` if `image_annotated` has a subscriber."""
        self._last_prediction_time_s = time.monotonic()
        self._endpoints.publish(self.camera.qualify_name("action"), create_action_message(prediction, header))
        self._endpoints.publish(self.camera.qualify_name("people"), create_people_message(prediction, header))
        if self._mqtt_publisher:
            time_s = time.time() if self.pipeline.timestamp_monitor.fault else stamp_to_seconds(header.stamp)
            self._mqtt_publisher.publish_prediction(self.camera.name, prediction, time_s)
        if self._annotated_publisher.get_subscription_count():
            annotated_rgb = self._annotate_frame(rgb, prediction)
            self._annotated_publisher.publish(create_image_message(annotated_rgb, header))

    def on_segment(self, segment: Segment, /) -> None:
        """Publish the start or the end of `segment`."""
        self._endpoints.publish(self.camera.qualify_name("segments"), create_segment_message(segment))
        if self._mqtt_publisher:
            self._mqtt_publisher.publish_segment(self.camera.name, segment)

    def poll_health(self) -> Health:
        """Return the camera's health. Dropped frames count only if they were dropped since the last call."""
        drop_count = self.pipeline.dropped_frame_count
        has_new_drops = drop_count > self._reported_drop_count
        self._reported_drop_count = drop_count
        if self._image_subscription is None:
            return Health(DiagnosticStatus.WARN, "Not active.")
        if self.pipeline.is_stale:
            return self._explain_silence(self._image_subscription)
        if self._has_recent_frame_error:
            return Health(DiagnosticStatus.ERROR, self._frame_error_message)
        if detection_fault := self._find_detection_fault():
            return detection_fault
        warnings = [
            *list_driver_warnings(self.pipeline.timestamp_monitor.fault, self._image_subscription.bit_depth),
            *self.pipeline.stream_monitor.list_warnings(),
            "The model is slower than the sample rate. Frames are dropped." if has_new_drops else None,
            self.pipeline.scene_monitor.get_warning(),
        ]
        if message := " ".join(filter(None, warnings)):
            return Health(DiagnosticStatus.WARN, message)
        return Health(DiagnosticStatus.OK, "Recognising.")

    def _explain_silence(self, subscription: CameraSubscription) -> Health:
        """Return why no frame has reached the pipeline recently."""
        if error := subscription.find_missing_package():
            return Health(DiagnosticStatus.ERROR, str(error))
        if subscription.message_age_s < 2 * self.pipeline.max_gap_s:
            if error := subscription.find_missing_key_frame():
                return Health(DiagnosticStatus.WARN, str(error))
            if self._has_recent_frame_error:
                return Health(DiagnosticStatus.ERROR, self._frame_error_message)
        hint = get_camera_hint(self._ros_network)
        return Health(
            DiagnosticStatus.STALE, f"No images on {subscription.topic_name}. Check the camera.{hint}"
        )

    def _find_detection_fault(self) -> Health | None:
        """Return why the camera has no usable detections, or None if it has them or needs none."""
        if self.pipeline.framing == "frame":
            return None
        is_scene_known = self.pipeline.scene_monitor.is_scene_known
        if self._detection_subscriber:
            return self._detection_subscriber.find_fault(is_scene_known=is_scene_known)
        if is_scene_known:
            return None
        message = "The person detector has no recent result, so decisions are `unknown`. Check the CPU load."
        return Health(DiagnosticStatus.WARN, message)

    def _annotate_frame(self, rgb: Array, prediction: Prediction) -> Array:
        """Return a copy of the region `rgb` with the caption, the zones, the masks and the people."""
        annotated_rgb = draw_caption(rgb, f"{prediction.label} {prediction.score:.0%}")
        zone_map = self.pipeline.tracking_options.zone_map
        if self.pipeline.framing == "frame":
            # Zones select people, so only masks apply to a whole frame.
            zone_map = zone_map._replace(zones=())
        draw_zone_map(annotated_rgb, zone_map, self.pipeline.region)
        annotations = [
            PersonAnnotation(person.track_id, person.box, person.prediction.label, person.prediction.score)
            for person in prediction.people
            if person.track_id != WHOLE_FRAME_TRACK_ID
        ]
        draw_people(annotated_rgb, annotations, self.pipeline.region)
        return annotated_rgb

    def _on_frame(self, frame: CameraFrame) -> None:
        """Submit `frame` to the pipeline, which converts it only if it is sampled. Record any failure."""
        subscription, monitor = self._image_subscription, self.pipeline.timestamp_monitor
        assert subscription is not None
        if time.monotonic() - self._playback_check_time_s > PLAYBACK_CHECK_PERIOD_S:
            self._playback_check_time_s = time.monotonic()
            monitor.is_playback = subscription.detect_playback() or self._detect_lock_step(subscription)
        if self._detection_subscriber:
            self._detection_subscriber.source.uses_timestamps = monitor.fault is None
        try:
            self.pipeline.submit_frame(
                get_timestamp_s(frame.message),
                lambda: (frame.read(), get_header(frame.message)),
                subscription.get_arrival_time_s(),
            )
        except CefhriError as error:
            self._on_frame_error(error)
        except Exception as error:  # The detector's inference library may raise any type.
            if not self._has_recent_frame_error:
                log.exception("Frames are being dropped, because detection or preprocessing failed.")
            self._record_frame_error(f"Detection or preprocessing failed. {type(error).__name__}: {error}")

    def _detect_lock_step(self, subscription: CameraSubscription) -> bool:
        """Return whether the camera's own node subscribes to `action`, and waits for each prediction."""
        if not self.pipeline.lock_step_detector.is_lock_step:
            return False
        action_topic = self._node.resolve_topic_name(self.camera.qualify_name("action"))
        return any(
            (subscriber.node_namespace, subscriber.node_name)
            == (publisher.node_namespace, publisher.node_name)
            for subscriber in self._node.get_subscriptions_info_by_topic(action_topic)
            for publisher in subscription.list_publishers()
        )

    def _on_frame_error(self, error: CefhriError) -> None:
        """Record why a frame was dropped, and log it unless an earlier error is still reported."""
        if not self._has_recent_frame_error:
            log.warning("Frames are being dropped. %s", error)
        self._record_frame_error(str(error))

    def _record_frame_error(self, message: str) -> None:
        """Report `message` in the diagnostics for the next `FRAME_ERROR_DURATION_S`."""
        self._frame_error_message = message
        self._frame_error_time_s = time.monotonic()

    async def _on_label_request(
        self, request: srv.Label.Request, response: srv.Label.Response
    ) -> srv.Label.Response:
        """Save the requested span as a labelled clip, and respond once it is stored."""
        span_s = (stamp_to_seconds(request.start), stamp_to_seconds(request.end))
        try:
            # A request whose `start` and `end` are both zero selects the span by `duration_s`.
            clip_id_future = self.pipeline.save_labelled_clip(
                request.label, span_s if any(span_s) else None, request.duration_s
            )
            # The executor can await only an rclpy future, and wakes up only for one that has a callback.
            ros_future = Future(executor=self._node.executor)
            ros_future.add_done_callback(lambda _: None)
            clip_id_future.add_done_callback(ros_future.set_result)
            await ros_future
            response.message = f"Saved clip {clip_id_future.result()}."
            response.success = True
        except EXPECTED_ERRORS as error:
            response.message = format_error(error)
            response.success = False
        return response
