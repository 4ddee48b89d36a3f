"""Warnings about a live camera whose frames decode, and yet do not give the model what it needs."""

import numpy as np

from edge_models.schema import WINDOW_LENGTH, Array
from edge_models.video.bit_depth import FULL_BIT_DEPTH
from edge_models.video.preprocessing import PreprocessedFrame
from edge_models.video.timestamp_faults import TimestampFault

# An image is black if 99% of its values are at most this, out of 255.
MAX_BLACK_LEVEL = 16
# This many consecutive sequences that end before a window is full are a fault.
MIN_SHORT_SEQUENCE_COUNT = 2
BLACK_IMAGE_WARNING = "The image is black. Check the lens cap, the lighting and the exposure."

# An image is subsampled to about this many pixels a side.
_GRID_SIZE = 32


class StreamMonitor:
    """Follows the sampled frames of one camera."""

    def __init__(self, max_gap_s: float) -> None:
        """`max_gap_s` is the longest interval between two frames that continues a sequence."""
        self._max_gap_s = max_gap_s
        self._sequence_step_count = 0
        self._short_sequence_count = 0
        self._black_frame_count = 0

    def add_frame(self, frame: PreprocessedFrame) -> None:
        """Add the next sampled frame."""
        if frame.is_restart:
            self._short_sequence_count += 0 < self._sequence_step_count < WINDOW_LENGTH
            self._sequence_step_count = 0
        self._sequence_step_count += frame.step_count
        if self._sequence_step_count >= WINDOW_LENGTH:
            self._short_sequence_count = 0
        self._black_frame_count = self._black_frame_count + 1 if is_black_image(frame.cropped) else 0

    def list_warnings(self) -> list[str]:
        """Return a message for each current fault."""
        warnings = []
        if self._short_sequence_count >= MIN_SHORT_SEQUENCE_COUNT:
            warnings.append(
                f"The video keeps breaking off, with gaps of over {self._max_gap_s:g} s or jumps in its "
                f"timestamps, so no window of {WINDOW_LENGTH} samples fills and decisions are unreliable. "
                "Check the camera's frame rate and its connection."
            )
        if self._black_frame_count >= WINDOW_LENGTH:
            warnings.append(BLACK_IMAGE_WARNING)
        return warnings


def is_black_image(rgb: Array) -> bool:
    """Return whether uint8 RGB [height, width, 3] is black, apart from hot pixels or a small caption."""
    row_stride, column_stride = (max(1, length // _GRID_SIZE) for length in rgb.shape[:2])
    values = rgb[::row_stride, ::column_stride]
    return bool(np.count_nonzero(values > MAX_BLACK_LEVEL) <= 0.01 * values.size)


def list_driver_warnings(timestamp_fault: TimestampFault | None, bit_depth: int | None) -> list[str]:
    """Return a message for each fault of a camera's driver that the cell compensates for."""
    warnings = []
    if timestamp_fault:
        warnings.append(
            f"The camera's timestamps {timestamp_fault.value}, so frames are sampled by arrival time. "
            "Make its driver stamp each frame with the ROS clock."
        )
    if bit_depth not in (None, FULL_BIT_DEPTH):
        warnings.append(
            f"The 16-bit pixels use only their low {bit_depth} bits, so they are scaled up as "
            f"{bit_depth}-bit pixels. Publish 8 bits, or all 16, to fix the brightness."
        )
    return warnings
