"""Cells whose actions differ, with the real coordinator."""

from types import SimpleNamespace

import numpy as np
import pytest

from cefhri.simulation.local_plant import LocalPlant
from cefhri.storage.cell import open_clip_store
from cefhri.storage.importing import import_videos
from cefhri.training import personalized_head
from cefhri.training.cross_validation import compute_statistics
from cefhri.training.factory import create_trainer
from dev_support.traffic import decode_blobs, record_messages
from edge_models.datasets import load_labelled_directory
from edge_models.errors import CefhriError
from edge_models.evaluation.evaluator import Evaluator
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.model_artifact import Model
from fl_coordinator.errors import ProtocolError
from fl_coordinator.protocol.messages import hash_label_id

# For each cell, the action that each color of the synthetic dataset stands for.
ACTIONS_BY_CELL = {
    "north": {"red": "welding", "green": "grinding"},
    "south": {"blue": "packing", "green": "taping", "red": "stacking"},
}


@pytest.fixture
def private_config(config):
    return config.with_overrides(night={"heads": "private"})


@pytest.fixture
def trainers(private_config, train_dir):
    trainers = {}
    for cell, actions in ACTIONS_BY_CELL.items():
        cell_config = private_config.with_overrides(actions=list(actions.values()))
        manifest = load_or_build_base_model(cell_config.model_spec).manifest
        import_videos(open_clip_store(cell_config, cell), load_cell_videos(cell, train_dir), manifest)
        trainers[cell] = create_trainer(cell_config, cell)
    return trainers


def load_cell_videos(cell, directory):
    """Load the videos in `directory` that show one of the cell's actions, labelled with that action."""
    actions = ACTIONS_BY_CELL[cell]
    videos = load_labelled_directory(directory)
    return [video._replace(label=actions[video.label]) for video in videos if video.label in actions]


def create_plant(config, trainers):
    return LocalPlant(config, config.build_plan(), trainers)


def load_served_model(trainer):
    return trainer.model_store.load_current().model


def test_cells_share_the_adapters_and_nothing_of_their_heads_or_labels(
    private_config, trainers, val_dir, base_model
):
    plant = create_plant(private_config, trainers)
    messages = record_messages(plant.broker)
    assert plant.run_training().outcome == "promoted"

    north_model, south_model = map(load_served_model, trainers.values())
    assert north_model.label_names == ["welding", "grinding", "idle"]
    assert north_model.tensors["adapters.4.up"].any()
    np.testing.assert_equal(north_model.adapter_tensors, south_model.adapter_tensors)
    for cell, trainer in trainers.items():
        assert Evaluator(load_cell_videos(cell, val_dir)).evaluate(load_served_model(trainer)).accuracy == 1

    action_names = [name for actions in ACTIONS_BY_CELL.values() for name in actions.values()]
    base_manifests = [trainer.model_store.base_model.manifest for trainer in trainers.values()]
    secrets = action_names + [hash_label_id(name) for name in action_names]
    secrets += [manifest.compute_fingerprint()[:12] for manifest in base_manifests]
    for message in messages:
        assert not any(secret.encode() in message.payload for secret in secrets)
    tensor_name_sets = {frozenset(tensors) for tensors in decode_blobs(messages)}
    assert tensor_name_sets == {frozenset(), frozenset(base_model.adapter_tensors), frozenset(["evidence"])}


def test_a_rollback_restores_the_head_exactly_even_while_the_robot_is_busy(private_config, trainers):
    plant = create_plant(private_config, trainers)
    north = trainers["north"]
    plant.run_training()
    first_model = load_served_model(north)
    north.clip_store.set_label([1, 2], None)
    assert plant.run_training().version.number == load_served_model(north).manifest.version == 2
    plant.broker.handlers["north"].is_busy = True
    plant.coordinator.registry.roll_back_version()
    for _ in range(20):
        plant.step()
    np.testing.assert_equal(load_served_model(north).tensors, first_model.tensors)


