"""Publishing a node's health on `/diagnostics`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node
from std_msgs.msg import Header

from cefhri_ros.runtime.timers import create_steady_timer

PUBLISH_PERIOD_S = 1.0


class Health(NamedTuple):
    """The condition of one component: a level such as `DiagnosticStatus.OK`, and a text for the operator."""

    level: bytes
    message: str


def create_status_message(
    cell: str, component: str, health: Health, values: Mapping[str, object] | None = None
) -> DiagnosticStatus:
    """Create the status named `<cell>: <component>`, with `values` as its key-value pairs."""
    return DiagnosticStatus(
        level=health.level,
        name=f"{cell}: {component}",
        message=health.message,
        hardware_id=cell,
        values=[KeyValue(key=key, value=str(value)) for key, value in (values or {}).items()],
    )


def start_diagnostics(node: Node, collect_statuses: Callable[[], list[DiagnosticStatus]]) -> None:
    """Publish the result of `collect_statuses` every `PUBLISH_PERIOD_S`, even if simulated time is paused."""
    publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)

    def publish_statuses() -> None:
        header = Header(stamp=node.get_clock().now().to_msg())
        publisher.publish(DiagnosticArray(header=header, status=collect_statuses()))

    create_steady_timer(node, PUBLISH_PERIOD_S, publish_statuses)
