"""Self-training: pseudo-labels for unannotated clips, from the labels that operators gave."""

from collections.abc import Sequence

import numpy as np

from cefhri.active_learning.embedding_space import compute_squared_distances, project_embeddings
from cefhri.active_learning.label_codes import UNANNOTATED
from cefhri.active_learning.proxy_classifier import ProxyClassifier
from edge_models.schema import Array

# In an iteration a class gains at most as many clips as operators gave it, so this bounds the ratio of
# pseudo-labels to labels.
MAX_ITERATION_COUNT = 3
# A clip's class probability must exceed this.
MIN_CONFIDENCE = 0.75
# The probability that an operator would not skip the clip must exceed this.
MIN_RELEVANCE = 0.9
# A clip's distance to its class may be at most this quantile of the labelled clips' within-class distances.
DISTANCE_QUANTILE = 0.75
# A larger pool is subsampled.
MAX_CANDIDATE_COUNT = 10_000


def assign_pseudo_labels(embeddings: Array, group_dims: Sequence[int], annotations: Array) -> dict[int, int]:
    """Return pseudo-labels for some unannotated clips, as a map from row index to label index.

    Each iteration fits a classifier to the labels so far, and adds the nearest clips that it is confident
    of. It stops when an iteration adds none, or after `MAX_ITERATION_COUNT`. The result is empty unless
    two classes have a label and one has two. The arguments are those of `QuerySelector`.
    """
    seed_counts = np.bincount(annotations[annotations >= 0])
    if np.count_nonzero(seed_counts) < 2 or seed_counts.max() < 2:
        return {}
    points = project_embeddings(embeddings, group_dims)
    unannotated_rows = np.flatnonzero(annotations == UNANNOTATED)
    candidates = np.random.default_rng(0).permutation(unannotated_rows)[:MAX_CANDIDATE_COUNT]
    classifier = ProxyClassifier(points, annotations)
    relevance = classifier.compute_nearest_distances(classifier.whiten_points(points[candidates])).relevance
    candidates = candidates[relevance > MIN_RELEVANCE]
    max_distance = _compute_distance_threshold(points, annotations)
    labels = annotations.copy()
    for _ in range(MAX_ITERATION_COUNT):
        probabilities = classifier.predict_open_set_probabilities(
            classifier.whiten_points(points[candidates])
        )
        for column, label in enumerate(classifier.label_indices):
            confident_rows = candidates[probabilities[:, column] > MIN_CONFIDENCE]
            distances = compute_squared_distances(points[confident_rows], points[labels == label]).min(axis=1)
            nearest = np.argsort(distances)[: seed_counts[label]]
            # Inlined into the next statement, this expression takes mypy minutes to check.
            accepted: Array = nearest[distances[nearest] <= max_distance]
            labels[confident_rows[accepted]] = label
        is_remaining = labels[candidates] == UNANNOTATED
        if is_remaining.all():
            break
        classifier = ProxyClassifier(points, labels)
        candidates = candidates[is_remaining]
    return {int(row): int(labels[row]) for row in np.flatnonzero(labels != annotations)}


def _compute_distance_threshold(points: Array, annotations: Array) -> float:
    """Return the `DISTANCE_QUANTILE` of the labelled clips' squared distances to a same-class neighbour."""
    nearest_distances = []
    for label in np.unique(annotations[annotations >= 0]):
        class_points = points[annotations == label]
        if len(class_points) > 1:
            distances = compute_squared_distances(class_points, class_points)
            # Column 0 of the partition is each clip's distance to itself.
            nearest_distances.append(np.partition(distances, 1)[:, 1])
    return float(np.quantile(np.concatenate(nearest_distances), DISTANCE_QUANTILE))
