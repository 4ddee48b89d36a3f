"""One camera's topics, with the encodings, frame rates and timestamps that real drivers publish."""

import array

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from cefhri import Recognizer
from cefhri.storage.cell import open_clip_store
from cefhri_ros.transport.messages import create_image_message, seconds_to_stamp, stamp_to_seconds
from dev_support.ros_probe import predict_reference
from dev_support.synthetic import make_frames, write_config
from dev_support.video_files import (
    RAW_ENCODINGS,
    get_expected_rgb,
    make_compressed_image_fields,
    make_raw_image_fields,
    write_timestamped_video,
)
from edge_models.roi import Region
from edge_models.tracking.options import TrackingOptions
from edge_models.video.image_messages import decode_image_message
from edge_models.video.reader import load_clip, read_frames
from edge_models.video.source import ReadOptions, VideoSource

# A 48x48 image of three vertical bars.
COLOR_BARS = np.uint8([[[255, 0, 0], [20, 200, 60], [30, 90, 220]]]).repeat(48, 0).repeat(16, 1)
# One pixel in the middle of each bar, in a row below the caption.
BAR_CENTERS = np.s_[30, 8::16]


def make_message_from_fields(fields, header):
    message_type = CompressedImage if "format" in fields else Image
    return message_type(header=header, **fields | {"data": array.array("B", fields["data"].tobytes())})


def publish_frame(camera, rgb, timestamp_s):
    camera.publish(create_image_message(rgb, Header(stamp=seconds_to_stamp(timestamp_s))))


def publish_and_collect_scores(probe, camera, frames, timestamps_s, sampled_indices):
    """Publish `frames`, and return the scores of the predictions.

    It waits for a prediction after each of `sampled_indices`, so that no queue drops a frame.
    """
    probe.actions.clear()
    for index, (rgb, timestamp_s) in enumerate(zip(frames, timestamps_s, strict=True)):
        publish_frame(camera, rgb, timestamp_s)
        expected_count = sum(sampled_index <= index for sampled_index in sampled_indices)
        probe.wait_until(lambda expected_count=expected_count: len(probe.actions) >= expected_count)
    return [action.score for action in probe.actions]


def compute_reference_scores(recognizer, frames):
    return [prediction.score for prediction in predict_reference(recognizer, frames)]


def test_segments_annotated_images_and_diagnostics_follow_the_camera(probe, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"unknown_below": 0})
    annotated_images = probe.collect_messages(Image, "image_annotated")
    probe.start_node("recognizer")
    camera = probe.create_camera()
    frames = make_frames("green", 5, size=256)
    first_action, *_, last_action = probe.predict_frames(camera, frames)
    # Nothing has moved yet in a first frame.
    assert first_action.label == "unknown"
    assert probe.wait_for_status("recognizer", "Recognising").level == DiagnosticStatus.OK

    annotated_rgb = decode_image_message(probe.wait_until(lambda: annotated_images)[0])
    assert np.array_equal(annotated_rgb[64:], frames[0, 64:])
    is_caption_pixel = (annotated_rgb[:21] > 200).all(axis=2)
    assert is_caption_pixel.any()

    for header in (last_action.header, probe.make_next_header()):
        camera.publish(Image(header=header, height=4, width=4, step=16, encoding="32FC1"))
    assert probe.wait_for_status("recognizer", "32FC1").level == DiagnosticStatus.ERROR
    assert probe.wait_for_status("recognizer", "No images").level == DiagnosticStatus.STALE
    probe.wait_until(lambda: len(probe.segments) == 2)
    segment_start, segment_end = probe.segments
    assert (segment_start.label, segment_start.ended) == (last_action.label, False)
    assert (segment_end.label, segment_end.ended) == (last_action.label, True)
    assert stamp_to_seconds(segment_end.end) == pytest.approx(1000.2)
    assert len(probe.actions) == 5


def test_every_encoding_decodes_to_the_same_image_and_an_invalid_frame_is_reported(probe):
    annotated_images = probe.collect_messages(Image, "image_annotated")

    def get_annotated_rgb(camera, fields):
        (action,) = probe.predict_frames(camera, [fields], make_message_from_fields)
        probe.wait_until(lambda: annotated_images and annotated_images[-1].header == action.header)
        return decode_image_message(annotated_images[-1]).astype(int)

    def assert_frame_is_rejected(camera, fields, expected_message):
        action_count = len(probe.actions)
        camera.publish(make_message_from_fields(fields, probe.make_next_header()))
        assert probe.wait_for_status("recognizer", expected_message).level == DiagnosticStatus.ERROR
        assert len(probe.actions) == action_count

    probe.start_node("recognizer")
    camera = probe.create_camera(qos=qos_profile_sensor_data)
    # The additional mono16 is big-endian.
    for index, encoding in enumerate([*RAW_ENCODINGS, "mono16"]):
        # The height and the row padding also change between frames.
        rgb = COLOR_BARS[: 48 - 2 * (index % 3)]
        is_big_endian = index == len(RAW_ENCODINGS)
        fields = make_raw_image_fields(rgb, encoding, padding=index % 4, big_endian=is_big_endian)
        annotated_rgb = get_annotated_rgb(camera, fields)
        assert annotated_rgb.shape == rgb.shape
        expected_colors = get_expected_rgb(rgb, encoding)[BAR_CENTERS]
        np.testing.assert_allclose(annotated_rgb[BAR_CENTERS], expected_colors, atol=3, err_msg=encoding)
    padded_fields = make_raw_image_fields(COLOR_BARS[:, 13:18], "rgb8", padding=1)
    assert padded_fields["step"] == 16
    np.testing.assert_array_equal(get_annotated_rgb(camera, padded_fields)[30], COLOR_BARS[30, 13:18])
    assert_frame_is_rejected(camera, make_raw_image_fields(COLOR_BARS, "rgb8") | {"step": 100}, "step 100")
    depth_fields = make_raw_image_fields(COLOR_BARS, "mono16") | {"encoding": "16UC1"}
    assert_frame_is_rejected(camera, depth_fields, "depth")

    probe.node.destroy_publisher(camera)
    camera = probe.create_camera(CompressedImage)
    jpeg_fields = make_compressed_image_fields(COLOR_BARS, ".jpg")
    truncated_fields = jpeg_fields | {"data": jpeg_fields["data"][:-200]}
    assert_frame_is_rejected(camera, truncated_fields, "not a complete JPEG")
    for fields in (jpeg_fields, make_compressed_image_fields(COLOR_BARS, ".png")):
        annotated_rgb = get_annotated_rgb(camera, fields)
        np.testing.assert_allclose(annotated_rgb[BAR_CENTERS], COLOR_BARS[BAR_CENTERS], atol=3)


