"""Saving and loading a cell's model directories with a checksum, since a flipped bit still loads."""

import hashlib
from pathlib import Path

from edge_models.artifact_io import WEIGHTS_FILENAME, report_corruption
from edge_models.model_artifact import MANIFEST_FILENAME, Model
from edge_models.utils.files import atomic_write

MODEL_FILENAMES = (MANIFEST_FILENAME, WEIGHTS_FILENAME)
_CHECKSUM_FILENAME = "checksum"


def save_with_checksum(model: Model, directory: Path) -> None:
    """Write `model` and the checksum of its files to `directory`, which must not exist yet."""
    model.save(directory)
    with atomic_write(directory / _CHECKSUM_FILENAME) as temporary_path:
        temporary_path.write_bytes(_compute_checksum(directory))


def load_verified_model(directory: Path) -> Model:
    """Load the model in `directory`, and verify its checksum if it has one.

    Raises:
        ModelError: The model is missing, corrupted or of a newer format.
    """
    model = Model.load(directory)
    checksum_path = directory / _CHECKSUM_FILENAME
    with report_corruption(directory):
        if checksum_path.exists() and checksum_path.read_bytes() != _compute_checksum(directory):
            raise ValueError("its files do not match their checksum")
    return model


def _compute_checksum(directory: Path) -> bytes:
    """Return the hexadecimal SHA-256 of the concatenated files of the model in `directory`."""
    digest = hashlib.sha256()
    for filename in MODEL_FILENAMES:
        digest.update((directory / filename).read_bytes())
    return digest.hexdigest().encode()
