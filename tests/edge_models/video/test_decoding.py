"""Decoding video files as cameras and tools write them."""

import av
import numpy as np
import pytest

from dev_support.synthetic import make_frames
from dev_support.video_files import write_timestamped_video
from edge_models.errors import VideoError
from edge_models.inference.stream import StreamingRecognizer
from edge_models.video import containers, decoding
from edge_models.video.reader import read_first_frame
from edge_models.video.source import VideoSource

# It has no rotational or mirror symmetry.
IMAGE = np.full((32, 48, 3), 60, np.uint8)
IMAGE[:16, :16] = (200, 40, 40)
IMAGE[:16, 32:] = (40, 180, 40)


def compute_first_frame_error(path, expected_rgb):
    """Return the mean absolute difference between the first frame of `path` and `expected_rgb`."""
    return np.abs(read_first_frame(VideoSource(path)).astype(int) - expected_rgb).mean()


def write_untimed_video(path, frames, rate_hz, **container_options):
    with av.open(path, "w", options=container_options) as container:
        stream = container.add_stream("libx264", rate_hz)
        for rgb in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_rotation_is_applied(degrees, is_mirrored, tmp_path):
    def set_rotation(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    path = write_timestamped_video(tmp_path / "a.mp4", [IMAGE], [0], configure_stream=set_rotation, qp="0")
    expected = np.rot90(IMAGE, degrees // 90)
    if is_mirrored:
        expected = np.fliplr(expected)
    assert compute_first_frame_error(path, expected) < 4


@pytest.mark.parametrize(
    "pixel_format", ["yuv420p10le", "yuv422p", "yuvj420p", "gray", "gray10le", "yuv444p"]
)
def test_any_pixel_format_and_odd_sizes_are_decoded(pixel_format, tmp_path):
    image = IMAGE[:31, :47] if pixel_format in ("yuv444p", "gray") else IMAGE
    if pixel_format.startswith("gray"):
        image = image[..., [1, 1, 1]]
    color_range = "pc" if pixel_format.startswith(("gray", "yuvj")) else "tv"
    path = write_timestamped_video(
        tmp_path / "a.mkv", [image], [0], pixel_format=pixel_format, qp="0", color_range=color_range
    )
    assert compute_first_frame_error(path, image) < 4


@pytest.mark.parametrize(
    "colorspace", ["bt470bg", "fcc", "YCgCo", "smpte2085", "chroma-derived-c", "bt2020c"]
)
def test_unusual_color_tags_are_decoded(colorspace, tmp_path):
    color_tags = {"x264-params": f"colormatrix={colorspace}:transfer=log100:colorprim=film"}
    path = write_timestamped_video(tmp_path / "a.mp4", [IMAGE], [0], qp="0", **color_tags)
    assert compute_first_frame_error(path, IMAGE) < 5


def test_frame_over_the_pixel_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setitem(containers.DECODER_OPTIONS, "max_pixels", "1000")
    path = write_timestamped_video(tmp_path / "a.mp4", [IMAGE], [0])
    with pytest.raises(VideoError, match="cannot be read"):
        read_first_frame(VideoSource(path))


def test_stream_without_timestamps_is_timed_by_its_frame_rate(tmp_path):
    path = write_untimed_video(tmp_path / "raw.h264", make_frames("red", 3), rate_hz=25)
    assert [time_s for time_s, _ in decoding.decode_frames(path)] == pytest.approx([0, 0.04, 0.08])


def test_truncated_file_gives_its_first_predictions_and_then_an_error(base_model, engine, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (30, 48, 64, 3), np.uint8)
    path = write_untimed_video(tmp_path / "cut.mp4", noise, rate_hz=5, movflags="faststart")
    path.write_bytes(path.read_bytes()[:-50])
    times_s = []
    with pytest.raises(VideoError, match="cannot be read"):
        for time_s, _ in StreamingRecognizer(engine, base_model).predict_source(path):
            times_s.append(time_s)
    assert times_s[:20] == pytest.approx(np.arange(20) / 5)
