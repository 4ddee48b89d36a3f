"""The format of a backup: a zip archive with a manifest."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cefhri.storage.clip import Clip
from edge_models.errors import InvalidArgumentError, StorageError
from edge_models.utils.files import atomic_write

# Version 2 added `Clip.framing`. A reader of version 1 would restore crops as whole frames.
# Version 3 added checksums, stream positions, ages and tombstones.
FORMAT_VERSION = 3
MANIFEST_FILENAME = "backup.json"
OWNER_ONLY_MODE = 0o600
# KeyError is a missing member. RuntimeError is a corrupted encryption flag or compression method.
MEMBER_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, UnicodeDecodeError)


class BackupManifest(BaseModel):
    """The contents of `backup.json`.

    Attributes:
        format_version: Of the backup format.
        plant: The plant's name.
        cell: The cell's name, or None in a coordinator's backup.
        created_at: The Unix time of a cell's backup.
        clips: The labelled clips in the archive.
        ages_s: Each clip's age at `created_at` by the retention clock, by id.
        trained_clip_ids: The clips that must never be test clips.
        trained_spans: The time spans that test clips must stay away from.
        disclosed_ids: The clips in each label's last transmitted sum.
        tombstones: The keys of the clips that the cell had deleted.
        forgotten_count: How many trained clips the cell had forgotten.
    """

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    format_version: int = FORMAT_VERSION
    plant: str
    cell: str | None = None
    created_at: float = 0
    clips: list[Clip] = []
    ages_s: dict[int, float] = {}
    trained_clip_ids: set[int] = Field(default_factory=set, alias="learnt")
    trained_spans: list[tuple[float, float]] = []
    disclosed_ids: dict[str, set[int]] = Field(default_factory=dict, alias="summed")
    tombstones: set[str] = set()
    forgotten_count: int = Field(0, ge=0, lt=1 << 30)


def get_video_member_name(clip: Clip) -> str:
    """Return the name of the clip's video in an archive."""
    return f"clips/{clip.id}.mp4"


def write_manifest(archive: zipfile.ZipFile, manifest: BackupManifest) -> None:
    """Add `manifest` to `archive` as JSON."""
    archive.writestr(zipfile.ZipInfo(MANIFEST_FILENAME), manifest.model_dump_json(by_alias=True))


@contextmanager
def create_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Yield a new archive, readable only by its owner, which appears at `path` once it is complete.

    Raises:
        InvalidArgumentError: `path` exists.
    """
    if path.exists():
        raise InvalidArgumentError(f"{path} exists already.", hint="Give the backup a new name.")
    with atomic_write(path.absolute()) as temporary_path:
        temporary_path.touch(OWNER_ONLY_MODE)
        # The zip format has no dates before 1980, and a cell without a clock battery starts in 1970.
        with zipfile.ZipFile(temporary_path, "w", strict_timestamps=False) as archive:
            yield archive


@contextmanager
def open_archive(path: Path, plant: str) -> Iterator[tuple[zipfile.ZipFile, BackupManifest]]:
    """Yield the archive at `path` and its manifest.

    Raises:
        InvalidArgumentError: The backup is not of `plant`.
        StorageError: The backup is too new, or the block reads a part of it that is corrupted.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = BackupManifest.model_validate_json(archive.read(MANIFEST_FILENAME))
            _validate_manifest(manifest, path, plant)
            yield archive, manifest
    except (*MEMBER_ERRORS, ValidationError) as error:
        cause = f"{MANIFEST_FILENAME} is not valid" if isinstance(error, ValidationError) else error
        raise StorageError(
            f"{path} is not a whole backup from `cefhri backup` ({cause}).", hint="Use another."
        ) from error


def _validate_manifest(manifest: BackupManifest, path: Path, plant: str) -> None:
    """Check the format version and the plant of the backup at `path`."""
    if manifest.format_version > FORMAT_VERSION:
        raise StorageError(
            f"{path} has backup format {manifest.format_version}, "
            f"and this cefhri reads up to {FORMAT_VERSION}.",
            hint="Upgrade cefhri.",
        )
    if manifest.plant != plant:
        raise InvalidArgumentError(
            f"{path} is of the plant {manifest.plant!r}, not {plant}.", hint="Check --config."
        )
