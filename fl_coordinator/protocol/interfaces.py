"""The interfaces between the protocol's state machines and the transport that drives them."""

from typing import NamedTuple, Protocol


class Message(NamedTuple):
    """A payload and its topic, which is relative to the plant's prefix (see `topics`)."""

    topic: str
    payload: bytes


class Transport(Protocol):
    """What a message handler sends through: an MQTT connection, or the simulator's queue."""

    @property
    def is_connected(self) -> bool:
        """Whether the transport is connected to its broker."""

    @property
    def chunk_bytes(self) -> int:
        """The size of the chunks that blobs are split into. Sender and receiver must use the same."""

    def send_message(self, message: Message) -> None:
        """Publish `message`, with no guarantee of delivery."""

    def request_tick(self) -> None:
        """Ask for the handler's `tick` to be called again without delay. Thread-safe."""


class MessageHandler(Protocol):
    """The coordinator or a client: a state machine that is given messages and the monotonic time `now_s`."""

    topics: tuple[str, ...]
    """The MQTT topic filters to subscribe to."""

    def handle_connect(self, now_s: float) -> None:
        """React to the transport having connected or reconnected."""

    def handle_message(self, message: Message, now_s: float) -> None:
        """Process a message that matches one of `topics`."""

    def tick(self, now_s: float) -> None:
        """Do the periodic work that is due at `now_s`."""
