"""Detecting an empty or frozen scene, with a background model that is learned from the stream itself."""

import enum

import cv2
import numpy as np

from edge_models.schema import Array
from edge_models.video.static_scene import CONTRAST_FRACTION, MAX_CHANGE_THRESHOLD

RECENT_FRAME_COUNT = 8
# One candidate background is fitted to each window of this duration.
WINDOW_DURATION_S = 20.0
# A candidate is adopted after this many consecutive windows that agree.
LEARNING_WINDOW_COUNT = 3
# The count for a change that touches the frame's border, as a resting arm does.
BORDER_WINDOW_COUNT = 15
# Sensor noise makes live frames differ, so frames that are identical for this long are a stalled camera.
STALL_TIMEOUT_S = 5.0

# Frames are averaged to this many blocks a side.
_GRID_SIZE = 56
# Maps RGB to (R - G, G, B - G), which separates a hand from a grey belt of equal brightness.
_OPPONENT_MATRIX = np.array([[1, -1, 0], [0, 1, 0], [0, -1, 1]], np.float32)


class SceneState(enum.Enum):
    """ACTIVE: the model decides. FROZEN: nothing moves, but a hand may be in view. EMPTY: background only."""

    ACTIVE = "active"
    FROZEN = "frozen"
    EMPTY = "empty"


