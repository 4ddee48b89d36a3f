"""A nearest-class-mean classifier that is fitted to the annotations in milliseconds."""

from typing import NamedTuple

import numpy as np

from cefhri.active_learning.embedding_space import compute_squared_distances
from cefhri.active_learning.label_codes import SKIPPED
from edge_models.heads import softmax
from edge_models.schema import Array

# The within-class covariance is shrunk towards an isotropic prior with the weight of this many clips.
SHRINKAGE_CLIP_COUNT = 20
# Logits per unit of squared distance. The labelled clips' mean squared distance from their centroid is 1.
INVERSE_TEMPERATURE = 4.0
# A clip's odds of being relevant are (distance to a skipped clip / distance to a labelled one) to this power.
RELEVANCE_EXPONENT = 8
COMMITTEE_SIZE = 5
# Lower logits would give subnormal probabilities, on which arithmetic is many times slower.
_MIN_LOGIT = -40
_EPSILON = 1e-6


class NearestDistances(NamedTuple):
    """Each clip's squared distance to the nearest labelled and skipped clips; infinite if there is none."""

    labelled: Array
    skipped: Array

    @property
    def relevance(self) -> Array:
        """The probability that each clip is labelled rather than skipped; 1 until both have occurred."""
        if np.isinf(self.labelled).any():
            return np.ones_like(self.labelled)
        ratio = np.minimum((self.labelled + _EPSILON) / (self.skipped + _EPSILON), 100)
        probability: Array = 1 / (1 + ratio**RELEVANCE_EXPONENT)
        return probability


class ProxyClassifier:
    """A nearest-class-mean classifier in a Mahalanobis metric, which stands in for the model.

    It is fitted to `points` [clips, components] from `project_embeddings` and `annotations` [clips].
    The prediction methods take points that have passed through `whiten_points`.

    Attributes:
        label_indices: The labels that occur in `annotations`, ascending. They are the columns of every
            probability array.
        clip_counts: The number of clips with each of those labels.
    """

    def __init__(self, points: Array, annotations: Array) -> None:
        labelled_rows = np.flatnonzero(annotations >= 0)
        labelled_rows = labelled_rows[np.argsort(annotations[labelled_rows], kind="stable")]
        self.label_indices, self._class_starts, self.clip_counts = np.unique(
            annotations[labelled_rows], return_index=True, return_counts=True
        )
        labelled_points = points[labelled_rows]
        self._whitening = self._fit_whitening(labelled_points)
        self._labelled_points = self.whiten_points(labelled_points)
        self._skipped_points = self.whiten_points(points[annotations == SKIPPED])
        self._class_means = self._average_by_class(self._labelled_points)

    @property
    def class_count(self) -> int:
        """The number of labels that have at least one clip."""
        return len(self.label_indices)

    def whiten_points(self, points: Array) -> Array:
        """Shrink `points` along the directions of within-class variation, such as who is in a clip."""
        whitened: Array = points @ self._whitening
        return whitened

    def compute_nearest_distances(self, whitened: Array) -> NearestDistances:
        """Return each point's squared distance to the nearest labelled clip and the nearest skipped one."""
        return NearestDistances(
            labelled=compute_squared_distances(whitened, self._labelled_points).min(axis=1, initial=np.inf),
            skipped=compute_squared_distances(whitened, self._skipped_points).min(axis=1, initial=np.inf),
        )

    def predict_probabilities(self, whitened: Array) -> Array:
        """Return class probabilities [clips, classes], with rows that sum to 1."""
        return _compute_probabilities(whitened, self._class_means)

    def predict_open_set_probabilities(self, whitened: Array) -> Array:
        """Return class probabilities [clips, classes] that reserve mass for an action with no label yet.

        That action is modelled as one more class, at the centroid of the class means.
        """
        means = np.vstack([self._class_means, self._class_means.mean(axis=0)])
        return _compute_probabilities(whitened, means)[:, :-1]

    def predict_committee_probabilities(self, whitened: Array, rng: np.random.Generator) -> Array:
        """Return probabilities [members, clips, classes] of a committee drawn by the Bayesian bootstrap."""
        shape = (COMMITTEE_SIZE, len(self._labelled_points), 1)
        probabilities = []
        for weights in rng.exponential(size=shape).astype(np.float32) + _EPSILON:
            means = self._average_by_class(self._labelled_points * weights) / self._average_by_class(weights)
            probabilities.append(_compute_probabilities(whitened, means))
        return np.stack(probabilities)

    def _fit_whitening(self, labelled_points: Array) -> Array:
        """Return the matrix that whitens the within-class scatter and scales the total variance to 1."""
        dim = labelled_points.shape[1]
        if not self.class_count:
            return np.eye(dim, dtype=np.float32)
        means = np.repeat(self._average_by_class(labelled_points), self.clip_counts, axis=0)
        residuals = (labelled_points - means).astype(np.float64)
        scatter = residuals.T @ residuals * dim / SHRINKAGE_CLIP_COUNT + np.eye(dim)
        whitening = np.linalg.inv(np.linalg.cholesky(scatter)).T
        total_variance = (labelled_points @ whitening).var(axis=0).sum()
        scaled_whitening: Array = (whitening / np.sqrt(total_variance + _EPSILON)).astype(np.float32)
        return scaled_whitening

    def _average_by_class(self, values: Array) -> Array:
        """Average `values` [labelled clips, dim], which are sorted by label, to [classes, dim]."""
        sums = np.add.reduceat(values, self._class_starts)
        means: Array = sums / self.clip_counts[:, None].astype(np.float32)
        return means


def _compute_probabilities(whitened: Array, class_means: Array) -> Array:
    """Return the softmax of the negative squared distances from each point to `class_means`."""
    distances = compute_squared_distances(whitened, class_means)
    logits = INVERSE_TEMPERATURE * (distances.min(axis=1, keepdims=True) - distances)
    return softmax(np.maximum(logits, _MIN_LOGIT))
