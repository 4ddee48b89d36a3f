"""Cells with a shared head and the real coordinator, on the in-memory broker."""

from dataclasses import replace

import numpy as np
import pytest

from cefhri.simulation.partitioning import partition_dataset
from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.holdout import HoldoutSplit
from cefhri.storage.importing import populate_cells
from cefhri.training.clip_loader import ClipLoader
from dev_support.synthetic import write_dataset
from dev_support.traffic import decode_blobs, record_messages
from edge_models.datasets import load_labelled_directory
from edge_models.evaluation.evaluator import Evaluator
from edge_models.schema import FEATURE_GROUPS
from edge_models.tensor_names import HEAD_FUSION_WEIGHTS
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.messages import BlobReference
from fl_coordinator.serialization.tensors import pack_tensors, unpack_tensors


@pytest.fixture
def train_videos(train_dir):
    return load_labelled_directory(train_dir)


@pytest.fixture
def cells(config, train_videos):
    cells, _ = populate_cells(config, partition_dataset(train_videos, 3, "iid", 0))
    return cells


@pytest.fixture
def plant(config, cells):
    return create_plant(config, cells)


def create_plant(config, cells, cache_directory=None):
    return SimulatedPlant(config, config.build_plan(), cells, cache_directory)


def load_served_model(config, cell="cell1"):
    return open_model_store(config, cell).load_current().model


def evaluate_served_model(config, val_dir, cell="cell1"):
    return Evaluator(load_labelled_directory(val_dir)).evaluate(load_served_model(config, cell))


def write_videos(directory, clips_per_label):
    return load_labelled_directory(write_dataset(directory, clips_per_label, 0))


def run_and_collect_uploads(plant, cell):
    """Perform a training run, and return the tensors of each blob that `cell` sent."""
    messages = record_messages(plant.broker)
    plant.run_training()
    chunk_topic = topics.format_uplink_topic(cell, topics.CHUNK)
    return decode_blobs(message for message in messages if message.topic == chunk_topic)


def test_cells_with_one_action_each_learn_all_actions(config, train_videos, val_dir):
    cells, _ = populate_cells(config, partition_dataset(train_videos, 3, "group:^[a-z]+/", 0))
    run_states = []
    assert create_plant(config, cells).run_training(run_states.append).outcome == "promoted"
    for cell in cells:
        assert evaluate_served_model(config, val_dir, cell).accuracy == 1
    untrained_model, trained_model = run_states[0].strategy.validated_models
    assert "adapters.4.up" not in untrained_model.tensors
    assert trained_model.tensors["adapters.4.up"].levels.any()


def test_a_cell_sends_only_statistics_losses_sparse_deltas_and_counts(plant, base_model):
    moment_names = ("centre", "offsets", "deviation", "correlation")
    statistics = {"clips", *(f"{group}.{name}" for group in FEATURE_GROUPS for name in moment_names)}
    losses = {"loss", "home_loss", "strangeness"}
    adapters = set(base_model.adapter_tensors)
    uploads = run_and_collect_uploads(plant, "cell1")
    expected = [statistics, losses, adapters, adapters, statistics, losses, {"evidence"}]
    assert [set(tensors) for tensors in uploads] == expected
    assert np.mean(uploads[2]["adapters.4.up"] != 0) == pytest.approx(0.25, abs=0.01)


def test_the_upload_does_not_grow_with_the_number_of_clips(config, tmp_path):
    def measure_upload_bytes(clips_per_label):
        run_config = config.with_overrides(data_dir=tmp_path / str(clips_per_label), night={"rounds": 1})
        cells, _ = populate_cells(run_config, [write_videos(run_config.data_dir / "videos", clips_per_label)])
        plant = create_plant(run_config, cells)
        plant.run_training()
        return plant.broker.sent_bytes[cells[0]]

    assert measure_upload_bytes(40) < 1.05 * measure_upload_bytes(4)


def test_the_only_clip_of_a_label_enters_no_statistics(plant, config):
    open_clip_store(config, "cell1").set_label([1], "idle")
    statistics = run_and_collect_uploads(plant, "cell1")[0]
    assert (statistics["clips"].sum(), statistics["clips"][3]) == (11, 0)
    assert not statistics["content.offsets"][3].any()


def test_a_cell_with_nine_labelled_clips_sends_nothing_and_still_installs_the_model(plant, config):
    open_clip_store(config, "cell1").set_label([1, 5, 9], None)
    assert run_and_collect_uploads(plant, "cell1") == []
    assert load_served_model(config).manifest.version == 1


def test_a_corrupted_clip_is_excluded(plant, config, caplog):
    open_clip_store(config, "cell1").get_video_path(2).write_bytes(b"junk")
    assert run_and_collect_uploads(plant, "cell1")[0]["clips"].sum() == 11
    assert "Clip 2 is left out" in caplog.text


