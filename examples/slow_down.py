#!/usr/bin/env python3
"""Slows a robot while anybody in a cell performs one action, or the cell cannot tell what they do.

Copy it, and adapt `_apply_speed_scale` to your robot.

    python3 slow_down.py --ros-args -r __ns:=/press -p action:="waving a hand"

This is not a safety function. Never let a person's safety depend on it.
"""

import math
import time
from contextlib import suppress

import rclpy
from cefhri_msgs.msg import Action, People
from rclpy.clock import Clock, ClockType
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from std_msgs.msg import Float64

UPDATE_PERIOD_S = 0.1


class SlowDownNode(Node):
    """Publishes `speed_scale`, which is 1 only while predictions arrive and all name other known actions."""

    def __init__(self) -> None:
        super().__init__("slow_down")
        self._trigger_action: str = self.declare_parameter("action", "waving a hand").value
        self._slow_scale: float = self.declare_parameter("slow_scale", 0.25).value
        # A cell stops publishing when its camera does, so an older prediction counts as missing.
        self._prediction_timeout_s: float = self.declare_parameter("silence_s", 1.0).value
        # Predictions can change from one frame to the next, so the low speed is held for this long.
        self._hold_duration_s: float = self.declare_parameter("hold_s", 2.0).value
        self._last_action_time_s = -math.inf
        self._last_people_time_s = -math.inf
        self._slow_until_s = -math.inf
        self._scale_publisher = self.create_publisher(Float64, "speed_scale", 1)
        self.create_subscription(Action, "action", self._on_action, 1)
        # `action` is only the primary person's.
        self.create_subscription(People, "people", self._on_people, 1)
        # The steady clock detects a timeout even while simulated time is paused.
        self.create_timer(UPDATE_PERIOD_S, self._update_speed, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def _on_action(self, prediction: Action) -> None:
        """Slow down for the trigger action, for `unknown`, or if the model lacks the trigger action."""
        self._last_action_time_s = time.monotonic()
        model_actions = [result.class_id for result in prediction.results]
        is_trigger_missing = self._trigger_action not in model_actions
        if is_trigger_missing:
            self.get_logger().error(
                f"The action {self._trigger_action!r} is not one of {model_actions}.",
                throttle_duration_sec=10,
            )
        if is_trigger_missing or prediction.label in (self._trigger_action, Action.UNKNOWN):
            self._slow_until_s = self._last_action_time_s + self._hold_duration_s
        self._update_speed()

    def _on_people(self, message: People) -> None:
        """Slow down if any person has the trigger action or `unknown`, or if it is unknown who is there."""
        self._last_people_time_s = time.monotonic()
        labels = {person.label for person in message.people}
        if not message.is_known or labels & {self._trigger_action, Action.UNKNOWN}:
            self._slow_until_s = self._last_people_time_s + self._hold_duration_s
        self._update_speed()

    def _update_speed(self) -> None:
        """Slow down if either topic has timed out, and apply the current speed scale."""
        now_s = time.monotonic()
        if now_s - min(self._last_action_time_s, self._last_people_time_s) > self._prediction_timeout_s:
            self._slow_until_s = now_s + self._hold_duration_s
        self._apply_speed_scale(self._slow_scale if now_s <= self._slow_until_s else 1.0)

    def _apply_speed_scale(self, scale: float) -> None:
        """Send `scale` to the robot's speed override, which should slow down by itself if this node stops."""
        self._scale_publisher.publish(Float64(data=scale))


if __name__ == "__main__":
    rclpy.init()
    with suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(SlowDownNode())
