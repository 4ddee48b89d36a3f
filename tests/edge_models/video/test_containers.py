"""Selecting the video stream of a file that has several."""

import av
import pytest
from av.stream import Disposition

from dev_support.numbered_videos import add_video_stream, encode_frame, read_frame_index
from edge_models.errors import VideoError
from edge_models.video.reader import read_frames
from edge_models.video.source import VideoSource

OTHER_INDEX = 999


def write_two_streams(path, first_height, first_frame_count, *, is_cover=False, second_frame_count=30):
    """Write an MJPEG stream whose frames show `OTHER_INDEX`, and then a numbered video 32 pixels high."""
    with av.open(path, "w") as container:
        first_stream = add_video_stream(container, "mjpeg", first_height)
        if is_cover:
            first_stream.disposition = Disposition.attached_pic
        second_stream = add_video_stream(container)
        for pts in range(first_frame_count):
            container.mux(encode_frame(first_stream, OTHER_INDEX, pts))
        for index in range(second_frame_count):
            container.mux(encode_frame(second_stream, index, index))
        container.mux([*first_stream.encode(), *second_stream.encode()])
    if is_cover and second_frame_count:
        move_metadata_before_tracks(path)
    return path


def move_metadata_before_tracks(path):
    """Move the last box of an MP4, which holds its cover, so that the cover is its first stream."""
    content = path.read_bytes()
    tracks_start, metadata_start = (
        content.index(name, content.rindex(b"moov")) - 4 for name in (b"trak", b"udta")
    )
    path.write_bytes(content[:tracks_start] + content[metadata_start:] + content[tracks_start:metadata_start])


def read_indices(path):
    return [read_frame_index(frame.read()) for frame in read_frames(VideoSource(path))]


@pytest.mark.parametrize(("name", "is_cover"), [("a.mp4", True), ("a.mp4", False), ("a.mkv", False)])
def test_large_cover_or_thumbnail_is_not_the_video(name, is_cover, tmp_path, caplog):
    assert read_indices(write_two_streams(tmp_path / name, 128, 1, is_cover=is_cover)) == list(range(30))
    assert not caplog.text


def test_largest_of_several_videos_is_read_with_a_warning(tmp_path, caplog):
    assert read_indices(write_two_streams(tmp_path / "a.mkv", 16, 30)) == list(range(30))
    assert "has 2 video streams. Only stream 1, of 192x32 pixels, is read." in caplog.text


def test_file_with_only_a_cover_has_no_video(tmp_path):
    path = write_two_streams(tmp_path / "a.mp4", 32, 1, is_cover=True, second_frame_count=0)
    with pytest.raises(VideoError, match="it has no video"):
        read_indices(path)
