"""Calibration of the LDA head: its fusion weights and its out-of-distribution (OOD) model.

The head's logits are a weighted sum of each feature group's logits and the zero-shot logits. Every client
cross-validates the same list of candidate weights, and sends only sums over its clips. The weights also set
the sharpness of the scores, so choosing them calibrates the head.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fl_coordinator.errors import InvalidUpdateError
from fl_coordinator.protocol.tensor_names import (
    HEAD_FUSION_WEIGHTS,
    HEAD_OOD_COVARIANCE,
    HEAD_OOD_MEAN,
)
from fl_coordinator.serialization.tensors import Array, Tensors

# The tensors of a cross-validation result. Each is a sum over clips, and has the two rows below.
LOSS = "loss"
"""Each candidate's Brier score, partly under leave-one-client-out."""
IN_DOMAIN_LOSS = "home_loss"
"""Each candidate's Brier score under a head that was fitted on the client's other clips."""
OOD_MOMENTS = "strangeness"
"""The outer product of a 1 followed by each group's log distance from the true class."""

ALL_CLIPS_ROW = 0
VALIDATION_CLIPS_ROW = 1
"""For the clips that adapters never train on."""

CANDIDATE_COUNT = 1024
MAX_LOG_DISTANCE = 50
# If leaving a client out raises the Brier score by more, the head classifies the room and not the action.
DOMAIN_SHORTCUT_GAP = 0.25
# The domain-dependent groups are then dropped, unless they still lower the Brier score by this much.
MIN_DOMAIN_DEPENDENT_GAIN = 0.1
# A few rooms are few samples, so the remaining weights are regularised towards these.
PRIOR_GROUP_WEIGHT = 1.0
PRIOR_ZERO_SHOT_WEIGHT = 0.5


@dataclass(frozen=True)
class Calibration:
    """The outcome of one cross-validation. The aliases are checkpoint keys."""

    tensors: Tensors
    """The head's fusion weights and OOD model."""
    validation_loss: Annotated[float | None, Field(alias="loss")]
    """The mean Brier score of the clips that adapters never train on. None if there are none."""
    has_domain_shortcut: Annotated[bool, Field(alias="learns_room")]
    """Whether the head tells classes apart by the room that they were filmed in."""
    candidate_losses: Annotated[Array, Field(alias="losses")]
    """Each candidate's mean Brier score, [CANDIDATE_COUNT]."""


def generate_candidate_weights(group_count: int) -> Array:
    """Return the candidate fusion weights, [CANDIDATE_COUNT, group_count + 1].

    Any group's weight may be 0. The last column is the zero-shot weight, which never is.
    """
    # Every machine must draw the same numbers, and RandomState is the generator whose output is frozen.
    rng = np.random.RandomState(0)
    shape = (CANDIDATE_COUNT, group_count)
    group_masks = np.resize(list(itertools.product((0, 1), repeat=group_count)), shape)
    log_group_weights = rng.uniform(-4, 0, shape)
    log_sharpness = rng.uniform(1, 6, (CANDIDATE_COUNT, 1))
    log_zero_shot_weights = rng.uniform(-4, 0, (CANDIDATE_COUNT, 1))
    return np.hstack([group_masks * 2 ** (log_group_weights + log_sharpness), 2**log_zero_shot_weights])


