"""Cutting one person's crops out of consecutive frames."""

from collections.abc import Sequence

import numpy as np

from edge_models.roi import Region
from edge_models.schema import Array
from edge_models.tracking.boxes import convert_to_fractions
from edge_models.tracking.crop_window import CropWindow
from edge_models.tracking.track import Track
from edge_models.video.resizing import align_previous_crop, resize_frame


class PersonCropper:
    """Crops one track, and hides passers-by, whose walk would otherwise be taken for this person's action."""

    def __init__(self, crop_size: int) -> None:
        self._crop_size = crop_size
        self._crop_window = CropWindow()
        self._previous: tuple[Array, Region] | None = None

    def crop_person(
        self, rgb: Array, track: Track, others: Sequence[Track], image_size: Array
    ) -> tuple[Array, Region]:
        """Return the next crop of `track` from `rgb`, and its window in fractions of `rgb`.

        `others` are the other visible tracks. All boxes are in pixels of an image of `image_size`.
        """
        window = convert_to_fractions(self._crop_window.follow(track, others, image_size), image_size)
        window = window.snap_to_pixels(rgb)
        pixels = resize_frame(window.crop(rgb), self._crop_size)
        is_hidden = np.zeros(pixels.shape[:2], bool)
        for box in self._crop_window.list_passer_by_boxes(others):
            is_hidden[self._get_slices(convert_to_fractions(box, image_size), window)] = True
        is_hidden[self._get_slices(convert_to_fractions(track.box, image_size), window)] = False
        if self._previous and is_hidden.any():
            # The previous crop shows that area as it was before the passer-by came.
            previous_pixels, previous_window = self._previous
            background = align_previous_crop(previous_pixels, pixels, previous_window.map_to_inside(window))
            pixels[is_hidden] = background[is_hidden]
        self._previous = pixels, window
        return pixels, window

    def _get_slices(self, box: Region, window: Region) -> tuple[slice, slice]:
        """Return the rows and columns that `box` covers in the crop of `window`. They may be empty."""
        left, top, right, bottom = (
            round(max(edge, 0) * self._crop_size) for edge in window.map_to_inside(box)
        )
        return slice(top, bottom), slice(left, right)
