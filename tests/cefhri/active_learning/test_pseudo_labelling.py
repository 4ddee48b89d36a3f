"""Pseudo-labelling on synthetic embeddings."""

import numpy as np
import pytest

from cefhri.active_learning.label_codes import UNANNOTATED
from cefhri.active_learning.pseudo_labelling import MAX_ITERATION_COUNT, assign_pseudo_labels
from dev_support.embedding_pools import GROUP_DIMS, make_pool


@pytest.mark.parametrize("seed", range(5))
def test_pseudo_labels_are_correct_bounded_and_only_for_seeded_classes(seed):
    embeddings, true_annotations = make_pool(seed)
    annotations = np.full_like(true_annotations, UNANNOTATED)
    for label in (0, 1):
        annotations[np.flatnonzero(true_annotations == label)[:5]] = label
    pseudo_labels = assign_pseudo_labels(embeddings, GROUP_DIMS, annotations)
    for row, label in pseudo_labels.items():
        assert (annotations[row], true_annotations[row]) == (UNANNOTATED, label)
    assert 10 < len(pseudo_labels) <= MAX_ITERATION_COUNT * 10


def test_a_single_seeded_class_gives_no_pseudo_labels():
    embeddings, true_annotations = make_pool(0)
    is_seed = (true_annotations == 0) & (np.arange(len(embeddings)) < 40)
    assert assign_pseudo_labels(embeddings, GROUP_DIMS, np.where(is_seed, 0, UNANNOTATED)) == {}
