"""Dimensionality reduction of clip embeddings by PCA, with equal weight for each feature group."""

import math
from collections.abc import Sequence

import numpy as np

from edge_models.schema import Array

# Divided evenly among the feature groups.
COMPONENT_COUNT = 128
# The principal axes are fitted to at most this many clips.
MAX_FIT_CLIP_COUNT = 3000
PROJECTION_BATCH_SIZE = 4096
# A fraction of the mean variance. A nearly constant feature holds mostly rounding error, which
# standardization must not amplify.
VARIANCE_FLOOR = 0.05


def project_embeddings(embeddings: Array, group_dims: Sequence[int]) -> Array:
    """Project `embeddings` [clips, features] onto the principal axes of each feature group.

    Returns:
        Float32 points [clips, components], with a mean of about 0 and a mean squared norm of about 1.
    """
    clip_count = len(embeddings)
    if not clip_count:
        return np.zeros((0, 1), np.float32)
    group_starts = np.cumsum(group_dims)[:-1]
    sample_indices = np.random.default_rng(0).permutation(clip_count)[:MAX_FIT_CLIP_COUNT]
    sample = _zero_non_finite(embeddings[sample_indices])
    mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    components_per_group = math.ceil(COMPONENT_COUNT / len(group_dims))
    projections = [
        _fit_projection(group, components_per_group) / np.float32(len(group_dims) ** 0.5)
        for group in np.hsplit(sample - mean, group_starts)
    ]

    def project_batch(batch: Array) -> Array:
        """Project each feature group of `batch`, and concatenate the results."""
        groups = np.hsplit(_zero_non_finite(batch) - mean, group_starts)
        return np.hstack([group @ projection for group, projection in zip(groups, projections, strict=True)])

    batch_starts = range(0, clip_count, PROJECTION_BATCH_SIZE)
    return np.vstack(
        [project_batch(embeddings[start : start + PROJECTION_BATCH_SIZE]) for start in batch_starts]
    )


def compute_squared_distances(points: Array, references: Array) -> Array:
    """Return the squared Euclidean distances [points, references] between the rows of two matrices."""
    distances: Array = points @ (-2 * references.T)
    distances += np.einsum("pa,pa->p", points, points)[:, None]
    distances += np.einsum("pa,pa->p", references, references)
    return np.maximum(distances, 0, out=distances)


def _zero_non_finite(embeddings: Array) -> Array:
    """Return a float32 copy of `embeddings` with NaN and infinities replaced by 0."""
    embeddings = embeddings.astype(np.float32)
    embeddings[~np.isfinite(embeddings)] = 0
    return embeddings


def _fit_projection(centered: Array, component_count: int) -> Array:
    """Return the matrix [features, components] that standardizes `centered` and applies PCA to it.

    The projected rows have a mean squared norm of 1. The components are not whitened, because those with
    small eigenvalues are noise.
    """
    clip_count, feature_count = centered.shape
    variance = np.square(centered).mean(axis=0)
    scale = 1 / np.sqrt(variance + VARIANCE_FLOOR * variance.mean() + 1e-20)
    standardized = centered * scale
    # The Gram matrix has the same nonzero eigenvalues as the scatter matrix, and may be smaller.
    use_gram_matrix = clip_count < feature_count
    matrix = standardized @ standardized.T if use_gram_matrix else standardized.T @ standardized
    eigenvalues, axes = np.linalg.eigh(matrix)
    # A floor keeps the divisions below finite for a rank-deficient matrix.
    min_eigenvalue = 1e-4 * eigenvalues[-1] + 1e-6
    eigenvalues = np.maximum(eigenvalues[-component_count:], min_eigenvalue)
    axes = axes[:, -component_count:]
    if use_gram_matrix:
        axes = standardized.T @ axes / np.sqrt(eigenvalues)
    projection: Array = scale[:, None] * axes / np.sqrt(eigenvalues.sum() / clip_count)
    return projection
