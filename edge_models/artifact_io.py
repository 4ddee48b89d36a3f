"""Saving and loading a model directory: one JSON file of versioned metadata and one safetensors file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import safetensors.numpy
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from edge_models.errors import ModelError
from edge_models.schema import Tensors
from edge_models.utils.files import atomic_write

WEIGHTS_FILENAME = "weights.safetensors"

MetadataT = TypeVar("MetadataT", bound=BaseModel)


class CorruptedModelError(ModelError):
    """The files of a model directory are unreadable or inconsistent."""


@contextmanager
def report_corruption(directory: Path) -> Iterator[None]:
    """Raise `CorruptedModelError` if the block fails to read or to use the contents of `directory`."""
    try:
        yield
    except CorruptedModelError:
        raise
    except (OSError, KeyError, TypeError, ValueError, SafetensorError, ModelError) as error:
        cause = error.message if isinstance(error, ModelError) else error
        raise CorruptedModelError(
            f"The model in {directory} is damaged ({cause}).", hint="Copy it again."
        ) from error


@dataclass(frozen=True)
class ArtifactFormat(Generic[MetadataT]):
    """The on-disk format of one kind of model.

    Every load method raises `CorruptedModelError` for a missing or invalid file, and `ModelError` for
    metadata of a newer format.

    Attributes:
        metadata_type: The pydantic model of the JSON file. It has a `format_version` field.
        metadata_filename: The name of the JSON file.
        format_version: The newest format that this release reads.
        json_indent: The indentation of the JSON file, in spaces.
    """

    metadata_type: type[MetadataT]
    metadata_filename: str
    format_version: int
    json_indent: int = 2

    def save(self, directory: Path, metadata: MetadataT, tensors: Tensors) -> None:
        """Write `metadata` and `tensors` atomically to `directory`, which must not exist yet."""
        with atomic_write(directory) as temporary_directory:
            temporary_directory.mkdir()
            (temporary_directory / WEIGHTS_FILENAME).write_bytes(safetensors.numpy.save(tensors))
            metadata_json = metadata.model_dump_json(indent=self.json_indent)
            (temporary_directory / self.metadata_filename).write_text(metadata_json, encoding="utf-8")

    def load(self, directory: Path) -> tuple[MetadataT, Tensors]:
        """Read the metadata and the tensors of one model, even if `directory` is a link that moves."""
        resolved_directory = directory.resolve()
        metadata = self._read_metadata(resolved_directory / self.metadata_filename, directory)
        with report_corruption(directory):
            return metadata, safetensors.numpy.load_file(resolved_directory / WEIGHTS_FILENAME)

    def load_metadata(self, directory: Path) -> MetadataT:
        """Read only the metadata in `directory`."""
        return self._read_metadata(directory / self.metadata_filename, directory)

    def load_tensors(self, directory: Path) -> Tensors:
        """Read only the tensors in `directory`."""
        with report_corruption(directory):
            return safetensors.numpy.load_file(directory / WEIGHTS_FILENAME)

    def _read_metadata(self, path: Path, directory: Path) -> MetadataT:
        """Parse the JSON file at `path`. Error messages name `directory`."""
        with report_corruption(directory):
            fields = dict(json.loads(path.read_bytes()))
            is_newer = fields.get("format_version", 0) > self.format_version
        # Checked before validation, which would reject the unknown fields of a newer format as corruption.
        if is_newer:
            raise ModelError(
                f"{directory} has model format {fields['format_version']}, and this cefhri reads up to "
                f"{self.format_version}.",
                hint="Upgrade cefhri.",
            )
        with report_corruption(directory):
            try:
                return self.metadata_type.model_validate(fields)
            except ValidationError as error:
                raise ValueError(f"{self.metadata_filename} is not valid") from error
