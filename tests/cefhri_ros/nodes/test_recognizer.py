"""The recognizer node's predictions, model updates and lifecycle."""

import array

import cv2
import pytest
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image

from cefhri import Recognizer
from cefhri.storage.cell import open_model_store
from cefhri_ros.transport.messages import create_image_message, stamp_to_seconds
from dev_support.models import randomize_model
from dev_support.ros_probe import FRAME_ID, predict_reference
from dev_support.synthetic import make_frames


def make_png_message(rgb, header):
    _, png = cv2.imencode(".png", rgb[..., ::-1])
    return CompressedImage(header=header, format="png", data=array.array("B", png.tobytes()))


@pytest.mark.parametrize(
    ("message_type", "qos", "make_message"),
    [(Image, 10, create_image_message), (CompressedImage, qos_profile_sensor_data, make_png_message)],
    ids=["raw and reliable", "compressed and best effort"],
)
def test_the_node_publishes_the_predictions_of_the_python_api(
    probe, config, base_model, message_type, qos, make_message
):
    probe.start_node("recognizer")
    frames = [*make_frames("red", 6), *make_frames("blue", 6)]
    actions = probe.predict_frames(probe.create_camera(message_type, qos), frames, make_message)
    expected_predictions = predict_reference(Recognizer(base_model, config.cell), frames)
    for action, expected in zip(actions, expected_predictions, strict=True):
        assert (action.label, action.model_version, action.header.frame_id) == (expected.label, 0, FRAME_ID)
        assert {result.class_id: result.score for result in action.results} == pytest.approx(expected.scores)
    assert stamp_to_seconds(actions[-1].header.stamp) == pytest.approx(probe.time_s)


def test_a_new_version_is_served_without_a_dropped_frame_and_after_a_restart(probe, config, base_model):
    probe.start_node("recognizer")
    camera = probe.create_camera()
    probe.predict_frames(camera, make_frames("red", 3))
    open_model_store(config, probe.cell).install_version("v7", randomize_model(base_model, 7))
    versions = [action.model_version for action in probe.predict_frames(camera, make_frames("red", 25))]
    assert versions == sorted(versions)
    assert set(versions) == {0, 7}

    probe.processes.stop("recognizer")
    probe.wait_until(lambda: not camera.get_subscription_count())
    probe.start_node("recognizer")
    assert probe.predict_frames(probe.create_camera(), make_frames("red", 1))[0].model_version == 7


def test_another_node_can_drive_the_lifecycle(probe):
    def trigger_transition(transition_id):
        transition = Transition(id=transition_id)
        assert probe.call_service(ChangeState, "recognizer/change_state", transition=transition).success

    probe.start_node("recognizer", "--no-autostart")
    for _ in range(2):
        probe.wait_for_status("recognizer", "Not configured")
        trigger_transition(Transition.TRANSITION_CONFIGURE)
        trigger_transition(Transition.TRANSITION_ACTIVATE)
        camera = probe.create_camera()
        assert len(probe.predict_frames(camera, make_frames("red", 2))) == 2
        trigger_transition(Transition.TRANSITION_DEACTIVATE)
        probe.wait_until(lambda camera=camera: not camera.get_subscription_count())
        trigger_transition(Transition.TRANSITION_CLEANUP)