def test_frames_are_sampled_by_timestamp_at_any_frame_rate_and_across_gaps(probe, config, base_model):
    probe.start_node("recognizer")
    recognizer = Recognizer(base_model, config.cell)
    camera = probe.create_camera()
    clip = make_frames("red", 10)
    rng = np.random.default_rng(0)
    expected_scores = compute_reference_scores(recognizer, clip)
    # Simulated time from near zero, a gap, a backward jump as in a looping bag, and another gap.
    for rate_hz, start_s in ((15, 0.5), (30, 1.8e9), (60, 20), (30, 24)):
        frames_per_sample = rate_hz // 5
        # Each sample falls in the middle of a run of equal frames.
        frames = clip.repeat(frames_per_sample, axis=0)[frames_per_sample // 2 :][: 9 * frames_per_sample + 1]
        jitter = rng.uniform(-0.1, 0.1, len(frames))
        timestamps_s = start_s + (np.arange(len(frames)) + jitter) / rate_hz
        sampled_indices = range(0, len(frames), frames_per_sample)
        scores = publish_and_collect_scores(probe, camera, frames, timestamps_s, sampled_indices)
        assert scores == pytest.approx(expected_scores, abs=1e-5), rate_hz

    # At half the sample rate, every frame but the first counts as two samples.
    repeated_scores = compute_reference_scores(recognizer, clip[:5].repeat(2, axis=0)[1:])
    scores = publish_and_collect_scores(probe, camera, clip[:5], 50 + np.arange(5) / 2.5, range(5))
    assert scores == pytest.approx(repeated_scores[::2], abs=1e-5)

    # Frames without a timestamp are sampled by their arrival time.
    def publish_without_timestamp():
        publish_frame(camera, clip[0], timestamp_s=0)
        return len(probe.actions) >= 4

    probe.actions.clear()
    probe.wait_until(publish_without_timestamp)

    # A minute of video at once is far faster than the model, which drops the oldest frames.
    def get_last_timestamp_s():
        return stamp_to_seconds(probe.actions[-1].header.stamp)

    burst_frames = make_frames("blue", 300)
    for index, rgb in enumerate(burst_frames):
        publish_frame(camera, rgb, 100 + index / 5)
    probe.wait_until(lambda: get_last_timestamp_s() == pytest.approx(159.8))
    assert len(probe.actions) < len(burst_frames)
    probe.wait_for_status("recognizer", "No images")
    assert get_last_timestamp_s() == pytest.approx(159.8)
    assert probe.wait_for_status("recognizer").level == DiagnosticStatus.STALE


def test_a_file_and_a_topic_give_equal_predictions_and_only_the_region_is_stored(
    probe, base_model, config, backbone, tmp_path
):
    write_config(tmp_path, backbone, cell={"region": [0.5, 0, 1, 1]})
    probe.start_node("recognizer")
    red_and_blue = np.concatenate([make_frames(color, 96, size=48) for color in ("red", "blue")], axis=2)
    offsets_s = np.arange(96) / 30
    video_path = write_timestamped_video(tmp_path / "clip.mp4", red_and_blue, offsets_s)
    frames = [frame.read() for frame in read_frames(VideoSource(video_path))]
    read_options = ReadOptions(Region(0.5, 0, 1, 1), tracking=TrackingOptions("frame"))
    recognizer = Recognizer(base_model, config.cell, read_options=read_options)
    file_predictions = recognizer.predict_video(video_path)
    camera = probe.create_camera()
    topic_scores = publish_and_collect_scores(probe, camera, frames, 1000 + offsets_s, range(0, 96, 6))
    assert topic_scores == pytest.approx([prediction.score for prediction in file_predictions], abs=1e-5)

    clip_store = open_clip_store(config, probe.cell)
    (clip,) = probe.wait_until(clip_store.list_clips)
    stored_frames = load_clip(clip_store.get_video_path(clip.id), base_model.manifest.preprocessing)
    brightest_channels = stored_frames[:, 16, [10, 20]].argmax(axis=-1)
    assert (brightest_channels == 2).all()
