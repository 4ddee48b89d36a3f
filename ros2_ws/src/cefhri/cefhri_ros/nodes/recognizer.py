"""The recognizer node: a ROS lifecycle around a `RecognitionSession`."""

import logging
from argparse import Namespace

from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.executors import SingleThreadedExecutor
from rclpy.lifecycle import LifecycleNode, State, TransitionCallbackReturn

from cefhri.config.settings import Config
from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.storage.process_lock import acquire_process_lock
from cefhri_ros.recognition.session import RecognitionSession
from cefhri_ros.transport.diagnostics import Health, create_status_message, start_diagnostics

log = logging.getLogger(__name__)


class RecognizerNode(LifecycleNode):
    """Recognises actions. Configuring it loads the model, and activating it subscribes to the cameras."""

    def __init__(self, config: Config, cell: str) -> None:
        super().__init__("recognizer")
        self._config = config
        self._cell = cell
        self._session: RecognitionSession | None = None
        start_diagnostics(self, self._on_diagnostics_timer)

    @property
    def has_failed(self) -> bool:
        """Whether the node is configured, but an exception has ended its inference thread."""
        return self._session is not None and not self._session.is_alive

    def on_configure(self, state: State) -> TransitionCallbackReturn:
        """Load the model, and create the publishers and services."""
        try:
            self._session = RecognitionSession(self, self._config, self._cell)
        except EXPECTED_ERRORS as error:
            log.error("%s", format_error(error))
            return TransitionCallbackReturn.FAILURE
        except Exception:
            # rclpy catches the exception without logging it.
            log.exception("Configuring failed.")
            raise
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, state: State) -> TransitionCallbackReturn:
        """Subscribe to the cameras."""
        if self._session:
            self._session.subscribe()
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, state: State) -> TransitionCallbackReturn:
        """Unsubscribe from the cameras."""
        if self._session:
            self._session.unsubscribe()
        return TransitionCallbackReturn.SUCCESS

    def on_cleanup(self, state: State) -> TransitionCallbackReturn:
        """Release all that `on_configure` created."""
        self.close_session()
        return TransitionCallbackReturn.SUCCESS

    on_shutdown = on_cleanup

    def close_session(self) -> None:
        """Close the session, if the node is configured."""
        if self._session:
            self._session.close()
        self._session = None

    def _on_diagnostics_timer(self) -> list[DiagnosticStatus]:
        """Run the session's periodic maintenance, and return the statuses to publish."""
        if self._session is None:
            health = Health(DiagnosticStatus.WARN, "Not configured.")
            return [create_status_message(self._cell, "recognizer", health)]
        self._session.run_maintenance()
        return self._session.collect_statuses()


def run_node(config: Config, arguments: Namespace) -> None:
    """Run the cell's only recognizer until it is interrupted, or exit with an error if it fails."""
    cell = arguments.cell
    with acquire_process_lock(config.get_cell_directory(cell) / "recognizer", f"A recognizer for {cell}"):
        node = RecognizerNode(config, cell)
        try:
            if not arguments.no_autostart:
                if node.trigger_configure() != TransitionCallbackReturn.SUCCESS:
                    raise SystemExit(1)
                node.trigger_activate()
            executor = SingleThreadedExecutor()
            executor.add_node(node)
            while not node.has_failed:
                executor.spin_once()
            raise SystemExit("error: The inference thread has stopped, for the reason above.")
        finally:
            node.close_session()
