"""The trainer node. It runs in a separate process, so that training cannot delay a prediction."""

import logging
import time
from argparse import Namespace
from concurrent.futures import Executor
from contextlib import closing
from typing import NamedTuple

from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from std_msgs.msg import Bool

from cefhri.config.settings import Config
from cefhri.federation.client import FederatedClient
from cefhri.federation.credentials import ClientCredentials, get_credentials_path
from cefhri.federation.startup_failure import report_startup_failure
from cefhri.storage.database_process import isolate_database_calls
from cefhri.storage.process_lock import acquire_process_lock
from cefhri_ros.runtime.priority import open_background_executor
from cefhri_ros.transport.diagnostics import Health, create_status_message, start_diagnostics
from cefhri_ros.transport.relay import create_endpoints
from edge_models.utils.files import delete_abandoned_writes
from fl_coordinator.protocol.limits import HEARTBEAT_INTERVAL_S
from fl_coordinator.transport.mqtt_connection import MqttConnection

COORDINATOR_TIMEOUT_S = 5 * HEARTBEAT_INTERVAL_S
ENROLLMENT_POLL_INTERVAL_S = 0.5

_CONNECTION_HINT = (
    "Start `cefhri coordinator`, or check `broker` in the config. Recognition goes on meanwhile."
)
_NOT_ENROLLED_MESSAGE = (
    "This cell takes part in no night until you run `cefhri enroll {cell}`. Recognition goes on."
)

log = logging.getLogger(__name__)


class _ConnectedClient(NamedTuple):
    """A federated client, and its connection to the broker."""

    client: FederatedClient
    connection: MqttConnection


class TrainerNode(Node):
    """Forwards the `busy` topic to a federated client, and publishes the client's diagnostics."""

    def __init__(self, cell: str, ros_network: str) -> None:
        super().__init__("trainer")
        self._cell = cell
        self._is_busy = False
        self._connected_client: _ConnectedClient | None = None
        self._endpoints = create_endpoints(
            self, ros_network, publisher_specs={}, flag_callbacks={"busy": self._on_busy}
        )
        start_diagnostics(self, self._collect_statuses)

    def attach_client(self, client: FederatedClient, connection: MqttConnection) -> None:
        """Monitor `client` and `connection` from now on. Until then, the cell is reported as not enrolled."""
        client.is_busy = self._is_busy
        self._connected_client = _ConnectedClient(client, connection)

    def close(self) -> None:
        """Destroy the endpoints and the node."""
        self._endpoints.close()
        self.destroy_node()

    def _on_busy(self, message: Bool) -> None:
        """Pause or resume the client's training."""
        self._is_busy = message.data
        if self._connected_client:
            self._connected_client.client.is_busy = message.data

    def _collect_statuses(self) -> list[DiagnosticStatus]:
        """Return the status `trainer`."""
        return [create_status_message(self._cell, "trainer", self._get_health(), {"busy": self._is_busy})]

    def _get_health(self) -> Health:
        """Return the reason why the cell cannot train, or else its current activity."""
        if self._connected_client is None:
            return Health(DiagnosticStatus.WARN, _NOT_ENROLLED_MESSAGE.format(cell=self._cell))
        client, connection = self._connected_client
        if error_message := connection.error_message or client.error_message:
            return Health(DiagnosticStatus.WARN, error_message)
        if time.monotonic() - client.last_contact_s > COORDINATOR_TIMEOUT_S:
            return Health(DiagnosticStatus.WARN, "The coordinator is silent. Check it, and the plant's name.")
        if client.is_busy:
            return Health(DiagnosticStatus.OK, "Not training while the robot is busy.")
        if task := client.active_task:
            return Health(DiagnosticStatus.OK, f"Working on a {task.phase} round.")
        return Health(DiagnosticStatus.OK, "Waiting for a round.")


def run_node(config: Config, arguments: Namespace) -> None:
    """Run the cell's only trainer until it is interrupted."""
    cell = arguments.cell
    cell_directory = config.get_cell_directory(cell)
    with (
        acquire_process_lock(cell_directory / "trainer", f"A trainer for {cell}"),
        isolate_database_calls(),
        open_background_executor() as training_executor,
        closing(TrainerNode(cell, config.cell.ros_network)) as node,
    ):
        ros_executor = SingleThreadedExecutor()
        ros_executor.add_node(node)
        delete_abandoned_writes(cell_directory)
        _wait_for_enrollment(config, cell, ros_executor)
        _run_client(config, cell, node, ros_executor, training_executor)


def _wait_for_enrollment(config: Config, cell: str, ros_executor: SingleThreadedExecutor) -> None:
    """Spin `ros_executor` until the credentials of `cell` exist."""
    credentials_path = get_credentials_path(config, cell)
    if not credentials_path.exists():
        log.warning(_NOT_ENROLLED_MESSAGE.format(cell=cell))
    while not credentials_path.exists():
        ros_executor.spin_once(timeout_sec=ENROLLMENT_POLL_INTERVAL_S)


def _run_client(
    config: Config,
    cell: str,
    node: TrainerNode,
    ros_executor: SingleThreadedExecutor,
    training_executor: Executor,
) -> None:
    """Connect to the broker, and process MQTT events and ROS callbacks in turn until interrupted."""
    # This import loads PyTorch, which a cell that is not enrolled never needs.
    from cefhri.training.factory import create_trainer

    credentials = ClientCredentials(config, cell)
    with report_startup_failure(credentials):
        trainer = create_trainer(config, cell)
    with (
        MqttConnection(credentials.connection_settings, _CONNECTION_HINT) as connection,
        closing(FederatedClient(credentials, trainer, connection, training_executor)) as client,
    ):
        node.attach_client(client, connection)
        while True:
            connection.process_events(client)
            ros_executor.spin_once(timeout_sec=0)
