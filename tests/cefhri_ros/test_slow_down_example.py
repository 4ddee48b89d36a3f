"""examples/slow_down.py, run as a separate process."""

import sys
from pathlib import Path

from cefhri_msgs.msg import Action, ClassScore, People, Person
from std_msgs.msg import Float64

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "slow_down.py"


def make_action(label, model_actions=("waving", "walking")):
    return Action(label=label, results=[ClassScore(class_id=name) for name in model_actions])


def make_people(*labels, is_known=True):
    return People(is_known=is_known, people=[Person(label=label) for label in labels])


def test_the_robot_runs_at_full_speed_only_while_everybody_has_another_action(probe):
    ros_arguments = ["-r", f"__ns:=/{probe.cell}", "-p", "action:=waving", "-p", "hold_s:=0.1"]
    ros_arguments += ["-p", "silence_s:=0.5"]
    probe.processes.start("example", [sys.executable, str(EXAMPLE_PATH), "--ros-args", *ros_arguments])
    scales = probe.collect_messages(Float64, "speed_scale")
    action_publisher = probe.node.create_publisher(Action, "action", 1)
    people_publisher = probe.node.create_publisher(People, "people", 1)
    probe.wait_until(lambda: scales)
    assert scales[0].data == 0.25

    def wait_for_stable_scale(expected_scale, action, people):
        """Publish the messages that are not None repeatedly, until four scales in a row are as expected."""

        def publish_messages():
            if action is not None:
                action_publisher.publish(action)
            if people is not None:
                people_publisher.publish(people)

        timer = probe.node.create_timer(0.05, publish_messages)
        scales.clear()
        probe.wait_until(lambda: [scale.data for scale in scales[-4:]] == [expected_scale] * 4)
        probe.node.destroy_timer(timer)

    walking_action, walking_people = make_action("walking"), make_people("walking")
    for action, people in (
        (make_action("waving"), walking_people),
        (make_action("unknown"), walking_people),
        (make_action("walking", model_actions=["walking"]), walking_people),
        (None, walking_people),
        (walking_action, make_people("walking", "waving")),
        (walking_action, make_people("walking", "unknown")),
        (walking_action, make_people(is_known=False)),
        (walking_action, None),
    ):
        wait_for_stable_scale(1, walking_action, walking_people)
        wait_for_stable_scale(0.25, action, people)
    wait_for_stable_scale(1, make_action("idle"), make_people())
    assert "is not one of ['walking']" in probe.processes.read_log("example")
