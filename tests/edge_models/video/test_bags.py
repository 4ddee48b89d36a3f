"""Bags whose recorder was killed, whose files are damaged, or whose times are wrong."""

import shutil
import sqlite3
import struct
from contextlib import closing, suppress

import lz4.frame
import numpy as np
import pytest

from dev_support.bag_files import (
    EPOCH_S,
    get_frame_index,
    make_image_entries,
    make_indexed_frame,
    write_camera_bag,
)
from dev_support.video_files import make_raw_image_fields
from edge_models.datasets.loader import DatasetOptions, load_dataset
from edge_models.errors import VideoError
from edge_models.schema import Sampling
from edge_models.video.damage import DamageCounter
from edge_models.video.reader import read_frames, sample_frames
from edge_models.video.source import VideoSource

SAMPLING = Sampling(size=8, sample_rate_hz=5)
RAW_IMAGE = "sensor_msgs/msg/Image"
FORMATS = [
    ("MCAP", "NONE"),
    ("MCAP", "STORAGE"),
    ("MCAP", "FILE"),
    ("SQLITE3", "NONE"),
    ("SQLITE3", "MESSAGE"),
    ("SQLITE3", "FILE"),
]


def read_indices(path, span=None):
    """Return the index of each readable frame, and the number of damaged ones."""
    damage = DamageCounter()
    images = [frame.read() for frame in read_frames(VideoSource(path, span), damage)]
    return [get_frame_index(rgb) for rgb in images if rgb is not None], damage.frame_count


def sample_indices(path, span=None):
    return [get_frame_index(sample.pixels) for sample in sample_frames(VideoSource(path, span), SAMPLING)]


def write_splits(directory, index_ranges, name_format="shift_{}", **options):
    """Write a storage file for each of `index_ranges` and no metadata, and return their paths."""
    directory.mkdir(parents=True)
    paths = []
    for number, indices in enumerate(index_ranges):
        path = write_camera_bag(directory / "part", make_image_entries(indices), **options)
        paths.append(path.rename(directory / path.name.replace("part", name_format.format(number))))
        shutil.rmtree(path.parent)
    return paths


def make_raw_entries(frame_count, size):
    return [
        (recorded_s, timestamp_s, make_raw_image_fields(make_indexed_frame(index, size), "rgb8"))
        for index, (recorded_s, timestamp_s, _) in enumerate(make_image_entries(range(frame_count)))
    ]


def list_records(data):
    """Return the opcode, start and stop of each top-level record of an MCAP file."""
    records, start = [], 8
    while start < len(data) - 8:
        opcode, length = struct.unpack_from("<BQ", data, start)
        records.append((opcode, start, start := start + 9 + length))
    return records


def list_chunks(data):
    return [(start, stop) for opcode, start, stop in list_records(data) if opcode == 6]


@pytest.mark.parametrize(("storage", "compression"), FORMATS)
def test_splits_without_metadata_are_one_recording(storage, compression, tmp_path):
    ranges = [range(start, start + 3) for start in range(0, 36, 3)]
    last_path = write_splits(tmp_path / "shift", ranges, storage=storage, compression=compression)[-1]
    last_path.with_name(last_path.name.replace("11", "12")).touch()
    assert read_indices(tmp_path / "shift") == (list(range(36)), 0)
    (tmp_path / "shift" / "metadata.yaml").touch()
    assert read_indices(tmp_path / "shift", (2.5, 3.5)) == (list(range(25, 35)), 0)


def test_dataset_tells_the_splits_of_a_bag_from_separate_recordings(tmp_path):
    consecutive, separate = [range(5), range(5, 10)], [range(5), range(50, 55)]
    write_splits(tmp_path / "pick", consecutive, "pick_{}")
    write_splits(tmp_path / "wave" / "shift", separate)
    write_splits(tmp_path / "wave" / "renamed", consecutive, "{}_rosbag2_2026_01_02-03_04_05")
    write_splits(tmp_path / "wave" / "takes", separate, "take_{}", compression="FILE")
    paths = [video.path for video in load_dataset(tmp_path, DatasetOptions()).videos]
    assert [str(path.relative_to(tmp_path)) for path in paths] == [
        "pick/pick_0.mcap",
        "pick/pick_1.mcap",
        "wave/renamed",
        "wave/shift",
        "wave/takes/take_0.mcap.zstd",
        "wave/takes/take_1.mcap.zstd",
    ]
    (tmp_path / "spans.csv").write_text("path,start,end,label\nwave/shift,0,1,a\nshift_1.mcap,0,1,b\n")
    videos = load_dataset(tmp_path / "spans.csv", DatasetOptions()).videos
    assert [video.path.name for video in videos] == ["shift", "shift_1.mcap"]


def test_partial_compressed_copy_of_a_split_is_ignored(tmp_path):
    (path,) = write_splits(tmp_path / "shift", [range(5)])
    shutil.copy(write_splits(tmp_path / "other", [range(2)], compression="FILE")[0], path.parent)
    assert read_indices(path.parent) == (list(range(5)), 0)


