"""The region of interest: the part of a camera's frame that the model receives."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Region(NamedTuple):
    """A rectangle in fractions of the frame's width and height, so that it applies at any resolution."""

    left: float
    top: float
    right: float
    bottom: float

    def crop(self, rgb: NDArray[Any]) -> NDArray[Any]:
        """Return this region of `rgb` [height, width, ...] as a view of at least one pixel."""
        height, width = rgb.shape[:2]
        rows = _compute_pixel_slice(self.top, self.bottom, height)
        columns = _compute_pixel_slice(self.left, self.right, width)
        return rgb[rows, columns]

    def snap_to_pixels(self, rgb: NDArray[Any]) -> "Region":
        """Return the region that `crop` really takes from `rgb`, whose edges lie between pixels."""
        height, width = rgb.shape[:2]
        rows = _compute_pixel_slice(self.top, self.bottom, height)
        columns = _compute_pixel_slice(self.left, self.right, width)
        return Region(columns.start / width, rows.start / height, columns.stop / width, rows.stop / height)

    def map_from_inside(self, inner: "Region") -> "Region":
        """Convert `inner` from fractions of this region to fractions of the frame."""
        width, height = self.right - self.left, self.bottom - self.top
        return Region(
            self.left + inner.left * width,
            self.top + inner.top * height,
            self.left + inner.right * width,
            self.top + inner.bottom * height,
        )

    def map_to_inside(self, outer: "Region") -> "Region":
        """Convert `outer` from fractions of the frame to fractions of this region, not limited to 0..1."""
        width, height = self.right - self.left, self.bottom - self.top
        return Region(
            (outer.left - self.left) / width,
            (outer.top - self.top) / height,
            (outer.right - self.left) / width,
            (outer.bottom - self.top) / height,
        )


FULL_FRAME = Region(0, 0, 1, 1)
# InHARD's videos are a mosaic of three camera views.
NAMED_REGIONS = {
    "whole": FULL_FRAME,
    "inhard-top": Region(0, 0, 0.5, 0.5),
    "inhard-left": Region(0.5, 0, 1, 0.5),
    "inhard-right": Region(0.5, 0.5, 1, 1),
}


def parse_region(value: str | Sequence[Any]) -> Region:
    """Parse a key of `NAMED_REGIONS`, or four fractions as a sequence or a comma-separated string.

    Raises:
        ValueError: `value` is invalid. The message is a predicate, to follow the setting's name.
    """
    if isinstance(value, str):
        name = value.strip().lower()
        if name in NAMED_REGIONS:
            return NAMED_REGIONS[name]
        value = re.split(r"[\s,]+", value.strip("[] "))
    with suppress(TypeError, ValueError):
        region = Region(*map(float, value))
        if 0 <= region.left < region.right <= 1 and 0 <= region.top < region.bottom <= 1:
            return region
    raise ValueError(
        "must be left, top, right and bottom as fractions of the frame from 0 to 1, such as 0.5,0,1,1 for "
        f"the right half, or one of {', '.join(NAMED_REGIONS)}"
    )


def _compute_pixel_slice(start_fraction: float, end_fraction: float, pixel_count: int) -> slice:
    """Convert two fractions of an axis of `pixel_count` pixels to a slice that is never empty."""
    start = min(round(start_fraction * pixel_count), pixel_count - 1)
    return slice(start, max(round(end_fraction * pixel_count), start + 1))
