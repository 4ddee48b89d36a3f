"""Warnings about a camera's sampled frames."""

import numpy as np
import pytest

from cefhri.recognition.stream_monitor import BLACK_IMAGE_WARNING, StreamMonitor
from edge_models.schema import Sampling
from edge_models.video.preprocessing import FramePreprocessor

GREY = np.full((40, 40, 3), 40, np.uint8)


def collect_warnings(times_s, rgb=GREY):
    """Return the warnings after frames at `times_s`."""
    preprocessor = FramePreprocessor(Sampling(size=8, sample_rate_hz=5))
    monitor = StreamMonitor(preprocessor.max_gap_s)
    for time_s in times_s:
        if frame := preprocessor.process_frame(time_s, lambda: rgb):
            monitor.add_frame(frame)
    return monitor.list_warnings()


@pytest.mark.parametrize("frames_per_run", [1, 10, 40])
def test_repeated_gaps_are_reported_until_a_window_fills(frames_per_run):
    times_s = [4 * run + index / 30 for run in range(3) for index in range(frames_per_run)]
    (warning,) = collect_warnings(times_s)
    assert "no window of 8 samples fills" in warning
    assert collect_warnings([*times_s, *(20 + np.arange(8) / 5)]) == []


def test_one_gap_or_a_slow_camera_is_no_fault():
    assert collect_warnings([0, 0.2, 5]) == collect_warnings(range(10)) == []


def test_black_image_is_reported_despite_noise_and_a_hot_pixel():
    rgb = np.random.default_rng(0).integers(0, 8, (40, 40, 3), np.uint8)
    rgb[0, 0] = 255
    assert collect_warnings(np.arange(8) / 5, rgb) == [BLACK_IMAGE_WARNING]
    assert collect_warnings([0], rgb) == []