def test_a_cell_with_too_few_labels_installs_the_adapters_once_it_has_enough(private_config, trainers):
    north = trainers["north"]
    labels = {clip.id: clip.label for clip in north.clip_store.list_clips()}
    north.clip_store.set_label(list(labels)[5:], None)
    plant = create_plant(private_config, trainers)
    assert plant.run_training().contributors.keys() == {"south"}
    assert load_served_model(north).manifest.version == 0
    error_message = plant.broker.handlers["north"].error_message
    assert "Label more" in error_message
    assert "1 is not installed: The cell has 0 usable labelled clips" in error_message

    plant.coordinator.registry.pin_version(1)
    north.clip_store.set_labels(labels)
    for _ in range(100):
        plant.step()
    served_model = load_served_model(north)
    assert (served_model.manifest.version, served_model.is_trained) == (1, True)


def test_a_personalized_cell_sends_no_statistics_to_a_coordinator_with_a_shared_head(config, trainers):
    plant = create_plant(config, trainers)
    assert plant.run_training() is None
    assessments = plant.coordinator.get_status(plant.broker.now_s).assessments
    assert all("`night.heads` is private" in assessments[cell].config_error for cell in trainers)
    task = SimpleNamespace(phase="head", training=config.build_plan().recipe.training)
    with pytest.raises(CefhriError, match=r"`night\.heads`"):
        trainers["north"].run_task(task, {}, lambda: None)


@pytest.mark.parametrize("phase", ["head", "check"])
def test_a_personalized_cell_has_no_handler_for_the_phases_of_a_shared_head(private_config, phase):
    task = SimpleNamespace(phase=phase, training=private_config.build_plan().recipe.training)
    with pytest.raises(ProtocolError, match=f"no phase '{phase}'"):
        create_trainer(private_config, "north").run_task(task, {}, lambda: None)


def test_a_recipe_that_trains_its_head_cannot_personalize_it(private_config):
    with pytest.raises(CefhriError, match="only with the recipe default or head"):
        private_config.with_overrides(night={"recipe": "paper"})


def test_a_cell_keeps_a_head_that_knows_an_action_whose_clips_are_deleted(private_config, trainers):
    plant = create_plant(private_config.with_overrides(night={"recipe": "head"}), trainers)
    south_store = trainers["south"].clip_store
    first_version = plant.run_training().version
    south_store.remove_clips([clip.id for clip in south_store.list_clips() if clip.label == "taping"])
    second_version = plant.run_training().version
    assert [load_served_model(trainer).manifest.version for trainer in trainers.values()] == [2, 1]
    assert "would forget an action" in plant.broker.handlers["south"].error_message
    # Version numbers repeat after a restore, but tags must not.
    assert second_version.model_copy(update={"number": 1}).tag != first_version.tag


def test_a_cell_that_switches_to_a_personalized_head_stops_serving_the_plants_actions(
    private_config, trainers, base_model
):
    shared_head_model = Model(base_model.manifest.model_copy(update={"version": 1}), base_model.tensors)
    trainers["north"].model_store.install_version("v0001-shared", shared_head_model)
    trainer = create_trainer(private_config.with_overrides(actions=["welding"]), "north")
    assert load_served_model(trainer).label_names == ["welding", "idle"]


def test_a_clip_that_is_forgotten_while_a_head_is_solved_does_not_enter_it(
    private_config, trainers, monkeypatch
):
    summed_ids = []

    def forget_a_clip_and_compute_statistics(clips, *arguments):
        summed_ids.append({clip.clip_id for clip in clips})
        clip_store.remove_clips([min(summed_ids[0])])
        return compute_statistics(clips, *arguments)

    clip_store = open_clip_store(private_config, "north")
    plant = create_plant(private_config, trainers)
    plant.run_training()
    version = plant.coordinator.served_model.version.model_copy(update={"number": 2})
    monkeypatch.setattr(personalized_head, "compute_statistics", forget_a_clip_and_compute_statistics)
    trainers["north"].evaluate_version(version, {}, lambda: None)

    assert min(summed_ids[0]) not in summed_ids[-1]
