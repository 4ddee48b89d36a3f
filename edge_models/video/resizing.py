"""Resizing frames without aliasing, and aligning crops."""

import cv2
import numpy as np

from edge_models.roi import Region
from edge_models.schema import Array


def resize_frame(rgb: Array, size: int) -> Array:
    """Resize the whole of `rgb` to a new [size, size, 3] array.

    The aspect ratio is not preserved, because a centre crop would lose a worker at the edge.
    """
    return _resize(rgb, size, size)


def resize_to_area(rgb: Array, pixel_count: int, stride: int) -> Array:
    """Resize `rgb` to about `pixel_count` pixels in its own aspect ratio, in multiples of `stride`."""
    height, width = rgb.shape[:2]
    scale = (pixel_count / (height * width)) ** 0.5
    # The limits bound the pixel count of an image that is only a line.
    cell_counts = (
        min(max(round(side * scale / stride), 1), pixel_count // stride**2) for side in (width, height)
    )
    return _resize(rgb, *(count * stride for count in cell_counts))


def compute_crop_transform(window_in_previous: Region, size: int) -> Array:
    """Return the affine matrix [2, 3] from the pixels of a crop to those of the previous one.

    Both have `size` pixels a side. `window_in_previous` is the crop's window, in fractions of the previous.
    """
    left, top, right, bottom = window_in_previous
    scale = np.array([right - left, bottom - top])
    return np.column_stack([np.diag(scale), np.array([left, top]) * size + (scale - 1) / 2])


def align_previous_crop(previous: Array, current: Array, window_in_previous: Region) -> Array:
    """Return `previous` as seen through the window of `current`, which fills in what `previous` lacks."""
    transform = compute_crop_transform(window_in_previous, len(current))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        previous, transform, current.shape[:2], current.copy(), flags, cv2.BORDER_TRANSPARENT
    )


def _resize(rgb: Array, width: int, height: int) -> Array:
    """Resize `rgb` to a new [height, width, 3] array."""
    if rgb.shape[0] < 2 * height and rgb.shape[1] < 2 * width:
        return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
    # OpenCV vectorizes halving but not averaging by other ratios, so this is many times faster.
    while rgb.shape[0] >= 2 * height or rgb.shape[1] >= 2 * width:
        row_factor = 2 if rgb.shape[0] >= 2 * height else 1
        column_factor = 2 if rgb.shape[1] >= 2 * width else 1
        row_count = rgb.shape[0] // row_factor
        column_count = rgb.shape[1] // column_factor
        # An odd last row or column is dropped, since only exact halving averages every pair of pixels.
        trimmed = rgb[: row_count * row_factor, : column_count * column_factor]
        rgb = cv2.resize(trimmed, (column_count, row_count), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_LINEAR)