class _Background:
    """The range of each block's features over `window`, float32 RGB [time, grid, grid, 3]."""

    def __init__(self, window: Array) -> None:
        self.mean: Array = window.mean(axis=0)
        features = np.stack([_compute_features(blocks) for blocks in window])
        minimum, maximum = features.min(axis=0), features.max(axis=0)
        ranges = maximum - minimum
        noise_range = np.median(ranges[::2, ::2], axis=(0, 1))
        # Compression noise is uneven and strongest at edges, so the median block underestimates it.
        edge_contrast = cv2.morphologyEx(self.mean, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        compression_range = min(14.0, 0.6 * float(self.mean.std(axis=(0, 1)).max()))
        max_static_range = np.minimum(2 * noise_range[:3], 50) + compression_range + 0.1 * edge_contrast
        self.dynamic_mask: Array = (ranges[..., :3] > max_static_range).any(axis=2)
        margin = np.maximum(0.8 * noise_range, 0.5 * compression_range) + 0.4 * ranges
        margin[..., :3] += 0.1 * edge_contrast
        self._lower_bound, self._upper_bound = minimum - margin, maximum + margin

    def find_foreground(self, blocks: Array) -> Array:
        """Return the mask [grid, grid] of the `blocks` that are outside the learned range."""
        features = _compute_features(_match_exposure(blocks, self.mean))
        return np.asarray(cv2.inRange(features, self._lower_bound, self._upper_bound) == 0)


class EmptySceneDetector:
    """Classifies the frames of one fixed camera. An ambiguous scene is never `SceneState.EMPTY`."""

    def __init__(self, sample_rate_hz: float) -> None:
        self._window_length = max(RECENT_FRAME_COUNT, round(WINDOW_DURATION_S * sample_rate_hz))
        self._stall_frame_count = max(2, round(STALL_TIMEOUT_S * sample_rate_hz))
        self._background: _Background | None = None
        self.restart()

    def restart(self) -> None:
        """Discard the recent frames after a gap in the video, and keep the learned background."""
        self._window: list[Array] = []
        self._candidate: _Background | None = None
        self._previous_frame: Array = np.empty(0, np.uint8)
        self._last_movement: tuple[Array, Array] | None = None
        self._static_frame_count = RECENT_FRAME_COUNT
        self._empty_frame_count = self._duplicate_frame_count = self._steady_window_count = 0

    def classify_frame(self, frame: Array) -> SceneState:
        """Learn from the next `frame`, uint8 RGB [size, size, 3], and return the scene's state."""
        is_duplicate = np.array_equal(frame, self._previous_frame)
        self._duplicate_frame_count = self._duplicate_frame_count + 1 if is_duplicate else 0
        self._previous_frame = frame.copy()
        if self._duplicate_frame_count >= self._stall_frame_count:
            self._window, self._candidate, self._empty_frame_count = [], None, 0
            return SceneState.FROZEN
        # Two halvings are faster than one reduction by 4.
        halved = cv2.resize(frame, (2 * _GRID_SIZE,) * 2, interpolation=cv2.INTER_AREA)
        blocks = cv2.resize(halved, (_GRID_SIZE,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32)
        foreground = self._background.find_foreground(blocks) if self._background else np.ones((1, 1), bool)
        self._empty_frame_count = 0 if foreground.any() else self._empty_frame_count + 1
        if self._last_movement is None:
            self._last_movement = blocks, foreground
        elif (_find_movement(blocks, self._last_movement[0]) & (foreground | self._last_movement[1])).any():
            self._last_movement, self._static_frame_count = (blocks, foreground), 0
        self._static_frame_count += 1
        self._window.append(_match_exposure(blocks, self._window[0]) if self._window else blocks)
        if len(self._window) == self._window_length:
            self._update_background(np.stack(self._window))
            self._window = []
        if self._empty_frame_count >= RECENT_FRAME_COUNT:
            return SceneState.EMPTY
        return SceneState.FROZEN if self._static_frame_count >= RECENT_FRAME_COUNT else SceneState.ACTIVE

    def _update_background(self, window: Array) -> None:
        """Fit a candidate to `window`, and adopt it if enough consecutive candidates agree."""
        candidate, previous = _Background(window), self._candidate
        if not _has_detail(candidate.mean) or not _is_machine_motion(window, candidate):
            self._candidate = None
            return
        is_steady = previous is not None and not previous.find_foreground(candidate.mean).any()
        self._steady_window_count = self._steady_window_count + 1 if is_steady else 1
        self._candidate = candidate
        is_at_border = self._background and _touches_border(self._background.find_foreground(candidate.mean))
        required_count = BORDER_WINDOW_COUNT if is_at_border else LEARNING_WINDOW_COUNT
        if self._steady_window_count >= required_count:
            self._background = candidate


def _match_exposure(blocks: Array, reference: Array) -> Array:
    """Scale `blocks` to `reference`: a gain per channel for exposure, then one per row for flicker bands."""
    ratios = (reference + 1) / (blocks + 1)
    samples = np.sort(ratios.reshape(-1, 3)[::13], axis=0)
    channel_gains = samples[len(samples) // 2].clip(0.5, 2)
    _, low, median, high = np.sort(ratios[..., 1], axis=1).T[:: _GRID_SIZE // 4] / channel_gains[1]
    row_gains = np.where(high - low < 0.08, median.clip(0.85, 1.15), 1)
    return np.asarray(cv2.transform(blocks, np.diag(channel_gains)) * row_gains[:, None, None])


def _compute_features(blocks: Array) -> Array:
    """Append the local mean colour to each of `blocks`: [grid, grid, 3] -> [grid, grid, 6]."""
    return cv2.merge([blocks, cv2.blur(cv2.transform(blocks, _OPPONENT_MATRIX), (5, 5))])


def _find_movement(blocks: Array, reference: Array) -> Array:
    """Return the mask [grid, grid] of the `blocks` that differ from `reference` by more than noise."""
    difference = cv2.absdiff(_match_exposure(blocks, reference), reference)
    samples = np.sort(difference[::3, ::3], axis=None)
    noise_level = min(samples[samples.size // 2] + 0.5, samples.mean(), 6)
    contrast_threshold = min(MAX_CHANGE_THRESHOLD, CONTRAST_FRACTION * cv2.meanStdDev(reference)[1].max())
    threshold = float(max(contrast_threshold, 9 * noise_level, 1.5))
    return np.asarray(cv2.inRange(difference, (0, 0, 0), (threshold,) * 3) == 0)


def _has_detail(image: Array) -> bool:
    """Return whether `image` is lit and has edges, unlike the image of a covered camera."""
    return bool(np.median(image) > 20 and np.quantile(np.abs(image - cv2.blur(image, (3, 3))), 0.98) > 3)


def _is_machine_motion(window: Array, background: _Background) -> bool:
    """Return whether every region of `background.dynamic_mask` is a lamp, a belt or a fan."""
    dilated_mask = cv2.dilate(background.dynamic_mask.astype(np.uint8), np.ones((3, 3), np.uint8))
    label_count, labels = cv2.connectedComponents(dilated_mask)
    return bool(background.dynamic_mask.mean() <= 0.4) and all(
        _is_lamp(window[:, mask])
        or (_is_uniform_motion(window[..., 1], mask) and not _is_occluded(background.mean, mask))
        for mask in (background.dynamic_mask & (labels == label) for label in range(1, label_count))
    )


def _touches_border(mask: Array) -> bool:
    return bool(mask[[0, -1]].any() or mask[:, [0, -1]].any())


def _is_occluded(mean: Array, mask: Array) -> bool:
    """Return whether a belt's `mask` has a hole, or a patch of another colour in the `mean` image."""
    hull = cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), cv2.convexHull(np.argwhere(mask.T)), (1,))
    interior = cv2.erode(hull, np.ones((3, 3), np.uint8)) > 0
    # A region away from the border is a fan, whose hub is static.
    if not _touches_border(mask) or not interior.any():
        return False
    chroma = (mean[interior] @ _OPPONENT_MATRIX.T)[:, ::2]
    return bool((~mask[interior]).sum() > 4 or np.abs(chroma - np.median(chroma, axis=0)).max() > 15)


def _is_lamp(colors: Array) -> bool:
    """Return whether `colors` [time, blocks, 3] is a small region that switches between off and saturated."""
    brightness = colors.mean(axis=(1, 2))
    is_on = brightness > (brightness.min() + brightness.max()) / 2
    if colors.shape[1] > 0.03 * _GRID_SIZE**2 or np.count_nonzero(np.diff(is_on)) < 4:
        return False
    on_colors, off_colors = colors[is_on], colors[~is_on]
    contrast = (on_colors.mean(axis=0) - off_colors.mean(axis=0)).sum(axis=1)
    is_bimodal = max(on_colors.var(axis=0).sum(), off_colors.var(axis=0).sum()) < colors.var(axis=0).sum() / 4
    return bool(is_bimodal and contrast.min() > -10 and on_colors.mean(axis=0).max() > 230)


def _is_uniform_motion(window: Array, mask: Array) -> bool:
    """Return whether texture flows at constant speed through `mask` in `window` [time, grid, grid]."""
    # A belt or a fan stays in position, so a shift or a ramp of the mean image explains little variance.
    mean = window.mean(axis=0)
    deviations = (window[:, mask] - mean[mask]).T
    edges = [gradient * (np.abs(gradient) > 3) for gradient in np.gradient(mean)]
    basis = np.stack([image[mask] for image in (*edges, *np.indices(mask.shape), mask)], axis=1)
    if np.square(basis @ (np.linalg.pinv(basis) @ deviations)).sum() > 0.15 * np.square(deviations).sum():
        return False
    # A hand decelerates and reverses, so its local difference over 1 or 2 frames drops at some time.
    differences = (np.abs(window[lag:] - window[:-lag]) * mask for lag in (1, 2))
    lag_1, lag_2 = (np.stack([cv2.blur(image, (13, 13))[mask] for image in images]) for images in differences)
    return bool((np.minimum(lag_1.min(axis=0), 2 * lag_2.min(axis=0)) > 0.4 * lag_1.mean(axis=0)).all())
