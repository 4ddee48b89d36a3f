"""`detections_topic`, with real `vision_msgs` messages where that package is installed."""

import sys
from unittest.mock import Mock

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.qos import qos_profile_sensor_data
from std_msgs.msg import Header

from cefhri_ros.transport.messages import seconds_to_stamp
from edge_models.errors import ConfigError
from edge_models.inference import framing_policy

FRAME = np.full((200, 400, 3), 120, np.uint8)


@pytest.fixture
def vision_msgs():
    return pytest.importorskip("vision_msgs.msg", reason="needs ROS's vision_msgs, which is not installed")


def make_detection(vision_msgs, center_x, scores):
    """Return a `Detection2D` of 40x100 pixels, with a hypothesis for each class id in `scores`."""
    detection = vision_msgs.Detection2D()
    detection.bbox.center.position = vision_msgs.Point2D(x=float(center_x), y=100.0)
    detection.bbox.size_x, detection.bbox.size_y = 40.0, 100.0
    hypotheses = [vision_msgs.ObjectHypothesis(class_id=key, score=score) for key, score in scores.items()]
    detection.results = [vision_msgs.ObjectHypothesisWithPose(hypothesis=entry) for entry in hypotheses]
    return detection


def test_a_missing_vision_msgs_is_a_config_error(start_session, monkeypatch):
    monkeypatch.setitem(sys.modules, "vision_msgs.msg", None)
    with pytest.raises(ConfigError, match=r"`detections_topic` needs the ROS package vision_msgs.*Install"):
        start_session(detections_topic="boxes")


@pytest.mark.parametrize("qos", [10, qos_profile_sensor_data], ids=["reliable", "best effort"])
def test_people_come_from_the_topic_and_its_faults_are_reported(
    vision_msgs, probe, start_session, monkeypatch, qos
):
    load_builtin_detector = Mock()
    monkeypatch.setattr(framing_policy, "get_shared_detector", load_builtin_detector)
    harness = start_session(detections_topic="boxes", region=[0.5, 0, 1, 1])
    publisher = probe.node.create_publisher(vision_msgs.Detection2DArray, "boxes", qos)
    probe.wait_until(publisher.get_subscription_count)

    def publish_and_predict(detections, latency_s=0):
        header = Header(stamp=seconds_to_stamp(probe.time_s - latency_s))
        publisher.publish(vision_msgs.Detection2DArray(header=header, detections=detections))
        return harness.predict_people([FRAME])[1]

    action, message = harness.predict_people([FRAME])
    assert (action.label, message.is_known) == ("unknown", False)
    status = harness.get_status()
    assert status.level == DiagnosticStatus.ERROR
    assert f"No detections on /{probe.cell}/boxes," in status.message

    probe.wait_until(
        lambda: publish_and_predict([], latency_s=900) and "latency" in harness.get_status().message
    )

    probe.wait_until(lambda: publish_and_predict([make_detection(vision_msgs, 300, {"1": 0.9})]).is_known)
    assert "class ids ['1']" in harness.get_status().message

    detections = [
        make_detection(vision_msgs, 300, {"person": 0.4}),
        make_detection(vision_msgs, 100, {"person": 0.9}),
        make_detection(vision_msgs, 370, {"person": 0.3, "forklift": 0.6}),
        make_detection(vision_msgs, 230, {}),
    ]
    (person,) = probe.wait_until(lambda: publish_and_predict(detections).people)
    assert list(person.box) == pytest.approx([0.7, 0.25, 0.8, 0.75])
    assert harness.get_status().level == DiagnosticStatus.OK
    load_builtin_detector.assert_not_called()
