"""The `ask` service, with a real camera topic."""

import array
import itertools

import numpy as np
from cefhri_msgs.srv import Ask
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from cefhri.grounding.federation.plan import create_plan
from cefhri.grounding.federation.runners import train_in_process
from cefhri_ros.transport.messages import create_image_message
from dev_support.bag_files import encode_packets
from dev_support.grounding_data import QUESTION, create_trainer, write_daquar
from dev_support.synthetic import make_frames, write_config


def test_a_question_is_answered_from_the_region_of_a_new_frame_or_fails(probe, backbone, tmp_path):
    trainer = create_trainer(write_daquar(tmp_path / "daquar"), backbone, tmp_path / "client")
    train_in_process([trainer], create_plan(1, round_count=5), tmp_path)
    write_config(tmp_path, backbone, cell={"region": [0.75, 0, 1, 1]})
    probe.start_node("asker", "--model", trainer.model_directory)
    camera = probe.node.create_publisher(Image, "image", qos_profile_sensor_data)
    for color, outside_color in (("blue", "red"), ("red", "blue")):
        rgb = np.concatenate([*make_frames(outside_color, 3), make_frames(color)[0]], axis=1)
        image = create_image_message(rgb, Header(frame_id=color))
        timer = probe.node.create_timer(0.05, lambda image=image: camera.publish(image))
        response = probe.call_service(Ask, "ask", question=f"Robot: {QUESTION}")
        probe.node.destroy_timer(timer)
        assert (response.success, response.answer, response.header.frame_id) == (True, color, color)
        assert response.message == "The model does not know these words: robot."

    response = probe.call_service(Ask, "ask", question=QUESTION)
    assert (response.success, response.answer) == (False, "")
    assert "No image came" in response.message
    probe.wait_until(lambda: not camera.get_subscription_count())

    probe.node.destroy_publisher(camera)
    camera = probe.node.create_publisher(CompressedImage, "image", 10)
    packets = itertools.cycle(encode_packets([rgb] * 10))
    probe.node.create_timer(
        0.05, lambda: camera.publish(CompressedImage(format="h264", data=array.array("B", next(packets)[1])))
    )
    response = probe.call_service(Ask, "ask", question=QUESTION)
    assert (response.success, response.answer) == (True, "red")
