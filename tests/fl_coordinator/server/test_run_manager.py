"""Which version is served after pins, rollbacks and outages, and when a run is abandoned."""

import pytest

from dev_support.fake_plant import BASE_MODEL_TAG
from fl_coordinator.errors import CoordinatorError
from fl_coordinator.protocol.messages import parse_version_number


def train_versions(plant, trainer, version_count):
    """Complete `version_count` runs, each triggered by a change of the trainer's labels."""
    for _ in range(version_count):
        trainer.label_revision += "x"
        plant.run_training()


def get_installed_number(trainer):
    return parse_version_number(trainer.installed_tag)


def test_a_pin_forces_a_rejected_version_only_if_it_names_the_version(plant):
    trainer = plant.add_client("one")
    trainer.rejection_reason = "It is."
    plant.run_training()
    for pinned_number, expected_number in ((None, 0), (1, 1)):
        plant.registry.pin_version(pinned_number)
        assert (plant.run_for(10), get_installed_number(trainer)) == ([], expected_number)


def test_a_rollback_reaches_even_a_busy_client_and_the_next_run_starts_from_it(plant):
    trainer = plant.add_client("one")
    train_versions(plant, trainer, 3)
    trainer.client.is_busy = True
    trainer.rejection_reason = "It is."
    for expected_number in (2, 1):
        assert plant.registry.roll_back_version().number == expected_number
        assert (plant.run_for(10), get_installed_number(trainer)) == ([], expected_number)

    trainer.client.is_busy = False
    trainer.rejection_reason = None
    train_versions(plant, trainer, 1)
    assert (get_installed_number(trainer), plant.served_weight) == (4, 2)
    assert [plant.registry.roll_back_version().number for _ in range(2)] == [1, 0]
    plant.run_for(10)
    assert trainer.installed_tag == BASE_MODEL_TAG
    for number in (None, 9):
        with pytest.raises(CoordinatorError, match=r"none before it|no model version 9"):
            plant.registry.roll_back_version(number)


def test_a_pin_outlasts_runs_and_restarts(plant):
    trainer = plant.add_client("one")
    train_versions(plant, trainer, 1)
    plant.registry.pin_version()
    train_versions(plant, trainer, 2)
    plant.restart_coordinator()
    assert (plant.run_for(), get_installed_number(trainer)) == ([], 1)
    assert "waits for the pin" in plant.reports[-1].detail
    plant.registry.unpin_version()
    assert (plant.run_for(), get_installed_number(trainer), plant.served_weight) == ([], 3, 2)


def test_a_rollback_aborts_a_run_that_started_from_the_other_version(plant):
    trainer = plant.add_client("one")
    train_versions(plant, trainer, 2)
    trainer.label_revision = "new"
    plant.wait_for_phase("train")
    plant.registry.roll_back_version()
    assert (plant.run_for(), get_installed_number(trainer)) == (["failed"], 1)


def test_a_client_that_was_offline_for_several_runs_installs_the_latest_version(plant):
    online_trainer = plant.add_client("one")
    offline_trainer = plant.add_client("offline", clip_count=1)
    plant.run_training()
    plant.stop_node("offline")
    train_versions(plant, online_trainer, 3)
    plant.start_client("offline")
    plant.run_for(5)
    assert get_installed_number(offline_trainer) == 4


def test_a_run_is_not_resumed_under_another_recipe(plant):
    plant.add_client("one")
    plant.wait_for_phase("train")
    plant.restart_coordinator(round_count=2)
    assert plant.run_for() == ["failed", "promoted"]
    assert plant.served_weight == 2
