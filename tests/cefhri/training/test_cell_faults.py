"""A real cell whose files are lost, and whose clips are forgotten, on the in-memory broker."""

import shutil
from types import SimpleNamespace

import pytest

from cefhri.federation.client import FederatedClient
from cefhri.federation.coordinator_service import start_coordinator_service
from cefhri.federation.credentials import ClientCredentials, initialize_plant
from cefhri.federation.shared_settings import build_shared_settings
from cefhri.federation.startup_failure import report_startup_failure
from cefhri.operations.status import get_cell_status
from cefhri.simulation.local_plant import LocalPlant
from cefhri.storage.holdout import HoldoutSplit
from cefhri.storage.importing import populate_cells
from cefhri.training.factory import create_trainer
from dev_support.waiting import wait_until
from edge_models.datasets import load_labelled_directory
from edge_models.errors import StorageError
from edge_models.model_artifact import Model
from fl_coordinator.monitoring.overview import PlantOverview

CELL = "cell1"


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def redirect_link(link, target):
    link.unlink()
    link.symlink_to(target)


def replace_link_with_copy(link):
    directory = link.resolve()
    link.unlink()
    directory.rename(link)


MODEL_LOSSES = [
    lambda link: shutil.rmtree(link.parent),
    lambda link: shutil.rmtree(link.resolve()),
    lambda link: truncate_file(link / "weights.safetensors"),
    lambda link: truncate_file(link / "manifest.json"),
    replace_link_with_copy,
    lambda link: (shutil.rmtree(link.resolve()), redirect_link(link, link.name)),
    lambda link: [shutil.rmtree(link.parents[1] / name, ignore_errors=True) for name in ("models", "heads")],
]


class SingleCellPlant(LocalPlant):
    """A plant whose only cell has the clips in `train_dir`."""

    def __init__(self, config, train_dir, **night):
        self.config = config.with_overrides(night={"rounds": 0, **night})
        populate_cells(self.config, [load_labelled_directory(train_dir)])
        self.trainer = create_trainer(self.config, CELL)
        super().__init__(self.config, self.config.build_plan(), {CELL: self.trainer})

    def restart_cell(self):
        self.trainer = create_trainer(self.config, CELL)
        self.broker.handlers[CELL] = FederatedClient(
            ClientCredentials(self.config, CELL),
            self.trainer,
            self.broker.create_transport(CELL),
            self._executor,
        )

    def get_settled_overview(self):
        """Step for a few heartbeats, and return what the plant shows of the cell."""
        for _ in range(15):
            self.step()
        status = self.coordinator.get_status(self.broker.now_s)
        return PlantOverview.from_status(status, self.coordinator.plan.labels, None).clients[CELL]


@pytest.mark.parametrize("heads", ["shared", "private"])
def test_a_lost_model_is_installed_again_by_a_running_or_restarted_cell(config, train_dir, heads):
    plant = SingleCellPlant(config, train_dir, heads=heads, rounds=int(heads == "private"))
    tag = plant.run_training().version.tag
    # The loss of heads/ changes the cell's salted label digest, which starts another run.
    plant.coordinator.registry.pin_version()
    link = plant.trainer.model_store.current_link
    for restarts in (False, True):
        for lose_model in MODEL_LOSSES:
            lose_model(link)
            assert get_cell_status(plant.config, CELL).version_number == 0
            if restarts:
                plant.restart_cell()
            client = plant.get_settled_overview()
            assert (client.version, client.error_message) == (1, None)
            assert (link.resolve().name, Model.load(link).manifest.version) == (tag, 1)


def test_clips_that_are_forgotten_or_relabelled_during_a_run_are_not_in_its_version(config, train_dir):
    plant = SingleCellPlant(config, train_dir, held_out=0)
    clip_store = plant.trainer.clip_store
    retractions = [lambda: clip_store.remove_clips([1, 2]), lambda: clip_store.set_label([3, 4], None)]

    def retract_after_last_reply(state):
        if state.strategy.is_finished and retractions:
            retractions.pop(0)()

    report = plant.run_training(retract_after_last_reply)
    assert (report.version.number, report.contributors) == (1, {CELL: 32})


def test_a_clip_that_is_forgotten_while_the_training_set_is_selected_is_not_used(
    config, train_dir, monkeypatch
):
    plant = SingleCellPlant(config, train_dir, held_out=0)
    mark_trained = HoldoutSplit.mark_trained

    def forget_and_mark(holdout, clip_ids):
        plant.trainer.clip_store.remove_clips([1, 2])
        mark_trained(holdout, clip_ids)

    monkeypatch.setattr(HoldoutSplit, "mark_trained", forget_and_mark)
    assert plant.run_training().contributors == {CELL: 34}


def test_the_plant_names_each_fault_of_a_cell_and_counts_only_usable_clips(config, train_dir, monkeypatch):
    plant = SingleCellPlant(config, train_dir, held_out=0)
    plant.run_training()
    clip_store = plant.trainer.clip_store

    clip_store.get_video_path(1).unlink()
    truncate_file(clip_store.get_video_path(2))
    client = plant.get_settled_overview()
    assert (client.clip_count, "2 of its labelled clips are not used" in client.error_message) == (34, True)
    while plant.coordinator.is_training:
        plant.step()

    for path in clip_store.directory.glob("summed*.json"):
        truncate_file(path)
    client = plant.get_settled_overview()
    assert (client.clip_count, "summed.json was damaged" in client.error_message) == (0, True)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        client = plant.get_settled_overview()
    assert (client.state, "is full" in client.error_message) == ("faulty", True)

    clip_store.database_path.write_bytes(b"junk" * 2000)
    client = plant.get_settled_overview()
    assert (client.state, client.version, "clips.db" in client.error_message) == ("faulty", 2, True)


def test_a_trainer_that_cannot_start_tells_the_plant_why(config):
    initialize_plant(config, [CELL])
    (config.get_cell_directory(CELL) / "clips.db").write_bytes(b"junk" * 2000)
    with start_coordinator_service(config) as service:

        def process_events():
            service.connection.process_events(service.coordinator, timeout_s=0.01)

        wait_until(lambda: service.connection.is_connected, on_poll=process_events)
        process_events()
        with pytest.raises(StorageError), report_startup_failure(ClientCredentials(config, CELL)):
            create_trainer(config, CELL)
        wait_until(lambda: service.coordinator.get_status(0).clients, on_poll=process_events)
        assert "clips.db" in service.coordinator.get_status(0).assessments[CELL].fault


def test_a_cell_that_spells_out_its_backbones_image_size_has_the_plants_settings(config, base_model):
    cell_config = config.with_overrides(model={"image_size": base_model.manifest.preprocessing.size})
    cell_settings = create_trainer(cell_config, CELL).get_inventory().settings
    assert cell_settings.model.list_differing_keys(build_shared_settings(config).model) == []
