"""Drawing shaded shapes in a local coordinate system, whose y axis points up."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from edge_models.schema import Array

Color = tuple[float, ...]
"""RGB, from 0 to 255."""

# OpenCV takes subpixel coordinates as fixed-point integers with this many fractional bits.
_FRACTION_BITS = 4
_ANGLES_RAD = np.linspace(0, math.tau, 20, endpoint=False)
_UNIT_CIRCLE = np.stack([np.cos(_ANGLES_RAD), np.sin(_ANGLES_RAD)], axis=1)
# The relative radius and the brightness of the nested layers that shade a cylinder, outermost first.
_SHADING_LAYERS = ((1, 0.55), (0.84, 0.75), (0.62, 0.93), (0.32, 1.08))
_LIGHT_DIRECTION = np.array([0.45, 0.4])


def scale_color(color: Color, brightness: float) -> Color:
    """Multiply each channel of `color` by `brightness`, up to 255."""
    return tuple(min(255.0, channel * brightness) for channel in color)


def to_unit_vector(angle_rad: float) -> Array:
    """Return the unit vector at `angle_rad`, counterclockwise from the x axis."""
    return np.array([math.cos(angle_rad), math.sin(angle_rad)])


@dataclass(frozen=True)
class Canvas:
    """Draws anti-aliased shapes on `image`, in place.

    Attributes:
        image: uint8 RGB [height, width, 3].
        origin: The pixel coordinates (x, y) of the local origin.
        scale: The number of pixels in one local unit.
        direction: 1 if the local x axis points right, or -1 if it points left.
    """

    image: Array
    origin: tuple[float, float]
    scale: float
    direction: int = 1

    def draw_polygon(self, points: ArrayLike, color: Color) -> None:
        """Fill the convex hull of `points` [count, 2]."""
        vertices = (self._convert_to_pixels(points) * 2**_FRACTION_BITS).astype(np.int32)
        cv2.fillConvexPoly(self.image, cv2.convexHull(vertices), color, cv2.LINE_AA, _FRACTION_BITS)

    def draw_rectangle(self, left: float, bottom: float, width: float, height: float, color: Color) -> None:
        """Fill an axis-aligned rectangle."""
        right, top = left + width, bottom + height
        self.draw_polygon([(left, bottom), (right, bottom), (right, top), (left, top)], color)

    def draw_ellipse(self, center: ArrayLike, radii: ArrayLike, color: Color) -> None:
        """Fill an axis-aligned ellipse. A scalar for `radii` gives a circle."""
        self.draw_polygon(np.asarray(center) + _UNIT_CIRCLE * np.asarray(radii), color)

    def draw_limb(self, joints: ArrayLike, radii: ArrayLike, color: Color) -> None:
        """Draw a chain of tapered cylinders with round ends, through `joints` [count, 2] with `radii`."""
        centers = np.asarray(joints)[:, None]
        joint_radii = np.asarray(radii)[..., None, None]
        for radius_fraction, brightness in _SHADING_LAYERS:
            outline = radius_fraction * _UNIT_CIRCLE + (1 - radius_fraction) * _LIGHT_DIRECTION
            circles = centers + joint_radii * outline
            for index in range(len(circles) - 1):
                self.draw_polygon(circles[index : index + 2].reshape(-1, 2), scale_color(color, brightness))

    def draw_shadow(self, center: ArrayLike, radii: ArrayLike) -> None:
        """Darken an ellipse, less towards its edge."""
        center_x, center_y = self._convert_to_pixels(center)
        radius_x, radius_y = np.asarray(radii) * self.scale
        image_height, image_width = self.image.shape[:2]
        left, right = np.clip([center_x - radius_x, center_x + radius_x], 0, image_width).astype(int)
        top, bottom = np.clip([center_y - radius_y, center_y + radius_y], 0, image_height).astype(int)
        rows, columns = np.ogrid[top:bottom, left:right]
        squared_distances = ((columns - center_x) / radius_x) ** 2 + ((rows - center_y) / radius_y) ** 2
        patch = self.image[top:bottom, left:right]
        patch[:] = patch * (0.5 + 0.5 * squared_distances.clip(0, 1))[..., None]

    def _convert_to_pixels(self, points: ArrayLike) -> Array:
        """Convert local coordinates [..., 2] to pixel coordinates."""
        pixels: Array = np.asarray(points) * (self.direction * self.scale, -self.scale) + self.origin
        return pixels
