"""Finding movement that no track explains, so that the detector looks more closely there."""

from collections.abc import Iterable

import cv2
import numpy as np

from edge_models.schema import Array
from edge_models.tracking.boxes import create_box, get_box_center, get_box_size

# Movement is recorded in cells of this many pixels a side.
CELL_SIZE = 8
# A cell has moved if its mean colour has changed by more than this many levels between two frames.
MIN_CHANGE = 10
# Moving cells that are fewer than this apart are one object, as two waving arms are.
MERGE_DISTANCE = 5
# An area that was looked at is passed over for this long, so that a machine does not take every look.
COOLDOWN_S = 3.0
# A track explains the movement in a square of this multiple of its longer side.
EXPLAINED_SCALE = 1.2
# What moves may be only an arm, so a box has at least this fraction of the image's shorter side.
MIN_BOX_FRACTION = 0.36


class MotionSearch:
    """Accumulates the movement in one stream's images, all of one size."""

    def __init__(self) -> None:
        self._cells: Array | None = None
        self._has_moved: Array = np.zeros((), bool)
        self._inspected_s: Array = np.full((), -np.inf)

    def add_image(self, image: Array) -> None:
        """Record where `image` differs from the previous one."""
        cells = cv2.resize(image, None, fx=1 / CELL_SIZE, fy=1 / CELL_SIZE, interpolation=cv2.INTER_AREA)
        if self._cells is None:
            self._has_moved = np.zeros(cells.shape[:2], bool)
            self._inspected_s = np.full(cells.shape[:2], -np.inf)
        else:
            self._has_moved |= cv2.absdiff(cells, self._cells).max(axis=2) > MIN_CHANGE
        self._cells = cells

    def pop_unexplained_box(self, track_boxes: Iterable[Array], time_s: float) -> Array | None:
        """Return the box of the largest movement outside `track_boxes` since the last call, or None."""
        has_moved = self._has_moved & (time_s - self._inspected_s > COOLDOWN_S)
        self._has_moved[:] = False
        for box in track_boxes:
            square = create_box(get_box_center(box), EXPLAINED_SCALE * get_box_size(box).max())
            has_moved[_convert_to_cell_slices(square)] = False
        merged = cv2.dilate(has_moved.astype(np.uint8), np.ones((MERGE_DISTANCE, MERGE_DISTANCE), np.uint8))
        object_count, _, statistics, _ = cv2.connectedComponentsWithStats(merged)
        # The first component is the background.
        if object_count < 2:
            return None
        left, top, width, height, _ = statistics[1 + statistics[1:, cv2.CC_STAT_AREA].argmax()] * CELL_SIZE
        merged_box = np.array([left, top, left + width, top + height], float)
        size = get_box_size(merged_box) - (MERGE_DISTANCE - 1) * CELL_SIZE
        side = max(size.max(), MIN_BOX_FRACTION * CELL_SIZE * min(merged.shape))
        center = get_box_center(merged_box)
        self._inspected_s[_convert_to_cell_slices(create_box(center, EXPLAINED_SCALE * side))] = time_s
        return create_box(center, side)


def _convert_to_cell_slices(box: Array) -> tuple[slice, slice]:
    """Return the rows and the columns of the cells that `box` touches."""
    left, top, right, bottom = np.maximum(box / CELL_SIZE, 0)
    return slice(int(top), int(np.ceil(bottom))), slice(int(left), int(np.ceil(right)))
