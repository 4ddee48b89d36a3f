"""The checks that a finished run's candidate must pass, the promotion gate being the last."""

from collections.abc import Set
from dataclasses import dataclass

from fl_coordinator.promotion_gate import MIN_TEST_CLIPS, PairedEvaluation, decide_promotion
from fl_coordinator.storage.reports import RunOutcome, RunReport
from fl_coordinator.strategies.base import Strategy


@dataclass(frozen=True)
class CandidateReview:
    """The outcome of a run that has a candidate."""

    outcome: RunOutcome
    reason: str
    """For "promoted", the gate's explanation. Otherwise, the whole detail of the report."""


def review_candidate(
    strategy: Strategy, baseline_report: RunReport | None, enrolled_ids: Set[str]
) -> CandidateReview:
    """Decide whether the candidate of the finished `strategy` is promoted.

    `baseline_report` is that of the served version, or None if the clients serve their base model.
    """
    if forgotten_names := _find_forgotten_labels(strategy, baseline_report):
        return CandidateReview(
            "dropped",
            f"The candidate was dropped: it would forget {', '.join(forgotten_names)}. Bring back the cells "
            "that hold those clips, or take that out of `actions`.",
        )

    # A candidate must not pass as "unproven" merely because its evaluators went offline.
    absent_ids = sorted(strategy.contributors.keys() - strategy.evaluations.keys())
    test_clip_count = PairedEvaluation.from_sum(strategy.evaluations.values()).clip_count
    if strategy.has_evaluation_phase and absent_ids and test_clip_count < MIN_TEST_CLIPS:
        return CandidateReview(
            "failed",
            f"The night failed: the gate has too few clips without those of {', '.join(absent_ids)}.",
        )

    baseline_ids = set(baseline_report.contributors) if baseline_report else set()
    missing_ids = sorted((baseline_ids - strategy.contributors.keys()) & enrolled_ids)
    decision = decide_promotion(strategy.evaluations, missing_ids, is_first_version=baseline_report is None)
    if not decision.is_promoted:
        return CandidateReview("dropped", f"The candidate was dropped. {decision.reason}")
    return CandidateReview("promoted", decision.reason)


def _find_forgotten_labels(strategy: Strategy, baseline_report: RunReport | None) -> list[str]:
    """Return the names of the labels that the baseline was trained on and the candidate was not."""
    if baseline_report is None:
        return []
    forgotten_ids = set(baseline_report.trained_label_ids) - strategy.trained_label_ids
    return [label.name for label in strategy.labels if label.id in forgotten_ids]
