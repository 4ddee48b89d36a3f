"""Arithmetic on boxes. A box is a float array [left, top, right, bottom], in pixels or in fractions."""

import numpy as np

from edge_models.roi import Region
from edge_models.schema import Array


def get_box_size(box: Array) -> Array:
    """Return [width, height]."""
    size: Array = box[2:] - box[:2]
    return size


def get_box_center(box: Array) -> Array:
    """Return the centre [x, y]."""
    center: Array = (box[:2] + box[2:]) / 2
    return center


def get_box_area(box: Array) -> float:
    """Return the area, which is 0 for an inverted box."""
    return float(np.maximum(get_box_size(box), 0).prod())


def create_box(center: Array, size: Array | float) -> Array:
    """Return the box of `size` around `center`."""
    return np.concatenate([center - size / 2, center + size / 2])


def intersect_boxes(first: Array, second: Array) -> Array:
    """Return the intersection, which is inverted if there is none."""
    return np.concatenate([np.maximum(first[:2], second[:2]), np.minimum(first[2:], second[2:])])


def unite_boxes(boxes: list[Array]) -> Array:
    """Return the smallest box that contains all `boxes`."""
    return np.concatenate([np.min(boxes, axis=0)[:2], np.max(boxes, axis=0)[2:]])


def compute_iou(first: Array, second: Array) -> float:
    """Return the intersection over the union."""
    shared_area = get_box_area(intersect_boxes(first, second))
    return shared_area / (get_box_area(first) + get_box_area(second) - shared_area + 1e-9)


def compute_containment(inner: Array, outer: Array) -> float:
    """Return the fraction of `inner` that lies inside `outer`."""
    return get_box_area(intersect_boxes(inner, outer)) / (get_box_area(inner) + 1e-9)


def fit_box_inside(center: Array, size: Array | float, image_size: Array) -> Array:
    """Return the box of `size` nearest to `center` inside an image. A side longer than the image's is cut."""
    fitted_size = np.minimum(size, image_size)
    return create_box(np.clip(center, fitted_size / 2, image_size - fitted_size / 2), fitted_size)


def convert_to_fractions(box: Array, image_size: Array) -> Region:
    """Convert `box` from pixels to fractions of an image of `image_size`, cut off at its edges."""
    return Region(*(box / np.tile(image_size, 2)).clip(0, 1).tolist())


def get_image_size(image: Array) -> Array:
    """Return [width, height] of `image` [height, width, ...]."""
    return np.array(image.shape[1::-1], float)
