"""Detecting that a node keeps exiting. The launch file imports this without `cefhri` or its dependencies."""

from typing import NamedTuple

WINDOW_S = 600.0
# A node exits with a positive status when it reports an error, which a restart seldom clears.
MAX_ERROR_COUNT = 3
# This also counts the exits that a signal caused.
MAX_EXIT_COUNT = 10
# The status with which argparse rejects a command line.
USAGE_ERROR_STATUS = 2


class LaunchError(Exception):
    """The cell cannot run. An exception in an event handler makes `ros2 launch` shut down with status 1."""


class _Exit(NamedTuple):
    """When a process exited, by the monotonic clock, and its status, which is negative for a signal."""

    time_s: float
    status: int


class CrashLoopDetector:
    """Counts the exits of one node, and decides when restarting it is futile.

    Args:
        node_name: The node's name in error messages.
        is_required: Whether recognition depends on the node. If not, only a usage error ends the launch.
    """

    def __init__(self, node_name: str, *, is_required: bool) -> None:
        self._node_name = node_name
        self._is_required = is_required
        self._exits: list[_Exit] = []

    def record_exit(self, status: int, now_s: float) -> None:
        """Record that the node exited with `status` at the monotonic time `now_s`.

        Raises:
            LaunchError: The node rejected its arguments, or it is required and has reached `MAX_ERROR_COUNT`
                or `MAX_EXIT_COUNT` within `WINDOW_S`.
        """
        if status == USAGE_ERROR_STATUS:
            raise LaunchError(f"The {self._node_name} node rejected a launch argument. See its error above.")
        self._exits = [entry for entry in self._exits if now_s - entry.time_s < WINDOW_S]
        self._exits.append(_Exit(now_s, status))
        error_count = sum(entry.status > 0 for entry in self._exits)
        if self._is_required and (error_count >= MAX_ERROR_COUNT or len(self._exits) >= MAX_EXIT_COUNT):
            raise LaunchError(
                f"The {self._node_name} node exited {len(self._exits)} times within {WINDOW_S / 60:g} "
                f"minutes, last with status {status}, so the cell stops. See its output above."
            )
