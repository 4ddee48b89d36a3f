"""Early stopping and model selection in the default strategy."""

import pytest

from dev_support.fake_plant import make_statistics, make_validation_result


def stop_client_in_round(plant, name, round_number):
    """Kill a client as soon as the round with this number, counted from 1, is open."""
    plant.wait_for_progress(lambda progress: progress.round_number == round_number)
    plant.stop_node(name)


@pytest.mark.parametrize(
    ("losses", "trained_round_count", "selected_round_count"),
    [([0.5, 0.4, 0.3, 0.2], 9, 9), ([0.5, 0.4, 0.45], 6, 3), ([0.5, 0.499], 3, 3), ([0.5, 0.6], 3, 0)],
)
def test_training_stops_when_it_improves_little_and_the_best_model_is_selected(
    plant, losses, trained_round_count, selected_round_count
):
    plant.restart_coordinator(round_count=9)
    trainer = plant.add_client("one")
    trainer.validation_losses = losses
    assert plant.run_for() == ["promoted"]
    assert trainer.phases.count("train") == trained_round_count
    assert plant.served_tensors.get("w", 0) == pytest.approx(selected_round_count)


def test_a_plant_with_a_domain_shortcut_does_not_train(plant):
    trainer = plant.add_client("one")
    trainer.results["check"] = make_validation_result(10, loss=0.7, in_domain_loss=0.1)
    assert plant.run_for() == ["promoted"]
    assert trainer.phases == ["head", "check", "score"]
    assert "Label each action in more cells" in plant.reports[0].detail


def test_a_client_whose_statistics_were_excluded_is_not_asked_to_cross_validate(plant):
    excluded_trainer = plant.add_client("bad")
    excluded_trainer.results["head"] = make_statistics([0, 1])
    plant.add_client("one")
    plant.run_for()
    assert "check" not in excluded_trainer.phases


def test_one_labelled_action_produces_no_model(plant):
    plant.add_client("one", labels=(0,))
    assert plant.run_for() == ["failed"]
    assert "at least two actions" in plant.reports[0].detail


@pytest.mark.parametrize(
    ("losses", "expected_weight"),
    [
        ([0.5, 0.4, 0.3], 2),
        ([0.5, 0.4, 0.45], 1),
        ([0.5, 0.505, 0.6], 1),
        ([0.5, 0.6, 0.4], 1),
        ([0.5, 0.6, 0.7], 0),
    ],
)
def test_a_later_run_keeps_the_served_adapters_unless_they_are_clearly_worse(plant, losses, expected_weight):
    trainer = plant.add_client("one")
    plant.run_for()
    trainer.validation_losses = losses
    trainer.label_revision = "2"
    assert plant.run_for() == ["promoted"]
    assert plant.served_tensors.get("w", 0) == pytest.approx(expected_weight)


@pytest.mark.parametrize(("remaining_labels", "leaving_labels"), [((0, 1), (0, 1)), ((0,), (1,))])
def test_a_client_that_leaves_during_training_stays_in_the_head(plant, remaining_labels, leaving_labels):
    plant.add_client("one", labels=remaining_labels)
    plant.add_client("two", labels=leaving_labels)
    stop_client_in_round(plant, "two", round_number=3)
    assert plant.run_for(200) == ["promoted"]
    assert "w" not in plant.served_tensors
    assert set(plant.reports[-1].trained_label_ids) == {"a", "b"}


def test_served_adapters_are_kept_if_their_loss_cannot_be_compared(plant):
    remaining_trainer = plant.add_client("one")
    plant.add_client("two")
    plant.run_for()
    remaining_trainer.label_revision = "2"
    stop_client_in_round(plant, "two", round_number=3)
    assert plant.run_for(200) == ["promoted"]
    assert plant.served_weight == 2