def get_result_shapes(group_count: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor in a client's cross-validation result."""
    return {
        LOSS: (2, CANDIDATE_COUNT),
        IN_DOMAIN_LOSS: (2, CANDIDATE_COUNT),
        OOD_MOMENTS: (2, group_count + 1, group_count + 1),
    }


def validate_cross_validation_result(result: Tensors, group_count: int, clip_count: int) -> None:
    """Raise InvalidUpdateError unless `result` can be the cross-validation result of `clip_count` clips."""
    shapes = {name: array.shape for name, array in result.items()}
    expected_shapes = get_result_shapes(group_count)
    if shapes != expected_shapes:
        raise InvalidUpdateError(
            f"The tensors are not a cross-validation result; expected the shapes {expected_shapes}."
        )
    counts = result[OOD_MOMENTS][:, 0, 0]
    losses = np.stack([result[LOSS], result[IN_DOMAIN_LOSS]])
    # One clip's Brier score is at most 2. The margin covers rounding.
    max_count = 1.01 * clip_count
    if min(counts.min(), losses.min()) < 0 or max(counts.max(), losses.max() / 2) > max_count:
        raise InvalidUpdateError(f"The losses do not match clip_count={clip_count}.")
    mean_moments = np.abs(result[OOD_MOMENTS]) / np.maximum(counts, 1e-9)[:, None, None]
    if mean_moments[:, 0].max() > MAX_LOG_DISTANCE or mean_moments.max() > MAX_LOG_DISTANCE**2:
        raise InvalidUpdateError(f"The log distances in {OOD_MOMENTS!r} exceed {MAX_LOG_DISTANCE}.")


def fit_calibration(
    results: Tensors, is_domain_invariant: Sequence[bool], initial_calibration: Calibration | None = None
) -> Calibration:
    """Choose the head's fusion weights and OOD model from cross-validation results.

    Args:
        results: The sum of the clients' results.
        is_domain_invariant: For each feature group, whether it cannot show the room.
        initial_calibration: After adapter training, the calibration from before it. Only the validation clips
            are evidence then, if there are any. The adapters have still seen those clips' rooms, so the
            initial losses count as much: a group that they found misleading stays down-weighted.
    """
    losses = results[LOSS].astype(np.float64)
    in_domain_losses = results[IN_DOMAIN_LOSS].astype(np.float64)
    ood_moments = results[OOD_MOMENTS].astype(np.float64)
    clip_counts = ood_moments[:, 0, 0]
    has_validation_clips = clip_counts[VALIDATION_CLIPS_ROW] > 0
    row = VALIDATION_CLIPS_ROW if initial_calibration and has_validation_clips else ALL_CLIPS_ROW
    clip_count = clip_counts[row]
    candidates = generate_candidate_weights(len(is_domain_invariant))

    costs = losses[row]
    if initial_calibration is not None:
        costs = costs + initial_calibration.candidate_losses * clip_count
    has_domain_shortcut = losses[row].min() - in_domain_losses[row].min() > DOMAIN_SHORTCUT_GAP * clip_count
    if has_domain_shortcut:
        costs = _restrict_to_invariant_groups(costs, candidates, is_domain_invariant, clip_count)
    # The posterior mean over all good candidates varies less than the best candidate.
    posterior = np.exp(costs.min() - costs)
    posterior /= posterior.sum()

    validation_loss = None
    if has_validation_clips:
        validation_loss = float(posterior @ losses[VALIDATION_CLIPS_ROW] / clip_counts[VALIDATION_CLIPS_ROW])
    tensors = {HEAD_FUSION_WEIGHTS: posterior @ candidates} | _fit_ood_model(ood_moments[row], clip_count)
    return Calibration(
        {name: array.astype(np.float32) for name, array in tensors.items()},
        validation_loss=validation_loss,
        has_domain_shortcut=bool(has_domain_shortcut),
        candidate_losses=losses[row] / max(clip_count, 1e-9),
    )


def _restrict_to_invariant_groups(
    costs: Array, candidates: Array, is_domain_invariant: Sequence[bool], clip_count: float
) -> Array:
    """Return costs that admit only the candidates which use exactly the domain-invariant groups.

    Their costs are averaged with a log-normal prior, and all others become infinite. `costs` is returned
    unchanged if the other groups gain at least `MIN_DOMAIN_DEPENDENT_GAIN` for each clip.
    """
    is_admitted = ((candidates[:, :-1] > 0) == is_domain_invariant).all(axis=1)
    if costs[is_admitted].min() - costs.min() >= MIN_DOMAIN_DEPENDENT_GAIN * clip_count:
        return costs
    prior_weights = [PRIOR_GROUP_WEIGHT] * len(is_domain_invariant) + [PRIOR_ZERO_SHOT_WEIGHT]
    log_ratios = np.log2(np.where(candidates > 0, candidates / prior_weights, 1))
    regularized_costs = (costs + (log_ratios**2).sum(axis=1)) / 2
    restricted_costs: Array = np.where(is_admitted, regularized_costs, np.inf)
    return restricted_costs


def _fit_ood_model(moment_sums: Array, clip_count: float) -> Tensors:
    """Return the mean and covariance of the groups' log distances, from one row of `OOD_MOMENTS`."""
    moments = moment_sums / max(clip_count, 1e-9)
    mean = moments[0, 1:]
    return {HEAD_OOD_MEAN: mean, HEAD_OOD_COVARIANCE: moments[1:, 1:] - np.outer(mean, mean)}
