"""Zones, which say whose actions count, and masks, which say whose do not.

A coordinator parses them with the rest of the config, so this module needs no OpenCV.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from edge_models.roi import Region, parse_region

MAX_POLYGON_POINTS = 64
# A person's position is this fraction of the box's height above its bottom edge, so that somebody who fills
# the height of a screen, or is cut off by the frame, is still inside.
_FOOT_HEIGHT_FRACTION = 0.05

Polygon = tuple[tuple[float, float], ...]
"""Corners (x, y), in fractions of the camera's whole frame."""


class Zone(NamedTuple):
    """A named area of the frame."""

    name: str
    polygon: Polygon


class ZoneMap(NamedTuple):
    """A camera's zones, in order of priority, and its masks. Without zones, the whole frame counts."""

    zones: tuple[Zone, ...] = ()
    masks: tuple[Polygon, ...] = ()

    def find_zone_index(self, box: Region) -> int | None:
        """Return the index of the first zone in which the person in `box` stands, or None if none counts."""
        foot = (box.left + box.right) / 2, box.bottom - _FOOT_HEIGHT_FRACTION * (box.bottom - box.top)
        if any(_contains_point(mask, foot) for mask in self.masks):
            return None
        if not self.zones:
            return 0
        indices = (index for index, zone in enumerate(self.zones) if _contains_point(zone.polygon, foot))
        return next(indices, None)

    def get_zone_name(self, zone_index: int) -> str:
        """Return the name for an index from `find_zone_index`. It is empty if there are no zones."""
        return self.zones[zone_index].name if self.zones else ""


def parse_polygon(value: str | Sequence[Any]) -> Polygon:
    """Parse a rectangle in any form that `parse_region` takes, or a list of [x, y] corners.

    Raises:
        ValueError: `value` is invalid. The message is a predicate, to follow the setting's name.
    """
    with suppress(TypeError, ValueError):
        left, top, right, bottom = parse_region(value)
        return (left, top), (right, top), (right, bottom), (left, bottom)
    with suppress(TypeError, ValueError):
        corners = np.array(value, np.float64)
        is_point_list = corners.shape[1:] == (2,) and 3 <= len(corners) <= MAX_POLYGON_POINTS
        is_in_frame = is_point_list and ((corners >= 0) & (corners <= 1)).all()
        if is_in_frame and np.linalg.matrix_rank(corners - corners[0]) == 2:
            return tuple((x, y) for x, y in corners.tolist())
    raise ValueError(
        f"must be [left, top, right, bottom], or 3 to {MAX_POLYGON_POINTS} corners such as "
        "[[0, 1], [0.5, 0.4], [1, 1]], in fractions of the frame from 0 to 1"
    )


def _contains_point(polygon: Polygon, point: tuple[float, float]) -> bool:
    """Return whether `point` is inside `polygon`: a ray from it then crosses an odd number of edges."""
    x, y = point
    edges = zip(polygon, polygon[1:] + polygon[:1], strict=True)
    crossings = (
        (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0) for (x0, y0), (x1, y1) in edges
    )
    return sum(crossings) % 2 == 1
