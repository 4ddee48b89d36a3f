"""Deciding which of a camera's unlabelled clips to store."""

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from cefhri.storage.embeddings import ClipEmbedding
from edge_models.inference.stream import Prediction
from edge_models.schema import Array
from edge_models.video.static_scene import StaticSceneDetector

# In this interval, one idle clip is stored, and one of each set of near-duplicates.
KEEP_INTERVAL_S = 600.0
# Two clips are near-duplicates if `compute_distances` is below this. Sensor noise moves a clip by about 0.2.
# Two takes of one action were never closer than 0.44, nor two actions than 0.74.
DUPLICATE_DISTANCE = 0.4
MIN_CONFIDENT_SCORE = 0.95


class ClipFilter:
    """Rate-limits idle clips and near-duplicates, for one camera and all of its people together.

    Intervals are absolute differences of wall-clock times, because the clock may be set back.
    """

    def __init__(self) -> None:
        self._last_idle_time_s = float("-inf")
        # The time and the embedding vector of each recently accepted clip, oldest first.
        self._recent_clips: deque[tuple[float, Array]] = deque()

    def accept_clip(self, time_s: float, embedding: ClipEmbedding | None, *, is_idle: bool) -> bool:
        """Return whether to store a clip recorded at `time_s`. If so, it counts against later clips."""
        if is_idle:
            return self._accept_idle_clip(time_s)
        if embedding is None:
            return True
        while self._recent_clips and abs(time_s - self._recent_clips[0][0]) >= KEEP_INTERVAL_S:
            self._recent_clips.popleft()
        if self._is_duplicate(embedding):
            return False
        self._recent_clips.append((time_s, embedding.vector))
        return True

    def _accept_idle_clip(self, time_s: float) -> bool:
        """Return whether `KEEP_INTERVAL_S` has passed since the last idle clip, and if so restart it."""
        if abs(time_s - self._last_idle_time_s) < KEEP_INTERVAL_S:
            return False
        self._last_idle_time_s = time_s
        return True

    def _is_duplicate(self, embedding: ClipEmbedding) -> bool:
        """Return whether a recently accepted clip is within `DUPLICATE_DISTANCE` of `embedding`."""
        if not self._recent_clips:
            return False
        recent_vectors = np.stack([vector for _, vector in self._recent_clips])
        return bool(compute_distances(embedding, recent_vectors).min() < DUPLICATE_DISTANCE)


def compute_distances(embedding: ClipEmbedding, other_vectors: Array) -> Array:
    """Compute the distance from `embedding` to each of `other_vectors` [clips, features].

    It is the largest L2 distance within one feature group, relative to that group's norm in `embedding`. The
    maximum is used because a person who is small in the frame changes only some groups.
    """
    group_starts = np.cumsum([0, *embedding.group_dims[:-1]])
    squared_distances = np.add.reduceat(np.square(other_vectors - embedding.vector), group_starts, axis=-1)
    squared_norms = np.add.reduceat(np.square(embedding.vector), group_starts, axis=-1)
    distances: Array = np.sqrt(squared_distances / np.maximum(squared_norms, 1e-12)).max(axis=1)
    return distances


def is_idle_clip(frames: Iterable[Array], predictions: Sequence[Prediction]) -> bool:
    """Return whether all `predictions` report inactivity, or nothing moved in `frames`."""
    if predictions and all(_is_inactive(prediction) for prediction in predictions):
        return True
    detector = StaticSceneDetector()
    return all(detector.count_static_frames(frame) == count for count, frame in enumerate(frames, start=1))


def _is_inactive(prediction: Prediction) -> bool:
    """Return whether `prediction` is a trained model's `idle`, or that of an empty or frozen whole frame."""
    if prediction.descriptor is None:
        return True
    # The zero-shot head of version 0 predicts `idle` far too often.
    return prediction.model_version > 0 and prediction.is_idle


def is_confident(predictions: Sequence[Prediction]) -> bool:
    """Return whether a trained model gave one label a high score throughout, so a label would add little."""
    has_high_scores = all(
        prediction.model_version > 0 and prediction.score >= MIN_CONFIDENT_SCORE for prediction in predictions
    )
    return has_high_scores and len({prediction.label for prediction in predictions}) == 1
