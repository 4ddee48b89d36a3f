"""The models with a cell's personalized heads: one for each of the plant's recent versions."""

import secrets
import shutil
from pathlib import Path

from cefhri.storage import paths
from cefhri.storage.model_checksum import load_verified_model, save_with_checksum
from edge_models.model_artifact import Model
from edge_models.utils.files import atomic_write

# A rollback to one of this many versions restores its head exactly. An older version's head is solved again.
MAX_PERSONALIZED_MODELS = 30
SALT_BYTES = 16


class PersonalizedModelStore:
    """A directory for each version tag, and the cell's secret salt."""

    def __init__(self, cell_directory: Path) -> None:
        self._directory = cell_directory / paths.PERSONALIZED_MODEL_DIRECTORY

    def load_or_create_salt(self) -> bytes:
        """Return the random key that the cell hashes its labels with, generating it if it is lost or new."""
        salt_path = self._directory / "salt"
        if not salt_path.exists() or salt_path.stat().st_size != SALT_BYTES:
            with atomic_write(salt_path) as temporary_path:
                temporary_path.write_bytes(secrets.token_bytes(SALT_BYTES))
        return salt_path.read_bytes()

    def has_model(self, tag: str) -> bool:
        """Return whether a model is stored under `tag`, without validating it."""
        return (self._directory / tag).exists()

    def load_model(self, tag: str) -> Model:
        """Load the model stored under `tag`, or raise ModelError if it is missing or corrupted."""
        return load_verified_model(self._directory / tag)

    def save_model(self, tag: str, model: Model) -> None:
        """Store `model` under `tag`, and delete all but the newest `MAX_PERSONALIZED_MODELS` models."""
        shutil.rmtree(self._directory / tag, ignore_errors=True)
        save_with_checksum(model, self._directory / tag)
        newest_first = sorted(self._directory.glob("v*"), key=lambda path: -path.stat().st_mtime_ns)
        for directory in newest_first[MAX_PERSONALIZED_MODELS:]:
            shutil.rmtree(directory)
