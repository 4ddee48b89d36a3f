"""The resources that a recognizer node holds between its configure and cleanup transitions."""

import logging

from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.node import Node

from cefhri.config.cell import CellConfig
from cefhri.config.settings import Config
from cefhri.recognition.inference_worker import InferenceWorker
from cefhri.recognition.mqtt_publisher import MqttPredictionPublisher
from cefhri.recognition.recorder import ClipRecorder
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.retention import ExpiryWorker
from cefhri_ros.recognition.camera_interface import CameraInterface, get_publisher_specs
from cefhri_ros.recognition.detection_subscriber import import_detection_types
from cefhri_ros.recognition.record_service import RecordService
from cefhri_ros.transport.diagnostics import Health, create_status_message
from cefhri_ros.transport.relay import create_endpoints
from edge_models.errors import ConfigError

log = logging.getLogger(__name__)


class RecognitionSession:
    """The inference worker, one `CameraInterface` for each camera, and the `record` service.

    The constructor loads the model. No image is received until `subscribe` is called.
    """

    def __init__(self, node: Node, config: Config, cell: str) -> None:
        cell_config = config.cell
        _reject_image_remapping(node, cell_config)
        if any(map(cell_config.get_detections_topic, cell_config.effective_cameras)):
            import_detection_types()  # Raises without vision_msgs, before any resource is created.
        self._cell = cell
        # Recognition must continue without a usable database.
        self._clip_store = open_clip_store(config, cell, is_lazy=True)
        model_store = open_model_store(config, cell)
        manifest = model_store.base_model.manifest
        self._mqtt_publisher = MqttPredictionPublisher(config, cell) if cell_config.mqtt_decisions else None
        self._endpoints = create_endpoints(
            node,
            cell_config.ros_network,
            publisher_specs=get_publisher_specs(cell_config.effective_cameras),
            flag_callbacks={},
        )
        self._interfaces = [
            CameraInterface(
                node,
                camera,
                cell_config,
                manifest=manifest,
                recorder=ClipRecorder(self._clip_store, manifest, is_recording=cell_config.record),
                endpoints=self._endpoints,
                mqtt_publisher=self._mqtt_publisher,
            )
            for camera in cell_config.effective_cameras
        ]
        pipelines = [interface.pipeline for interface in self._interfaces]
        try:
            self._inference_worker = InferenceWorker(model_store, cell_config, pipelines, self._clip_store)
        except Exception:
            self._close_outputs()
            raise
        recorders = [interface.recorder for interface in self._interfaces]
        self._record_service = RecordService(node, recorders, self._clip_store.directory)
        self._expiry_worker = ExpiryWorker(self._clip_store, cell_config)

    @property
    def is_alive(self) -> bool:
        """Whether the inference thread is running."""
        return self._inference_worker.is_alive

    def subscribe(self) -> None:
        """Subscribe to every camera's images."""
        topic_names = [interface.subscribe() for interface in self._interfaces]
        recognizer = self._inference_worker.recognizer
        log.info(
            "Listening to %s with model version %d, in %s on %s.",
            ", ".join(topic_names),
            recognizer.get_model_version(),
            recognizer.engine.precision,
            recognizer.engine.provider,
        )

    def unsubscribe(self) -> None:
        """Unsubscribe from every camera's images."""
        for interface in self._interfaces:
            interface.unsubscribe()

    def close(self) -> None:
        """Stop the threads, and destroy the topics and services."""
        self.unsubscribe()
        self._expiry_worker.close()
        # The worker publishes the ends of the active segments, so it stops before the outputs close.
        self._inference_worker.close()
        self._close_outputs()
        self._record_service.close()

    def run_maintenance(self) -> None:
        """End the current clip of each stale camera, and publish the MQTT heartbeat. Call it periodically."""
        for interface in self._interfaces:
            if interface.pipeline.is_stale:
                interface.recorder.flush_clip()
        if self._mqtt_publisher:
            is_recognizing = all(interface.is_predicting for interface in self._interfaces)
            self._mqtt_publisher.publish_heartbeat(is_recognizing)

    def collect_statuses(self) -> list[DiagnosticStatus]:
        """Return the diagnostics of each camera, of the clip buffer and, if it is enabled, of MQTT."""
        statuses = [self._create_camera_status(camera_index) for camera_index in range(len(self._interfaces))]
        statuses.append(self._create_buffer_status())
        if self._mqtt_publisher:
            statuses.append(create_status_message(self._cell, "mqtt", _get_mqtt_health(self._mqtt_publisher)))
        return statuses

    def _close_outputs(self) -> None:
        """Close the camera interfaces, and the publishers that they share."""
        for interface in self._interfaces:
            interface.close()
        self._endpoints.close()
        if self._mqtt_publisher:
            self._mqtt_publisher.close()

    def _create_camera_status(self, camera_index: int) -> DiagnosticStatus:
        """Create the status `recognizer [<camera>]`, with the model's details and the camera's counts."""
        interface = self._interfaces[camera_index]
        recognizer = self._inference_worker.recognizer
        values = {
            "model_version": recognizer.get_model_version(camera_index),
            "device": recognizer.engine.device,
            "precision": recognizer.engine.precision,
            "decisions": interface.pipeline.prediction_count,
            "still_frames": recognizer.get_skipped_step_count(camera_index),
            "dropped_frames": interface.pipeline.dropped_frame_count,
            "step_ms": round(recognizer.step_ms, 1),
            "framing": interface.pipeline.framing,
            "people": interface.pipeline.scene_monitor.people_count,
            "lost_tracks": interface.pipeline.scene_monitor.lost_track_count,
        }
        component = f"recognizer {interface.camera.name}".strip()
        return create_status_message(self._cell, component, interface.poll_health(), values)

    def _create_buffer_status(self) -> DiagnosticStatus:
        """Create the status `clip buffer`: whether recording works, with the disk usage as its values."""
        recorders = [interface.recorder for interface in self._interfaces]
        # The recorders share one store, and each caches its usage when it saves a clip.
        usage = max(recorders, key=lambda recorder: recorder.last_save_time_s).usage
        values = {
            "cap_bytes": self._clip_store.capacity_bytes,
            "bytes": usage.total_bytes,
            "labelled_bytes": usage.labelled_bytes,
        }
        return create_status_message(self._cell, "clip buffer", self._record_service.get_health(), values)


def _reject_image_remapping(node: Node, cell_config: CellConfig) -> None:
    """Raise ConfigError if `image` is remapped although `cell.cameras` names the topics."""
    remapped_topic = node.resolve_topic_name("image")
    if cell_config.cameras and remapped_topic != node.resolve_topic_name("image", only_expand=True):
        raise ConfigError(
            f"The config names its cameras, so image_topic:={remapped_topic} would be ignored.",
            hint="Give each camera its `image_topic` under `cell.cameras` instead.",
        )


def _get_mqtt_health(mqtt_publisher: MqttPredictionPublisher) -> Health:
    """Return whether predictions reach the MQTT broker."""
    if error_message := mqtt_publisher.error_message:
        return Health(DiagnosticStatus.WARN, error_message)
    return Health(DiagnosticStatus.OK, "Publishing.")
