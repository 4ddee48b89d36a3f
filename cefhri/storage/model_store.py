"""The model versions that a cell has on disk."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from cefhri.storage import paths
from cefhri.storage.model_checksum import MODEL_FILENAMES, load_verified_model, save_with_checksum
from edge_models.errors import CefhriError
from edge_models.model_artifact import Model
from edge_models.utils.files import atomic_write, get_file_fingerprint

MAX_STORED_VERSIONS = 3
REPAIR_LOCK_TIMEOUT_S = 2.0
_CURRENT_LINK_NAME = "current"

log = logging.getLogger(__name__)


class StoredModel(NamedTuple):
    """A model version and its tag, which is the name of its directory."""

    tag: str
    model: Model


class ModelStore:
    """A directory for each of the last `MAX_STORED_VERSIONS` versions. Several processes may share it.

    Attributes:
        base_model: Version 0, which follows from the cell's config.
        current_link: The symbolic link to the directory of the served version.
    """

    def __init__(self, cell_directory: Path, base_model: Model) -> None:
        self.base_model = base_model
        self._directory = cell_directory / paths.MODEL_DIRECTORY
        self.current_link = self._directory / _CURRENT_LINK_NAME
        self._lock = FileLock(self._directory / ".lock")
        self._verified_tag = ""
        self._verified_fingerprint: tuple[object, ...] | None = None

    def get_current_tag(self) -> str:
        """Return the tag that `current_link` points to, or an empty string. Nothing is locked or loaded."""
        return _read_link(self.current_link)

    def verify_current_tag(self) -> str:
        """Return the tag that `load_current` gives, but load the model only if its files have changed."""
        fingerprint = self._get_current_fingerprint()
        if fingerprint is None or fingerprint != self._verified_fingerprint:
            self._verified_tag = self.load_current().tag
            self._verified_fingerprint = (
                fingerprint if fingerprint == self._get_current_fingerprint() else None
            )
        return self._verified_tag

    def load_current(self) -> StoredModel:
        """Load the version to serve, and point `current_link` to it.

        That is the last installed version that loads and fits the config, or else the base model. The lock is
        taken only for a repair, which is skipped while a starved or stopped trainer holds it.
        """
        base_tag = f"v0000-{self.base_model.manifest.compute_fingerprint()[:12]}"
        if stored_model := self._load_linked_version(base_tag):
            return stored_model
        with suppress(Timeout), self._lock.acquire(timeout=REPAIR_LOCK_TIMEOUT_S):
            stored_model = self._load_newest_version(base_tag)
            if stored_model.tag == base_tag and not _is_loadable(self._directory / base_tag):
                self._save_as_current(base_tag, self.base_model)
            self._update_current_link(stored_model.tag)
            return stored_model
        return self._load_newest_version(base_tag)

    def install_version(self, tag: str, model: Model) -> None:
        """Make `model` the current version atomically, and delete the oldest versions."""
        with self._lock:
            self._save_as_current(tag, model)
            for directory in _list_version_directories(self._directory)[MAX_STORED_VERSIONS:]:
                shutil.rmtree(directory)

    def reset_to_base_model(self) -> None:
        """Delete all stored versions, and make the base model current."""
        with self._lock:
            # The current version is deleted last, so that a crash cannot leave an older one to be served.
            for directory in reversed(_list_version_directories(self._directory)):
                shutil.rmtree(directory)
        self.load_current()

    def _get_current_fingerprint(self) -> tuple[object, ...] | None:
        """Return the link's target and its files' sizes and modification times, or None if one is missing."""
        try:
            fingerprints = [get_file_fingerprint(self.current_link / name) for name in MODEL_FILENAMES]
        except OSError:
            return None
        return (self.get_current_tag(), *fingerprints) if all(fingerprints) else None

    def _load_linked_version(self, base_tag: str) -> StoredModel | None:
        """Load the version that `current_link` points to, or return None if the link must be changed."""
        tag = self.get_current_tag()
        if tag == base_tag:
            # Any other version may fit the config again, after a change of settings has been undone.
            is_only_version = list(self._directory.glob("v*")) == [self._directory / tag]
            is_valid = is_only_version and _is_loadable(self._directory / tag)
            return StoredModel(tag, self.base_model) if is_valid else None
        model = self._load_if_compatible(self._directory / tag, log_corruption=False) if tag else None
        return StoredModel(tag, model) if model else None

    def _load_newest_version(self, base_tag: str) -> StoredModel:
        """Load the last installed version that is valid and fits the config, or else the base model."""
        for directory in _list_version_directories(self._directory):
            if model := self._load_if_compatible(directory, log_corruption=True):
                return StoredModel(directory.name, model)
        return StoredModel(base_tag, self.base_model)

    def _load_if_compatible(self, directory: Path, *, log_corruption: bool) -> Model | None:
        """Load the version in `directory`. Return None if it is corrupted, incompatible or version 0."""
        try:
            model = load_verified_model(directory)
        except CefhriError as error:
            if log_corruption:
                log.warning("%s An older version is served until the plant sends it again.", error.message)
            return None
        base_manifest = self.base_model.manifest
        if (
            not model.manifest.version
            or model.manifest.compatibility_hash != base_manifest.compatibility_hash
        ):
            return None
        # The backbone may have moved since the version was installed, and the config has its current source.
        return Model(model.manifest.model_copy(update={"backbone": base_manifest.backbone}), model.tensors)

    def _save_as_current(self, tag: str, model: Model) -> None:
        """Write `model` to the directory `tag`, replacing its contents, and point `current_link` to it."""
        _remove_path(self._directory / tag)
        save_with_checksum(model, self._directory / tag)
        self._update_current_link(tag)

    def _update_current_link(self, tag: str) -> None:
        """Point `current_link` to the directory `tag` atomically."""
        if self.get_current_tag() == tag:
            return
        # A copy that follows links turns the link into a directory, which a rename cannot replace.
        if not self.current_link.is_symlink():
            _remove_path(self.current_link)
        with atomic_write(self.current_link) as temporary_path:
            temporary_path.symlink_to(tag)


def find_served_tag(cell_directory: Path) -> str:
    """Return the tag of the newest version whose files load, or an empty string. It needs no base model."""
    directories = _list_version_directories(cell_directory / paths.MODEL_DIRECTORY)
    return next((directory.name for directory in directories if _is_loadable(directory)), "")


def _read_link(link: Path) -> str:
    """Return the name of the sibling that `link` points to, or an empty string if it is no such link."""
    try:
        target = link.readlink()
    except OSError:
        return ""
    return target.name if target == Path(target.name) and target.name != link.name else ""


def _list_version_directories(directory: Path) -> list[Path]:
    """Return the versions' directories: the current one first, then the most recently written."""
    current_tag = _read_link(directory / _CURRENT_LINK_NAME)
    return sorted(
        filter(Path.is_dir, directory.glob("v*")),
        key=lambda path: (path.name != current_tag, -path.stat().st_mtime_ns),
    )


def _is_loadable(directory: Path) -> bool:
    """Return whether `directory` holds a valid model."""
    try:
        load_verified_model(directory)
    except CefhriError:
        return False
    return True


def _remove_path(path: Path) -> None:
    """Delete the file, link or directory tree at `path`, if there is one."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
