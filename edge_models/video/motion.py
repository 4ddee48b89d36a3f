"""Motion features from optical flow and frame differences. They do not depend on the scene's appearance."""

from collections.abc import Sequence

import cv2
import numpy as np

from edge_models.roi import Region
from edge_models.schema import Array
from edge_models.video.resizing import align_previous_crop, compute_crop_transform

# Motion is estimated on greyscale frames that are downscaled to this many pixels a side.
_WORKING_SIZE = 56
# The flow in a border of this width is taken as the camera's own motion.
_BORDER_WIDTH = 7
# Limits one pixel's contribution to the border's error, in grey levels, since an object may cross it.
_MAX_BORDER_ERROR = 8
# A change of fewer grey levels is sensor noise.
_NOISE_LEVEL = 4.0
# A change of more levels than this, beyond the noise, says no more about where the action is.
_MAX_CHANGE = 20.0
# At this mean change per pixel the histogram's weights sum to 0.5, so that noise alone cannot fill it.
_HALF_WEIGHT_CHANGE = 0.05

# A crop magnifies movement. With this factor, a walk and a run fall into different speed bins.
_CROP_FLOW_SCALE = 0.5
# The coordinates (x, y) of each pixel, [rows, columns, 2].
_PIXEL_POSITIONS = np.dstack(np.meshgrid(range(_WORKING_SIZE), range(_WORKING_SIZE)))

_ANGLES = np.arange(8) * np.pi / 4
# Unit vectors [2, directions] at the centres of the direction bins.
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)]).astype(np.float32)
# A flow vector counts towards each direction whose cosine with it exceeds this.
_MIN_DIRECTION_COSINE = np.float32(0.7)
# The centres of the speed bins, as log2 of downscaled pixels per step.
_LOG_SPEEDS = np.array([-2, -0.5, 1, 2.5], np.float32)
_LOG_SPEED_SPACING = 1.5

FLOW_BIN_COUNT = len(_ANGLES) * len(_LOG_SPEEDS)
FLOW_DIM = FLOW_BIN_COUNT + 4
"""A histogram over direction and speed, then the mean flow (x, y), then the mean absolute flow (x, y)."""


