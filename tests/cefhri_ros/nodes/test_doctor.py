"""The findings of `cefhri doctor` for real camera topics. No traffic leaves loopback."""

from concurrent.futures import ThreadPoolExecutor

from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image

from cefhri.config.settings import load_config
from cefhri.doctor.camera import check_cameras
from dev_support.synthetic import make_frames, write_config, write_video


def test_each_camera_is_checked_on_its_own_topic(probe, backbone, tmp_path):
    video_path = write_video(tmp_path / "red.mp4", make_frames("red", 60), rate_hz=30)
    probe.start_node("camera", "--source", video_path)
    images = probe.collect_messages(Image, "image")
    probe.wait_until(lambda: images)
    depth_publisher = probe.node.create_publisher(Image, "depth/image", qos_profile_sensor_data)
    probe.node.create_timer(0.5, lambda: depth_publisher.publish(Image(encoding="16UC1")))
    probe.node.create_publisher(Image, "stalled/image", 1)
    cameras = [{"name": "working", "image_topic": "image"}, "depth", "absent", "stalled"]
    (tmp_path / "doctor").mkdir()
    config_path = write_config(tmp_path / "doctor", backbone, cell={"cameras": cameras})

    # The generator runs on another thread, because the probe must keep publishing meanwhile.
    generator = check_cameras(load_config(config_path), config_path, "cell", ["-r", f"__ns:=/{probe.cell}"])
    with ThreadPoolExecutor() as executor:
        findings_future = executor.submit(list, generator)
        probe.wait_until(findings_future.done)
    findings = findings_future.result()

    working_findings = findings[:4]
    assert [finding.level for finding in working_findings] == ["ok"] * 4, findings
    assert working_findings[2].message == "They are 32x32 rgb8."
    assert working_findings[3].message == "Only this machine can see it."

    depth_qos, depth_rate, depth_encoding, depth_scope = findings[4:8]
    assert "best effort" in depth_qos.message
    assert (depth_rate.level, depth_encoding.level) == ("fail", "fail")
    assert "the model takes 5" in depth_rate.message
    assert "depth" in depth_encoding.message
    assert depth_encoding.hint
    assert depth_encoding.hint not in depth_encoding.message
    assert "subnet" not in depth_scope.message

    absent_finding = findings[8]
    assert f"Nothing publishes images on /{probe.cell}/absent/image" in absent_finding.message
    assert f"/{probe.cell}/image" in absent_finding.message

    stalled_rate = findings[10]
    assert "No frame arrives" in stalled_rate.message
    assert "as the same user" in stalled_rate.hint
