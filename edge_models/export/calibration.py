"""Synthetic frames for calibrating and checking reduced precision.

A cell has no video when it first starts, and cells must not diverge because they saw different video.
"""

import cv2
import numpy as np

from edge_models.schema import Array
from edge_models.video.resizing import resize_frame

_CANVAS_SIZE = 448


def generate_calibration_frames(count: int, size: int, seed: int) -> Array:
    """Return `count` seeded dead-leaves images as uint8 [count, size, size, 3]. Every third one is grey."""
    rng = np.random.RandomState(seed)
    images = (_draw_dead_leaves(rng, is_grayscale=index % 3 == 0) for index in range(count))
    return np.stack([resize_frame(image, size) for image in images])


def _draw_dead_leaves(rng: np.random.RandomState, *, is_grayscale: bool) -> Array:
    """Draw overlapping shapes at all scales, with blur and noise, which has the statistics of photographs."""
    brightness = rng.uniform(40, 200)
    contrast = rng.uniform(15, 80)
    color_std = 0 if is_grayscale else rng.uniform(0, 50)
    image = np.full((_CANVAS_SIZE, _CANVAS_SIZE, 3), brightness, np.uint8)
    shape_count = int(10 * 60 ** rng.uniform())
    # Large shapes are drawn first, so that they do not hide the small ones.
    for z_order in np.sort(rng.uniform(0, 1, shape_count)):
        radius = 4 * 60 ** ((1 - z_order) ** 2)
        center = rng.uniform(0, _CANVAS_SIZE, 2)
        color = (rng.normal(brightness, contrast) + rng.normal(0, color_std, 3)).tolist()
        if rng.uniform() < 0.5:
            axes = 2 * radius * rng.uniform(0.2, 1, 2)
            cv2.ellipse(image, (center.tolist(), axes.tolist(), rng.uniform(0, 180)), color, cv2.FILLED)
        else:
            corners = center + radius * rng.normal(size=(4, 2))
            cv2.fillPoly(image, [corners.astype(np.int32)], color)
    blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 3))
    noisy: Array = blurred + rng.normal(0, rng.uniform(0, 8), (_CANVAS_SIZE, _CANVAS_SIZE, 1))
    return noisy.clip(0, 255).astype(np.uint8)
