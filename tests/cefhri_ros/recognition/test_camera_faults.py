"""Live cameras with faulty timestamps, gaps, 12-bit pixels or a video codec."""

import array
import functools
import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
import rclpy
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.node import Node
from rclpy.parameter import Parameter
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from cefhri.doctor.camera import check_observation
from cefhri.recognition import lock_step
from cefhri_ros.nodes.doctor import CameraObserver
from cefhri_ros.transport import camera_subscription
from cefhri_ros.transport.camera_subscription import CameraSubscription
from cefhri_ros.transport.messages import create_image_message, seconds_to_stamp, stamp_to_seconds
from dev_support.bag_files import (
    COMPRESSED_IMAGE,
    COMPRESSED_VIDEO,
    FFMPEG_PACKET,
    encode_packets,
    get_frame_index,
    make_indexed_frame,
)
from edge_models.video.image_messages import decode_image_message

FRAME = make_indexed_frame(30, 32)


@pytest.fixture
def harness(start_session):
    return start_session(framing="frame")


@functools.cache
def get_packets():
    return encode_packets([make_indexed_frame(index, 64) for index in range(60)])


def wait_for_message(probe, harness, text):
    """Return the camera's first status whose message contains `text`."""
    return probe.wait_until(lambda: text in (status := harness.get_status()).message and status)


def remove_raw_endpoints(probe, harness):
    """Free the topic for another type, since Fast DDS allows a process only one."""
    harness.session.unsubscribe()
    probe.node.destroy_publisher(harness.camera)


def create_packet_publisher(probe, type_name):
    """Return a publisher on `image`, and a function that publishes the packet of a frame index."""
    message_type = camera_subscription.import_camera_types().get(type_name)
    if message_type is None:
        pytest.skip(f"needs the ROS package of {type_name}, which is not installed")
    publisher = probe.node.create_publisher(message_type, "image", 100)

    def publish_packet(index):
        header = Header(stamp=seconds_to_stamp(100 + index / 30), frame_id="camera")
        fields = {
            FFMPEG_PACKET: {"header": header, "encoding": "libx264"},
            COMPRESSED_VIDEO: {"timestamp": header.stamp, "frame_id": "camera", "format": "h264"},
            COMPRESSED_IMAGE: {"header": header, "format": "h264"},
        }[type_name]
        publisher.publish(message_type(data=array.array("B", get_packets()[index][1]), **fields))

    return publisher, publish_packet


def test_crawling_timestamps_are_reported_and_recognition_continues(probe, harness):
    probe.node.destroy_publisher(probe.clock_publisher)
    microseconds = itertools.count()
    probe.node.create_timer(
        1 / 30,
        lambda: harness.camera.publish(
            create_image_message(FRAME, Header(stamp=seconds_to_stamp(1.6 + next(microseconds) / 1e6)))
        ),
    )
    probe.wait_until(lambda: len(probe.actions) >= 6)
    status = harness.get_status()
    assert status.level == DiagnosticStatus.WARN
    assert "timestamps repeat or hardly advance, so frames are sampled by arrival time" in status.message


def test_lock_step_publisher_gets_a_prediction_for_each_frame_without_a_clock(probe, harness, monkeypatch):
    # A busy machine responds slowly.
    monkeypatch.setattr(lock_step, "MAX_RESPONSE_TIME_S", 60)
    probe.node.destroy_publisher(probe.clock_publisher)
    for _ in range(60):
        probe.predict_frames(harness.camera, [FRAME])
        time.sleep(0.04)
    assert "timestamps" not in harness.get_status().message


def test_arrival_time_and_playback_follow_the_ros_graph(probe):
    subscription = CameraSubscription(probe.node, "image", print, print)
    assert subscription.detect_playback()
    probe.node.set_parameters([Parameter("use_sim_time", value=True)])
    assert not subscription.detect_playback()
    assert subscription.get_arrival_time_s() == pytest.approx(time.time(), abs=60)

    def publish_clock():
        probe.clock_publisher.publish(Clock(clock=seconds_to_stamp(42)))
        return subscription.get_arrival_time_s() == 42

    probe.wait_until(publish_clock)
    probe.node.set_parameters([Parameter("use_sim_time", value=False)])
    probe.node.destroy_publisher(probe.clock_publisher)
    probe.wait_until(lambda: not subscription.detect_playback())
    player = Node("rosbag2_player", namespace=probe.cell)
    player.create_publisher(Image, "image", 1)
    probe.wait_until(subscription.detect_playback)
    player.destroy_node()


