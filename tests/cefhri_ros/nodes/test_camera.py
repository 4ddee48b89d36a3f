"""The camera node, with files and with streams on loopback."""

import functools
import signal
import subprocess
import threading

import pytest
from rcl_interfaces.srv import GetParameters
from sensor_msgs.msg import Image

from cefhri_ros.transport.messages import stamp_to_seconds
from dev_support.camera_servers import send_mpegts, serve_camera
from dev_support.synthetic import make_frames, write_config, write_video
from edge_models.video.image_messages import decode_image_message


def test_a_file_is_played_in_a_loop(probe, tmp_path):
    images = probe.collect_messages(Image, "image")
    video_path = write_video(tmp_path / "a clip.mp4", make_frames("red", 4), rate_hz=20)
    probe.start_node("camera", "--source", video_path)
    probe.wait_until(lambda: len(images) >= 12)
    timestamps_s = [stamp_to_seconds(image.header.stamp) for image in images]
    assert timestamps_s == sorted(set(timestamps_s))
    assert decode_image_message(images[-1])[16, 16].tolist() == pytest.approx([220, 30, 30], abs=10)


def test_an_unreachable_stream_is_retried_and_its_password_is_not_logged(probe, config):
    # Nothing listens on the broker's port in this test.
    url = f"rtsp://admin:secret@127.0.0.1:{config.broker.port}/user=admin_password=secret"
    camera_process = probe.start_node("camera", "--source", url)
    probe.wait_for_log("camera", "Trying again")
    assert "secret" not in probe.processes.read_log("camera")
    assert camera_process.poll() is None


def test_each_camera_publishes_its_own_source(probe, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"cameras": ["left", "right"]})
    red_path = write_video(tmp_path / "red.mp4", make_frames("red"))
    blue_path = write_video(tmp_path / "blue.mp4", make_frames("blue"))
    left_images = probe.collect_messages(Image, "left/image")
    right_images = probe.collect_messages(Image, "right/image")
    probe.start_node("camera", "--source", f"{red_path}, {blue_path}")
    probe.wait_until(lambda: left_images and right_images)
    assert decode_image_message(left_images[0])[16, 16].argmax() == 0
    assert decode_image_message(right_images[0])[16, 16].argmax() == 2


def test_the_number_of_sources_must_match_the_cameras(probe, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"cameras": ["left", "right"]})
    command = probe.build_command("camera", "--source", "only.mp4")
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "The config has 2 cameras, and source names 1. Give one for each" in result.stderr


def test_a_stream_whose_video_hangs_is_reopened(probe, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"capture": {"timeout_s": 3}})
    images = probe.collect_messages(Image, "image")
    hang_event = threading.Event()
    with serve_camera(functools.partial(send_mpegts, has_video=lambda _: not hang_event.is_set())) as url:
        probe.start_node("camera", "--source", url)
        probe.wait_until(lambda: images)
        hang_event.set()
        probe.wait_for_log("camera", "sent no decodable video for 3 s. Trying again")
        hang_event.clear()
        probe.wait_for_log("camera", "is sending video")


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_parameters_are_served_and_a_signal_stops_it_without_a_simulated_clock(stop_signal, probe, tmp_path):
    video_path = write_video(tmp_path / "a.mp4", make_frames("red"))
    process = probe.start_node("camera", "--source", video_path, ros_arguments=["-p", "use_sim_time:=true"])
    response = probe.call_service(GetParameters, "camera/get_parameters", names=["use_sim_time"])
    assert response.values[0].bool_value
    process.send_signal(stop_signal)
    assert process.wait(timeout=60) == 0
