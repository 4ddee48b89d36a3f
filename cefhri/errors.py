"""Reporting the failures that a user can fix as one line, never as a traceback."""

import sqlite3

from edge_models.errors import CefhriError
from edge_models.utils.text import escape_control_characters
from fl_coordinator.errors import CoordinatorError

EXPECTED_ERRORS = (CefhriError, CoordinatorError, OSError, sqlite3.Error)


class SimulationError(CefhriError):
    """A simulated training run or the demo stopped, or produced no model."""


class ServiceError(CefhriError):
    """A coordinator, node or Ray cluster that the operation needs is not running, or has stopped."""


def describe_error(error: BaseException) -> tuple[str, str]:
    """Return the message and the hint of `error`, each as one line. The hint may be empty."""
    message, hint = str(error), ""
    if isinstance(error, CefhriError | CoordinatorError):
        message, hint = error.message, error.hint
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
        hint = "Check the path, its permissions and the free space on its disk."
    elif isinstance(error, sqlite3.Error):
        message = f"A database under `data_dir` cannot be used ({error})."
        hint = "Check its permissions and free space."
        if "is locked" in str(error):
            hint = "Another process is writing to it. Try again, or end that process if it hangs."
    return _format_line(message), _format_line(hint)


def format_error(error: BaseException) -> str:
    """Return the message of `error` followed by its hint, as one line."""
    return " ".join(describe_error(error)).rstrip()


def _format_line(text: str) -> str:
    """Return `text`, which may quote a user's input, as one printable line."""
    return escape_control_characters(" ".join(text.split()))
