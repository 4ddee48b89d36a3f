"""launch/cell.launch.py, run by `ros2 launch`."""

import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest
from sensor_msgs.msg import Image

from dev_support.synthetic import make_frames, write_config, write_video

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("launch_ros") and shutil.which("ros2")),
    reason="needs ROS's launch_ros and ros2 command, which PyPI does not have",
)


@pytest.fixture
def start_launch(probe, config_path):
    """A function that starts the launch file with additional launch arguments, and returns its `Popen`."""
    processes = []

    def start_process(**launch_arguments):
        launch_arguments = {"config": config_path, "cell": probe.cell, "page_port": 0} | launch_arguments
        command = ["env", "--default-signal=INT", "ros2", "launch", "-n", "cefhri", "cell.launch.py"]
        command += [f"{name}:={value}" for name, value in launch_arguments.items()]
        processes.append(probe.processes.start("launch", command))
        return processes[-1]

    yield start_process
    for process in processes:
        process.send_signal(signal.SIGINT)
        process.wait(30)


def list_started_pids(probe, executable):
    """Return the id of each process that launch has started for `executable`."""
    pattern = rf"\[{executable}-\d\]: process started with pid \[(\d+)\]"
    return [int(pid) for pid in re.findall(pattern, probe.processes.read_log("launch"))]


def is_running(process):
    """Return whether `process` exists and is not a zombie, which a container's init may never reap."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_launch_file_starts_a_cell(probe, start_launch, config_path, tmp_path):
    video_path = write_video(tmp_path / "a clip.mp4", make_frames("red"))
    config_path.write_text(config_path.read_text() + "\nlog_format: json\n")
    images = probe.collect_messages(Image, "/camera/raw")
    launch_process = start_launch(source=video_path, image_topic="/camera/raw")
    probe.wait_until(lambda: images and probe.actions)
    probe.wait_for_status("trainer")
    probe.wait_for_log("launch", "page is at")
    launch_process.send_signal(signal.SIGINT)
    assert launch_process.wait(30) == 0
    log_text = probe.processes.read_log("launch")
    assert log_text.count("finished cleanly") == 4
    page_line = next(line for line in log_text.splitlines() if "page is at" in line)
    assert json.loads(page_line)["node"] == "page"


@pytest.mark.slow
def test_each_process_that_dies_is_restarted(probe, start_launch, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"ros_network": "decisions"})
    launch_process = start_launch(source=write_video(tmp_path / "red.mp4", make_frames("red")))
    probe.wait_until(lambda: probe.actions)
    probe.wait_for_status("trainer")
    probe.wait_for_log("launch", "page is at")

    signals = {"page": signal.SIGTERM, "camera": signal.SIGKILL, "trainer": signal.SIGKILL}
    for executable, signal_number in signals.items():
        os.kill(list_started_pids(probe, executable)[0], signal_number)
    (relay_process,) = psutil.Process(list_started_pids(probe, "recognizer")[0]).children()
    relay_process.kill()
    probe.wait_until(lambda: probe.processes.read_log("launch").count("Listening to") == 2)
    os.kill(list_started_pids(probe, "recognizer")[1], signal.SIGKILL)
    probe.wait_until(lambda: probe.processes.read_log("launch").count("Listening to") == 3)
    probe.actions.clear()
    probe.wait_until(lambda: probe.actions and probe.processes.read_log("launch").count("page is at") == 2)
    probe.wait_until(lambda: len(list_started_pids(probe, "trainer")) == 2)
    probe.wait_for_status("trainer")

    # Ctrl-C during a respawn delay.
    os.kill(list_started_pids(probe, "page")[1], signal.SIGKILL)
    probe.wait_until(lambda: re.search(r"page-\d\]: process has died", probe.processes.read_log("launch")))
    launch_process.send_signal(signal.SIGINT)
    assert launch_process.wait(30) == 0


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_terminated_launch(probe, start_launch, tmp_path, signal_number):
    launch_process = start_launch(source=write_video(tmp_path / "red.mp4", make_frames("red")))
    probe.wait_until(lambda: probe.actions)
    probe.wait_for_status("trainer")
    descendants = psutil.Process(launch_process.pid).children(recursive=True)
    launch_process.send_signal(signal_number)
    try:
        probe.wait_until(lambda: not any(map(is_running, descendants)))
    finally:
        for process in filter(is_running, descendants):
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch_arguments", "expected_message"),
    [
        ({"config": "nothing.yaml"}, "recognizer node exited 3 times"),
        ({"source": "nothing.mp4"}, "camera node exited 3 times"),
        ({"page_port": "eighty"}, "page node rejected a launch argument"),
    ],
)
def test_a_launch_that_gives_up_fails(probe, start_launch, launch_arguments, expected_message):
    assert start_launch(**launch_arguments).wait(120) == 1
    probe.wait_for_log("launch", expected_message)


def test_a_launch_whose_nodes_cannot_be_executed_fails():
    command = ["ros2", "launch", "-n", "cefhri", "cell.launch.py", "launch-prefix:=/nonexistent"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "node cannot be executed" in result.stdout
