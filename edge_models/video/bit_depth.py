"""Inferring how many bits of a camera's 16-bit pixels are significant."""

import numpy as np

from edge_models.schema import Array

FULL_BIT_DEPTH = 16
# A recording's bit depth is estimated from this many frames, spread over it.
RECORDING_SAMPLE_COUNT = 8
_PARTIAL_BIT_DEPTHS = (10, 12, 14)
# Larger values in this fraction of the pixels are ignored, as hot pixels or embedded metadata.
_OUTLIER_FRACTION = 0.002
# Garbage has all 16 bits, so the stream is taken to have them only after this many such frames.
_MIN_FULL_FRAME_COUNT = 3
# A frame is subsampled to about this many values.
_SAMPLE_COUNT = 20_000


class BitDepthEstimator:
    """Tracks the significant bits of one stream. A darker frame never lowers them, so exposure is steady.

    Attributes:
        bit_depth: The estimate that was applied to the latest frame, or None before the first.
    """

    def __init__(self) -> None:
        self.bit_depth: int | None = None
        self._partial_bit_depth = 0
        self._full_frame_count = 0

    def convert_to_uint8(self, values: Array) -> Array:
        """Update the estimate with a frame's uint16 `values` [height, ...], and return their top 8 bits."""
        bit_depth = _measure_bit_depth(values)
        if bit_depth == FULL_BIT_DEPTH:
            self._full_frame_count += 1
            if not self._partial_bit_depth:
                self._full_frame_count = _MIN_FULL_FRAME_COUNT
        elif self._full_frame_count >= _MIN_FULL_FRAME_COUNT:
            bit_depth = FULL_BIT_DEPTH
        else:
            bit_depth = self._partial_bit_depth = max(bit_depth, self._partial_bit_depth)
        self.bit_depth = bit_depth
        return np.asarray(np.minimum(values >> (bit_depth - 8), 255), np.uint8)


def _measure_bit_depth(values: Array) -> int:
    """Return the smallest bit depth that holds nearly all of `values`."""
    # An odd stride visits every colour of a Bayer mosaic.
    stride = int((values.size / _SAMPLE_COUNT) ** 0.5) | 1
    sample = values[::stride, ::stride]
    # A driver that shifts 10 or 12 bits to the top leaves the low bits zero, however dark the scene is.
    if not (sample & 0xF).any() and len(np.unique(sample)) > 16:
        return FULL_BIT_DEPTH
    max_outlier_count = max(_OUTLIER_FRACTION * sample.size, min(2, sample.size // 100))
    return next(
        (bits for bits in _PARTIAL_BIT_DEPTHS if np.count_nonzero(sample >> bits) <= max_outlier_count),
        FULL_BIT_DEPTH,
    )
