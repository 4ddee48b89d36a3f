"""Selection of the clips that an operator should annotate next, each with a suggested label."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cefhri.active_learning.embedding_space import compute_squared_distances, project_embeddings
from cefhri.active_learning.label_codes import UNANNOTATED
from cefhri.active_learning.proxy_classifier import COMMITTEE_SIZE, ProxyClassifier
from cefhri.active_learning.query_strategies import (
    COMMITTEE_FUNCTIONS,
    UNCERTAINTY_FUNCTIONS,
    QueryStrategy,
    compute_margin_uncertainty,
)
from edge_models.schema import Array

# Each selection scores a new sample of the unannotated clips, sized to need about this many distances.
DISTANCE_BUDGET = 2_000_000
MIN_CANDIDATE_COUNT = 200
MAX_CANDIDATE_COUNT = 10_000
# The classic strategies diversify a batch over their top clips: this many times the batch size.
SHORTLIST_FACTOR = 3
# Keeps each factor of the acquisition score positive, so that a wrong estimate is corrected eventually.
SCORE_FLOOR = 0.02
# A trained model's weight starts as if it had been correct on this many clips.
PRIOR_CORRECT_COUNT = 3
# The exponent of margin uncertainty in the default score. A higher one favours irrelevant clips.
UNCERTAINTY_EXPONENT = 0.2
# A suggested label's probability must exceed this. Queried clips are uncertain, and few reach 0.5.
MIN_SUGGESTION_PROBABILITY = 0.2


class Query(NamedTuple):
    """A clip to annotate: its row in the pool, and the index of the suggested label, if there is one."""

    row_index: int
    suggested_label: int | None


class QuerySelector:
    """Selects queries from a fixed pool. It is stateless: equal annotations give equal queries.

    The methods take `annotations` [clips], in which each entry is a label index, `UNANNOTATED` or `SKIPPED`.

    Args:
        embeddings: The pool, [clips, features].
        group_dims: The size of each feature group of an embedding.
        model_scores: The served model's scores, [clips, labels].
        strategy: How to rank the unannotated clips.
        seed: Seeds the candidate samples and the committees.
    """

    def __init__(
        self,
        embeddings: Array,
        group_dims: Sequence[int],
        model_scores: Array,
        strategy: QueryStrategy = "default",
        seed: int = 0,
    ) -> None:
        self._points = project_embeddings(embeddings, group_dims)
        self._strategy = strategy
        self._seed = seed
        self._model_scores = model_scores
        self._model_confidence = np.nan_to_num(model_scores.max(axis=1, initial=0).astype(np.float32))
        # Only a trained model reserves probability for `unknown`. The base model starts with weight 0.
        self._is_model_trained = bool((model_scores.sum(axis=1, dtype=np.float32) < 0.99).any())
        self._shuffled_rows = np.random.default_rng(seed).permutation(len(embeddings))

    def select_queries(self, annotations: Array, batch_size: int) -> list[Query]:
        """Return up to `batch_size` unannotated clips, the most informative first."""
        rows = self._shuffled_rows[annotations[self._shuffled_rows] == UNANNOTATED]
        batch_size = min(batch_size, len(rows))
        if batch_size <= 0:
            return []
        classifier = ProxyClassifier(self._points, annotations)
        if self._strategy != "random":
            annotated_count = len(annotations) - len(rows)
            rng = np.random.default_rng([self._seed, annotated_count])
            candidate_count = self._compute_candidate_count(classifier, annotated_count, batch_size)
            candidates = rng.permutation(rows)[:candidate_count]
            if self._strategy == "default":
                rows = self._select_by_default_score(classifier, annotations, candidates, batch_size)
            else:
                rows = self._select_by_classic_score(classifier, annotations, candidates, batch_size, rng)
        rows = rows[:batch_size]
        labels = self._predict_labels(classifier, annotations, rows)
        return [Query(row, label) for row, label in zip(rows.tolist(), labels, strict=True)]

    def suggest_labels(self, annotations: Array, row_indices: Sequence[int]) -> list[int | None]:
        """Return a label index for each row, or None if no label is likely or it resembles a skipped clip."""
        if not len(row_indices):
            return []
        classifier = ProxyClassifier(self._points, annotations)
        return self._predict_labels(classifier, annotations, np.array(row_indices, int))

    def _compute_candidate_count(
        self, classifier: ProxyClassifier, annotated_count: int, batch_size: int
    ) -> int:
        """Return how many candidates the strategy can score within `DISTANCE_BUDGET`."""
        if self._strategy == "default":
            distances_per_candidate = annotated_count + classifier.class_count * batch_size // 4
        else:
            distances_per_candidate = 2 * COMMITTEE_SIZE * self._model_scores.shape[1]
        budgeted_count = DISTANCE_BUDGET // max(distances_per_candidate, 1)
        return min(max(budgeted_count, batch_size, MIN_CANDIDATE_COUNT), MAX_CANDIDATE_COUNT)

    def _select_by_default_score(
        self, classifier: ProxyClassifier, annotations: Array, candidates: Array, batch_size: int
    ) -> Array:
        """Greedily select rows by the product of diversity, relevance, class rarity and uncertainty."""
        whitened = classifier.whiten_points(self._points[candidates])
        nearest = classifier.compute_nearest_distances(whitened)
        model_certainty = self._compute_model_weight(annotations) * self._model_confidence[candidates]
        base_scores = (nearest.relevance + SCORE_FLOOR) ** 2 * (1 + SCORE_FLOOR - model_certainty)
        distances = np.minimum(nearest.labelled, nearest.skipped)
        if np.isinf(distances).all():
            # No clip is annotated yet, so all start at the same finite distance.
            distances = np.full_like(distances, compute_squared_distances(whitened, whitened[:1]).max() + 1)
        if classifier.class_count:
            probabilities = classifier.predict_probabilities(whitened)
            clip_counts = classifier.clip_counts.astype(np.float32)
        else:
            probabilities = np.ones((len(candidates), 1), np.float32)
            clip_counts = np.ones(1, np.float32)
        base_scores *= (compute_margin_uncertainty(probabilities) + SCORE_FLOOR) ** UNCERTAINTY_EXPONENT
        selected: list[int] = []
        for _ in range(batch_size):
            # Highest for a class with one clip, which a training run cannot use until it has a second.
            rarity = probabilities @ (clip_counts - 0.5) ** -2
            acquisition_scores = base_scores * np.sqrt(distances) * rarity
            acquisition_scores[selected] = -1
            best = int(acquisition_scores.argmax())
            selected.append(best)
            # The rest of the batch is selected as if this clip had been given its predicted label.
            distances = np.minimum(distances, compute_squared_distances(whitened, whitened[[best]])[:, 0])
            clip_counts = clip_counts + probabilities[best]
        return candidates[selected]

    def _select_by_classic_score(
        self,
        classifier: ProxyClassifier,
        annotations: Array,
        candidates: Array,
        batch_size: int,
        rng: np.random.Generator,
    ) -> Array:
        """Select candidate rows by uncertainty sampling or query by committee, and diversify the batch."""
        model_weight = self._compute_model_weight(annotations)
        is_uncertainty_sampling = self._strategy in UNCERTAINTY_FUNCTIONS
        can_rely_on_model = is_uncertainty_sampling and model_weight > 0.5
        if classifier.class_count < 2 and not can_rely_on_model:
            # The scores need a seed set. The candidates are in random order, which draws one.
            return candidates
        whitened = classifier.whiten_points(self._points[candidates])
        if not classifier.class_count:
            proxy_probabilities = np.zeros((len(candidates), 0), np.float32)
        elif is_uncertainty_sampling:
            proxy_probabilities = classifier.predict_probabilities(whitened)
        else:
            proxy_probabilities = classifier.predict_committee_probabilities(whitened, rng)
        probabilities = (
            self._mix_probabilities(classifier, proxy_probabilities, candidates, model_weight) + 1e-9
        )
        acquisition_function = (UNCERTAINTY_FUNCTIONS | COMMITTEE_FUNCTIONS)[self._strategy]
        acquisition_scores = acquisition_function(probabilities / probabilities.sum(axis=-1, keepdims=True))
        shortlist = np.argsort(-acquisition_scores, kind="stable")[: SHORTLIST_FACTOR * batch_size]
        return candidates[shortlist[_select_farthest_points(whitened[shortlist], batch_size)]]

    def _predict_labels(
        self, classifier: ProxyClassifier, annotations: Array, rows: Array
    ) -> list[int | None]:
        """Return each row's likeliest label, or None unless it exceeds `MIN_SUGGESTION_PROBABILITY`."""
        whitened = classifier.whiten_points(self._points[rows])
        if classifier.class_count:
            proxy_probabilities = classifier.predict_open_set_probabilities(whitened)
        else:
            proxy_probabilities = np.zeros((len(rows), 0), np.float32)
        relevance = classifier.compute_nearest_distances(whitened).relevance
        probabilities = self._mix_probabilities(
            classifier,
            proxy_probabilities * relevance[:, None],
            rows,
            self._compute_model_weight(annotations),
        )
        return [
            int(row.argmax()) if row.max(initial=0) > MIN_SUGGESTION_PROBABILITY else None
            for row in probabilities
        ]

    def _mix_probabilities(
        self, classifier: ProxyClassifier, proxy_probabilities: Array, rows: Array, model_weight: float
    ) -> Array:
        """Weight the model's scores by `model_weight`, and give the remaining mass to `proxy_probabilities`.

        Those have the shape [..., rows, the classifier's classes]. The result is [..., rows, all labels].
        """
        weighted_scores = model_weight * np.nan_to_num(self._model_scores[rows].astype(np.float32))
        remaining_mass = np.maximum(1 - weighted_scores.sum(axis=1, keepdims=True), 0)
        shape = (*proxy_probabilities.shape[:-1], weighted_scores.shape[1])
        mixture = np.broadcast_to(weighted_scores, shape).copy()
        mixture[..., classifier.label_indices] += proxy_probabilities * remaining_mass
        return mixture

    def _compute_model_weight(self, annotations: Array) -> float:
        """Return the served model's confidence-weighted accuracy on the labelled clips, squared: 0 to 1."""
        rows = np.flatnonzero(annotations >= 0)
        if not len(rows):
            return float(self._is_model_trained)
        confidence = self._model_confidence[rows]
        # The confidence is the top score, so this tests whether the label has it, ties included.
        is_correct = self._model_scores[rows, annotations[rows]] >= confidence
        prior_correct_count = PRIOR_CORRECT_COUNT if self._is_model_trained else 0
        accuracy = (confidence @ is_correct + prior_correct_count) / (confidence.sum() + PRIOR_CORRECT_COUNT)
        return float(accuracy) ** 2


def _select_farthest_points(points: Array, point_count: int) -> list[int]:
    """Return `point_count` indices by farthest-point sampling from index 0, in ascending order."""
    pairwise_distances = compute_squared_distances(points, points)
    selected = [0]
    while len(selected) < point_count:
        distances = pairwise_distances[selected].min(axis=0)
        distances[selected] = -1
        selected.append(int(distances.argmax()))
    return sorted(selected)
