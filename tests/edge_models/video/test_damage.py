"""Recordings with damaged frames, as the reader and `inspect` report them."""

import io

import av
import cv2
import pytest
from typer.testing import CliRunner

from cefhri.cli import app
from dev_support.cli import invoke_cli_json
from dev_support.numbered_videos import (
    RATE_HZ,
    damage_packet,
    encode_video,
    make_numbered_frame,
    read_frame_index,
)
from edge_models.errors import VideoError
from edge_models.schema import Sampling
from edge_models.video import reader
from edge_models.video.damage import DamageCounter
from edge_models.video.reader import load_clip, read_frames
from edge_models.video.source import ReadOptions, VideoSource

FRAME_COUNT = 75


def read_indices(path, span=None):
    """Return the indices of the frames, which must match their times, and the number of damaged frames."""
    damage = DamageCounter()
    frames = list(read_frames(VideoSource(path, span), damage))
    indices = [read_frame_index(frame.read()) for frame in frames]
    assert [frame.time_s * RATE_HZ for frame in frames] == pytest.approx(indices)
    return indices, damage.frame_count


def write_frame_directory(directory, damaged_indices):
    directory.mkdir(parents=True)
    for index in range(30):
        _, encoded = cv2.imencode(".png", make_numbered_frame(index))
        (directory / f"{index}.png").write_bytes(encoded[: 40 if index in damaged_indices else None])
    return directory


@pytest.mark.parametrize("packet_index", [0, 30, FRAME_COUNT - 1])
@pytest.mark.parametrize("container_format", ["avi", "matroska", "mov"])
def test_damaged_frame_costs_one_frame(container_format, packet_index, tmp_path):
    path = tmp_path / "a"
    path.write_bytes(damage_packet(encode_video(container_format, range(FRAME_COUNT), "mjpeg"), packet_index))
    assert read_indices(path) == ([index for index in range(FRAME_COUNT) if index != packet_index], 1)
    assert read_indices(path, (1.6, 2)) == (list(range(40, 50)), 0)


def test_frames_that_depend_on_a_damaged_first_frame_are_counted_and_shift_no_span(tmp_path):
    path = tmp_path / "a.mp4"
    path.write_bytes(damage_packet(encode_video("mp4", range(FRAME_COUNT)), 0))
    assert read_indices(path) == (list(range(25, FRAME_COUNT)), 25)
    assert read_indices(path, (1.6, 2)) == (list(range(40, 50)), 0)


def test_file_that_is_truncated_between_two_packets_is_rejected(tmp_path):
    path = tmp_path / "a.mp4"
    with (
        av.open(io.BytesIO(encode_video("mp4", range(FRAME_COUNT)))) as source,
        av.open(path, "w", container_options={"movflags": "faststart"}) as container,
    ):
        stream = container.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                container.mux(packet)
    with av.open(path) as container:
        position = [packet.pos for packet in container.demux()][40]
    path.write_bytes(path.read_bytes()[:position])
    with pytest.raises(VideoError, match=r"a\.mp4 cannot be read"):
        read_indices(path)


def test_damaged_image_in_a_directory_is_replaced_by_the_next(tmp_path):
    sampling = Sampling(sample_rate_hz=5, size=96)
    clip = load_clip(write_frame_directory(tmp_path / "a", {0, 12}), sampling)
    assert [read_frame_index(pixels) for pixels in clip] == [1, 6, 13, 18, 24]
    with pytest.raises(VideoError, match="has only damaged frames"):
        load_clip(write_frame_directory(tmp_path / "b", range(30)), sampling)


def test_inspect_counts_damaged_frames_even_if_they_are_not_sampled(tmp_path):
    directory = write_frame_directory(tmp_path / "wave" / "a", {3, 12})
    path = tmp_path / "wave" / "b.mp4"
    path.write_bytes(damage_packet(encode_video("mp4", range(FRAME_COUNT)), 30))
    arguments = ["inspect", str(tmp_path), "--sheet", str(tmp_path / "sheet.png")]
    (report,) = invoke_cli_json(*arguments)
    assert (report["damaged_frames"], report["skipped"], report["seconds"]["total"]) == (3, [], 4)
    assert report["damaged_clips"] == [
        {"clip": str(directory), "damaged_frames": 2},
        {"clip": str(path), "damaged_frames": 1},
    ]
    assert "3 damaged frames in 2 clips" in CliRunner().invoke(app, arguments).stdout


def test_inspection_decodes_no_complete_image_that_is_not_sampled(tmp_path, monkeypatch):
    decoded_paths = []
    monkeypatch.setattr(reader, "read_image", lambda path, estimator: decoded_paths.append(path))
    source = VideoSource(write_frame_directory(tmp_path / "a", {3}))
    assert len(list(read_frames(source, DamageCounter(is_exhaustive=True)))) == 30
    # The last image is decoded to find the bit depth.
    assert [path.stem for path in decoded_paths] == ["29", "3"]


@pytest.mark.parametrize(("container_format", "codec"), [("h264", "libx264"), ("hevc", "libx265")])
def test_damaged_key_frame_of_a_bare_stream_shifts_no_later_span(container_format, codec, tmp_path):
    content = encode_video(container_format, range(100), codec)
    with av.open(io.BytesIO(content)) as container:
        key_frame = [bytes(packet) for packet in container.demux() if packet.is_keyframe][1]
    # The slice keeps its start code and NAL unit header, so it is still a packet.
    header_length = key_frame.rindex(b"\0\0\1") + (4 if container_format == "h264" else 5)
    path = tmp_path / f"a.{container_format}"
    path.write_bytes(content.replace(key_frame, key_frame[:header_length].ljust(len(key_frame), b"\xff")))
    frames = read_frames(VideoSource(path, (3.2, 3.6), ReadOptions(frame_rate_hz=RATE_HZ)))
    assert [read_frame_index(frame.read()) for frame in frames] == list(range(80, 90))
    damage = DamageCounter()
    assert len(list(read_frames(VideoSource(path), damage))) + damage.frame_count >= 100


def test_joined_segment_of_another_codec_is_counted_as_damaged(tmp_path):
    path = tmp_path / "a.ts"
    path.write_bytes(encode_video("mpegts", range(100), "mpeg2video") + encode_video("mpegts", range(50)))
    damage = DamageCounter()
    assert len(list(read_frames(VideoSource(path), damage))) + damage.frame_count == pytest.approx(150, abs=3)


def test_span_whose_frames_are_all_lost_does_not_show_an_earlier_frame(tmp_path):
    path = tmp_path / "a.mov"
    path.write_bytes(damage_packet(encode_video("mov", range(FRAME_COUNT), "mjpeg"), 25))
    with pytest.raises(VideoError, match="has only damaged frames"):
        load_clip(VideoSource(path, (1, 1.04)), Sampling(sample_rate_hz=5, size=96))


def test_tag_that_is_not_utf8_is_ignored(tmp_path):
    content = encode_video("avi", range(5), "mjpeg")
    assert b"Lavf" in content
    path = tmp_path / "a.avi"
    path.write_bytes(content.replace(b"Lavf", "café".encode("latin-1")))
    assert read_indices(path) == (list(range(5)), 0)
