"""Which candidates are promoted."""

import numpy as np
import pytest

from dev_support.fake_plant import BASE_MODEL_TAG, make_evaluation
from fl_coordinator.promotion_gate import ClipScore, PairedEvaluation, decide_promotion


@pytest.mark.parametrize(
    ("evaluations", "missing_ids", "is_promoted", "reason"),
    [
        ([PairedEvaluation(clip_count=5, brier_score_delta=0.04)] * 2, ["gone"], True, "0.008 worse"),
        ([PairedEvaluation(clip_count=5, brier_score_delta=0.06)] * 2, [], False, "0.012 worse"),
        (
            [PairedEvaluation(clip_count=50, regressed_count=5, brier_score_delta=-1)],
            [],
            False,
            "gets 0 right, and the served model 5",
        ),
        (
            [
                PairedEvaluation(clip_count=10, brier_score_delta=-1),
                PairedEvaluation(clip_count=999, brier_score_delta=9, weight=0.1),
            ],
            [],
            True,
            "better",
        ),
        (
            [PairedEvaluation(clip_count=99, improved_count=99, brier_score_delta=-99)]
            + [PairedEvaluation(clip_count=6, regressed_count=4)] * 7,
            [],
            False,
            "only for cell0",
        ),
        ([], [], True, "unproven"),
        ([PairedEvaluation(clip_count=9, regressed_count=1, brier_score_delta=0.4)], [], True, "unproven"),
        ([PairedEvaluation(clip_count=9, brier_score_delta=0.6)], [], False, "0.067 worse"),
        ([PairedEvaluation(clip_count=9, regressed_count=2)], [], False, "the served model 2"),
        ([PairedEvaluation(clip_count=9)], ["gone"], False, "lacks gone"),
    ],
)
def test_the_decision_and_its_reason(evaluations, missing_ids, is_promoted, reason):
    evaluations_by_id = {f"cell{index}": evaluation for index, evaluation in enumerate(evaluations)}
    decision = decide_promotion(evaluations_by_id, missing_ids)
    assert decision.is_promoted == is_promoted
    assert reason in decision.reason


def test_one_regressed_clip_blocks_a_later_candidate_but_not_the_first(plant):
    trainer = plant.add_client("one")
    trainer.results["score"] = make_evaluation(regressed_count=1, clip_count=1)
    assert "unproven" in plant.run_training().detail
    trainer.label_revision = "2"
    assert plant.run_training().outcome == "dropped"


def test_a_first_candidate_with_a_better_brier_score_but_lower_accuracy_is_dropped():
    evaluation = PairedEvaluation(clip_count=36, improved_count=4, regressed_count=6, brier_score_delta=-5)
    assert not decide_promotion({"one": evaluation}, is_first_version=True).is_promoted
    assert decide_promotion({"one": evaluation}, is_first_version=False).is_promoted


@pytest.mark.parametrize(
    ("improved_count", "regressed_count", "is_rejected"),
    [(0, 4, False), (0, 5, True), (10, 20, False), (10, 22, True)],
)
def test_a_client_rejects_only_a_significant_loss(improved_count, regressed_count, is_rejected):
    evaluation = PairedEvaluation(
        clip_count=40, improved_count=improved_count, regressed_count=regressed_count
    )
    assert bool(evaluation.get_rejection_reason()) == is_rejected


def test_a_missing_class_is_an_error_and_a_low_total_score_is_not_penalized():
    assert ClipScore.from_scores(np.array([1.0, 0]), np.array([False, False])) == (False, 2)
    assert ClipScore.from_scores(np.array([0.1, 0]), np.array([True, False])) == (True, 0)


def test_the_registry_stores_the_contributors_and_the_gates_reason(plant):
    plant.add_client("one", clip_count=12)
    plant.add_client("two").results["score"] = make_evaluation(clip_count=0)
    plant.run_training()
    report = plant.registry.get_version(1).report
    assert report.contributors == {"one": 12, "two": 10}
    assert "Of 10 held-out clips it gets 10 right, and the served model 5." in report.detail


def test_a_client_that_rejects_a_version_reports_it_and_installs_the_next(plant):
    trainer = plant.add_client("one")
    trainer.rejection_reason = "It is."
    plant.run_training()
    assert trainer.installed_tag == BASE_MODEL_TAG
    assert "version 1 is worse here" in plant.status.clients["one"].status.error_message
    trainer.rejection_reason = None
    trainer.label_revision = "2"
    assert plant.run_training().version.tag == trainer.installed_tag
    assert trainer.client.error_message is None


def test_a_candidate_is_not_promoted_as_unproven_because_its_evaluators_timed_out(plant):
    plant.add_client("stalled").stalled_phases = ("score",)
    plant.add_client("one").results["score"] = make_evaluation(clip_count=2)
    report = plant.run_training()
    assert report.outcome == "failed"
    assert "without those of stalled" in report.detail


def test_a_worse_candidate_is_dropped(plant):
    plant.add_client("one").results["score"] = make_evaluation(regressed_count=2)
    assert plant.run_for() == ["dropped"]
    assert plant.coordinator.served_model is None


def test_a_candidate_that_would_forget_an_action_is_dropped(plant):
    remaining_trainer = plant.add_client("one")
    plant.add_client("two", labels=(2,))
    assert plant.run_for() == ["promoted"]
    plant.stop_node("two")
    plant.run_for(100)
    remaining_trainer.label_revision = "2"
    assert plant.run_for() == ["dropped"]
    assert "would forget c" in plant.reports[-1].detail
