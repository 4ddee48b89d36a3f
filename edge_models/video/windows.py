"""Selecting windows of `WINDOW_LENGTH` frames from a clip [time, size, size, 3], for windowed models."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from edge_models.schema import WINDOW_LENGTH, Array

MAX_EVALUATION_WINDOWS = 4
# The side lengths of a random crop, as fractions of the frame's.
CROP_SCALES = (1, 0.875, 0.75, 0.66)
# A crop's height and width scales are at most one index apart, which limits its distortion.
_CROP_SCALE_PAIRS = [
    (height_scale, width_scale)
    for index, height_scale in enumerate(CROP_SCALES)
    for width_scale in CROP_SCALES[max(0, index - 1) : index + 2]
]


def select_evaluation_windows(frames: Array) -> Array:
    """Return the fewest evenly spaced windows that cover a clip, as [windows, window, size, size, 3].

    There are at most `MAX_EVALUATION_WINDOWS`, so those of a long clip leave gaps.
    """
    window_count = min(math.ceil(len(frames) / WINDOW_LENGTH), MAX_EVALUATION_WINDOWS)
    first_end = min(WINDOW_LENGTH, len(frames))
    end_indices = np.linspace(first_end, len(frames), window_count).round().astype(int)
    return np.stack([_slice_window(frames, end_index) for end_index in end_indices])


def sample_window(frames: Array, rng: np.random.Generator) -> Array:
    """Return a window at a random position. A clip that is shorter than a window has one, padded."""
    first_end = min(WINDOW_LENGTH, len(frames))
    return _slice_window(frames, int(rng.integers(first_end, len(frames) + 1)))


def sample_training_window(frames: Array, rng: np.random.Generator) -> Array:
    """Return a random window with a random multi-scale crop, resized to the frames' size.

    It is never mirrored, since a label may name a side.
    """
    window = sample_window(frames, rng)
    size = frames.shape[1]
    height_scale, width_scale = _CROP_SCALE_PAIRS[rng.integers(len(_CROP_SCALE_PAIRS))]
    height = round(size * height_scale)
    width = round(size * width_scale)
    top, left = rng.integers([size - height + 1, size - width + 1])
    return np.stack(
        [cv2.resize(frame[top : top + height, left : left + width], (size, size)) for frame in window]
    )


def sample_training_batch(
    clip_loaders: Iterable[Callable[[], Array]], rng: np.random.Generator, thread_count: int
) -> Array:
    """Load each clip and sample a training window from it, in order: [clips, window, size, size, 3]."""
    # Decoding the clips serially would leave a GPU idle.
    with ThreadPoolExecutor(thread_count) as executor:
        clips = executor.map(lambda load_clip: load_clip(), clip_loaders)
        return np.stack([sample_training_window(frames, rng) for frames in clips])


def _slice_window(frames: Array, end_index: int) -> Array:
    """Return the window that ends before `end_index`, padded at its start with the clip's first frame.

    As in a stream, the scene is assumed to be static before the first frame.
    """
    return frames.take(np.arange(end_index - WINDOW_LENGTH, end_index), axis=0, mode="clip")
