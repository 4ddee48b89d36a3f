"""The trainer node's diagnostics and start-up failures."""

import signal
import subprocess

import pytest
import torch
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import Bool

from cefhri.federation.credentials import initialize_plant
from cefhri.storage.cell import open_model_store
from dev_support.models import randomize_model
from dev_support.synthetic import make_frames, write_config
from fl_coordinator.transport.broker import MosquittoBroker


def test_a_cell_without_a_broker_reports_that_and_serves_its_last_model(probe, config, base_model):
    open_model_store(config, probe.cell).install_version("v3", randomize_model(base_model, 3))
    latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    probe.node.create_publisher(Bool, "busy", latched_qos).publish(Bool(data=True))
    node_processes = [probe.start_node("trainer"), probe.start_node("recognizer")]
    assert probe.predict_frames(probe.create_camera(), make_frames("red", 1))[0].model_version == 3
    probe.wait_for_status("trainer", "until you run `cefhri enroll")

    authority = initialize_plant(config, [probe.cell])
    assert probe.wait_for_status("trainer", "cannot be reached").level == DiagnosticStatus.WARN
    probe.wait_until(lambda: probe.wait_for_status("trainer").values[0].value == "True")
    with MosquittoBroker(authority, config.broker.port):
        probe.wait_for_status("trainer", "coordinator is silent")
    assert probe.processes.read_log("trainer").count("cannot be reached") == 1

    for process in node_processes:
        process.send_signal(signal.SIGINT)
    assert [process.wait(30) for process in node_processes] == [0, 0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA does not load")
def test_a_trainer_whose_gpu_does_not_load_exits_before_it_connects(probe, config, backbone, tmp_path):
    write_config(tmp_path, backbone, broker={"port": config.broker.port}, cell={"device": "cuda"})
    with MosquittoBroker(initialize_plant(config, [probe.cell]), config.broker.port):
        result = subprocess.run(probe.build_command("trainer"), capture_output=True, text=True, timeout=60)
    (error_line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "CUDA" in error_line
