"""Outlier clients among honest ones."""

import numpy as np
import pytest

from dev_support.fake_plant import make_statistics
from fl_coordinator.aggregation.bounds import (
    MAX_CLIP_COUNT_RATIO,
    MAX_DELTA_RMS_RATIO,
    FeatureSummary,
    UpdateMagnitude,
    UpdateWeight,
    compute_bounded_weights,
)


def add_bounded_clients(plant, client_count=6, **plan_settings):
    """Turn the bounds on, and return the trainers of `client_count` identical clients."""
    plant.restart_coordinator(bound_updates=True, **plan_settings)
    return [plant.add_client(f"cell{index}", delta=0.01) for index in range(client_count)]


@pytest.mark.parametrize(("scale", "reason"), [(-1, "point away"), (2, "2 times"), (0.1, "0.1 times")])
def test_scaled_or_negated_statistics_are_excluded_from_the_head(plant, scale, reason):
    add_bounded_clients(plant)[0].results["head"] = make_statistics([0, 1] * 5, scale)
    report = plant.run_training()
    assert reason in report.notes["cell0"]
    assert "cell0" not in report.contributors
    assert plant.served_tensors["head.x.means"][:2] == pytest.approx(np.array([[0, 9], [1, 9]]), abs=0.01)


def test_a_client_with_many_clips_is_capped_and_is_sent_its_statistics_weight(plant):
    add_bounded_clients(plant, 2)
    large_trainer = plant.add_client("large", clip_count=200, delta=0.02)
    large_trainer.results["head"] = make_statistics([0, 1] * 100, 1.2)
    plant.run_training()
    assert {task.statistics_weight for task in large_trainer.tasks if task.phase == "check"} == {0.25}
    assert plant.served_tensors["head.x.means"][0, 1] == pytest.approx(9 * (20 + 1.2 * 50) / 70, rel=1e-3)
    assert plant.served_weight == pytest.approx((0.01 * 20 + 0.02 * 50) / 70, abs=1e-4)


@pytest.mark.parametrize(
    ("aggregator", "expected_weight"), [("fedavg", 0.005), ("trimmed_mean", 0.01), ("median", 0.01)]
)
def test_a_negated_delta_within_the_bound_affects_fedavg_but_not_the_robust_aggregators(
    plant, aggregator, expected_weight
):
    trainer = add_bounded_clients(plant, aggregator=aggregator)[0]
    trainer.results["train"] = {"w": np.float32([-0.02])}
    assert (plant.run_training().notes, plant.served_weight) == ({}, expected_weight)
    assert trainer.tasks[0].training.sparsify_updates == (aggregator == "fedavg")


def test_a_huge_delta_is_rejected_even_from_the_only_client(plant):
    add_bounded_clients(plant, 1)[0].results["train"] = {"w": np.float32([50])}
    assert "far larger" in plant.run_training().notes["cell0"]
    assert "w" not in plant.served_tensors


def test_a_client_with_far_more_motion_is_down_weighted_but_not_rejected():
    def make_magnitude(motion_scale):
        summaries = {group: FeatureSummary(np.ones(2), 0) for group in "abc"}
        summaries["motion"] = FeatureSummary(np.ones(2) * motion_scale, 0)
        return UpdateMagnitude(feature_summaries=summaries)

    magnitudes = {"x": make_magnitude(1), "y": make_magnitude(0.001), "z": make_magnitude(6)}
    weights = compute_bounded_weights(dict.fromkeys("xyz", 12), magnitudes).values()
    assert [round(weight.weight, 3) for weight in weights] == [12, 12, 3]
    assert not any(weight.is_rejected for weight in weights)


@pytest.mark.parametrize("seed", range(20))
def test_a_minority_cannot_move_the_mean_by_more_than_the_bounds_allow(seed):
    rng = np.random.default_rng(seed)
    honest_ids = list("01234")
    outlier_ids = list("567")
    clip_counts = {client_id: int(rng.integers(10, 20)) for client_id in honest_ids}
    clip_counts |= {client_id: int(10 ** rng.uniform(1, 6)) for client_id in outlier_ids}
    delta_rms = dict.fromkeys(honest_ids, 0.01)
    delta_rms |= {client_id: 10 ** rng.uniform(-9, 9) for client_id in outlier_ids}
    magnitudes = {client_id: UpdateMagnitude(rms) for client_id, rms in delta_rms.items()}

    weights = compute_bounded_weights(clip_counts, magnitudes)
    max_scaled_rms = 0.01 * MAX_DELTA_RMS_RATIO * MAX_CLIP_COUNT_RATIO**0.5
    for client_id, weight in weights.items():
        assert weight.weight <= MAX_CLIP_COUNT_RATIO * 20
        assert weight.is_rejected or weight.scale * delta_rms[client_id] <= max_scaled_rms
    for client_id in honest_ids:
        assert weights[client_id] == UpdateWeight(clip_counts[client_id])
