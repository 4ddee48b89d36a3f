"""Detecting a scene in which nothing moves."""

import cv2

from edge_models.schema import Array

# Averaging blocks of this many pixels a side removes sensor noise, and preserves a fingertip.
BLOCK_SIZE = 4
# A block that changes by more levels than this is movement.
MAX_CHANGE_THRESHOLD = 5.0
# In a dark or flat image a person differs from the background by only a few levels, so the threshold is
# also limited to this fraction of the image's standard deviation.
CONTRAST_FRACTION = 0.15


class StaticSceneDetector:
    """Compares each frame with the last one that showed movement, so that slow drift accumulates."""

    def __init__(self) -> None:
        self._reference_blocks: Array | None = None
        self._threshold = 0.0
        self._static_frame_count = 0

    def count_static_frames(self, frame: Array) -> int:
        """Add the next `frame`, uint8 [size, size, 3], and count the consecutive frames of the same scene.

        The count includes `frame`, so it is 1 after a movement.
        """
        blocks = cv2.resize(frame, None, fx=1 / BLOCK_SIZE, fy=1 / BLOCK_SIZE, interpolation=cv2.INTER_AREA)
        reference = self._reference_blocks
        if reference is None or cv2.norm(blocks, reference, cv2.NORM_INF) > self._threshold:
            _, channel_stds = cv2.meanStdDev(blocks)
            self._threshold = min(MAX_CHANGE_THRESHOLD, CONTRAST_FRACTION * float(channel_stds.max()))
            self._reference_blocks = blocks
            self._static_frame_count = 0
        self._static_frame_count += 1
        return self._static_frame_count
