"""The part of the frame that the model receives for one person: the body, its reach, and any partner."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from edge_models.schema import Array
from edge_models.tracking.boxes import create_box, fit_box_inside, get_box_center, get_box_size, unite_boxes
from edge_models.tracking.track import Track

# Each pair of values is for a square box, as of an upper body behind a bench, and for a whole, upright body.
ASPECT_RATIOS = (1, 2)
# The window is a square of this multiple of the box's longer side. Beside a standing person that is more
# than an arm's reach, so it holds a tool, or the gripper that hands over a part.
WINDOW_SCALES = (1.1, 1.25)
# The window stays while the box's centre is within this fraction of a side, so the background stays still.
# Hands that pass before an upper body drag its box about.
CENTER_TOLERANCES = (0.25, 0.08)
# It fits the largest box of this many frames, so that bending down is no zoom,
SIZE_FRAME_COUNT = 15
# and keeps its size while that asks for no more than this factor more or less.
SIZE_TOLERANCES = (1.35, 1.15)
# Two people are partners if their centres are within this many body heights,
PARTNER_DISTANCE = 1.0
# their feet are within this many, vertically, since otherwise one stands far behind the other,
PARTNER_FOOT_OFFSET = 0.3
# and their velocities have differed by less than this many heights a second, unlike a passer-by's,
PARTNER_SPEED = 0.3
# for this many frames.
PARTNER_FRAME_COUNT = 4
# The width and height that a walker covers, in body heights.
PASSER_BY_SIZE = np.array([0.8, 1.3])


class CropWindow:
    """Follows one track."""

    def __init__(self) -> None:
        self._center: Array | None = None
        self._side = 0.0
        self._recent_sizes: deque[Array] = deque(maxlen=SIZE_FRAME_COUNT)
        self._nearby_frame_counts: dict[int, int] = {}

    def follow(self, track: Track, others: Sequence[Track], image_size: Array) -> Array:
        """Return the window for the current frame, as a box inside the image. Call it once for each frame."""
        partner_boxes = self._select_partner_boxes(track, others)
        box = unite_boxes([track.box, *partner_boxes])
        self._recent_sizes.append(np.maximum(get_box_size(box), 1))
        aspect_ratio = max(height / width for width, height in self._recent_sizes)
        scale, center_tolerance, size_tolerance = (
            float(np.interp(aspect_ratio, ASPECT_RATIOS, values))
            for values in (WINDOW_SCALES, CENTER_TOLERANCES, SIZE_TOLERANCES)
        )
        side = scale * float(self._recent_sizes[-1].max())
        largest_side = scale * float(np.max(self._recent_sizes))
        if not self._side / size_tolerance <= largest_side <= self._side * size_tolerance:
            self._side = largest_side
        center = get_box_center(box)
        # A box that is smaller than the window's size implies may move further without leaving it.
        tolerance = center_tolerance * self._side + max(0, self._side - side) / 2
        if self._center is not None:
            center = np.clip(self._center, center - tolerance, center + tolerance)
        self._center = center
        return fit_box_inside(center, self._side, image_size)

    def list_passer_by_boxes(self, others: Sequence[Track]) -> list[Array]:
        """Return a box around each of the `others` who walks and is no partner. Call `follow` first."""
        return [
            create_box(get_box_center(other.box), PASSER_BY_SIZE * get_box_size(other.box)[1])
            for other in others
            if self._nearby_frame_counts.get(other.track_id, 0) < PARTNER_FRAME_COUNT
            and np.linalg.norm(other.velocity) > PARTNER_SPEED * get_box_size(other.box)[1]
        ]

    def _select_partner_boxes(self, track: Track, others: Sequence[Track]) -> list[Array]:
        """Return the boxes of the `others` who have stayed within reach. They remain partners while there."""
        frame_counts = {}
        for other in others:
            height = max(get_box_size(track.box)[1], get_box_size(other.box)[1])
            distance = np.linalg.norm(get_box_center(track.box) - get_box_center(other.box))
            frame_count = self._nearby_frame_counts.get(other.track_id, 0)
            is_staying = (
                np.linalg.norm(track.velocity - other.velocity) < PARTNER_SPEED * height
                and abs(track.box[3] - other.box[3]) < PARTNER_FOOT_OFFSET * height
            )
            if distance < PARTNER_DISTANCE * height and (is_staying or frame_count >= PARTNER_FRAME_COUNT):
                frame_counts[other.track_id] = frame_count + 1
        self._nearby_frame_counts = frame_counts
        return [other.box for other in others if frame_counts.get(other.track_id, 0) >= PARTNER_FRAME_COUNT]
