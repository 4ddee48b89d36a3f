"""Clients that cannot take part: they are named with the cause, and cannot replace the plant's model."""

import json
import sqlite3

import pytest

from cefhri.config.settings import Config
from cefhri.federation.shared_settings import build_shared_settings
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message

DIFFERENCES = {
    "`model.sample_rate_hz` is 10.0, and the plant's is 5.0": {"model": {"sample_rate_hz": 10}},
    "`model.image_size` is 64, and the plant's is not set": {"model": {"image_size": 64}},
    '`model.backbone` is "other/backbone"': {"model": {"backbone": "other/backbone"}},
    '`night.recipe` is "lstm", and the plant\'s is "default or head"': {"night": {"recipe": "lstm"}},
    "`night.heads` is private, and the plant's is shared": {"night": {"heads": "private"}},
}
OTHER_RATE = {"model": {"sample_rate_hz": 10}}


def make_settings(actions="abc", default_image_size=None, **sections):
    """Return the settings of a config with `sections`, and exactly `actions`."""
    settings = build_shared_settings(Config(**sections), default_image_size)
    return settings.model_copy(update={"action_ids": tuple(actions)})


def configure_client(trainer, compatibility_hash="usual", **sections):
    trainer.compatibility_hash = compatibility_hash
    trainer.inventory_fields["settings"] = make_settings(default_image_size=224, **sections)
    return trainer


def request_run(plant):
    """Request a run, and return its report, which may be that of a skipped one."""
    plant.registry.request_run(deadline_s=plant.epoch + plant.bus.now_s + 10)
    return plant.run_training()


@pytest.fixture
def plant(plant):
    plant.restart_coordinator(settings=make_settings())
    return plant


@pytest.mark.parametrize("has_version", [False, True])
@pytest.mark.parametrize("expected_cause", DIFFERENCES)
def test_clients_with_other_settings_start_no_run_and_are_the_ones_told(plant, expected_cause, has_version):
    right_trainer = configure_client(plant.add_client("right"))
    if has_version:
        plant.run_training()
    plant.stop_node("right")
    plant.restart_coordinator()
    for name in ("odd1", "odd2"):
        trainer = configure_client(plant.add_client(name), "other", **DIFFERENCES[expected_cause])

    assert plant.run_for(10) == []
    report = request_run(plant)
    assert (report.outcome, "odd1, odd2 cannot take part" in report.detail) == ("skipped", True)
    assert report.notes["right"] == "It was left out. It is not connected."
    overview = plant.overview
    assert (overview.clients["odd2"].state, overview.actions) == ("other model", {})
    for text in (report.notes["odd2"], overview.clients["odd2"].error_message, trainer.client.error_message):
        assert expected_cause in text

    plant.start_client("right")
    assert request_run(plant).contributors.keys() == {"right"}
    assert (plant.overview.clients["right"].state, right_trainer.client.error_message) == ("ready", None)


def test_other_weights_under_the_same_name_need_every_client(plant):
    right_trainer = configure_client(plant.add_client("right"))
    plant.run_training()
    plant.stop_node("right")
    plant.restart_coordinator()
    configure_client(plant.add_client("odd"), "other")
    assert "files of the cell's `model.backbone` differ" in request_run(plant).notes["odd"]
    configure_client(right_trainer, "other")
    plant.start_client("right")
    assert request_run(plant).version.weights.compatibility_hash == "other"


def test_a_client_that_reports_no_settings_cannot_replace_the_served_model(plant):
    plant.add_client("right")
    plant.run_training()
    plant.stop_node("right")
    plant.restart_coordinator()
    plant.add_client("odd").compatibility_hash = "other"
    assert request_run(plant).outcome == "skipped"