def test_spans_keep_their_times_if_the_first_split_is_lost(tmp_path, caplog):
    first_path, _ = write_splits(tmp_path / "shift", [range(10), range(10, 20)])
    metadata = (
        "rosbag2_bagfile_information:\n  relative_file_paths: [shift_0.mcap, shift_1.mcap]\n"
        f"  starting_time: {{nanoseconds_since_epoch: {EPOCH_S * 10**9}}}\n"
    )
    (tmp_path / "shift" / "metadata.yaml").write_text(metadata)
    first_path.rename(first_path.with_name("recovered.mcap"))
    assert read_indices(tmp_path / "shift", (0.5, 1.3)) == ([10, 11, 12], 0)
    assert "1 of the 2 files" in caplog.text


@pytest.mark.parametrize("compression", ["NONE", "STORAGE"])
def test_mcap_cut_anywhere_keeps_every_complete_chunk(compression, tmp_path):
    path = write_camera_bag(tmp_path / "bag", make_image_entries(range(20)), compression=compression)
    data = path.read_bytes()
    chunks = list_chunks(data)
    for length in np.random.default_rng(0).integers(chunks[0][1], len(data), 25):
        (tmp_path / f"{length}.mcap").write_bytes(data[:length])
        indices, damaged_count = read_indices(tmp_path / f"{length}.mcap")
        assert indices == list(range(len(indices)))
        assert len(indices) >= 5 * sum(stop <= length for _, stop in chunks)
        assert damaged_count or not any(start < length < stop for start, stop in chunks)


@pytest.mark.parametrize("has_summary", [True, False])
@pytest.mark.parametrize(
    ("compression", "offset", "lost_indices"),
    [
        ("STORAGE", 0, range(5, 10)),
        ("STORAGE", 55, range(5, 10)),
        ("NONE", 0, []),
        ("NONE", 49, [5]),
        ("NONE", 80, [5]),
    ],
    ids=["compressed chunk header", "compressed records", "chunk header", "message header", "message"],
)
def test_damage_in_an_mcap_costs_only_its_chunk_or_message(
    compression, offset, lost_indices, has_summary, tmp_path
):
    path = write_camera_bag(tmp_path / "bag", make_image_entries(range(20)), compression=compression)
    data = bytearray(path.read_bytes())
    start = list_chunks(data)[1][0] + offset
    data[start : start + 12] = b"\xfe" * 12
    path.write_bytes(data if has_summary else data[:-50])
    expected_indices = [index for index in range(20) if index not in lost_indices]
    assert read_indices(path.parent) == (expected_indices, len(lost_indices))
    assert read_indices(path.parent, (1, 2)) == (list(range(10, 20)), 0)


@pytest.mark.parametrize(("opcode", "offset"), [(8, 34), (11, 37)], ids=["chunk length", "start time"])
def test_mcap_with_a_damaged_summary_is_scanned(opcode, offset, tmp_path):
    path = write_camera_bag(tmp_path / "bag", make_image_entries(range(20)))
    data = bytearray(path.read_bytes())
    start = next(record[1] for record in list_records(data) if record[0] == opcode) + offset
    data[start : start + 2] = b"\xfe\xfe"
    path.write_bytes(data)
    assert read_indices(path, (0, 1.2)) == (list(range(12)), 0)


@pytest.mark.parametrize("layout", ["lz4", "unchunked"])
def test_mcap_with_lz4_or_without_chunks_is_read(layout, tmp_path):
    data = write_camera_bag(tmp_path / "bag", make_image_entries(range(12))).read_bytes()
    output = data[: list_chunks(data)[0][0]]
    for start, stop in list_chunks(data):
        content = data[start + 49 : stop]
        if layout == "lz4":
            records = lz4.frame.compress(content)
            content = data[start + 9 : start + 37] + struct.pack("<I3sQ", 3, b"lz4", len(records)) + records
            content = struct.pack("<BQ", 6, len(content)) + content
        output += content
    (tmp_path / "copy.mcap").write_bytes(output)
    assert read_indices(tmp_path / "copy.mcap") == (list(range(12)), 0)


def test_db3_cut_off_or_with_a_damaged_page_keeps_its_other_messages(tmp_path):
    path = write_camera_bag(tmp_path / "bag", make_raw_entries(60, 20), RAW_IMAGE, storage="SQLITE3")
    data = path.read_bytes()
    page_start = data.index(bytes(make_indexed_frame(30)[0])) // 4096 * 4096
    path.write_bytes(data[:page_start] + bytes(4096) + data[page_start + 4096 :])
    indices, damaged_count = read_indices(path)
    assert (len(indices) + damaged_count, indices[-1]) == (60, 59)
    assert 0 < damaged_count <= 4
    path.write_bytes(data[: page_start + 100])
    indices, damaged_count = read_indices(path)
    assert indices == list(range(len(indices)))
    assert len(indices) >= 28
    assert damaged_count


