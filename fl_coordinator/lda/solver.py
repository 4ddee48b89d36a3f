"""The closed-form head: shrinkage linear discriminant analysis (LDA) for each feature group.

Ridge regression onto one-hot labels takes the same statistics, but it masks classes that are combinations,
such as a tool and a direction.
"""

import numpy as np

from fl_coordinator.lda.statistics import GroupMoments, SufficientStatistics
from fl_coordinator.protocol.tensor_names import HEAD_CROP_FRACTION, HEAD_LEARNED_MASK, get_lda_tensor_name
from fl_coordinator.serialization.tensors import Array, Tensors

# Multiplied by features per clip, so it decreases as clips are added. Ten times more or less changes little.
SHRINKAGE = 0.15
# Relative to the mean variance. A feature that was constant in the clips must not dominate once it varies.
VARIANCE_FLOOR = 0.05


def solve_lda(statistics: SufficientStatistics) -> Tensors:
    """Return the float32 tensors of the LDA head that `statistics` determine.

    `HEAD_LEARNED_MASK` [classes] is 1 for each class that has clips. `HEAD_CROP_FRACTION` [1] is there if
    any clips are crops. Under `head.<group>.`:

    - `means` [classes, features] and `deviation` [features] describe each class's descriptors.
    - `axes` [classes, features] span the directions in which classes differ. The nearest class mean along
      them is the prediction, and the means lie at distance 1 from their centre, on average.

    The class prior is uniform: how often an action was labelled says little about how often it occurs.
    """
    head = {HEAD_LEARNED_MASK: (statistics.class_clip_counts > 0).astype(np.float32)}
    if statistics.crop_count > 0:
        # Rounded, because bounded weights make both counts fractional.
        crop_fraction = round(statistics.crop_count / statistics.class_clip_counts.sum(), 5)
        head[HEAD_CROP_FRACTION] = np.array([crop_fraction], np.float32)
    for group, moments in statistics.groups.items():
        for name, array in _solve_group(moments).items():
            head[get_lda_tensor_name(group, name)] = array.astype(np.float32)
    return head


def _solve_group(moments: GroupMoments) -> Tensors:
    """Return the `means`, `deviation` and `axes` of one feature group, in float64."""
    covariance = moments.covariance
    means = moments.class_means
    has_clips = moments.class_clip_counts > 0
    centered_means = (means - means[has_clips].mean(axis=0)) * has_clips[:, None]

    variance = np.maximum(np.diag(covariance), 0)
    deviation = np.sqrt(
        variance + VARIANCE_FLOOR * variance.mean() + 1e-4 * np.mean(centered_means**2) + 1e-12
    )
    correlation = _shrink_correlation(
        covariance / np.outer(deviation, deviation), moments.class_clip_counts.sum()
    )
    discriminants = np.linalg.solve(correlation, (centered_means / deviation).T).T / deviation

    eigenvalues, eigenvectors = np.linalg.eigh(discriminants @ centered_means.T)
    is_significant = eigenvalues > 1e-6 * eigenvalues.max() + 1e-12
    axis_scales = np.zeros(len(means))
    axis_scales[is_significant] = (eigenvalues[is_significant] * eigenvalues.sum() / has_clips.sum()) ** -0.5
    return {"means": means, "deviation": deviation, "axes": (eigenvectors * axis_scales).T @ discriminants}


def _shrink_correlation(correlation: Array, clip_count: float) -> Array:
    """Return `correlation` plus a multiple of the identity that makes it positive definite.

    The multiple is what `SHRINKAGE` gives for `clip_count`, and at least twice the amount by which
    quantization has pushed the smallest eigenvalue below zero.
    """
    identity = np.eye(len(correlation))
    shrinkage = SHRINKAGE * len(correlation) / clip_count
    while not _is_positive_definite(correlation + shrinkage / 2 * identity):
        shrinkage *= 1.3
    shrunk_correlation: Array = correlation + shrinkage * identity
    return shrunk_correlation


def _is_positive_definite(matrix: Array) -> bool:
    """Return whether the symmetric `matrix` has a Cholesky factorisation."""
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True
