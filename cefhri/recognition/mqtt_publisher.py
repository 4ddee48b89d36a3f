"""Publishing a cell's predictions as JSON over MQTT, for a PLC or an MES."""

import itertools
import json
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict

from cefhri.config.settings import Config
from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.federation.credentials import ClientCredentials
from cefhri.recognition.recognizer import TrackedPerson
from edge_models.inference.segments import Segment
from edge_models.inference.stream import Prediction
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.protocol.topics import format_output_topic
from fl_coordinator.transport.mqtt_connection import MqttConnection

# Older messages are dropped, because a late prediction is worse than none.
MAX_QUEUED_MESSAGES = 256
MAX_DELAY_S = 2
_EVENT_TIMEOUT_S = 0.5
_RETRY_INTERVAL_S = 1.0
_CONNECTION_HINT = (
    "No decision reaches MQTT meanwhile. Start `cefhri coordinator`, or check `broker` in the config."
)


class MqttPredictionPublisher:
    """Publishes predictions, segments and heartbeats from a thread of its own.

    The `publish_*` methods never block, so a slow network cannot delay recognition. No message is retained or
    resent. The class implements `MessageHandler`, and subscribes to nothing.
    """

    topics: tuple[str, ...] = ()

    def __init__(self, config: Config, cell: str) -> None:
        self._config = config
        self._cell = cell
        # Each message with the monotonic time at which it was queued.
        self._queue: deque[tuple[Message, float]] = deque(maxlen=MAX_QUEUED_MESSAGES)
        self._heartbeat_counter = itertools.count(1)
        self._close_event = threading.Event()
        self._connection: MqttConnection | None = None
        self._setup_error_message: str | None = None
        self._thread = threading.Thread(target=self._run_loop, name="mqtt-publisher", daemon=True)
        self._thread.start()

    @property
    def error_message(self) -> str | None:
        """Why nothing is published, such as missing credentials or an unreachable broker, or None."""
        return self._connection.error_message if self._connection else self._setup_error_message

    def publish_prediction(self, camera: str, prediction: Prediction, time_s: float) -> None:
        """Queue `prediction` for the `action` topic of `camera`, which is "" for a cell's unnamed camera."""
        fields = {
            "time_s": time_s,
            "label": prediction.label,
            "score": prediction.score,
            "model_version": prediction.model_version,
            "people": [asdict(TrackedPerson.from_prediction(person)) for person in prediction.people],
        }
        self._enqueue_message(camera, "action", fields)

    def publish_segment(self, camera: str, segment: Segment) -> None:
        """Queue `segment` for the `segment` topic of `camera`."""
        fields = {
            "label": segment.label,
            "start_s": segment.start_s,
            "end_s": segment.end_s,
            "score": segment.score,
            "ended": segment.ended,
        }
        self._enqueue_message(camera, "segment", fields)

    def publish_heartbeat(self, is_recognizing: bool) -> None:
        """Queue a heartbeat. Call it from the recognizer's own loop, so that it stops when that loop does."""
        fields = {
            "online": True,
            "count": next(self._heartbeat_counter),
            "time_s": time.time(),
            "recognising": is_recognizing,
        }
        self._enqueue_message("", "heartbeat", fields)

    def close(self) -> None:
        """Disconnect, and wait for the thread to end."""
        self._close_event.set()
        self._thread.join()

    def handle_connect(self, now_s: float) -> None:
        """Do nothing, since no message is resent after a reconnection."""

    def handle_message(self, message: Message, now_s: float) -> None:
        """Do nothing, since there are no subscriptions."""

    def tick(self, now_s: float) -> None:
        """Send the queued messages, except those that have waited for over `MAX_DELAY_S`."""
        while self._connection and self._queue:
            message, enqueue_time_s = self._queue.popleft()
            if time.monotonic() - enqueue_time_s <= MAX_DELAY_S:
                self._connection.send_message(message)

    def _run_loop(self) -> None:
        """Connect and process events until `close`. Retry after an error, such as not being enrolled yet."""
        last_will = self._create_message("", "heartbeat", {"online": False})
        while not self._close_event.is_set():
            try:
                settings = ClientCredentials(self._config, self._cell).connection_settings
                with MqttConnection(settings, _CONNECTION_HINT, last_will, MAX_DELAY_S) as connection:
                    self._connection = connection
                    while not self._close_event.is_set():
                        connection.process_events(self, timeout_s=_EVENT_TIMEOUT_S)
            except EXPECTED_ERRORS as error:
                self._setup_error_message = format_error(error)
                self._close_event.wait(_RETRY_INTERVAL_S)

    def _enqueue_message(self, camera: str, kind: str, fields: Mapping[str, object]) -> None:
        """Queue a message and wake the thread. Before a connection is set up, the message is dropped."""
        if self._connection:
            self._queue.append((self._create_message(camera, kind, fields), time.monotonic()))
            self._connection.request_tick()

    def _create_message(self, camera: str, kind: str, fields: Mapping[str, object]) -> Message:
        """Create the JSON message for the topic `out/<cell>/[<camera>/]<kind>`."""
        topic = format_output_topic(self._cell, f"{camera}/{kind}" if camera else kind)
        return Message(topic, json.dumps({"cell": self._cell, **fields}).encode())
