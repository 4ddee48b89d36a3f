"""A released model's hashes and files, which must stay the same or cells refuse their stored versions."""

from pathlib import Path

from edge_models.artifact_io import WEIGHTS_FILENAME
from edge_models.model_artifact import MANIFEST_FILENAME, Model
from edge_models.schema import Architecture

RELEASED_MODEL = Path(__file__).parents[1] / "stored/1/plant/cells/cell1/models/current"


def test_compatibility_hash_is_as_released():
    manifest = Model.load(RELEASED_MODEL).manifest
    assert manifest.architecture == Architecture()
    assert manifest.architecture.compute_fingerprint() == "f7292d1acff15224"
    assert manifest.preprocessing.compute_fingerprint() == "fa48012175b68b39"
    assert manifest.compatibility_hash == "8367861a8dcf0953"


def test_saved_files_are_byte_identical_to_the_released_ones(tmp_path):
    Model.load(RELEASED_MODEL).save(tmp_path / "model")
    for filename in (MANIFEST_FILENAME, WEIGHTS_FILENAME):
        assert (tmp_path / "model" / filename).read_bytes() == (RELEASED_MODEL / filename).read_bytes()