def test_adding_renaming_and_removing_actions_loses_no_labels(config, train_videos, val_dir, caplog):
    cells, _ = populate_cells(config, [train_videos])

    def train_and_count_correct(actions):
        run_config = config.with_overrides(actions=actions, night={"rounds": 0})
        assert create_plant(run_config, cells).run_training().outcome == "promoted"
        return evaluate_served_model(run_config, val_dir).correct_by_label

    renamed_actions = [{"id": "red", "name": "scarlet"}, "green"]
    assert train_and_count_correct(renamed_actions) == {"scarlet": 4, "green": 4}
    assert "clips labelled 'blue' are kept" in caplog.text
    assert train_and_count_correct(["red", "green", "blue"]) == {"red": 4, "green": 4, "blue": 4}
    assert train_and_count_correct(renamed_actions) == {"scarlet": 4, "green": 4}


def test_a_shared_feature_cache_serves_a_run_with_another_partition(
    config, train_videos, tmp_path, monkeypatch
):
    for cell_count in (3, 1):
        run_config = config.with_overrides(data_dir=tmp_path / str(cell_count), night={"rounds": 0})
        cells, _ = populate_cells(run_config, partition_dataset(train_videos, cell_count, "iid", cell_count))
        if cell_count == 1:
            monkeypatch.setattr(ClipLoader, "load_clip", lambda *_, **__: pytest.fail("A clip was decoded."))
        assert create_plant(run_config, cells, tmp_path / "cache").run_training().outcome == "promoted"


@pytest.mark.parametrize(
    ("pack_corrupted", "expected_cause"),
    [
        (lambda tensors: b"junk", "not a safetensors file"),
        (
            lambda tensors: pack_tensors(
                tensors | {HEAD_FUSION_WEIGHTS: tensors[HEAD_FUSION_WEIGHTS] * np.nan}
            ),
            "finite",
        ),
        (lambda tensors: pack_tensors(tensors | {"head.mover.axes": np.float32([1])}), "wrong shape"),
        (lambda tensors: pack_tensors(tensors | {"adapters.4.up": np.float32([1])}), "does not fit"),
        (lambda tensors: pack_tensors({"adapters.4.up_bias": np.zeros(32, np.float32)}), "no head"),
    ],
)
def test_a_corrupted_version_is_rejected_with_one_log_line(
    config, cells, caplog, pack_corrupted, expected_cause
):
    plant = create_plant(config, cells[:1])
    plant.run_training()
    served_model = plant.coordinator.served_model
    packed_tensors = pack_corrupted(unpack_tensors(served_model.packed_tensors))
    weights = served_model.version.weights.model_copy(
        update={"blob": BlobReference.from_bytes(packed_tensors)}
    )
    version = served_model.version.model_copy(update={"number": 2, "weights": weights})
    corrupted_model = replace(served_model, version=version, packed_tensors=packed_tensors)
    plant.coordinator.run_manager.served_model = corrupted_model
    for _ in range(300):
        plant.step()
    (log_line,) = caplog.messages
    assert expected_cause in log_line
    assert load_served_model(config).manifest.version == 1


def test_the_gate_drops_a_model_that_was_trained_on_swapped_labels(config, tmp_path):
    (cell,), _ = populate_cells(config, [write_videos(tmp_path / "videos", 20)])
    plant = create_plant(config, [cell])
    store = open_clip_store(config, cell)
    first_report = plant.run_training()
    assert (first_report.outcome, first_report.contributors) == ("promoted", {cell: 48})
    assert first_report.evaluations[cell].clip_count == 12

    trained_ids = HoldoutSplit(store).get_trained_clip_ids()
    swapped_labels = {"red": "green", "green": "red"}
    store.set_labels(
        {clip.id: swapped_labels.get(clip.label, clip.label) for clip in store.get_clips(trained_ids)}
    )
    second_report = plant.run_training()
    assert (second_report.outcome, second_report.evaluations[cell].regressed_count) == ("dropped", 8)
    assert HoldoutSplit(store).get_trained_clip_ids() == trained_ids
    assert load_served_model(config).manifest.version == 1


def test_a_cell_rejects_a_version_that_is_worse_for_it_unless_the_version_is_pinned(config, tmp_path):
    config = config.with_overrides(night={"rounds": 0})
    videos = write_videos(tmp_path / "videos", 25)
    swapped_labels = {"red": "green", "green": "red"}
    swapped_videos = [video._replace(label=swapped_labels.get(video.label, video.label)) for video in videos]
    cells, _ = populate_cells(config, [swapped_videos, videos, videos, videos])
    assert create_plant(config, cells[:1]).run_training().outcome == "promoted"
    plant = create_plant(config, cells)
    assert plant.run_training().outcome == "promoted"
    assert [load_served_model(config, cell).manifest.version for cell in cells] == [1, 2, 2, 2]
    client_status = plant.coordinator.get_status(plant.broker.now_s).clients["cell1"].status
    assert "version 2 is worse here" in client_status.error_message

    for version_number in (2, 0):
        plant.coordinator.registry.pin_version(version_number)
        for _ in range(20):
            plant.step()
        assert {load_served_model(config, cell).manifest.version for cell in cells} == {version_number}
