"""One person's box, carried from frame to frame by template matching between detections."""

from typing import NamedTuple

import cv2
import numpy as np

from edge_models.schema import Array
from edge_models.tracking.boxes import create_box, get_box_center, get_box_size, get_image_size
from edge_models.tracking.detection import PROBABLE_SCORE

# The template is the trunk, as fractions of the box. Limbs change shape, and the corners are background.
_TRUNK = np.array([0.25, 0.1, 0.75, 0.65])
# Matching is done at the scale at which the box's longer side has this many pixels.
_MATCH_SIZE = 48
# How far from its predicted position a person is searched for, in those pixels. A runner moves 24 a step.
_SEARCH_RADIUS = 29
# The cost of a match at that radius in x and in y, as a mean squared difference of pixel levels. Vertical
# movement is mostly a bob or a bend, so it costs more, and less of it is extrapolated.
_DISTANCE_COSTS = (300, 2000)
_EXTRAPOLATION = np.array([1, 0.3])
# The weight of the latest step in the velocity.
_VELOCITY_WEIGHT = 0.6
# A match is poor if its root mean square difference exceeds this many pixel levels.
POOR_MATCH_ERROR = 25.0
# A person is leaving at this distance from an edge and this speed towards it, in longer sides of the box.
EXIT_DISTANCE = 0.02
MIN_EXIT_SPEED = 0.25

_SQUARED_OFFSETS = np.linspace(-1, 1, 2 * _SEARCH_RADIUS + 1) ** 2
_OFFSET_COSTS = _DISTANCE_COSTS[0] * _SQUARED_OFFSETS + _DISTANCE_COSTS[1] * _SQUARED_OFFSETS[:, None]


class Sighting(NamedTuple):
    """A detected `box`, in pixels of the `image` at `time_s`, and the detector's `score`."""

    box: Array
    image: Array
    time_s: float
    score: float


class Track:
    """The state of one person.

    Attributes:
        track_id: Unique within its stream.
        box: In pixels of the tracker's image. It may extend past the edges.
        velocity: In pixels a second, [x, y].
        arrived_s: The time of the first frame that is known to show the person where people count.
        probable_s: The time of the last detection with `PROBABLE_SCORE` or more.
        detected_s: The time of the last frame in which the detector found the person.
        miss_count: The number of searches since then.
        is_match_poor: Whether the person's appearance has changed abruptly since then.
        is_lost: Whether the person's position is unknown.
        may_be_duplicate: Whether the only detection so far overlapped another person's.
    """

    def __init__(self, track_id: int, sighting: Sighting) -> None:
        self.track_id = track_id
        self.velocity = np.zeros(2)
        self.arrived_s = self.probable_s = sighting.time_s
        self.is_lost = False
        self._sighting = sighting
        self.confirm(sighting)

    def confirm(self, sighting: Sighting) -> None:
        """Move the track to `sighting`, and take its appearance there as the template."""
        self.box = sighting.box
        self.detected_s = sighting.time_s
        if sighting.score >= PROBABLE_SCORE:
            self.probable_s = sighting.time_s
        if self.is_leaving(sighting.image):
            # Nothing is matched while a person leaves, so only detections can show that they have stopped.
            shifts = (sighting.box - self._sighting.box).reshape(2, 2)
            # One side of the box is held by the frame's edge.
            shift = np.where(abs(shifts[0]) > abs(shifts[1]), shifts[0], shifts[1])
            self.velocity = shift / max(sighting.time_s - self._sighting.time_s, 1e-3)
        self._sighting = sighting
        self.miss_count = 0
        self.is_match_poor = False
        # The last limb of somebody who is still walking out does not bring them back.
        self.is_lost = self.is_lost and self.is_leaving(sighting.image)
        self.may_be_duplicate = False
        size = np.maximum(get_box_size(sighting.box), 1)
        trunk = _TRUNK * np.tile(size, 2)
        self._trunk_offset = get_box_center(trunk)
        self._pixel_size = float(size.max()) / _MATCH_SIZE
        self._template_size = np.maximum(get_box_size(trunk) / self._pixel_size, 4).round()
        self._detected_template = self._resample(sighting.image, sighting.box[:2], self._template_size)

    def is_leaving(self, image: Array) -> bool:
        """Return whether the box has reached an edge of `image`, and is moving out through it."""
        side = get_box_size(self.box).max()
        edge_distances = np.concatenate([self.box[:2], get_image_size(image) - self.box[2:]])
        outward_speeds = np.concatenate([-self.velocity, self.velocity])
        return bool(
            ((edge_distances < EXIT_DISTANCE * side) & (outward_speeds > MIN_EXIT_SPEED * side)).any()
        )

    def is_shown_in(self, image: Array) -> bool:
        """Return whether `image` shows the person as last detected, at the same position."""
        trunk = self._resample(image, self._sighting.box[:2], self._template_size)
        squared_error = cv2.norm(trunk, self._detected_template, cv2.NORM_L2SQR) / trunk.size
        return squared_error <= POOR_MATCH_ERROR**2

    def follow(self, previous_image: Array, image: Array, interval_s: float) -> None:
        """Move the box from `previous_image` to `image`, which is `interval_s` seconds later."""
        if self.is_leaving(image):
            # The trunk is crossing the edge, and the template would match the background.
            self.box = self.box + np.tile(self.velocity * interval_s, 2)
            return
        corner = self.box[:2]
        # The latest appearance follows a change of pose, and the detected one keeps the box from drifting.
        latest_template = self._resample(previous_image, corner, self._template_size)
        template = cv2.addWeighted(latest_template, 0.5, self._detected_template, 0.5, 0)
        # A whole number of steps keeps zero among the candidates, so a person who stands does not drift.
        expected_steps = (_EXTRAPOLATION * self.velocity * interval_s / self._pixel_size).round()
        search_area = self._resample(
            image, corner + expected_steps * self._pixel_size, self._template_size + 2 * _SEARCH_RADIUS
        )
        errors = cv2.matchTemplate(search_area, template, cv2.TM_SQDIFF) / template.size
        row, column = np.unravel_index((errors + _OFFSET_COSTS).argmin(), errors.shape)
        shift = (expected_steps + [column, row] - _SEARCH_RADIUS) * self._pixel_size

        self.box = self.box + np.tile(shift, 2)
        self.velocity = self.velocity + _VELOCITY_WEIGHT * (shift / max(interval_s, 1e-3) - self.velocity)
        self.is_match_poor |= bool(errors[row, column] > POOR_MATCH_ERROR**2)

    def _resample(self, image: Array, corner: Array, output_size: Array) -> Array:
        """Return `output_size` [width, height] pixels around the trunk of the box at `corner`."""
        left, top = create_box(corner + self._trunk_offset, (output_size - 1) * self._pixel_size)[:2] - 0.5
        return cv2.warpAffine(
            image,
            np.array([[self._pixel_size, 0, left], [0, self._pixel_size, top]]),
            output_size.astype(int).tolist(),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
