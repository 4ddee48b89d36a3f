"""The relay process of `cell.ros_network: decisions`. Every address in these tests is a loopback address."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from cefhri_msgs.msg import Action, People
from rclpy.qos import DurabilityPolicy, QoSProfile
from rosgraph_msgs.msg import Clock
from std_msgs.msg import Bool

from cefhri_ros.transport.messages import seconds_to_stamp, stamp_to_seconds
from dev_support.synthetic import make_frames, write_config
from dev_support.udp_sockets import get_bound_udp_addresses

# Stands in for another machine.
PEER_ADDRESS = "127.0.0.2"
IS_HUMBLE = os.environ.get("ROS_DISTRO") == "humble"


def get_relay_pid(node_process):
    children = psutil.Process(node_process.pid).children()
    (relay_pid,) = [
        child.pid for child in children if "cefhri_ros.transport.relay_process" in child.cmdline()
    ]
    return relay_pid


def get_endpoint_names(probe, node_name):
    """Return the names of a node's publishers, subscriptions and services, without the cell's namespace."""
    namespace = f"/{probe.cell}"
    if (node_name, namespace) not in probe.node.get_node_names_and_namespaces():
        return set()
    names_and_types = [
        *probe.node.get_publisher_names_and_types_by_node(node_name, namespace),
        *probe.node.get_subscriber_names_and_types_by_node(node_name, namespace),
        *probe.node.get_service_names_and_types_by_node(node_name, namespace),
    ]
    return {name.removeprefix(f"{namespace}/") for name, _ in names_and_types}


def test_only_predictions_people_and_segments_are_relayed(probe, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"ros_network": "decisions", "unknown_below": 0})
    probe.actions = probe.collect_messages(Action, "remapped")
    people_messages = probe.collect_messages(People, "people")
    recognizer_process = probe.start_node(
        "recognizer",
        environment={"ROS_STATIC_PEERS": PEER_ADDRESS},
        ros_arguments=["-r", "recognizer:action:=remapped", "-p", "use_sim_time:=true"],
    )
    camera = probe.create_camera()
    relayed_names = {"remapped", "people", "segments"}
    probe.wait_until(lambda: get_endpoint_names(probe, "recognizer_outward") == relayed_names)
    local_endpoint_names = get_endpoint_names(probe, "recognizer")
    assert local_endpoint_names >= {"image", "image_annotated", "label", "record"}
    assert not local_endpoint_names & {"action", *relayed_names}

    probe.predict_frames(camera, make_frames("green", 5))
    probe.wait_until(lambda: probe.segments and people_messages)
    (entry,) = people_messages[-1].people
    assert (entry.track_id, list(entry.box)) == (entry.WHOLE_FRAME, [0, 0, 1, 1])
    clock_publisher = probe.node.create_publisher(Clock, "/clock", 1)

    def publish_clock_and_check_diagnostics():
        clock_publisher.publish(Clock(clock=seconds_to_stamp(77)))
        return any(diagnostic_array.header.stamp.sec == 77 for diagnostic_array in probe.diagnostics)

    probe.wait_until(publish_clock_and_check_diagnostics)
    timestamps_s = [stamp_to_seconds(action.header.stamp) for action in probe.actions]
    assert timestamps_s == pytest.approx([1000.2, 1000.4, 1000.6, 1000.8, 1001])

    relay_pid = get_relay_pid(recognizer_process)
    assert get_bound_udp_addresses(recognizer_process.pid) == {"127.0.0.1"}
    relay_environment = set(Path(f"/proc/{relay_pid}/environ").read_text().split("\0"))
    assert f"ROS_STATIC_PEERS={PEER_ADDRESS}" in relay_environment
    assert "ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST" in relay_environment
    assert IS_HUMBLE or "0.0.0.0" in get_bound_udp_addresses(relay_pid)

    # Ctrl-C signals the whole process group.
    os.killpg(recognizer_process.pid, signal.SIGINT)
    assert recognizer_process.wait(30) == 0
    assert not Path(f"/proc/{relay_pid}").exists()


def test_busy_is_relayed_and_the_trainer_exits_if_the_relay_dies(probe, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"ros_network": "decisions"})
    latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    probe.node.create_publisher(Bool, "busy", latched_qos).publish(Bool(data=True))
    trainer_process = probe.start_node("trainer")
    probe.wait_until(lambda: probe.wait_for_status("trainer").values[0].value == "True")
    probe.wait_until(lambda: get_endpoint_names(probe, "trainer_outward") == {"busy"})
    assert "busy" not in get_endpoint_names(probe, "trainer")

    os.kill(get_relay_pid(trainer_process), signal.SIGKILL)
    assert trainer_process.wait(30) == 1
    probe.wait_for_log("trainer", "busy stopped with status -9")
