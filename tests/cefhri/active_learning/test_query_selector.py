"""Query selection and label suggestion on synthetic embeddings."""

from typing import get_args

import numpy as np
import pytest

from cefhri.active_learning.label_codes import SKIPPED, UNANNOTATED
from cefhri.active_learning.query_selector import QuerySelector
from cefhri.active_learning.query_strategies import COMMITTEE_FUNCTIONS, UNCERTAINTY_FUNCTIONS, QueryStrategy
from dev_support.embedding_pools import CLIP_COUNTS_BY_ANNOTATION, GROUP_DIMS, make_pool


def create_selector(embeddings, strategy="default"):
    """Return a selector whose served model gives uniform scores."""
    return QuerySelector(embeddings, GROUP_DIMS, np.full((len(embeddings), 4), 0.25), strategy)


def simulate_annotation(selector, true_annotations, batch_count, batch_size):
    """Answer the selector's queries from `true_annotations`, asserting that none repeats."""
    annotations = np.full_like(true_annotations, UNANNOTATED)
    for _ in range(batch_count):
        rows = [query.row_index for query in selector.select_queries(annotations, batch_size)]
        assert len(set(rows)) == min(batch_size, (annotations == UNANNOTATED).sum())
        assert (annotations[rows] == UNANNOTATED).all()
        annotations[rows] = true_annotations[rows]
    return annotations


@pytest.mark.parametrize("strategy", get_args(QueryStrategy))
def test_each_clip_is_queried_once_despite_duplicate_and_non_finite_embeddings(strategy):
    embeddings, true_annotations = (array[:45] for array in make_pool(0))
    embeddings[:8] = embeddings[0]
    embeddings[8] = np.nan
    embeddings[9] = np.inf
    selector = create_selector(embeddings, strategy)
    annotations = simulate_annotation(selector, true_annotations, batch_count=8, batch_size=7)
    np.testing.assert_array_equal(annotations, true_annotations)
    assert create_selector(embeddings[:0], strategy).select_queries(true_annotations[:0], 3) == []


@pytest.mark.parametrize("seed", range(5))
def test_first_default_batch_covers_every_cluster(seed):
    embeddings, true_annotations = make_pool(seed)
    annotations = simulate_annotation(
        create_selector(embeddings), true_annotations, batch_count=1, batch_size=6
    )
    assert set(annotations) == {UNANNOTATED, *CLIP_COUNTS_BY_ANNOTATION}


@pytest.mark.parametrize("seed", range(5))
def test_default_strategy_balances_classes_and_avoids_irrelevant_clips(seed):
    embeddings, true_annotations = make_pool(seed)
    selector = create_selector(embeddings)
    annotations = simulate_annotation(selector, true_annotations, batch_count=24, batch_size=1)
    assert np.bincount(annotations[annotations >= 0], minlength=4).min() >= 4
    assert (annotations == SKIPPED).sum() <= 2
    suggestions = selector.suggest_labels(annotations, range(len(embeddings)))
    predictions = [SKIPPED if label is None else label for label in suggestions]
    assert np.mean(predictions == true_annotations) > 0.97


@pytest.mark.parametrize("strategy", [*UNCERTAINTY_FUNCTIONS, *COMMITTEE_FUNCTIONS])
def test_classic_strategy_queries_a_clip_on_the_decision_boundary(strategy):
    embeddings, true_annotations = make_pool(0)
    is_in_two_classes = np.isin(true_annotations, (0, 1))
    embeddings = embeddings[is_in_two_classes]
    annotations = np.where(np.arange(len(embeddings)) < 12, true_annotations[is_in_two_classes], UNANNOTATED)
    first_mean, second_mean = (embeddings[annotations == label].mean(axis=0) for label in (0, 1))
    weights = np.linspace(0.3, 0.7, 21)[:, None]
    embeddings[-21:] = weights * first_mean + (1 - weights) * second_mean
    (query,) = create_selector(embeddings, strategy).select_queries(annotations, 1)
    assert query.row_index >= len(embeddings) - 21
