from typing import get_args

import numpy as np
import pytest

from fl_coordinator.aggregation import aggregators
from fl_coordinator.aggregation.aggregators import (
    AGGREGATORS,
    AggregatorName,
    FedAdam,
    FedAvg,
    Median,
    ServerOptimizerState,
    TrimmedMean,
)


def test_every_config_value_names_an_aggregator():
    assert tuple(AGGREGATORS) == get_args(AggregatorName)


def test_fedavg_is_the_weighted_mean():
    weighted_deltas = [({"w": np.float32([1, 2])}, 0.25), ({"w": np.float32([5, -2])}, 0.75)]
    assert FedAvg().aggregate_deltas(weighted_deltas, ServerOptimizerState())["w"].tolist() == [4, -1]


@pytest.mark.parametrize(("client_count", "trim_count"), [(1, 0), (2, 0), (3, 1), (4, 1), (5, 1), (16, 3)])
def test_the_median_and_the_trimmed_mean_are_coordinate_wise(client_count, trim_count, monkeypatch):
    monkeypatch.setattr(aggregators, "MAX_BLOCK_VALUES", 5 * client_count)
    rng = np.random.default_rng(client_count)
    client_deltas = [
        {"b": rng.normal(size=(3, 4)).astype(np.float32), "a": np.float32([index])}
        for index in range(client_count)
    ]

    def aggregate_with(aggregator):
        weighted_deltas = ((deltas, 1 / client_count) for deltas in client_deltas)
        return aggregator.aggregate_deltas(weighted_deltas, ServerOptimizerState())

    median = aggregate_with(Median())
    trimmed_mean = aggregate_with(TrimmedMean())
    sorted_values = np.sort([deltas["b"] for deltas in client_deltas], axis=0)
    central_values = sorted_values[trim_count : client_count - trim_count]
    np.testing.assert_allclose(median["b"], np.median(sorted_values, axis=0), atol=1e-6)
    np.testing.assert_allclose(trimmed_mean["b"], central_values.mean(axis=0), atol=1e-6)
    assert median["a"] == trimmed_mean["a"] == (client_count - 1) / 2


def test_fedadam_keeps_momentum_from_earlier_rounds():
    optimizer_state = ServerOptimizerState()
    FedAdam().aggregate_deltas([({"w": np.float32([1, -1])}, 1)], optimizer_state)
    step = FedAdam().aggregate_deltas([({"w": np.float32([0, 0])}, 1)], optimizer_state)
    assert np.sign(step["w"]).tolist() == [1, -1]


def test_fedadam_takes_its_own_step_and_fedprox_sends_a_proximal_coefficient(plant):
    trainer = plant.add_client("one", delta=100)
    plant.restart_coordinator(aggregator="fedadam")
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 0.01)
    assert not any(task.training.proximal_mu for task in trainer.tasks)
    plant.restart_coordinator(aggregator="fedprox")
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 100.01)
    assert trainer.tasks[-1].training.proximal_mu
