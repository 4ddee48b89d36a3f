"""The start-up that all executables share."""

import signal
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from rosgraph_msgs.msg import Clock

from cefhri.grounding.federation.plan import create_plan
from cefhri.grounding.federation.runners import train_in_process
from cefhri_ros import main
from cefhri_ros.transport import network
from cefhri_ros.transport.messages import seconds_to_stamp
from dev_support.grounding_data import create_trainer, write_daquar
from dev_support.synthetic import make_frames, write_video


@pytest.mark.parametrize(
    ("executable", "arguments", "expected_message"),
    [
        ("recognizer", ["--config", "nothing.yaml"], "no config file"),
        ("trainer", ["--cell", "a/b"], "must start with a letter"),
        ("camera", ["--source", "nothing.mp4"], "no file at nothing.mp4"),
    ],
)
def test_a_node_that_cannot_start_prints_one_line(probe, executable, arguments, expected_message):
    command = probe.build_command(executable, *arguments)
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (error_line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert expected_message in error_line


@pytest.mark.parametrize(
    "executable",
    [
        "page",
        "monitor",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("asker", "camera", "doctor", "recognizer", "trainer")
        ),
    ],
)
def test_a_signal_stops_a_node_whose_simulated_clock_has_stopped(probe, executable, backbone, tmp_path):
    arguments = {"page": ["--port", 0]}.get(executable, [])
    if executable == "camera":
        arguments = ["--source", write_video(tmp_path / "red.mp4", make_frames("red"))]
    elif executable == "asker":
        trainer = create_trainer(write_daquar(tmp_path / "daquar"), backbone, tmp_path / "client")
        train_in_process([trainer], create_plan(1, round_count=1), tmp_path)
        arguments = ["--model", trainer.model_directory]
    clock_publisher = probe.node.create_publisher(Clock, "/clock", 1)
    process = probe.start_node(executable, *arguments, ros_arguments=["-p", "use_sim_time:=true"])
    probe.wait_until(clock_publisher.get_subscription_count)
    clock_publisher.publish(Clock(clock=seconds_to_stamp(77)))
    # A signal during start-up stops any node, so two diagnostics periods pass first.
    ticks = []
    probe.node.create_timer(1, lambda: ticks.append(None))
    probe.wait_until(lambda: len(ticks) >= 2)
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0


def test_importing_the_entry_points_loads_neither_ros_nor_numpy_nor_cefhri():
    code = "import sys, cefhri_ros.main; print(sorted({'rclpy', 'numpy', 'cefhri'} & set(sys.modules)))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout == "[]\n"


@pytest.mark.parametrize(
    ("executable", "expected_restricting_networks", "expects_large_frames"),
    [
        ("asker", {"localhost", "decisions"}, True),
        ("camera", {"localhost", "decisions"}, True),
        ("doctor", {"localhost", "decisions"}, True),
        ("recognizer", {"localhost", "decisions"}, True),
        ("page", {"localhost", "decisions"}, False),
        ("trainer", {"localhost", "decisions"}, False),
        ("monitor", {"localhost"}, False),
    ],
)
@pytest.mark.parametrize("ros_network", ["localhost", "decisions", "subnet"])
def test_each_executable_has_its_network_scope(
    executable, expected_restricting_networks, expects_large_frames, ros_network, monkeypatch
):
    # The entry points change the process's niceness and environment, and the trainer's replaces the process.
    monkeypatch.setattr(main, "os", Mock(environ={}))
    monkeypatch.setattr(main, "exit_without_joining_threads", nullcontext)
    monkeypatch.setattr(main, "_run_executable", Mock())
    monkeypatch.setattr(network, "restrict_to_localhost", Mock())
    monkeypatch.setattr(network, "enable_large_frames", Mock())

    getattr(main, f"run_{executable}")()
    spec, _ = main._run_executable.call_args.args
    main._configure_network(spec, ros_network)

    is_restricted = ros_network in expected_restricting_networks
    assert spec.name == executable
    assert network.restrict_to_localhost.called == is_restricted
    assert network.enable_large_frames.called == (expects_large_frames and not is_restricted)
