"""The transport that runs a message handler over MQTT 5, with mutual TLS."""

import logging
import math
import queue
import socket
import ssl
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from paho.mqtt import client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from fl_coordinator.errors import NetworkError
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message, MessageHandler
from fl_coordinator.protocol.limits import CHUNK_BYTES, MAX_MESSAGE_BYTES
from fl_coordinator.transport.sessionless_client import SessionlessClient, is_in_flight
from fl_coordinator.transport.tls import create_tls_context, get_verification_hint

KEEPALIVE_S = 30
TICK_INTERVAL_S = 0.1
# Beyond this many messages a sender waits for its socket, so its memory does not grow with the plant.
MAX_UNSENT_MESSAGES = 256
# Beyond this, incoming messages are dropped. The protocol repeats them.
MAX_UNREAD_BYTES = 200_000_000

_MAX_EVENTS_PER_TICK = 256
_HEARTBEAT_ACK_TIMEOUT_S = 0.5
# The memory that a queued message takes in addition to its topic and payload.
_MESSAGE_OVERHEAD_BYTES = 200
_ACKNOWLEDGED_TOPIC_SUFFIXES = (f"/{topics.STATUS}", f"/{topics.HEARTBEAT}", topics.CALL)

_Event = Message | Literal["connected", "tick"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConnectionSettings:
    """The broker's address, and the files with which both sides authenticate."""

    host: str
    port: int
    plant: str
    credentials_path: Path
    """PEM with a key and its certificate chain. It is read at each connection, so it may be renewed."""
    ca_path: Path | None
    """The root certificate that the broker's must chain to. None selects the system's trust store."""


class MqttConnection:
    """A `Transport` that, as a context manager, connects in the background and reconnects indefinitely.

    paho's network thread only fills a queue, so no work of the handler can delay the keepalives.

    Args:
        settings: The broker and the credentials.
        hint: What the user can do if the broker cannot be reached. It is appended to `error_message`.
        will: A message that the broker publishes when the connection ends, cleanly or not.
        max_delay_s: For messages that are harmful when late. The broker discards one that has waited this
            long, and a connection that stalls for this long accepts no more. None sets no limit.
    """

    chunk_bytes = CHUNK_BYTES

    def __init__(
        self,
        settings: ConnectionSettings,
        hint: str,
        will: Message | None = None,
        max_delay_s: int | None = None,
    ) -> None:
        self._settings = settings
        self._topic_prefix = topics.get_topic_prefix(settings.plant)
        self._default_hint = hint
        self._error: NetworkError | None = None
        self._logged_error_message: str | None = None
        self._was_accepted = False
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._unsent_messages: deque[mqtt.MQTTMessageInfo] = deque()
        # Each counter is written by one thread only, so neither needs a lock.
        self._enqueued_bytes = 0
        self._dequeued_bytes = 0
        self._max_delay_s = max_delay_s
        self._publish_properties = _create_expiry_properties(max_delay_s) if max_delay_s else None
        # The oldest QoS 1 message that may be unacknowledged, and its monotonic send time.
        self._oldest_publication: mqtt.MQTTMessageInfo | None = None
        self._oldest_publication_time_s = 0.0
        self._tls_context = create_tls_context(settings.ca_path)
        self._client = self._create_client(will)

    def __enter__(self) -> "MqttConnection":
        self._client.connect_async(self._settings.host, self._settings.port, KEEPALIVE_S, clean_start=True)
        self._client.loop_start()
        return self

    def __exit__(self, *_: object) -> None:
        self._client.disconnect(ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message"))
        self._client.loop_stop()

    @property
    def is_connected(self) -> bool:
        """Whether the connection to the broker is established."""
        return self._client.is_connected()

    @property
    def error(self) -> NetworkError | None:
        """Why messages are not being delivered, or None while they are."""
        return self._error

    @property
    def error_message(self) -> str | None:
        """The message and the hint of `error`, as one line."""
        error = self._error
        return str(error) if error else None

    def send_message(self, message: Message) -> None:
        """Publish `message`, or drop it while disconnected or stalled. Handlers resend their messages."""
        if not self.is_connected or self._is_stalled(message):
            return
        publication = self._publish_message(message)
        if self._max_delay_s and get_qos(message) and not is_in_flight(self._oldest_publication):
            self._oldest_publication = publication
            self._oldest_publication_time_s = time.monotonic()
        self._unsent_messages.append(publication)
        if len(self._unsent_messages) > MAX_UNSENT_MESSAGES:
            with suppress(RuntimeError, ValueError):
                self._unsent_messages.popleft().wait_for_publish(TICK_INTERVAL_S)

    def request_tick(self) -> None:
        """End the wait of the current or next `process_events` call. Thread-safe."""
        self._events.put("tick")

    def process_events(self, handler: MessageHandler, timeout_s: float = TICK_INTERVAL_S) -> None:
        """Wait up to `timeout_s` for events, pass them to `handler`, and tick it. Call this in a loop."""
        self._log_error_change()
        with suppress(queue.Empty):
            for event_index in range(_MAX_EVENTS_PER_TICK):
                self._dispatch_event(self._events.get(block=event_index == 0, timeout=timeout_s), handler)
        handler.tick(time.monotonic())

    def probe_publish(self, message: Message, timeout_s: float) -> None:
        """Publish `message`, whose QoS must be 1, and wait for the broker to acknowledge it.

        Raises:
            NetworkError: If the connection fails, the broker refuses the message, or `timeout_s` elapses.
        """
        deadline_s = time.monotonic() + timeout_s
        publication = None
        while not (self._error or (publication and not is_in_flight(publication) and not publication.rc)):
            if time.monotonic() > deadline_s:
                self._record_error("does not answer")
            elif self.is_connected and publication is None:
                publication = self._publish_message(message)
            time.sleep(0.02)
        if error := self._error:
            raise error

    def _create_client(self, will: Message | None) -> SessionlessClient:
        """Create the paho client, with TLS and this connection's callbacks."""
        client = SessionlessClient()
        client.tls_set_context(self._tls_context)
        if will:
            client.will_set(self._topic_prefix + will.topic, will.payload)
        client.reconnect_delay_set(min_delay=1, max_delay=5)
        client.on_pre_connect = self._on_pre_connect
        client.on_socket_open = self._on_socket_open
        client.on_connect = self._on_connect
        client.on_connect_fail = self._on_connect_fail
        client.on_disconnect = self._on_disconnect
        client.on_message = self._on_message
        client.on_publish = self._on_publish
        return client

    def _publish_message(self, message: Message) -> mqtt.MQTTMessageInfo:
        """Pass `message` to paho, under the plant's prefix."""
        topic = self._topic_prefix + message.topic
        return self._client.publish(
            topic, message.payload, get_qos(message), properties=self._publish_properties
        )

    def _is_stalled(self, message: Message) -> bool:
        """Return whether an acknowledgement is overdue, so that `message` would wait in a socket's buffer."""
        if not self._max_delay_s or not is_in_flight(self._oldest_publication):
            return False
        delay_s = time.monotonic() - self._oldest_publication_time_s
        if delay_s > self._max_delay_s:
            self._record_error("does not answer")
            return True
        # A receiver counts heartbeats, so a second one must not queue behind one that is late.
        return bool(get_qos(message)) and delay_s > _HEARTBEAT_ACK_TIMEOUT_S

    def _dispatch_event(self, event: _Event, handler: MessageHandler) -> None:
        """Pass a message to `handler`, or subscribe to its topics and notify it after a connection."""
        if isinstance(event, Message):
            self._dequeued_bytes += _estimate_memory_bytes(event)
            handler.handle_message(event, time.monotonic())
        elif event == "connected":
            if handler.topics:
                self._client.subscribe([(self._topic_prefix + topic, 0) for topic in handler.topics])
            handler.handle_connect(time.monotonic())

    def _log_error_change(self) -> None:
        """Log `error_message` once when it changes, and the recovery once when it clears."""
        error_message = self.error_message
        if error_message == self._logged_error_message:
            return
        self._logged_error_message = error_message
        if error_message:
            log.warning("%s", error_message, extra={"event": "broker"})
        else:
            log.info("The broker is back.", extra={"event": "broker"})

    def _record_error(self, problem: str, hint: str | None = None) -> None:
        """Set the error "The MQTT broker at ... `problem`". It replaces another only if it has a `hint`."""
        if hint or not self._error:
            message = f"The MQTT broker at {self._settings.host}:{self._settings.port} {problem}."
            self._error = NetworkError(message, hint=hint or self._default_hint)

    # paho calls the remaining methods on its network thread.

    def _on_pre_connect(self, *_: object) -> None:
        """Discard the last connection's messages, and load the credentials, which may have been renewed."""
        self._client.discard_unacknowledged_messages()
        self._tls_context.load_cert_chain(self._settings.credentials_path)

    def _on_socket_open(self, _client: Any, _userdata: Any, tcp_socket: Any) -> None:
        """Disable Nagle's algorithm, and limit retransmission to `max_delay_s`."""
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._max_delay_s:
            # Otherwise the kernel delivers its send buffer when a pulled cable is plugged in again.
            tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * self._max_delay_s)

    def _on_connect(
        self, _client: Any, _userdata: Any, _flags: Any, reason: ReasonCode, _properties: Any
    ) -> None:
        """Enqueue a connection event, or record that the broker refused the connection."""
        self._was_accepted = not reason.is_failure
        if self._was_accepted:
            self._error = None
            self._events.put("connected")
        else:
            self._record_error(f"refused the connection ({reason})")

    def _on_connect_fail(self, *_: object) -> None:
        """Record why the TCP connection or the TLS handshake failed."""
        # paho calls this inside its `except` block, and does not pass the exception.
        error = sys.exc_info()[1]
        if isinstance(error, ssl.SSLCertVerificationError):
            self._record_error(
                f"is not trusted ({error.verify_message.rstrip('.')})",
                get_verification_hint(error),
            )
        else:
            self._record_error("cannot be reached")

    def _on_disconnect(self, *_: object) -> None:
        """Record that the connection was closed."""
        if self._was_accepted:
            self._record_error("closed the connection")
        else:
            # In TLS 1.3, a client learns only after its handshake that its certificate was refused.
            self._record_error("closed the connection, as for a certificate that it refuses")
        self._was_accepted = False

    def _on_message(self, _client: Any, _userdata: Any, mqtt_message: mqtt.MQTTMessage) -> None:
        """Enqueue a received message, unless it is oversized or retained, or the queue is full."""
        is_queue_full = self._enqueued_bytes - self._dequeued_bytes >= MAX_UNREAD_BYTES
        # The protocol retains no message, so a retained one is a stale copy from another publisher.
        if is_queue_full or len(mqtt_message.payload) > MAX_MESSAGE_BYTES or mqtt_message.retain:
            return
        message = Message(mqtt_message.topic.removeprefix(self._topic_prefix), bytes(mqtt_message.payload))
        self._enqueued_bytes += _estimate_memory_bytes(message)
        self._events.put(message)

    def _on_publish(
        self, _client: Any, _userdata: Any, _message_id: int, reason: ReasonCode, _properties: Any
    ) -> None:
        """Record that the broker refused a message, or clear the error after a successful publish."""
        if reason.is_failure:
            self._record_error(
                f"refused a message under {self._topic_prefix} ({reason})",
                "This key is revoked, or is not in its ACL. See `cefhri status` on the coordinator.",
            )
        elif self.is_connected:
            self._error = None


def get_qos(message: Message) -> int:
    """Return the MQTT quality of service for `message`: 1 for statuses, heartbeats and calls, otherwise 0.

    Handlers recover from lost messages themselves. QoS 1 only makes a refusal by the broker visible.
    """
    return 1 if message.topic.endswith(_ACKNOWLEDGED_TOPIC_SUFFIXES) else 0


def compute_packet_size(plant: str, message: Message) -> int:
    """Return the size in bytes of the PUBLISH packet that carries `message`."""
    # The topic's length takes two bytes, and the length of the empty properties one.
    topic_bytes = len(topics.get_topic_prefix(plant) + message.topic) + 3
    packet_id_bytes = 2 if get_qos(message) else 0
    remaining_length = topic_bytes + packet_id_bytes + len(message.payload)
    # The fixed header is the packet type, and the remaining length with seven bits in each byte.
    fixed_header_bytes = 1 + math.ceil(remaining_length.bit_length() / 7)
    return fixed_header_bytes + remaining_length


def _create_expiry_properties(expiry_s: int) -> Properties:
    """Create the PUBLISH properties with which a broker discards a message that is queued for `expiry_s`."""
    properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
    properties.MessageExpiryInterval = expiry_s
    return properties


def _estimate_memory_bytes(message: Message) -> int:
    """Estimate the memory that `message` takes in the queue, which is not zero for an empty one."""
    return len(message.payload) + len(message.topic) + _MESSAGE_OVERHEAD_BYTES