def test_db3_write_ahead_log_is_read_and_left_unchanged(tmp_path):
    path = write_camera_bag(tmp_path / "bag", make_image_entries(range(5)), storage="SQLITE3")
    later_path = write_camera_bag(tmp_path / "later", make_image_entries(range(5, 9)), storage="SQLITE3")
    killed_directory = tmp_path / "killed #1?"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("ATTACH ? AS later", (str(later_path),))
        database.execute(
            "INSERT INTO main.messages SELECT NULL, topic_id, timestamp, data FROM later.messages"
        )
        shutil.copytree(path.parent, killed_directory)
    contents = {path: path.read_bytes() for path in killed_directory.iterdir()}
    assert read_indices(killed_directory) == (list(range(9)), 0)
    assert {path: path.read_bytes() for path in killed_directory.iterdir()} == contents


@pytest.mark.parametrize(("storage", "compression"), FORMATS)
def test_random_damage_gives_frames_or_a_video_error(storage, compression, tmp_path):
    entries = make_image_entries(range(20))
    path = write_camera_bag(tmp_path / "bag", entries, storage=storage, compression=compression)
    original = path.read_bytes()
    rng = np.random.default_rng(0)
    for trial in range(25):
        data = bytearray(original)
        start, length = rng.integers(len(data)), rng.choice([1, 8, 200])
        data[start : start + length] = rng.bytes(length)
        damaged_path = tmp_path / path.name.replace("bag", str(trial))
        damaged_path.write_bytes(data)
        with suppress(VideoError):
            assert len(read_indices(damaged_path)[0]) <= len(entries)


def test_damaged_sampled_frame_is_replaced_by_the_next(tmp_path):
    entries = make_image_entries(range(30), rate_hz=30)
    entries[6][2]["data"] = entries[6][2]["data"][:20]
    assert sample_indices(write_camera_bag(tmp_path / "bag", entries)) == [0, 7, 12, 18, 24]


@pytest.mark.parametrize("factor", [0, 1e-9, 0.5, 2, 1000])
def test_bag_with_faulty_timestamps_is_sampled_by_recording_time(factor, tmp_path):
    entries = [
        (time_s, 5 + factor * (time_s - EPOCH_S), fields)
        for time_s, _, fields in make_image_entries(range(60))
    ]
    path = write_camera_bag(tmp_path / "bag", entries)
    assert sample_indices(path) == list(range(0, 60, 2))
    assert sample_indices(path, (2, 2.6)) == [20, 22, 24]


@pytest.mark.parametrize("interval_s", [0, 0.001, 5])
def test_bag_of_a_converter_has_its_samples_and_spans_by_timestamp(interval_s, tmp_path):
    entries = [
        (EPOCH_S + 500 + index * interval_s, timestamp_s, fields)
        for index, (_, timestamp_s, fields) in enumerate(make_image_entries(range(60)))
    ]
    path = write_camera_bag(tmp_path / "bag", entries)
    assert sample_indices(path) == list(range(0, 60, 2))
    assert sample_indices(path, (4, 4.6)) == [40, 42, 44]


def test_bag_of_a_slow_simulator_is_sampled_by_timestamp(tmp_path):
    entries = [
        (2 * time_s - EPOCH_S, time_s - EPOCH_S, fields)
        for time_s, _, fields in make_image_entries(range(60))
    ]
    assert sample_indices(write_camera_bag(tmp_path / "bag", entries, has_clock=True)) == list(
        range(0, 60, 2)
    )


def test_dark_span_of_a_12_bit_bag_is_scaled_like_the_rest(tmp_path):
    entries = make_raw_entries(60, 16)
    for index, (_, _, fields) in enumerate(entries):
        data = np.full(16 * 16, index * 64, "<u2").view(np.uint8)
        fields.update(encoding="mono16", step=32, data=data)
    path = write_camera_bag(tmp_path / "bag", entries, RAW_IMAGE)
    assert read_indices(path, (0.2, 0.5)) == ([2, 3, 4], 0)


@pytest.mark.parametrize("interval_s", [0, 0.001])
def test_bag_without_any_usable_clock_is_rejected(interval_s, tmp_path):
    entries = make_image_entries(range(30))
    write_camera_bag(
        tmp_path / "bag", [(EPOCH_S + index * interval_s, 0, entry[2]) for index, entry in enumerate(entries)]
    )
    with pytest.raises(VideoError, match="unusable timestamps and recording times: 30 frames"):
        sample_indices(tmp_path / "bag")


def test_ros1_bag_is_named_with_its_converter(tmp_path):
    (tmp_path / "wave").mkdir()
    (tmp_path / "wave" / "a.bag").write_bytes(b"#ROSBAG V2.0\n" + bytes(100))
    (video,) = load_dataset(tmp_path, DatasetOptions()).videos
    with pytest.raises(VideoError, match=r"ROS 1 bag.*rosbags-convert"):
        sample_indices(video.path)