def test_gaps_black_images_and_12_bit_pixels_are_reported(probe, harness):
    for _ in range(3):
        probe.time_s += 2
        probe.predict_frames(harness.camera, [FRAME])
    assert "no window of 8 samples fills" in harness.get_status().message
    probe.predict_frames(harness.camera, [0 * FRAME] * 8)
    assert harness.get_status().message.startswith("The image is black.")

    annotated_images = probe.collect_messages(Image, "image_annotated")
    data = array.array("B", np.full(256 * 256, 3200, "<u2").tobytes())
    image = functools.partial(Image, height=256, width=256, step=512, encoding="mono16", data=data)
    probe.wait_until(
        lambda: (
            probe.predict_frames(harness.camera, [None], lambda _, header: image(header=header))
            and annotated_images
        )
    )
    assert decode_image_message(annotated_images[-1])[-1, -1].tolist() == [200] * 3
    status = harness.get_status()
    assert status.level == DiagnosticStatus.WARN
    assert status.message.startswith("The 16-bit pixels use only their low 12 bits")


@pytest.mark.parametrize("type_name", [COMPRESSED_IMAGE, FFMPEG_PACKET, COMPRESSED_VIDEO])
def test_recognizer_joins_a_video_stream_and_loses_no_packet_of_a_burst(type_name, probe, harness):
    remove_raw_endpoints(probe, harness)
    publisher, publish_packet = create_packet_publisher(probe, type_name)
    probe.wait_until(lambda: probe.node.count_publishers(publisher.topic_name))
    harness.session.subscribe()
    frames = []
    CameraSubscription(probe.node, "image", frames.append, print)
    probe.wait_until(lambda: publisher.get_subscription_count() == 2)
    publish_packet(4)
    assert wait_for_message(probe, harness, "until a key frame").level == DiagnosticStatus.WARN
    for index in range(5, 59):
        publish_packet(index)
    probe.wait_until(lambda: len(frames) == 49)
    assert [get_frame_index(frame.read()) for frame in frames] == list(range(10, 59))
    last_sample_s = pytest.approx(100 + 58 / 30)
    probe.wait_until(
        lambda: probe.actions and stamp_to_seconds(probe.actions[-1].header.stamp) == last_sample_s
    )
    assert probe.actions[-1].header.frame_id == "camera"


def test_two_cameras_on_one_topic_adopt_the_type_of_a_late_publisher(probe):
    frames = [[], []]
    for camera_frames in frames:
        CameraSubscription(probe.node, "image", camera_frames.append, print)
    context = rclpy.Context()
    rclpy.init(context=context)
    driver = SimpleNamespace(node=Node("driver", namespace=probe.cell, context=context))
    _, publish_packet = create_packet_publisher(driver, COMPRESSED_IMAGE)
    probe.wait_until(lambda: publish_packet(0) or all(frames))
    driver.node.destroy_node()
    context.shutdown()


def test_doctor_describes_a_video_stream(probe, config):
    publisher, publish_packet = create_packet_publisher(probe, COMPRESSED_IMAGE)
    observer = CameraObserver(probe.node, "image")
    probe.wait_until(publisher.get_subscription_count)

    def list_messages():
        return [
            finding.message for finding in check_observation(observer.create_observation("localhost"), config)
        ]

    publish_packet(9)
    probe.wait_until(lambda: any("until a key frame" in message for message in list_messages()))
    publish_packet(0)
    probe.wait_until(lambda: "They are 64x64 h264." in list_messages())
    assert "The image is black." in list_messages()


def test_message_package_that_is_not_installed_is_named(probe, harness, monkeypatch):
    monkeypatch.setattr(camera_subscription, "import_camera_types", dict)
    status = wait_for_message(probe, harness, "Install ros-$ROS_DISTRO-sensor-msgs")
    assert status.level == DiagnosticStatus.ERROR
