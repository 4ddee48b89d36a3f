"""Fixtures for the tests of the ROS nodes, which run the executables that `make setup` has installed."""

import pytest
import rclpy

from cefhri.demo.processes import ProcessGroup
from dev_support.ros_probe import RosProbe


@pytest.fixture(scope="session")
def ros_context(isolated_environment):
    """Initializes rclpy in this worker's ROS domain."""
    rclpy.init()
    yield
    rclpy.shutdown()


@pytest.fixture
def probe(ros_context, config_path, tmp_path, engine):
    """A `RosProbe` that fails the test if a node prints a traceback. `engine` fills the build cache."""
    log_directory = tmp_path / "logs"
    processes = ProcessGroup(log_directory, {})
    ros_probe = RosProbe(processes, config_path)
    yield ros_probe
    processes.close()
    ros_probe.node.destroy_node()
    for log_path in log_directory.glob("*.log"):
        log_text = log_path.read_text()
        assert "Traceback" not in log_text, log_text
