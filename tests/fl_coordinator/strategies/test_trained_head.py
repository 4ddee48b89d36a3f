"""The paper's strategy, with fake trainers."""

import numpy as np
import pytest

from dev_support.fake_plant import make_evaluation


def add_trained_head_client(plant, name, clip_count=10, delta=1.0, features=(0.0,), class_presence=(1, 1, 0)):
    """Add a client whose training updates also hold its classes and the moments of `features`."""
    trainer = plant.add_client(name, clip_count=clip_count, delta=delta)
    trainer.results["train"] |= {
        "head.mean": np.float32([np.mean(features)]),
        "head.square": np.float32([np.mean(np.square(features))]),
        "labelled": np.float32(class_presence),
    }
    return trainer


def test_tensors_follow_equation_2_and_batch_norm_is_that_of_the_pooled_clips(plant):
    plant.restart_coordinator(round_count=2, head="trained")
    features = np.random.default_rng(0).normal([1] * 10 + [5] * 30)
    add_trained_head_client(plant, "one", 10, 0.1234, features[:10], class_presence=(1, 0, 0))
    add_trained_head_client(plant, "two", 30, 1.0, features[10:], class_presence=(0, 1, 0))
    assert plant.run_for() == ["promoted"]
    tensors = plant.served_tensors
    assert tensors.keys() == {"w", "head.mean", "head.square"}
    assert tensors["w"] == pytest.approx(2 * (10 * 0.1234 + 30) / 40)
    assert tensors["head.square"] - tensors["head.mean"] ** 2 == pytest.approx(features.var(), rel=1e-5)
    assert set(plant.reports[-1].trained_label_ids) == {"a", "b"}


@pytest.mark.parametrize("head", ["trained", "solved"])
def test_each_round_samples_its_own_clients_and_aggregates_only_them(plant, head):
    plant.restart_coordinator(round_count=9, head=head, clients_per_round=2)
    deltas = {f"cell{index}": index for index in range(6)}
    trainers = [add_trained_head_client(plant, name, delta=delta) for name, delta in deltas.items()]
    assert plant.run_for(200) == ["promoted"]
    samples = [tuple(record.updates) for record in plant.reports[0].rounds if record.phase == "train"]
    assert [len(sample) for sample in samples] == [2] * 9
    assert len(set(samples)) > 4
    tasks = [task for trainer in trainers for task in trainer.tasks if task.phase == "train"]
    round_positions = sorted((task.round_index, task.max_rounds) for task in tasks)
    assert round_positions == [(index // 2, 9) for index in range(18)]
    assert plant.served_weight == pytest.approx(
        sum(deltas[name] / 2 for sample in samples for name in sample)
    )


def test_a_later_run_starts_from_the_base_model_and_must_not_score_worse(plant):
    plant.restart_coordinator(head="trained")
    trainer = add_trained_head_client(plant, "one")
    plant.run_for()
    trainer.label_revision = "2"
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 1)
    trainer.label_revision = "3"
    trainer.results["score"] = make_evaluation(regressed_count=7)
    assert plant.run_for() == ["dropped"]


def test_an_update_without_a_head_is_excluded(plant, caplog):
    plant.restart_coordinator(head="trained")
    plant.add_client("bad", delta=100)
    add_trained_head_client(plant, "good")
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 1)
    assert "does not hold a head of 3 labels" in caplog.text
