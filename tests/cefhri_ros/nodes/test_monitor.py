"""The output formats of the monitor node."""

import pytest
from cefhri_msgs.msg import Action
from std_msgs.msg import Header

from cefhri_ros.transport.messages import seconds_to_stamp
from dev_support.synthetic import write_config

TEXT_LINE = "12.5  CELL/left  version 3   75%  waving"
JSON_LINE = '{"cell": "CELL/left", "time_s": 12.5, "label": "waving", "score": 0.75, "model_version": 3}'


@pytest.mark.parametrize(
    ("flags", "expected_line"), [([], TEXT_LINE), (["--json"], JSON_LINE)], ids=["text", "json"]
)
def test_a_prediction_is_printed_with_its_cell_and_camera(probe, backbone, tmp_path, flags, expected_line):
    write_config(tmp_path, backbone, cell={"cameras": ["left", "right"]})
    action = Action(header=Header(stamp=seconds_to_stamp(12.5)), label="waving", score=0.75, model_version=3)
    action_publisher = probe.node.create_publisher(Action, "left/action", 1)
    probe.node.create_timer(0.1, lambda: action_publisher.publish(action))
    probe.start_node("monitor", *flags, probe.cell)
    probe.wait_for_log("monitor", expected_line.replace("CELL", probe.cell) + "\n")
