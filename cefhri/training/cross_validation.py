"""Cross-validation of the plant's LDA head on one cell's clips.

A clip is scored by a head that is solved from the pooled statistics with that clip subtracted:

- In-domain cross-validation subtracts one fold, so the head has seen the cell's other clips. This cannot
  distinguish an action from the room that it was recorded in.
- Leave-one-client-out cross-validation subtracts all of the cell's clips. Its weight grows with the fraction
  of the plant's classes that the cell lacks.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge_models.heads import LdaHead, softmax
from edge_models.schema import Array, Tensors
from fl_coordinator.lda.calibration import (
    ALL_CLIPS_ROW,
    IN_DOMAIN_LOSS,
    LOSS,
    OOD_MOMENTS,
    VALIDATION_CLIPS_ROW,
    generate_candidate_weights,
    get_result_shapes,
)
from fl_coordinator.lda.solver import solve_lda
from fl_coordinator.lda.statistics import SufficientStatistics

FOLD_COUNT = 3
# A clip's windows overlap, so a few represent all of them.
MAX_WINDOWS_PER_CLIP = 4
# The leave-one-client-out weight is this multiple of the fraction of classes that the cell lacks, up to 1.
LEAVE_OUT_WEIGHT_SLOPE = 1.5
# A class that no other client has cannot be left out. Its in-domain loss substitutes, with this weight.
IN_DOMAIN_FALLBACK_WEIGHT = 0.1

# One block of consecutive clip ids in every `_VALIDATION_BLOCK_PERIOD` is for validation.
_IDS_PER_BLOCK = 3
_VALIDATION_BLOCK_PERIOD = 4


class ClipDescriptors(NamedTuple):
    """The head's input for one labelled clip.

    Attributes:
        clip_id: The id in the clip store.
        label_index: The index of the clip's label in the model's labels.
        descriptors: Shape [windows, features].
        is_pseudo_labelled: If true, the clip enters the statistics but is never scored.
        is_crop: Whether the clip shows one person's crops, and not whole frames.
        is_validation: Whether the adapters never train on the clip.
    """

    clip_id: int
    label_index: int
    descriptors: Array
    is_pseudo_labelled: bool = False
    is_crop: bool = False
    is_validation: bool = False


class _ClipResult(NamedTuple):
    """The cross-validation result of one clip, averaged over its windows.

    Attributes:
        brier_scores: One for each candidate set of fusion weights, shape [candidates].
        ood_moments: The outer product of [1, each group's OOD score for the true class] with itself.
    """

    brier_scores: Array
    ood_moments: Array


def is_validation_clip(original_id: int) -> bool:
    """Return whether a clip is in the quarter of the head's clips that adapters never train on.

    These come in blocks of consecutive ids, since neighbouring clips are similar. `original_id` is
    `Clip.original_id`, which a restore does not change.
    """
    block_index = original_id // _IDS_PER_BLOCK
    return block_index % _VALIDATION_BLOCK_PERIOD == 1


def compute_statistics(
    clips: Sequence[ClipDescriptors], group_dims: Mapping[str, int], class_count: int
) -> SufficientStatistics:
    """Return the LDA statistics of `clips`, whose descriptors concatenate the groups of `group_dims`."""
    boundaries = np.cumsum(list(group_dims.values()))[:-1]
    grouped_clips = (
        (dict(zip(group_dims, np.hsplit(clip.descriptors, boundaries), strict=True)), clip.label_index)
        for clip in clips
    )
    statistics = SufficientStatistics.from_clips(grouped_clips, class_count)
    return replace(statistics, crop_count=sum(clip.is_crop for clip in clips))


def cross_validate(
    clips: Sequence[ClipDescriptors],
    pooled_statistics: SufficientStatistics,
    zero_shot_head: Tensors,
    statistics_weight: float = 1,
) -> Tensors:
    """Sum the cross-validated Brier score of each candidate set of fusion weights over `clips`.

    Args:
        clips: All clips that this cell contributed to `pooled_statistics`.
        pooled_statistics: The weighted sum of all clients' statistics.
        zero_shot_head: The linear head that comes from the label names.
        statistics_weight: The weight of this cell's statistics in `pooled_statistics`.

    Returns:
        The tensors that `get_result_shapes` lists. Row 0 covers all clips, and row 1 the validation clips.
    """
    in_domain_results: dict[int, _ClipResult] = {}
    for fold in _split_stratified_folds(clips):
        in_domain_results |= _score_left_out_clips(fold, pooled_statistics, zero_shot_head, statistics_weight)

    local_class_count = len({clip.label_index for clip in clips})
    missing_fraction = 1 - local_class_count / np.count_nonzero(pooled_statistics.class_clip_counts)
    leave_out_weight = min(1, LEAVE_OUT_WEIGHT_SLOPE * missing_fraction)
    leave_out_results: dict[int, _ClipResult] = {}
    if leave_out_weight:
        leave_out_results = _score_left_out_clips(clips, pooled_statistics, zero_shot_head, statistics_weight)
    validation_ids = {clip.clip_id for clip in clips if clip.is_validation} & in_domain_results.keys()
    return _sum_results(
        in_domain_results, leave_out_results, leave_out_weight, validation_ids, len(pooled_statistics.groups)
    )


def _split_stratified_folds(clips: Sequence[ClipDescriptors]) -> list[list[ClipDescriptors]]:
    """Split `clips` into up to `FOLD_COUNT` non-empty folds, each with a consecutive run of every class."""
    label_indices = np.array([clip.label_index for clip in clips])
    fold_indices = np.zeros(len(clips), int)
    for label_index in set(label_indices):
        class_mask = label_indices == label_index
        class_size = class_mask.sum()
        fold_indices[class_mask] = np.arange(class_size) * FOLD_COUNT // class_size
    return [list(itertools.compress(clips, fold_indices == index)) for index in np.unique(fold_indices)]


def _score_left_out_clips(
    clips: Sequence[ClipDescriptors],
    pooled_statistics: SufficientStatistics,
    zero_shot_head: Tensors,
    statistics_weight: float,
) -> dict[int, _ClipResult]:
    """Solve a head without `clips`, and return its result on each of them by clip id.

    Pseudo-labelled clips are omitted, and so are the clips whose class has no other clips.
    """
    group_dims = {name: moments.class_sums.shape[1] for name, moments in pooled_statistics.groups.items()}
    left_out = compute_statistics(clips, group_dims, len(pooled_statistics.class_clip_counts))
    remaining = pooled_statistics.subtract(left_out.scale(statistics_weight))
    if remaining.class_clip_counts.min() < 0 or np.count_nonzero(remaining.class_clip_counts) < 2:
        return {}
    head = LdaHead(solve_lda(remaining) | zero_shot_head)
    candidate_weights = generate_candidate_weights(len(group_dims))
    return {
        clip.clip_id: _score_clip(clip, head, candidate_weights)
        for clip in clips
        if head.learned_mask[clip.label_index] and not clip.is_pseudo_labelled
    }


def _score_clip(clip: ClipDescriptors, head: LdaHead, candidate_weights: Array) -> _ClipResult:
    """Score `clip` with `head` under each row of `candidate_weights`, shape [candidates, groups + 1]."""
    window_stride = math.ceil(len(clip.descriptors) / MAX_WINDOWS_PER_CLIP)
    outputs = head.compute_outputs(clip.descriptors[::window_stride])
    # The probabilities minus the one-hot target, shape [windows, candidates, classes].
    errors = softmax(candidate_weights @ outputs.logits)
    errors[:, :, clip.label_index] -= 1
    brier_scores = (errors**2).sum(axis=2).mean(axis=0)
    # With a leading column of ones, the outer product holds the count and the first and second moments.
    ood_scores = np.pad(outputs.ood_scores[:, :, clip.label_index], ((0, 0), (1, 0)), constant_values=1)
    return _ClipResult(brier_scores, ood_scores.T @ ood_scores / len(errors))


def _sum_results(
    in_domain_results: Mapping[int, _ClipResult],
    leave_out_results: Mapping[int, _ClipResult],
    leave_out_weight: float,
    validation_ids: set[int],
    group_count: int,
) -> Tensors:
    """Sum the per-clip results, mixing in the leave-one-client-out loss with `leave_out_weight`."""
    validation_count = len(validation_ids)
    training_count = len(in_domain_results) - validation_count
    # Neither the validation row nor the difference of the two rows may reveal a single clip's result.
    can_report_validation = validation_count > 1 and training_count != 1

    totals = {name: np.zeros(shape, np.float32) for name, shape in get_result_shapes(group_count).items()}
    in_domain_weight = 1 - leave_out_weight
    for clip_id, in_domain in in_domain_results.items():
        rows = [ALL_CLIPS_ROW]
        if can_report_validation and clip_id in validation_ids:
            rows.append(VALIDATION_CLIPS_ROW)
        if clip_id in leave_out_results:
            leave_out_scores = leave_out_results[clip_id].brier_scores
            clip_leave_out_weight = leave_out_weight
        else:
            leave_out_scores = in_domain.brier_scores
            clip_leave_out_weight = leave_out_weight * IN_DOMAIN_FALLBACK_WEIGHT
        clip_weight = in_domain_weight + clip_leave_out_weight
        totals[LOSS][rows] += (
            in_domain_weight * in_domain.brier_scores + clip_leave_out_weight * leave_out_scores
        )
        totals[IN_DOMAIN_LOSS][rows] += clip_weight * in_domain.brier_scores
        totals[OOD_MOMENTS][rows] += clip_weight * in_domain.ood_moments
    return totals
