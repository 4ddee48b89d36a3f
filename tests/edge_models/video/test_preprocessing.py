"""The frame preprocessor, and resizing."""

from unittest.mock import Mock

import numpy as np
import pytest

from edge_models.errors import VideoError
from edge_models.roi import Region
from edge_models.schema import Sampling
from edge_models.video.preprocessing import FramePreprocessor
from edge_models.video.resizing import resize_frame

SAMPLING = Sampling(sample_rate_hz=5, size=8)
RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


def read_rgb():
    return RGB


def test_only_sampled_frames_are_read():
    preprocessor = FramePreprocessor(SAMPLING)
    read_frame = Mock(return_value=RGB)
    frames = [preprocessor.process_frame(index / 30, read_frame) for index in range(30)]
    assert [index for index, frame in enumerate(frames) if frame] == [0, 6, 12, 18, 24]
    assert read_frame.call_count == 5


def test_frame_is_cropped_and_then_resized_like_a_single_image():
    preprocessor = FramePreprocessor(SAMPLING, Region(0.5, 0, 1, 1))
    frame = preprocessor.process_frame(0, read_rgb)
    np.testing.assert_array_equal(frame.cropped, RGB[:, 20:])
    np.testing.assert_array_equal(frame.pixels, resize_frame(RGB[:, 20:], 8))
    np.testing.assert_array_equal(preprocessor.transform_image(RGB), frame.pixels)


def test_frame_of_the_input_size_is_copied_unchanged():
    rgb = RGB[:8, :8].copy()
    pixels = FramePreprocessor(SAMPLING).process_frame(0, lambda: rgb).pixels
    np.testing.assert_array_equal(pixels, rgb)
    assert not np.shares_memory(pixels, rgb)


def test_slow_frames_count_several_steps_and_a_gap_starts_a_new_sequence():
    preprocessor = FramePreprocessor(SAMPLING)
    frames = [preprocessor.process_frame(time_s, read_rgb) for time_s in (0, 1, 9, 9.2)]
    assert [frame.step_count for frame in frames] == [1, 5, 1, 1]
    assert [frame.is_restart for frame in frames] == [True, False, True, False]
    assert [frame.sequence_index for frame in frames] == [1, 1, 2, 2]


def test_restart_is_carried_past_frames_whose_read_fails():
    preprocessor = FramePreprocessor(SAMPLING)
    preprocessor.process_frame(0, read_rgb)
    assert preprocessor.process_frame(9, lambda: None) is None
    with pytest.raises(VideoError, match="Invalid frame"):
        preprocessor.process_frame(9.2, Mock(side_effect=VideoError("Invalid frame.")))
    frame = preprocessor.process_frame(9.4, read_rgb)
    assert (frame.step_count, frame.is_restart, frame.sequence_index) == (1, True, 2)


def test_zero_timestamp_is_replaced_only_if_there_is_an_arrival_time():
    assert FramePreprocessor(SAMPLING).process_frame(0, read_rgb).time_s == 0
    assert FramePreprocessor(SAMPLING).process_frame(0, read_rgb, arrival_s=50).time_s == 50
    assert FramePreprocessor(SAMPLING).process_frame(7, read_rgb, arrival_s=50).time_s == 7


@pytest.mark.parametrize("seed", range(20))
def test_frame_of_any_size_is_resized_without_cropping_or_aliasing(seed):
    height, width = np.random.default_rng(seed).integers(100, 2200, 2)
    gradient = np.add.outer(np.linspace(20, 120, height), np.linspace(0, 100, width))
    stripe_amplitude = 20 if width >= 448 else 0
    stripes = stripe_amplitude * (-1) ** np.arange(width)
    resized = resize_frame(np.dstack([gradient + stripes] * 3).astype(np.uint8), 224)
    expected = np.add.outer(np.linspace(20, 120, 224), np.linspace(0, 100, 224))
    assert np.abs(resized[..., 0] - expected).max() < 4
