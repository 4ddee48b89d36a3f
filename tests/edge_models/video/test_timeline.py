"""Recordings whose timestamps restart, wrap or jump, or that have none."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

from dev_support.numbered_videos import KEYFRAME_INTERVAL, RATE_HZ, encode_video, read_frame_index
from dev_support.video_files import make_time_coded_frames, write_timestamped_video
from edge_models.errors import VideoError
from edge_models.video import decoding
from edge_models.video.reader import read_frames
from edge_models.video.source import ReadOptions, VideoSource

SEGMENTS = (range(60), range(60, 90), range(90, 200))
# MPEG's 33-bit clock of 90 kHz wraps 95443.7 s after zero.
BEFORE_WRAP_S = 95441


def write_file(path, content):
    path.write_bytes(content)
    return path


def concatenate_segments(container_format, codec="libx264", starts_s=(0, 0, 0), heights=(32, 32, 32)):
    return b"".join(
        encode_video(container_format, indices, codec, range(start, start + len(indices)), height)
        for indices, start, height in zip(SEGMENTS, RATE_HZ * np.array(starts_s), heights, strict=True)
    )


def read_indices(path, span=None):
    return [read_frame_index(frame.read()) for frame in read_frames(VideoSource(path, span))]


def restamp_video(container_format, times_ms):
    """Return a file of numbered frames, whose timestamps are `times_ms`."""
    buffer = io.BytesIO()
    with (
        av.open(io.BytesIO(encode_video("mov", range(len(times_ms)), "mjpeg"))) as source,
        av.open(buffer, "w", format=container_format) as container,
    ):
        stream = container.add_stream_from_template(source.streams.video[0])
        for time_ms, packet in zip(times_ms, source.demux(), strict=False):
            packet.time_base, packet.duration = Fraction(1, 1000), 1
            packet.pts = packet.dts = time_ms
            packet.stream = stream
            container.mux(packet)
    return buffer.getvalue()


def assert_continuous(path):
    """Assert that the 200 frames of `path` follow one another, and that random spans have the right ones."""
    assert read_indices(path) == list(range(200))
    times = np.array([frame.time_s * RATE_HZ for frame in read_frames(VideoSource(path))]).round(3)
    # MPEG-PS stores no time for the last frame of a segment, which may then be one period late.
    assert set(np.flatnonzero(times != np.arange(200))) <= {segment[-1] for segment in SEGMENTS}
    assert times == pytest.approx(range(200), abs=1)
    for first in np.random.default_rng(0).integers(0, 170, 6):
        expected = np.flatnonzero((first <= times) & (times < first + 30)).tolist()
        assert read_indices(path, (first / RATE_HZ, (first + 30) / RATE_HZ)) == expected


@pytest.mark.parametrize("starts_s", [(0, 0, 0), (500, 3600, 20), (BEFORE_WRAP_S, 100, BEFORE_WRAP_S)])
@pytest.mark.parametrize(("container_format", "codec"), [("mpegts", "libx264"), ("vob", "mpeg2video")])
def test_concatenated_segments_are_continuous(container_format, codec, starts_s, tmp_path, caplog):
    assert_continuous(write_file(tmp_path / "a", concatenate_segments(container_format, codec, starts_s)))
    assert caplog.text.count("restart or jump") == 1


def test_segments_may_have_different_frame_sizes(tmp_path):
    assert_continuous(write_file(tmp_path / "a.ts", concatenate_segments("mpegts", heights=(32, 64, 16))))


def test_wrong_frame_rate_in_the_codec_header_does_not_shift_the_next_segment(tmp_path):
    times_s = np.arange(25) / 25
    path = write_timestamped_video(tmp_path / "a.ts", make_time_coded_frames(times_s), times_s)
    frames = read_frames(VideoSource(write_file(path, 2 * path.read_bytes())))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(50) / 25)


def test_clock_may_jump_forward_between_key_frames(tmp_path):
    pts = [index + 90_000 * (index > 110) for index in range(200)]
    assert_continuous(write_file(tmp_path / "a.ts", encode_video("mpegts", range(200), pts=pts)))


@pytest.mark.parametrize(("container_format", "pause_s"), [("mpegts", 4), ("mp4", 60), ("matroska", 60)])
def test_real_pause_is_kept(container_format, pause_s, tmp_path):
    pts = [index + pause_s * RATE_HZ * (index >= 30) for index in range(60)]
    path = write_file(tmp_path / "a", encode_video(container_format, range(60), pts=pts))
    assert [frame.time_s * RATE_HZ for frame in read_frames(VideoSource(path))] == pytest.approx(pts)


def test_one_corrupted_timestamp_shifts_no_other_frame(tmp_path):
    content = bytearray(encode_video("mpegts", range(200)))
    with av.open(io.BytesIO(content)) as container:
        position = [packet.pos for packet in container.demux()][3 * KEYFRAME_INTERVAL]
    # One bit of the PES header's PTS and one of its DTS, each worth 5.8 s.
    header_offset = content.index(b"\0\0\1\xe0", position)
    for field_offset in (9, 14):
        content[header_offset + field_offset + 2] |= 0x20
    assert_continuous(write_file(tmp_path / "a.ts", content))


@pytest.mark.parametrize("is_concatenated", [False, True])
def test_span_is_reached_without_decoding_the_earlier_frames(is_concatenated, tmp_path, monkeypatch):
    content = concatenate_segments("mpegts") if is_concatenated else encode_video("mpegts", range(200))
    packets = []
    decode_packet = decoding.decode_packet

    def record_packet(decoder, packet):
        packets.append(packet)
        return decode_packet(decoder, packet)

    monkeypatch.setattr(decoding, "decode_packet", record_packet)
    assert read_indices(write_file(tmp_path / "a.ts", content), (7.2, 7.4)) == list(range(180, 185))
    assert len(packets) < 150


@pytest.mark.parametrize("container_format", ["mp4", "matroska"])
def test_concatenation_that_would_lose_frames_is_rejected(container_format, tmp_path):
    with pytest.raises(VideoError, match="several files concatenated"):
        read_indices(write_file(tmp_path / "a", concatenate_segments(container_format)))


@pytest.mark.parametrize(
    ("container_format", "codec"),
    [
        ("mjpeg", "mjpeg"),
        ("mpjpeg", "mjpeg"),
        ("h264", "libx264"),
        ("hevc", "libx265"),
        ("m4v", "mpeg4"),
        ("mpeg2video", "mpeg2video"),
    ],
)
def test_bare_stream_is_read_at_the_requested_rate(container_format, codec, tmp_path, caplog):
    path = write_file(tmp_path / "a", encode_video(container_format, range(20), codec))
    frames = read_frames(VideoSource(path, (2, 3), ReadOptions(frame_rate_hz=5)))
    assert [read_frame_index(frame.read()) for frame in frames] == list(range(10, 15))
    assert not caplog.text
    assert read_indices(path, (0.4, 0.6)) == list(range(10, 15))
    assert ("give --frame-rate" in caplog.text) == (codec == "mjpeg")


def test_requested_rate_does_not_replace_real_timestamps(tmp_path):
    path = write_file(tmp_path / "a.mp4", encode_video("mp4", range(3)))
    frames = read_frames(VideoSource(path, read_options=ReadOptions(frame_rate_hz=5)))
    assert [frame.time_s for frame in frames] == pytest.approx([0, 0.04, 0.08])


@pytest.mark.parametrize(
    ("container_format", "times_ms"), [("mov", range(50)), ("matroska", range(300)), ("matroska", [0] * 50)]
)
def test_file_with_a_wrong_time_base_needs_a_frame_rate(container_format, times_ms, tmp_path):
    path = write_file(tmp_path / "a", restamp_video(container_format, times_ms))
    with pytest.raises(VideoError, match=r"unusable timestamps.*--frame-rate"):
        read_indices(path)
    frames = read_frames(VideoSource(path, (2, 3), ReadOptions(frame_rate_hz=10)))
    assert [read_frame_index(frame.read()) for frame in frames] == list(range(20, 30))


def test_initial_burst_is_not_a_wrong_time_base(tmp_path):
    path = write_file(tmp_path / "a", restamp_video("matroska", [*range(60), *range(100, 2100, 40)]))
    assert read_indices(path, (1.1, 1.2)) == [85, 86, 87]


@pytest.mark.parametrize(
    ("container_format", "options"),
    [
        ("flv", {}),
        ("mpegts", {"mpegts_start_pid": "400", "mpegts_service_id": "7", "mpegts_pmt_start_pid": "4000"}),
    ],
)
def test_joined_segment_with_another_stream_is_read_or_reported(container_format, options, tmp_path):
    content = encode_video(container_format, range(100))
    path = write_file(tmp_path / "a", content + encode_video(container_format, range(100, 200), **options))
    # Which of the two happens depends on FFmpeg's version.
    try:
        outcome = read_indices(path)
    except VideoError as error:
        outcome = error.message
    assert outcome == list(range(200)) or "segments whose streams differ" in outcome
