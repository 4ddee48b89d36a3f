"""The `record` service, which pauses and resumes the recorders of all cameras."""

import logging
from collections.abc import Sequence
from pathlib import Path

from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.node import Node
from std_srvs.srv import SetBool

from cefhri.errors import format_error
from cefhri.recognition.recorder import ClipRecorder
from cefhri.storage.recording_pause import is_recording_paused, save_recording_pause
from cefhri_ros.transport.diagnostics import Health

log = logging.getLogger(__name__)


class RecordService:
    """Serves `record` for `recorders`, and keeps a pause in `cell_directory` until the service resumes.

    The constructor applies a stored pause, so it must run before the first frame arrives.
    """

    def __init__(self, node: Node, recorders: Sequence[ClipRecorder], cell_directory: Path) -> None:
        self._node = node
        self._recorders = recorders
        self._cell_directory = cell_directory
        self._save_error_message: str | None = None
        if is_recording_paused(cell_directory):
            self._set_recording(False)
            log.warning("Recording is still paused. Resume it with the `record` service.")
        self._service = node.create_service(SetBool, "record", self._on_request)

    def get_health(self) -> Health:
        """Return whether the recorders are storing clips."""
        if self._save_error_message:
            return Health(DiagnosticStatus.WARN, self._save_error_message)
        if not self._recorders[0].is_recording:
            return Health(DiagnosticStatus.OK, "Recording is paused.")
        for recorder in self._recorders:
            if error_message := recorder.error_message:
                return Health(DiagnosticStatus.ERROR, f"Recording has stopped. {error_message}")
        return Health(DiagnosticStatus.OK, "Recording.")

    def close(self) -> None:
        """Destroy the service."""
        self._node.destroy_service(self._service)

    def _on_request(self, request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
        """Resume or pause recording. If the new state cannot be stored, recording is paused."""
        try:
            save_recording_pause(self._cell_directory, is_paused=not request.data)
        except OSError as error:
            consequence = "cannot be resumed" if request.data else "may resume at a restart"
            self._save_error_message = f"Recording is paused, and {consequence}. {format_error(error)}"
            log.warning("%s", self._save_error_message)
            response.message = self._save_error_message
        else:
            self._save_error_message = None
            response.success = True
            response.message = "Recording." if request.data else "Recording is paused."
        self._set_recording(request.data and response.success)
        return response

    def _set_recording(self, is_recording: bool) -> None:
        """Pause or resume every recorder."""
        for recorder in self._recorders:
            recorder.set_recording(is_recording)
