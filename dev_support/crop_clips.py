"""Synthetic clips of one person's crops."""

import numpy as np

from dev_support.synthetic import make_frames
from edge_models.video.person_clips import ClipFrames


def make_crop_clip(color, frame_count=10, seed=0):
    """Return crops of `color`, whose window moves right through a 16:9 frame, and whose box moves faster.

    The stored samples have these windows and boxes, so they must not change.
    """
    offsets = np.arange(frame_count)[:, None] * np.array([1, 0, 1, 0])
    windows = np.array([0.1, 0.3, 0.37, 0.78]) + 0.01 * offsets
    boxes = np.array([0.15, 0.35, 0.23, 0.73]) + 0.014 * offsets
    return ClipFrames(make_frames(color, frame_count, seed), windows, boxes)
