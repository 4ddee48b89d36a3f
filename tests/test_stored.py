"""Data that released versions stored loads completely in this one. tests/samples.py writes the samples."""

import json
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from cefhri.federation.credentials import ClientCredentials
from cefhri.grounding.predictor import GroundingPredictor
from cefhri.operations.backup import back_up_cell, restore_backup
from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage.cell import open_clip_store
from cefhri.storage.holdout import HoldoutSplit
from cefhri.storage.repair import repair_database
from dev_support.crop_clips import make_crop_clip
from dev_support.grounding_data import QUESTION
from dev_support.models import make_network_inputs
from dev_support.synthetic import COLORS, make_frames
from edge_models.backbones.checkpoint import PACKED_BACKBONES_VARIABLE
from edge_models.model_artifact import Model
from edge_models.nn.factory import build_network
from edge_models.schema import RuntimeConfig
from edge_models.video.person_clips import read_geometry
from edge_models.video.reader import read_frames
from edge_models.video.source import VideoSource
from fl_coordinator.lda.statistics import GroupMoments, SufficientStatistics
from fl_coordinator.pki.authority import CertificateAuthority
from fl_coordinator.protocol.messages import BlobReference
from fl_coordinator.serialization.state import dump_state, load_state
from fl_coordinator.storage.registry import ModelRegistry
from tests.samples import BACKBONES_DIRECTORY, create_sample_config

STORED_DIRECTORY = Path(__file__).with_name("stored")
# Of each sample's 12 clips, the number that are crops.
CROP_COUNTS = {"1": 0, "2": 6, "3": 6}


@pytest.fixture(autouse=True)
def sample_environment(monkeypatch):
    """Provides the samples' backbone, and fails a test that loads the person detector."""
    monkeypatch.setenv(PACKED_BACKBONES_VARIABLE, str(BACKBONES_DIRECTORY))
    monkeypatch.setattr(
        "edge_models.inference.detector._load_detector", lambda *_: pytest.fail("The detector was loaded.")
    )


@pytest.fixture(params=sorted(path.name for path in STORED_DIRECTORY.iterdir()))
def sample_name(request):
    return request.param


@pytest.fixture
def sample_config(sample_name, tmp_path, rectangle_detector):
    """The config of a temporary copy of a stored sample."""
    directory = shutil.copytree(STORED_DIRECTORY / sample_name, tmp_path / "stored", symlinks=True)
    return create_sample_config(directory)


@pytest.fixture(params=["in place", "from backups"])
def plant_config(request, sample_config, tmp_path):
    """The config of the sample's plant as it was stored, or as restored from its backups."""
    if request.param == "in place":
        return sample_config
    restored_config = create_sample_config(tmp_path / "restored")
    for name in ("coordinator.zip", "cell.zip"):
        restore_backup(restored_config, sample_config.data_dir / name)
    return restored_config


def test_the_clip_store_has_its_clips_labels_and_boxes(plant_config, sample_name):
    store = open_clip_store(plant_config, "cell1")
    assert sorted(clip.label for clip in store.list_clips()) == sorted(list(COLORS) * 4)
    for clip in store.list_clips():
        rgb = next(read_frames(VideoSource(store.get_video_path(clip.id)))).read()
        np.testing.assert_allclose(rgb[16, 16], COLORS[clip.label], atol=10)
    crop_clips = [clip for clip in store.list_clips() if clip.framing == "people"]
    assert len(crop_clips) == CROP_COUNTS[sample_name]
    expected = make_crop_clip("red")
    for clip in crop_clips:
        windows, boxes, _ = read_geometry(store.get_video_path(clip.id))
        np.testing.assert_allclose([windows, boxes], [expected.windows, expected.boxes], atol=1e-5)


