"""Bounds on a client's influence, from comparing its update with the round's median.

A median stays within the range of the honest clients' values for as long as they are the majority.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fl_coordinator.serialization.tensors import Array

# Of two clients that differ, either may be the outlier.
MIN_CLIENTS_TO_COMPARE = 3
# Each ratio is relative to the round's median.
MAX_CLIP_COUNT_RATIO = 5
MAX_DELTA_RMS_RATIO = 3
# Most feature groups are normalised. Between real videos, their norms differ by under a third.
MAX_FEATURE_NORM_RATIO = 1.5
# The other groups grow with motion, so a client with much motion is down-weighted before it is rejected.
GROUP_NORM_DOWNWEIGHT_RATIO = 3
GROUP_NORM_REJECT_RATIO = 30
# No training changes parameters by this much on average, so this absolute limit also holds for a lone client.
MAX_DELTA_RMS = 1.0


class FeatureSummary(NamedTuple):
    """The location and spread of one feature group on one client."""

    mean: Array
    total_variance: float
    """The features' mean squared distance from `mean`."""


@dataclass(frozen=True)
class UpdateMagnitude:
    """The measurements of an update that are compared between clients."""

    delta_rms: float = 0.0
    """The root mean square of its parameter deltas."""
    feature_summaries: dict[str, FeatureSummary] = field(default_factory=dict)
    """By feature group."""


@dataclass(frozen=True)
class UpdateWeight:
    """How an update enters the aggregation."""

    weight: float
    """Its effective clip count."""
    scale: float = 1
    """The factor applied to its parameter deltas."""
    reason: str = ""
    """Why it was bounded or rejected, as a clause for the run's report. Empty if it was not."""
    is_rejected: bool = False


def compute_rms(arrays: Iterable[Array]) -> float:
    """Return the root mean square of all the values in `arrays`; infinity on overflow, 0 if none."""
    vectors = [array.ravel() for array in arrays]
    with np.errstate(over="ignore"):
        square_sum = sum(float(np.einsum("i,i", vector, vector)) for vector in vectors)
    return math.sqrt(square_sum / max(1, sum(vector.size for vector in vectors)))


def compute_bounded_weights(
    clip_counts: Mapping[str, int], magnitudes: Mapping[str, UpdateMagnitude], min_median_clip_count: int = 0
) -> dict[str, UpdateWeight]:
    """Return each client's weight: its clip count, reduced or rejected if its update is an outlier.

    Both mappings are keyed by client id. The median clip count is raised to `min_median_clip_count`.
    """
    weights = {
        client_id: _reject_update("its change is far larger than training makes")
        for client_id, magnitude in magnitudes.items()
        if magnitude.delta_rms > MAX_DELTA_RMS
    }
    client_ids = [client_id for client_id in clip_counts if client_id not in weights]
    if len(client_ids) < MIN_CLIENTS_TO_COMPARE:
        return weights | {client_id: UpdateWeight(clip_counts[client_id]) for client_id in client_ids}

    median_clip_count = float(np.median([clip_counts[client_id] for client_id in client_ids]))
    median_clip_count = max(median_clip_count, min_median_clip_count)
    median_rms = float(np.median([magnitudes[client_id].delta_rms for client_id in client_ids]))
    norm_ratios, cosines = _compare_features(
        [magnitudes[client_id].feature_summaries for client_id in client_ids]
    )
    for index, client_id in enumerate(client_ids):
        weight = _bound_clip_count(clip_counts[client_id], median_clip_count)
        # A client with more clips takes more optimizer steps.
        expected_rms = median_rms * max(1, weight.weight / median_clip_count) ** 0.5
        weight = _bound_delta_rms(weight, magnitudes[client_id].delta_rms, expected_rms)
        if norm_ratios.size:
            weight = _bound_features(weight, norm_ratios[index], cosines[index])
        weights[client_id] = weight
    return weights


def _reject_update(reason: str) -> UpdateWeight:
    """Return the weight of an update that is excluded for `reason`."""
    return UpdateWeight(0, reason=reason, is_rejected=True)


def _bound_clip_count(clip_count: int, median_clip_count: float) -> UpdateWeight:
    """Return a weight of `clip_count`, capped at `MAX_CLIP_COUNT_RATIO` times the median."""
    max_weight = MAX_CLIP_COUNT_RATIO * median_clip_count
    if clip_count > max_weight:
        reason = f"its {clip_count} clips would outweigh the others, and count as {max_weight:g}"
        return UpdateWeight(max_weight, reason=reason)
    return UpdateWeight(clip_count)


def _bound_delta_rms(weight: UpdateWeight, delta_rms: float, expected_rms: float) -> UpdateWeight:
    """Return `weight`, with a scale that shrinks an oversized delta to `expected_rms`."""
    if expected_rms > 0 and delta_rms > MAX_DELTA_RMS_RATIO * expected_rms:
        reason = f"its change is {delta_rms / expected_rms:.3g} times the usual"
        return replace(weight, scale=expected_rms / delta_rms, reason=reason)
    return weight


def _compare_features(client_summaries: Sequence[dict[str, FeatureSummary]]) -> tuple[Array, Array]:
    """Compare each client's features with the median client's, in each feature group.

    Returns:
        The RMS feature norm divided by its median, and the cosine similarity between the mean feature and
        the median of those means. Both are [clients, groups].
    """
    groups = list(client_summaries[0])
    norm_ratios = np.zeros((len(client_summaries), len(groups)))
    cosines = np.zeros_like(norm_ratios)
    for column, group in enumerate(groups):
        means = np.array([summaries[group].mean for summaries in client_summaries], np.float64)
        variances = [summaries[group].total_variance for summaries in client_summaries]
        mean_norms = np.linalg.norm(means, axis=1)
        rms_norms = np.sqrt(mean_norms**2 + variances) + 1e-9
        norm_ratios[:, column] = rms_norms / np.median(rms_norms)
        median_mean = np.median(means, axis=0)
        cosines[:, column] = means @ median_mean / (mean_norms * np.linalg.norm(median_mean) + 1e-18)
    return norm_ratios, cosines


def _bound_features(weight: UpdateWeight, norm_ratios: Array, cosines: Array) -> UpdateWeight:
    """Reject or down-weight a client whose features are outliers. Both arrays are [groups]."""
    median_ratio = float(np.median(norm_ratios))
    max_ratio = float(norm_ratios.max())
    if max_ratio > GROUP_NORM_REJECT_RATIO:
        return _reject_update(f"its features are {max_ratio:.3g} times the usual size")
    if not 1 / MAX_FEATURE_NORM_RATIO < median_ratio < MAX_FEATURE_NORM_RATIO:
        return _reject_update(f"its features are {median_ratio:.3g} times the usual size")
    if cosines.mean() < 0:
        return _reject_update("its features point away from the other cells'")
    if max_ratio > GROUP_NORM_DOWNWEIGHT_RATIO:
        return replace(
            weight,
            weight=weight.weight * (GROUP_NORM_DOWNWEIGHT_RATIO / max_ratio) ** 2,
            reason=f"some of its features are {max_ratio:.3g} times the usual size",
        )
    return weight
