"""Reading and sampling video files, directories of frames and bags."""

import shutil
import struct

import cv2
import numpy as np
import pytest

from dev_support.synthetic import make_frames
from dev_support.video_files import (
    make_compressed_image_fields,
    make_raw_image_fields,
    make_time_coded_frames,
    write_bag,
    write_timestamped_video,
)
from edge_models.errors import VideoError
from edge_models.inference.stream import StreamingRecognizer
from edge_models.roi import NAMED_REGIONS
from edge_models.schema import Sampling
from edge_models.video.reader import load_clip, read_frames, sample_at_interval, sample_frames
from edge_models.video.source import ReadOptions, VideoSource

SAMPLING = Sampling(sample_rate_hz=5, size=8)


def read_time_codes(source):
    """Return the time that each sampled frame's brightness encodes, as in `make_time_coded_frames`."""
    return load_clip(source, SAMPLING).mean(axis=(1, 2, 3)) / 10


def read_checksums(source):
    """Return the time and the pixel sum of every frame."""
    return [(frame.time_s, frame.read().sum()) for frame in read_frames(source)]


def truncate_to_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_variable_rate_video_is_sampled_by_its_timestamps(suffix, tmp_path):
    """The frame rate changes from 30 to 10 to 60 Hz, and the first timestamp is 7 s."""
    times_s = np.concatenate([np.arange(0, 2, 1 / 30), np.arange(2, 4, 0.1), np.arange(4, 6, 1 / 60)])
    frames = make_time_coded_frames(4 * times_s)
    path = write_timestamped_video(tmp_path / f"a{suffix}", frames, times_s + 7, qp="0")
    np.testing.assert_allclose(read_time_codes(path) / 4, np.arange(30) / 5, atol=0.05)


@pytest.mark.parametrize("header_frame_count", [5, 5000])
def test_wrong_frame_count_in_the_header_is_ignored(header_frame_count, tmp_path):
    times_s = np.arange(60) / 30
    frames = make_time_coded_frames(times_s)
    path = write_timestamped_video(tmp_path / "a.avi", frames, times_s, "mjpeg", "yuvj420p")
    expected = read_time_codes(path)
    content = bytearray(path.read_bytes())
    for chunk_id, field_offset in ((b"avih", 24), (b"strh", 40)):
        offset = content.index(chunk_id) + field_offset
        assert struct.unpack_from("<I", content, offset) == (60,)
        struct.pack_into("<I", content, offset, header_frame_count)
    path.write_bytes(content)
    assert len(expected) == 10
    np.testing.assert_array_equal(read_time_codes(path), expected)


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.mkv", "libx264"), ("a.mp4", "libx264")])
def test_truncated_file_is_named_in_the_error(name, codec, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (120, 32, 32, 3), np.uint8)
    path = write_timestamped_video(tmp_path / name, noise, np.arange(120) / 30, codec)
    assert len(read_time_codes(path)) == 20
    truncate_to_half(path)
    with pytest.raises(VideoError, match=f"{name} cannot be read"):
        read_time_codes(path)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi", ".h264"])
def test_span_has_the_same_frames_as_decoding_from_the_start(suffix, tmp_path):
    times_s = np.arange(600) / 30
    frames = make_time_coded_frames(times_s)
    path = write_timestamped_video(tmp_path / f"a{suffix}", frames, times_s, g="100", sc_threshold="0")
    all_checksums = read_checksums(VideoSource(path))
    frame_times_s = [time_s for time_s, _ in all_checksums]
    assert (np.diff(frame_times_s) > 0).all()
    for start_s in np.random.default_rng(0).uniform(0, 0.9 * frame_times_s[-1], 5):
        expected = [
            (time_s, total) for time_s, total in all_checksums if start_s <= time_s + 1e-3 < start_s + 1
        ]
        assert expected
        assert read_checksums(VideoSource(path, (start_s, start_s + 1))) == expected
    span_between_frames = (frame_times_s[9] + 0.005, frame_times_s[9] + 0.01)
    assert len(read_time_codes(VideoSource(path, span_between_frames))) == 1
    with pytest.raises(VideoError, match="from 15 to 301 s goes past its end"):
        read_time_codes(VideoSource(path, (15, 301)))


def test_named_region_selects_one_view_of_a_mosaic_or_the_full_frame(tmp_path):
    mosaic = np.uint8([[50, 100], [0, 200]]).repeat(16, 0).repeat(64, 1)[..., None].repeat(3, 2)
    path = write_timestamped_video(tmp_path / "a.mp4", [mosaic], [0], qp="0")
    time_codes = {
        name: read_time_codes(VideoSource(path, read_options=ReadOptions(region)))[0]
        for name, region in NAMED_REGIONS.items()
    }
    expected = {"whole": 8.75, "inhard-top": 5, "inhard-left": 10, "inhard-right": 20}
    assert time_codes == pytest.approx(expected, abs=0.2)


