"""An in-process replacement for the MQTT broker, with a simulated clock."""

from collections import Counter, deque
from dataclasses import dataclass

from paho.mqtt.client import topic_matches_sub

from fl_coordinator.protocol.interfaces import Message, MessageHandler, Transport
from fl_coordinator.protocol.limits import CHUNK_BYTES, HEARTBEAT_INTERVAL_S
from fl_coordinator.transport.mqtt_connection import compute_packet_size


class InMemoryBroker:
    """A message queue that drives the handlers of a coordinator and its clients.

    The clock advances only while nothing is pending, so a run does not depend on the machine's speed.

    Attributes:
        now_s: The simulated monotonic time.
        handlers: The participants, by name.
        sent_bytes: The size of the MQTT packets that each participant would have sent.
        received_bytes: The size of the MQTT packets that each participant would have received.
        wake_requested: Whether a participant needs another tick before the clock advances.
    """

    def __init__(self, plant: str = "plant") -> None:
        self.now_s = 0.0
        self.handlers: dict[str, MessageHandler] = {}
        self.sent_bytes: Counter[str] = Counter()
        self.received_bytes: Counter[str] = Counter()
        self.wake_requested = False
        self._plant = plant
        self._queue: deque[Message] = deque()

    def create_transport(self, sender: str) -> Transport:
        """Create the transport through which the participant named `sender` publishes."""
        return _InMemoryTransport(self, sender)

    def publish(self, sender: str, message: Message) -> None:
        """Queue `message`, and add its packet size to the count of `sender`."""
        self.sent_bytes[sender] += compute_packet_size(self._plant, message)
        self._queue.append(message)

    def step(self) -> None:
        """Tick every handler, and then deliver the queued messages or advance the clock by one heartbeat.

        A message that is published during delivery stays queued until the next step.
        """
        was_wake_requested = self.wake_requested
        self.wake_requested = False
        for handler in self.handlers.values():
            handler.tick(self.now_s)
        if not self._queue and not was_wake_requested:
            self.now_s += HEARTBEAT_INTERVAL_S
        for _ in range(len(self._queue)):
            self._deliver_message(self._queue.popleft())

    def _deliver_message(self, message: Message) -> None:
        """Pass `message` to every handler that subscribes to its topic."""
        for name, handler in self.handlers.items():
            if any(topic_matches_sub(topic_filter, message.topic) for topic_filter in handler.topics):
                self.received_bytes[name] += compute_packet_size(self._plant, message)
                handler.handle_message(message, self.now_s)


@dataclass
class _InMemoryTransport:
    """One participant's `Transport` to an `InMemoryBroker`."""

    broker: InMemoryBroker
    sender: str
    is_connected: bool = True
    chunk_bytes: int = CHUNK_BYTES

    def send_message(self, message: Message) -> None:
        """Publish `message` as `sender`."""
        self.broker.publish(self.sender, message)

    def request_tick(self) -> None:
        """Keep the broker's next step from advancing the clock."""
        self.broker.wake_requested = True