@pytest.mark.parametrize("sample_name", ["1"])
def test_crops_are_restored_into_a_version_1_store_and_backed_up_as_version_3(sample_config, tmp_path):
    for _ in range(2):
        restore_backup(sample_config, STORED_DIRECTORY / "2" / "cell.zip")
    back_up_cell(sample_config, "cell1", tmp_path / "new.zip")
    with zipfile.ZipFile(tmp_path / "new.zip") as archive:
        manifest = json.loads(archive.read("backup.json"))
    assert manifest["format_version"] == 3
    # The backup's whole-frame clips are imports that the store already has.
    assert [clip["framing"] for clip in manifest["clips"]] == 12 * ["frame"] + 6 * ["people"]


def test_the_trained_clips_are_still_recorded(plant_config):
    store = open_clip_store(plant_config, "cell1")
    assert HoldoutSplit(store).get_trained_clip_ids() == {clip.id for clip in store.list_clips()}


def test_a_database_without_its_header_is_rebuilt_with_all_labels(sample_config):
    directory = sample_config.get_cell_directory("cell1")
    with (directory / "clips.db").open("r+b") as file:
        file.write(bytes(100))
    assert repair_database(directory).salvaged_count == 12
    store = open_clip_store(sample_config, "cell1")
    assert store.count_clips_by_label() == dict.fromkeys(COLORS, 4)
    assert store.find_damaged_clips(store.list_clips()) == {}


def test_a_restore_replaces_a_video_with_a_flipped_bit(sample_config):
    path = open_clip_store(sample_config, "cell1").get_video_path(1)
    mp4 = path.read_bytes()
    # In the encoder's version string, which no decoder checks.
    path.write_bytes(mp4.replace(b"x264", b"x265"))
    assert restore_backup(sample_config, sample_config.data_dir / "cell.zip").replaced_count == 1
    assert path.read_bytes() == mp4


def test_the_statistics_of_a_version_1_checkpoint_have_no_crops():
    @dataclass
    class Version1Statistics:
        parts: dict[str, GroupMoments]

    moments = GroupMoments(np.ones(3), np.ones((3, 2)), np.eye(2))
    statistics = load_state(SufficientStatistics, dump_state(Version1Statistics({"content": moments})))
    assert (statistics.crop_count, statistics.class_clip_counts.sum()) == (0, 3)


def test_the_coordinator_has_its_members_reports_and_versions(plant_config, sample_config):
    registry = ModelRegistry(plant_config.registry_path)
    selection = registry.get_selection()
    served = registry.get_version(selection.number)
    assert served.version.number == 1
    assert selection.is_pinned is True
    assert served.report.contributors == {"cell1": 12}
    assert BlobReference.from_bytes(served.packed_tensors) == served.version.weights.blob

    authority = CertificateAuthority(plant_config.authority_path, plant_config.plant)
    assert list(authority.get_members()) == ["cell1"]
    assert authority.certificate == ClientCredentials(sample_config, "cell1").ca_certificate


def test_the_stored_model_predicts_correctly(sample_config, sample_name):
    model = Model.load(sample_config.get_cell_directory("cell1") / "models" / "current")
    assert model.crop_fraction == CROP_COUNTS[sample_name] / 12
    network = build_network(model.manifest)
    network.set_parameters(model.adapter_tensors)
    for color in COLORS:
        frames = make_frames(color, seed=77)
        last_descriptor = network.compute_descriptors(*make_network_inputs(network, frames))[0, -1:]
        assert model.label_names[model.head.compute_scores(last_descriptor.numpy()).argmax()] == color


def test_the_stored_answerer_answers_correctly():
    answerer = GroundingPredictor(STORED_DIRECTORY / "1" / "answerer", "questions", RuntimeConfig())
    for color in COLORS:
        answer, _ = answerer.answer_question(make_frames(color, seed=77)[0], QUESTION)
        assert answer == color


def test_the_stored_plant_completes_another_training_run(sample_config):
    plant = SimulatedPlant(sample_config, sample_config.build_plan(), ["cell1"])
    assert plant.trainers["cell1"].get_installed_tag() == plant.coordinator.served_model.version.tag
    plant.coordinator.registry.request_run(deadline_s=float("inf"))
    report = plant.run_training()
    assert (report.baseline_version, report.version.number) == (1, 2)