class MotionEstimator:
    """Estimates the motion between consecutive frames of one stream.

    The scene is assumed to be static before the first frame.

    Args:
        grid: The number of the backbone's patches along one side.
    """

    def __init__(self, grid: int) -> None:
        self._grid = grid
        self._previous_frame: Array | None = None
        self._previous_window: Region | None = None
        self._optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._optical_flow.setFinestScale(0)
        interior_size = _WORKING_SIZE - 2 * _BORDER_WIDTH
        interior = np.zeros((interior_size, interior_size), bool)
        self._border_mask = np.pad(interior, _BORDER_WIDTH, constant_values=True)

    def estimate_motion(self, frame: Array, window: Region | None = None) -> Array:
        """Compute the motion features from the previous frame to `frame`, uint8 RGB [size, size, 3].

        If `frame` is a crop, `window` is the part of the camera's frame that it shows. Motion is then
        measured against the room, so a crop that follows a walker does not cancel the walk.

        Returns:
            float32 [FLOW_DIM + grid * grid]: the flow summary, then the mean change in each patch.
        """
        current = _normalize_brightness(frame)
        previous = current if self._previous_frame is None else self._previous_frame
        self._previous_frame = current
        if window is None:
            backward_flow, difference = self._compute_stabilized_flow(current, previous)
        else:
            backward_flow, difference = self._compute_crop_flow(current, previous, window)

        change = np.clip(difference - np.float32(_NOISE_LEVEL), 0, _MAX_CHANGE)
        patch_change = cv2.resize(change, (self._grid, self._grid), interpolation=cv2.INTER_AREA)
        is_moving = change > 0
        weights = change[is_moving] / (change.sum() + _HALF_WEIGHT_CHANGE * change.size)
        flow_summary = _summarize_flow(-backward_flow[is_moving], weights)
        return np.concatenate([*flow_summary, patch_change.ravel()], dtype=np.float32)

    def _compute_crop_flow(self, current: Array, previous: Array, window: Region) -> tuple[Array, Array]:
        """Return the flow from `current` to `previous` and their absolute difference, in the room's frame.

        The flow is searched for between the crops, in which a person has hardly moved, and the window's own
        movement is added to it.
        """
        window_in_previous = (self._previous_window or window).map_to_inside(window)
        self._previous_window = window
        transform = compute_crop_transform(window_in_previous, _WORKING_SIZE)
        scale, offset = transform.diagonal(), transform[:, 2]
        crop_flow = self._optical_flow.calc(current, previous, np.zeros(0, np.float32))
        backward_flow = (_PIXEL_POSITIONS + crop_flow - offset) / scale - _PIXEL_POSITIONS
        difference = cv2.absdiff(current, align_previous_crop(previous, current, window_in_previous))
        return (_CROP_FLOW_SCALE * backward_flow).astype(np.float32), difference

    def _compute_stabilized_flow(self, current: Array, previous: Array) -> tuple[Array, Array]:
        """Return the flow from `current` to `previous` and their absolute difference, without camera motion.

        The median flow in the border is removed as camera motion only if that reduces the difference there.
        """
        backward_flow = self._optical_flow.calc(current, previous, np.zeros(0, np.float32))
        difference = cv2.absdiff(current, previous)
        camera_shift = np.median(backward_flow[self._border_mask], axis=0)
        shift_x, shift_y = camera_shift
        translation = np.array([[1, 0, -shift_x], [0, 1, -shift_y]])
        aligned = cv2.warpAffine(previous, translation, current.shape, borderMode=cv2.BORDER_REPLICATE)
        aligned_difference = cv2.absdiff(current, aligned)
        if self._sum_border_error(aligned_difference) < self._sum_border_error(difference):
            return backward_flow - camera_shift, aligned_difference
        return backward_flow, difference

    def _sum_border_error(self, difference: Array) -> int:
        """Sum `difference` over the border, with each pixel limited to `_MAX_BORDER_ERROR`."""
        return int(np.minimum(difference[self._border_mask], _MAX_BORDER_ERROR).sum())


def estimate_clip_motion(frames: Array, grid: int, windows: Sequence[Region | None] | None = None) -> Array:
    """Compute a clip's motion features: uint8 [time, size, size, 3] -> [time, FLOW_DIM + grid * grid]."""
    estimator = MotionEstimator(grid)
    return np.stack(list(map(estimator.estimate_motion, frames, windows or [None] * len(frames))))


def _normalize_brightness(frame: Array) -> Array:
    """Downscale an RGB frame to uint8 greyscale that is independent of the lighting and the exposure."""
    gray: Array = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32)
    gray = cv2.resize(gray, (_WORKING_SIZE, _WORKING_SIZE), interpolation=cv2.INTER_AREA)
    normalized: Array = cv2.convertScaleAbs(np.sqrt(gray / max(gray.mean(), 2)), alpha=110)
    return normalized


def _summarize_flow(flow: Array, weights: Array) -> list[Array]:
    """Reduce `flow` [pixels, 2] with `weights` [pixels] to the three parts that `FLOW_DIM` describes."""
    speed = np.hypot(flow[:, :1], flow[:, 1:]) + 1e-6
    direction_weights = np.maximum(flow / speed @ _DIRECTIONS - _MIN_DIRECTION_COSINE, 0)
    direction_weights *= weights[:, None] / (direction_weights.sum(axis=1, keepdims=True) + 1e-6)
    log_speed = np.minimum(np.log2(speed), _LOG_SPEEDS[-1])
    speed_weights = np.maximum(1 - np.abs(log_speed - _LOG_SPEEDS) / _LOG_SPEED_SPACING, 0)
    histogram = np.einsum("pd,ps->ds", direction_weights, speed_weights).ravel()
    # The square root keeps one outlier from dominating the means.
    damped_flow = flow / np.sqrt(speed + 0.1)
    return [histogram, weights @ damped_flow, weights @ np.abs(damped_flow)]
