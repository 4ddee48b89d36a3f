"""ROS timers that several nodes need."""

from collections.abc import Callable

from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.timer import Timer

WAKEUP_PERIOD_S = 0.2


def create_steady_timer(node: Node, period_s: float, callback: Callable[[], None]) -> Timer:
    """Create a timer on the monotonic clock, which also fires while simulated time is paused."""
    return node.create_timer(period_s, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))


def create_wakeup_timer(node: Node) -> Timer:
    """Create a no-op timer, because Python runs a signal handler only when the executor's wait returns."""
    return create_steady_timer(node, WAKEUP_PERIOD_S, lambda: None)