@pytest.mark.parametrize("sections", [OTHER_RATE, {"model": {"backbone": "other/backbone"}}])
def test_a_change_of_the_coordinators_config_changes_the_plants_model(plant, sections):
    trainers = [configure_client(plant.add_client(name)) for name in ("changed", "old1", "old2")]
    plant.run_training()
    configure_client(trainers[0], "other", **sections)
    plant.restart_coordinator(settings=make_settings(**sections))
    report = plant.run_training()
    assert (report.version.weights.compatibility_hash, report.notes.keys()) == ("other", {"old1", "old2"})


def test_a_backbone_may_have_another_path_on_each_machine(plant):
    for name in ("one", "two"):
        configure_client(plant.add_client(name), model={"backbone": f"{name}/backbone"})
    assert plant.run_training().notes == {}
    plant.stop_node("two")
    plant.restart_coordinator()
    assert request_run(plant).contributors.keys() == {"one"}


@pytest.mark.parametrize(
    ("coordinator_model", "cell_model"),
    [
        ({}, {"image_size": 224, "sample_rate_hz": 5}),
        ({"image_size": 224}, {}),
        ({"backbone": "vendor/tiny"}, {"backbone": "/opt/models/tiny"}),
        ({"backbone": "vendor/tiny@main"}, {"backbone": "vendor/tiny"}),
    ],
)
def test_equivalent_settings_train_while_a_cell_is_off(plant, coordinator_model, cell_model):
    for name in ("one", "two"):
        configure_client(plant.add_client(name), model=cell_model)
    plant.stop_node("two")
    plant.restart_coordinator(settings=make_settings(model=coordinator_model))
    assert request_run(plant).contributors.keys() == {"one"}


def test_all_cells_can_change_a_backbone_that_the_coordinator_names_differently(plant):
    trainer = configure_client(plant.add_client("one"), model={"backbone": "/opt/first"})
    plant.run_training()
    configure_client(trainer, "other", model={"backbone": "/opt/second"})
    plant.restart_coordinator(settings=make_settings(model={"backbone": "vendor/other"}))
    assert request_run(plant).version.weights.compatibility_hash == "other"


def test_clips_of_an_action_that_the_plant_lacks_are_not_counted(plant):
    trainer = configure_client(plant.add_client("one", clip_count=12), actions="abxy")
    trainer.inventory_fields |= {"label_counts": {"a": 8, "x": 4, "y": 1}, "withheld_counts": {"y": 1}}
    assert request_run(plant).outcome == "skipped"
    client = plant.overview.clients["one"]
    assert (client.state, client.clip_count) == ("few labels", 8)
    assert "lacks: 'x', 'y'. The cell lacks actions that the plant has: 'c'. 4 clips" in client.error_message


def test_a_client_with_another_protocol_version_is_named(plant):
    plant.add_client("one")
    plant.add_client("future")
    plant.stop_node("future")
    payload = json.dumps({"protocol": 2, "state": {}}).encode()
    plant.bus.publish("future", Message(topics.format_uplink_topic("future", topics.STATUS), payload))
    assert "protocol version 2, and the receiver 1" in plant.run_training().notes["future"]
    client = plant.overview.clients["future"]
    assert (client.state, "protocol version 2" in client.error_message) == ("faulty", True)


def test_a_client_that_cannot_read_its_clips_is_named_until_it_can(plant):
    trainer = plant.add_client("one")
    plant.run_training()
    trainer.inventory_fields = sqlite3.DatabaseError("database disk image is malformed")
    plant.run_for(100)
    client = plant.overview.clients["one"]
    assert (client.state, client.clip_count, "malformed" in client.error_message) == ("faulty", 0, True)
    trainer.inventory_fields = {}
    plant.run_for(10)
    assert (plant.overview.clients["one"].state, plant.overview.clients["one"].error_message) == (
        "ready",
        None,
    )


def test_another_version_with_the_served_number_is_not_shown_as_served(plant):
    trainer = plant.add_client("one")
    plant.run_training()
    trainer.installed_tag = "v0001-other"
    trainer.rejection_reason = "It is worse."
    plant.start_client("one")
    plant.run_for(10)
    assert plant.overview.clients["one"].version is None
