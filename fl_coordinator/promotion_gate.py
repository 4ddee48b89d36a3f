"""The promotion gate: whether a candidate may replace the served model, which is its baseline.

Clients score both models on test clips that neither was trained on, and send only counts and a sum.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import Field

from fl_coordinator.errors import InvalidUpdateError
from fl_coordinator.protocol.wire_model import WireModel
from fl_coordinator.serialization.tensors import Array, Tensors

# With fewer test clips in the whole plant, a candidate is at best "unproven".
MIN_TEST_CLIPS = 10
# For the mean Brier score. With no tolerance, half of the equally good candidates would be dropped.
MEAN_BRIER_TOLERANCE = 0.01
# For the summed Brier score of too few clips: a quarter of what one confident error adds.
UNPROVEN_BRIER_TOLERANCE = 0.5

# The one tensor of an evaluation: four counts, followed by the Brier score delta.
EVALUATION_TENSOR = "evidence"
_EVALUATION_LENGTH = 5


class ClipScore(NamedTuple):
    """One model's result on one clip."""

    is_correct: bool
    brier_score: float
    """From 0 to 2. It separates two models with fewer clips than accuracy does."""

    @classmethod
    def from_scores(cls, scores: Array, target: Array) -> "ClipScore":
        """Score a prediction. `target` is a one-hot mask; all false if the model lacks the clip's class."""
        probabilities = scores / max(scores.sum(), 1e-30)
        missing_class_error = 0 if target.any() else 1
        return cls(
            is_correct=bool(target[scores.argmax()]),
            brier_score=float(np.square(probabilities - target).sum() + missing_class_error),
        )


class PairedEvaluation(WireModel):
    """A comparison of the candidate and the baseline on the same test clips."""

    clip_count: int = Field(0, alias="clips")
    both_correct_count: int = Field(0, alias="both")
    improved_count: int = Field(0, alias="better")
    """Clips that only the candidate classifies correctly."""
    regressed_count: int = Field(0, alias="worse")
    """Clips that only the baseline classifies correctly."""
    brier_score_delta: float = Field(0, alias="added_error")
    """The candidate's summed Brier score minus the baseline's."""
    weight: float = Field(1, alias="share")
    """The factor applied to all of the above when evaluations are summed."""

    @classmethod
    def from_clip_scores(
        cls, candidate: Sequence[ClipScore], baseline: Sequence[ClipScore]
    ) -> "PairedEvaluation":
        """Compare the two models' scores, which are for the same clips in the same order."""
        pairs = list(zip(candidate, baseline, strict=True))
        return cls(
            clip_count=len(pairs),
            both_correct_count=sum(new.is_correct and old.is_correct for new, old in pairs),
            improved_count=sum(new.is_correct and not old.is_correct for new, old in pairs),
            regressed_count=sum(old.is_correct and not new.is_correct for new, old in pairs),
            brier_score_delta=sum(new.brier_score - old.brier_score for new, old in pairs),
        )

    @classmethod
    def from_tensors(cls, tensors: Tensors, effective_clip_count: float) -> "PairedEvaluation":
        """Decode tensors that have passed `validate_evaluation`, weighted as `effective_clip_count` clips."""
        clip_count, both_correct, improved, regressed, brier_score_delta = tensors[EVALUATION_TENSOR].tolist()
        return cls(
            clip_count=clip_count,
            both_correct_count=both_correct,
            improved_count=improved,
            regressed_count=regressed,
            brier_score_delta=brier_score_delta,
            weight=effective_clip_count / clip_count if clip_count else 1,
        )

    @classmethod
    def from_sum(cls, evaluations: Iterable["PairedEvaluation"]) -> "PairedEvaluation":
        """Return the weighted sum of `evaluations`, with the counts rounded to integers."""
        rows = [np.zeros(_EVALUATION_LENGTH)]
        for evaluation in evaluations:
            rows.append(evaluation.weight * evaluation.to_tensors()[EVALUATION_TENSOR].astype(np.float64))
        total = np.sum(rows, axis=0)
        total[:-1] = np.rint(total[:-1])
        return cls.from_tensors({EVALUATION_TENSOR: total}, effective_clip_count=int(total[0]))

    def to_tensors(self) -> Tensors:
        """Return the tensors that a client sends. They omit `weight`."""
        counts = [self.clip_count, self.both_correct_count, self.improved_count, self.regressed_count]
        return {EVALUATION_TENSOR: np.array([*counts, self.brier_score_delta], np.float32)}

    @property
    def candidate_correct_count(self) -> int:
        """The number of clips that the candidate classifies correctly."""
        return self.both_correct_count + self.improved_count

    @property
    def baseline_correct_count(self) -> int:
        """The number of clips that the baseline classifies correctly."""
        return self.both_correct_count + self.regressed_count

    @property
    def summary(self) -> str:
        """One sentence with both models' correct counts."""
        return (
            f"Of {_format_test_clip_count(self.clip_count)} it gets {self.candidate_correct_count} right, "
            f"and the served model {self.baseline_correct_count}."
        )

    def get_rejection_reason(self) -> str | None:
        """Return `summary` if the candidate is significantly less accurate, and otherwise None.

        This is a sign test at two standard deviations, so it takes at least five regressed clips.
        """
        standard_deviation = (self.regressed_count + self.improved_count) ** 0.5
        return self.summary if self.regressed_count - self.improved_count > 2 * standard_deviation else None


