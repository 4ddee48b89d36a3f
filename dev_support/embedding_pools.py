"""A synthetic pool of clip embeddings, for the tests of active learning."""

import numpy as np

from cefhri.active_learning.label_codes import SKIPPED

GROUP_DIMS = (24, 8)
CLIP_COUNTS_BY_ANNOTATION = {0: 120, 1: 50, 2: 20, 3: 6, SKIPPED: 110}


def make_pool(seed):
    """Return float16 embeddings and their true annotations.

    There is a cluster for each of four imbalanced labels, and one of irrelevant clips.
    """
    rng = np.random.default_rng(seed)
    dim = sum(GROUP_DIMS)
    annotations = list(CLIP_COUNTS_BY_ANNOTATION)
    true_annotations = rng.permutation(np.repeat(annotations, list(CLIP_COUNTS_BY_ANNOTATION.values())))
    centers = {annotation: rng.normal(size=dim) for annotation in annotations}
    embeddings = [centers[annotation] + rng.normal(0, 0.5, dim) for annotation in true_annotations]
    return np.array(embeddings, np.float16), true_annotations
