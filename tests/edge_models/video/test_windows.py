"""Cutting a clip into evaluation and training windows."""

import functools
import math
import threading

import numpy as np
import pytest

from dev_support.synthetic import COLORS, make_frames
from edge_models.schema import WINDOW_LENGTH
from edge_models.video.windows import sample_training_batch, sample_training_window, select_evaluation_windows


@pytest.mark.parametrize("frame_count", [1, 7, 8, 9, 16, 17, 32, 200])
def test_evaluation_windows_are_contiguous_and_cover_a_short_clip_or_span_a_long_one(frame_count):
    windows = select_evaluation_windows(np.arange(frame_count))
    assert windows.shape == (min(math.ceil(frame_count / WINDOW_LENGTH), 4), WINDOW_LENGTH)
    assert (windows.min(), windows.max()) == (0, frame_count - 1)
    assert set(np.diff(windows).ravel()) <= ({1} if frame_count >= WINDOW_LENGTH else {0, 1})
    assert frame_count > 32 or set(windows.ravel()) == set(range(frame_count))


def test_training_crop_is_the_same_for_a_whole_window_and_never_mirrored():
    ramp = np.broadcast_to(np.arange(0, 256, 8, np.uint8)[:, None], (12, 32, 32, 3)).copy()
    crops = [sample_training_window(ramp, np.random.default_rng(seed)).astype(int) for seed in range(30)]
    assert all((crop == crop[0]).all() and (np.diff(crop, axis=2) >= 0).all() for crop in crops)
    assert {np.ptp(crop) // 8 + 1 for crop in crops} == {32, 28, 24, 21}


def test_batch_is_decoded_concurrently_and_cropped_in_order():
    clips = [make_frames(color, 12) for color in COLORS]
    barrier = threading.Barrier(len(clips), timeout=60)

    def load_after_barrier(frames):
        barrier.wait()
        return frames

    clip_loaders = [functools.partial(load_after_barrier, frames) for frames in clips]
    batch = sample_training_batch(clip_loaders, np.random.default_rng(0), thread_count=len(clips))
    rng = np.random.default_rng(0)
    np.testing.assert_array_equal(batch, [sample_training_window(frames, rng) for frames in clips])