class PromotionDecision(NamedTuple):
    """The gate's decision, and the sentences that explain it in the run's report."""

    is_promoted: bool
    reason: str


def validate_evaluation(tensors: Tensors, clip_count: int) -> None:
    """Raise InvalidUpdateError unless `tensors` can be a paired evaluation on `clip_count` clips."""
    if {name: array.shape for name, array in tensors.items()} != {EVALUATION_TENSOR: (_EVALUATION_LENGTH,)}:
        raise InvalidUpdateError(
            f"An evaluation must be the one tensor {EVALUATION_TENSOR!r}, of length {_EVALUATION_LENGTH}."
        )
    values = tensors[EVALUATION_TENSOR]
    counts = values[:-1]
    brier_score_delta = values[-1]
    reported_clip_count = counts[0]
    outcome_counts = counts[1:]
    are_natural_numbers = not (counts % 1).any() and counts.min() >= 0
    are_consistent = (
        reported_clip_count == clip_count and outcome_counts.astype(np.float64).sum() <= clip_count
    )
    # One clip's Brier score is at most 2. The margin covers rounding.
    is_delta_possible = abs(brier_score_delta) <= 2.001 * clip_count
    if not (are_natural_numbers and are_consistent and is_delta_possible):
        raise InvalidUpdateError(
            f"Tensor {EVALUATION_TENSOR!r} is {values.tolist()}, which cannot be the counts for "
            f"{_format_test_clip_count(clip_count)}."
        )


def decide_promotion(
    evaluations: Mapping[str, PairedEvaluation],
    missing_client_ids: Sequence[str] = (),
    *,
    is_first_version: bool = False,
) -> PromotionDecision:
    """Decide whether the candidate replaces the baseline.

    Args:
        evaluations: By client id.
        missing_client_ids: The clients that the baseline was trained on and the candidate was not.
        is_first_version: Whether the baseline is version 0. Its scores are not calibrated, so correct counts
            then matter more than Brier scores.
    """
    total = PairedEvaluation.from_sum(evaluations.values())
    net_regressions = total.regressed_count - total.improved_count
    mean_brier_delta = total.brier_score_delta / max(total.clip_count, 1)
    direction = "worse" if mean_brier_delta > 0 else "better"
    comparison = f"{total.summary} Its Brier score is {abs(mean_brier_delta):.3f} {direction}."
    # From the client that the candidate helps most to the one that it helps least.
    ranked_ids = sorted(evaluations, key=lambda client_id: evaluations[client_id].brier_score_delta)
    hint = f"Check the newest labels, first those of {ranked_ids[-1]}." if ranked_ids else ""
    rejection = PromotionDecision(is_promoted=False, reason=f"{comparison} {hint}")

    if total.clip_count < MIN_TEST_CLIPS:
        has_worse_brier_score = not is_first_version and total.brier_score_delta > UNPROVEN_BRIER_TOLERANCE
        if net_regressions > 1 or has_worse_brier_score:
            return rejection
        return _decide_unproven_candidate(total.clip_count, missing_client_ids)

    if (
        mean_brier_delta > MEAN_BRIER_TOLERANCE
        or total.get_rejection_reason()
        or (is_first_version and net_regressions > 0)
    ):
        return rejection
    # One client's gain must not outweigh a significant loss on all the others.
    if len(evaluations) > 2:
        best_id, *other_ids = ranked_ids
        other_total = PairedEvaluation.from_sum(evaluations[client_id] for client_id in other_ids)
        if rejection_reason := other_total.get_rejection_reason():
            reason = f"It is better only for {best_id}. In the other cells: {rejection_reason}"
            return PromotionDecision(is_promoted=False, reason=reason)
    return PromotionDecision(is_promoted=True, reason=comparison)


def _decide_unproven_candidate(clip_count: int, missing_client_ids: Sequence[str]) -> PromotionDecision:
    """Promote a candidate with too few test clips, unless it lacks clients that the baseline had."""
    preamble = f"With {_format_test_clip_count(clip_count)}, of the {MIN_TEST_CLIPS} that a verdict needs,"
    if missing_client_ids:
        missing_names = ", ".join(missing_client_ids)
        reason = f"{preamble} it must learn from the served model's cells, but lacks {missing_names}."
        return PromotionDecision(is_promoted=False, reason=reason)
    return PromotionDecision(is_promoted=True, reason=f"{preamble} it is unproven.")


def _format_test_clip_count(clip_count: int) -> str:
    """Return, for example, "1 held-out clip" or "3 held-out clips"."""
    noun = "clip" if clip_count == 1 else "clips"
    return f"{clip_count} held-out {noun}"
