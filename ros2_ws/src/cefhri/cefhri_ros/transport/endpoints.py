"""The publishers and subscriptions through which a node communicates with the robot's controller."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from rclpy.node import Node
from std_msgs.msg import Bool

from cefhri_ros.transport.adaptive_subscription import AdaptiveSubscription

_FLAG_TYPES = {"std_msgs/msg/Bool": Bool}


class PublisherSpec(NamedTuple):
    """The message class and the queue depth of a topic to publish."""

    message_type: type
    depth: int


PublisherSpecs = Mapping[str, PublisherSpec]
"""The topics to publish, by name."""
FlagCallbacks = Mapping[str, Callable[[Bool], None]]
"""The callback of each Boolean topic to subscribe to, by name. These topics may be latched."""


class Endpoints(Protocol):
    """A fixed set of publishers and subscriptions, in this process or in another."""

    def publish(self, topic: str, message: Any) -> None:
        """Publish `message` on `topic`, a key of the `PublisherSpecs`. It is thread-safe."""

    def close(self) -> None:
        """Destroy the publishers and subscriptions."""


class LocalEndpoints:
    """Endpoints on `node` itself, which have the same network scope as its other topics."""

    def __init__(self, node: Node, publisher_specs: PublisherSpecs, flag_callbacks: FlagCallbacks) -> None:
        self._node = node
        self._publishers = {
            topic: node.create_publisher(spec.message_type, topic, spec.depth)
            for topic, spec in publisher_specs.items()
        }
        self._subscriptions = [
            AdaptiveSubscription(node, topic, _FLAG_TYPES, callback, depth=1, accept_latched=True)
            for topic, callback in flag_callbacks.items()
        ]

    def publish(self, topic: str, message: Any) -> None:
        """Publish `message` on `topic`."""
        self._publishers[topic].publish(message)

    def close(self) -> None:
        """Destroy the publishers and subscriptions."""
        for publisher in self._publishers.values():
            self._node.destroy_publisher(publisher)
        for subscription in self._subscriptions:
            subscription.close()
