"""The decision to restart a node or to fail the launch."""

import signal
import subprocess
import sys

import pytest

from cefhri_ros.runtime.crash_loop import WINDOW_S, CrashLoopDetector, LaunchError


@pytest.mark.parametrize(("status", "expected_exit_count"), [(1, 3), (0, 10), (-signal.SIGSEGV, 10)])
def test_a_crash_loop_of_a_required_node_fails_the_launch(status, expected_exit_count):
    detector = CrashLoopDetector("camera", is_required=True)
    for index in range(expected_exit_count - 1):
        detector.record_exit(status, now_s=30 * index)
    with pytest.raises(LaunchError, match=f"camera node exited {expected_exit_count} times .* {status},"):
        detector.record_exit(status, now_s=30 * expected_exit_count)


@pytest.mark.parametrize(("is_required", "interval_s"), [(True, WINDOW_S / 2), (False, 1)])
def test_rare_exits_and_optional_nodes_fail_the_launch_only_by_a_usage_error(is_required, interval_s):
    detector = CrashLoopDetector("page", is_required=is_required)
    for index in range(100):
        detector.record_exit(1, now_s=interval_s * index)
    with pytest.raises(LaunchError, match="rejected a launch argument"):
        detector.record_exit(2, now_s=1e6)


def test_the_module_needs_only_the_standard_library():
    """`ros2 launch` runs in the system's Python, outside the cell's virtual environment."""
    code = f"import sys; sys.path += {sys.path!r}; import cefhri_ros.runtime.crash_loop; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, text=True, check=True)
    packages = {name.partition(".")[0] for name in result.stdout.split()}
    assert packages - sys.stdlib_module_names == {"__main__", "cefhri_ros"}