def test_directory_frames_are_read_in_numeric_order(tmp_path):
    for number, frame in enumerate(make_time_coded_frames(range(20))):
        cv2.imwrite(str(tmp_path / f"Frame {number}.PNG"), frame)
    for ignored_name in ("cover.jpg", "flow_x_1.jpg"):
        (tmp_path / ignored_name).touch()
    source_at_10_hz = VideoSource(tmp_path, read_options=ReadOptions(frame_rate_hz=10))
    assert read_time_codes(source_at_10_hz).tolist() == list(range(0, 20, 2))
    assert read_time_codes(tmp_path).tolist() == [0, 6, 12, 18]
    (tmp_path / "depth_1.png").touch()
    with pytest.raises(VideoError, match="Keep one series"):
        read_time_codes(tmp_path)


@pytest.mark.parametrize("storage", ["MCAP", "SQLITE3"])
def test_bag_gives_the_predictions_of_its_frames(storage, engine, base_model, tmp_path):
    frames = make_frames("red", 10)
    topics = {"/raw": [], "/unstamped": []}
    for index, rgb in enumerate(frames):
        recorded_s = 100.03 + index / 5
        topics["/raw"].append((recorded_s, 5 + index / 5, make_raw_image_fields(rgb, "bgr8", padding=2)))
        topics["/unstamped"].append((recorded_s, 0, make_compressed_image_fields(rgb)))
    bag_path = write_bag(tmp_path / "shift 1", topics, storage)
    storage_file = next(bag_path.glob("shift*"))
    upper_case_copy = shutil.copy(storage_file, tmp_path / storage_file.name.upper())
    recognizer = StreamingRecognizer(engine, base_model)
    expected = [recognizer.predict_step(rgb) for rgb in frames]
    for path, topic in ((bag_path, "raw"), (upper_case_copy, "/unstamped")):
        source = VideoSource(path, read_options=ReadOptions(topic=topic))
        times_s, predictions = zip(
            *StreamingRecognizer(engine, base_model).predict_source(source), strict=True
        )
        assert list(predictions) == expected
        assert times_s == pytest.approx(np.arange(10) / 5)

    assert len(read_time_codes(VideoSource(bag_path, (0.5, 1.3), ReadOptions(topic="raw")))) == 4
    with pytest.raises(VideoError, match=r"several image topics. Give --topic one of: /raw, /unstamped"):
        read_time_codes(bag_path)
    storage_file.write_bytes(b"not a bag" * 100)
    with pytest.raises(VideoError, match="cannot be read as a ROS 2 bag"):
        read_time_codes(VideoSource(bag_path, read_options=ReadOptions(topic="raw")))


def test_corrupted_bag_frame_is_dropped_and_timestamps_may_jump_back(tmp_path, caplog):
    fields = [make_compressed_image_fields(rgb) for rgb in make_time_coded_frames(range(8))]
    fields[2]["data"] = fields[2]["data"][:20]
    images = [(index / 5, 50 + index % 5 / 5, image_fields) for index, image_fields in enumerate(fields)]
    samples = list(sample_frames(write_bag(tmp_path / "bag", {"/image": images}), SAMPLING))
    assert [(sample.pixels.max() / 10, sample.is_restart) for sample in samples] == [
        (index, index in (0, 5)) for index in (0, 1, 3, 4, 5, 6, 7)
    ]
    assert "1 frames of" in caplog.text


def test_bag_with_only_depth_images_is_rejected(tmp_path):
    depth_fields = make_raw_image_fields(make_frames("red", 1)[0], "mono16") | {"encoding": "16UC1"}
    with pytest.raises(VideoError, match="which is depth"):
        read_time_codes(write_bag(tmp_path / "bag", {"/depth": [(1, 1, depth_fields)]}))


def test_interval_sampling_replaces_a_corrupted_frame_with_the_next(tmp_path):
    fields = [make_compressed_image_fields(rgb) for rgb in make_time_coded_frames(range(7))]
    fields[3]["data"] = fields[3]["data"][:20]
    images = [(index, 0, image_fields) for index, image_fields in enumerate(fields)]
    source = VideoSource(write_bag(tmp_path / "bag", {"/image": images}))
    samples = list(sample_at_interval(source, SAMPLING, interval_s=3))
    assert [(time_s, pixels.max() / 10) for time_s, pixels in samples] == [(0, 0), (4, 4), (6, 6)]
    assert {pixels.shape for _, pixels in samples} == {(8, 8, 3)}
