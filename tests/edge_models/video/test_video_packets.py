"""Cameras whose messages hold the packets of a video codec."""

import functools
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from dev_support.bag_files import (
    COMPRESSED_IMAGE,
    COMPRESSED_VIDEO,
    EPOCH_S,
    FFMPEG_PACKET,
    MESSAGE_DEFINITIONS,
    encode_packets,
    get_frame_index,
    make_indexed_frame,
    make_packet_fields,
    write_camera_bag,
)
from edge_models.errors import VideoError
from edge_models.video.camera_messages import CameraDecoder
from edge_models.video.damage import DamageCounter
from edge_models.video.reader import read_frames
from edge_models.video.source import VideoSource


@functools.cache
def get_packets(encoder="libx264", **options):
    return encode_packets([make_indexed_frame(index, 64) for index in range(50)], encoder, **options)


def write_packets(path, packets, type_name=FFMPEG_PACKET, encoding="libx264", extra_fields=None, **options):
    """Write a bag at 10 Hz, in which each packet has its own frame's stamp."""
    entries = [
        (
            EPOCH_S + position / 10,
            EPOCH_S + index / 10,
            make_packet_fields(type_name, data, encoding) | (extra_fields or {}),
        )
        for position, (index, data) in enumerate(packets)
    ]
    return write_camera_bag(path, entries, type_name, **options)


def read_indices(path, span=None):
    """Return the index of each frame, and the number of damaged ones."""
    damage = DamageCounter()
    indices = [get_frame_index(frame.read()) for frame in read_frames(VideoSource(path, span), damage)]
    return indices, damage.frame_count


@pytest.mark.parametrize(
    ("type_name", "encoder", "encoding"),
    [
        (FFMPEG_PACKET, "libx264", "libx264"),
        (FFMPEG_PACKET, "libx264", "h264;yuv420p;bgr8;bayer_rggb8"),
        (FFMPEG_PACKET, "libx265", "hevc_nvenc"),
        (COMPRESSED_VIDEO, "libx265", "h265"),
        (COMPRESSED_VIDEO, "libx265", "h264"),
        (COMPRESSED_VIDEO, "libvpx-vp9", "vp9"),
        (COMPRESSED_IMAGE, "libx264", "H264"),
    ],
)
def test_bag_of_packets_is_decoded_whole_and_from_between_key_frames(type_name, encoder, encoding, tmp_path):
    path = write_packets(tmp_path / "bag", get_packets(encoder), type_name, encoding)
    assert read_indices(path) == (list(range(50)), 0)
    assert read_indices(path, (2.7, 3.4)) == (list(range(27, 34)), 0)


def test_span_far_from_the_only_key_frame_is_decoded(tmp_path):
    path = write_packets(tmp_path / "bag", get_packets(gop_size=250))
    assert read_indices(path, (4.5, 5)) == (list(range(45, 50)), 0)


def test_b_frames_are_in_display_order_with_their_own_timestamps(tmp_path):
    packets = get_packets(b_frames=2)
    assert [index for index, _ in packets] != list(range(50))
    frames = list(read_frames(VideoSource(write_packets(tmp_path / "bag", packets))))
    assert [get_frame_index(frame.read()) for frame in frames] == list(range(50))
    assert [frame.timestamp_s for frame in frames] == pytest.approx(np.arange(50) / 10, abs=1e-3)


@pytest.mark.parametrize("encoder", ["libx264", "libx265", "libvpx-vp9"])
def test_recording_that_joins_in_mid_stream_starts_at_the_first_key_frame(encoder, tmp_path):
    path = write_packets(tmp_path / "bag", get_packets(encoder)[4:], encoding=encoder)
    assert read_indices(path) == (list(range(10, 50)), 0)
    with pytest.raises(VideoError, match="has no key frame"):
        read_indices(write_packets(tmp_path / "short", get_packets(encoder)[4:9], encoding=encoder))


@pytest.mark.parametrize("data", [b"", b"\xff" * 40], ids=["empty", "garbage"])
@pytest.mark.parametrize("encoder", ["libx264", "libx265"])
def test_damaged_packet_is_counted_and_affects_no_frame_after_the_next_key_frame(encoder, data, tmp_path):
    packets = [(index, data if index == 13 else original) for index, original in get_packets(encoder)]
    indices, damaged_count = read_indices(write_packets(tmp_path / "bag", packets, encoding=encoder))
    assert (indices[:13], indices[-30:]) == (list(range(13)), list(range(20, 50)))
    assert len(indices) + damaged_count == 50
    assert damaged_count == 1 or (encoder == "libx265" and 1 <= damaged_count <= 7)


def test_parameter_sets_in_a_message_of_their_own_are_no_damaged_frame(tmp_path):
    packets = []
    for index, data in get_packets():
        slice_start = data.find(b"\x00\x00\x01\x65")
        packets += (
            [(index, data[:slice_start]), (index, data[slice_start:])] if slice_start > 0 else [(index, data)]
        )
    assert len(packets) == 55
    assert read_indices(write_packets(tmp_path / "bag", packets)) == (list(range(50)), 0)


def test_message_definition_comes_from_the_bag_or_else_is_the_default(tmp_path):
    definition = MESSAGE_DEFINITIONS[COMPRESSED_VIDEO] + "string uuid"
    path = write_packets(
        tmp_path / "new", get_packets(), COMPRESSED_VIDEO, "h264", {"uuid": "a" * 36}, definition=definition
    )
    assert read_indices(path) == (list(range(50)), 0)
    path = write_packets(tmp_path / "humble", get_packets(), storage="SQLITE3")
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("DROP TABLE message_definitions")
    assert read_indices(path) == (list(range(50)), 0)


def test_unsupported_codec_is_named(tmp_path):
    with pytest.raises(VideoError, match=r"encoding is 'prores'\. Publish H\.264"):
        read_indices(write_packets(tmp_path / "bag", get_packets(), encoding="prores"))


def test_bayer_mosaic_in_the_luma_plane_is_demosaiced():
    planes = np.zeros((96, 64), np.uint8)
    planes[:64:2, ::2] = 255
    ((_, data),) = encode_packets([planes], pixel_format="yuv420p")
    decoder = CameraDecoder()
    message = SimpleNamespace(
        **make_packet_fields(FFMPEG_PACKET, data, "h264;yuv420p;bayer_rggb8;bayer_rggb8")
    )
    (frame,) = decoder.decode_message(message) + decoder.flush()
    assert frame.read()[30, 30].tolist() == pytest.approx([255, 0, 0], abs=8)


def test_stream_may_change_its_codec():
    decoder = CameraDecoder()
    frames = [
        frame
        for encoder in ("libx264", "libx265", "libx264")
        for _, data in get_packets(encoder)[:5]
        for frame in decoder.decode_message(
            SimpleNamespace(**make_packet_fields(FFMPEG_PACKET, data, encoder))
        )
    ]
    assert [get_frame_index(frame.read()) for frame in frames] == list(range(5)) * 3
