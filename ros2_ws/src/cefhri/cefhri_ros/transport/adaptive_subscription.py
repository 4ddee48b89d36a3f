"""A subscription that adopts the message type and the QoS of the topic's publishers."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

from cefhri_ros.runtime.timers import create_steady_timer

POLL_INTERVAL_S = 0.25

log = logging.getLogger(__name__)


class _SubscriptionSettings(NamedTuple):
    """The parameters of a subscription that depend on the publishers."""

    type_name: str
    reliability: ReliabilityPolicy
    durability: DurabilityPolicy


class AdaptiveSubscription:
    """Subscribes to a topic, and resubscribes whenever its publishers' type or QoS changes.

    A reliable subscriber receives nothing from a best-effort publisher, and a best-effort subscriber loses
    large frames from a reliable publisher. So no fixed reliability works with every camera.

    Attributes:
        topic_name: The fully qualified topic name, after remapping.
    """

    def __init__(
        self,
        node: Node,
        topic: str,
        message_types: Mapping[str, type],
        callback: Callable[[Any], None],
        *,
        depth: int | Mapping[str, int],
        accept_latched: bool = False,
    ) -> None:
        """Subscribe to `topic`.

        Args:
            node: The node that owns the subscription and its polling timer.
            topic: The topic name, before remapping.
            message_types: The accepted message classes by ROS type name. The first is assumed until a
                publisher appears.
            callback: Receives each message.
            depth: The length of the subscription's queue, for all types or by ROS type name.
            accept_latched: Whether to receive the last message of transient-local publishers.
        """
        self.topic_name: str = node.resolve_topic_name(topic)
        self._node = node
        self._topic = topic
        self._message_types = message_types
        self._callback = callback
        self._depth = depth
        self._accept_latched = accept_latched
        default_settings = _SubscriptionSettings(
            next(iter(message_types)), ReliabilityPolicy.RELIABLE, DurabilityPolicy.VOLATILE
        )
        self._settings = self._match_publishers() or default_settings
        self._subscription: Subscription | None = self._create_subscription()
        self._timer = create_steady_timer(node, POLL_INTERVAL_S, self._resubscribe_if_changed)

    def close(self) -> None:
        """Unsubscribe, and stop polling the publishers."""
        self._node.destroy_timer(self._timer)
        self._destroy_subscription()

    def _destroy_subscription(self) -> None:
        """Destroy the subscription, if there is one."""
        if self._subscription is not None:
            self._node.destroy_subscription(self._subscription)
        self._subscription = None

    def _create_subscription(self) -> Subscription:
        """Create a subscription with the current settings."""
        settings = self._settings
        depth = self._depth if isinstance(self._depth, int) else self._depth[settings.type_name]
        qos = QoSProfile(depth=depth, reliability=settings.reliability, durability=settings.durability)
        message_type = self._message_types[settings.type_name]
        return self._node.create_subscription(message_type, self._topic, self._callback, qos)

    def _match_publishers(self) -> _SubscriptionSettings | None:
        """Return the strictest QoS that all publishers of an accepted type offer, or None without any."""
        publishers = [
            publisher
            for publisher in self._node.get_publishers_info_by_topic(self.topic_name)
            if publisher.topic_type in self._message_types
        ]
        if not publishers:
            return None
        offered_qos = [publisher.qos_profile for publisher in publishers]
        is_reliable = all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in offered_qos)
        is_latched = self._accept_latched and all(
            qos.durability == DurabilityPolicy.TRANSIENT_LOCAL for qos in offered_qos
        )
        return _SubscriptionSettings(
            # If the types differ, `min` makes the choice independent of the order of discovery.
            type_name=min(publisher.topic_type for publisher in publishers),
            reliability=ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if is_latched else DurabilityPolicy.VOLATILE,
        )

    def _resubscribe_if_changed(self) -> None:
        """Replace the subscription if it no longer matches the publishers."""
        settings = self._match_publishers()
        if settings is None or (settings == self._settings and self._subscription is not None):
            return
        self._destroy_subscription()
        self._settings = settings
        try:
            self._subscription = self._create_subscription()
        except RuntimeError as error:
            # Fast DDS allows a process one type on a topic, and another camera may still have the old one.
            log.debug("Subscribing to %s failed, and is retried: %s", self.topic_name, error)
            return
        log.info(
            "Now listening to %s as %s, %s, to match its publisher.",
            self.topic_name,
            settings.type_name,
            settings.reliability.name,
        )
