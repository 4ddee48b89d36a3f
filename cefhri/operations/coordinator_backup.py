"""Backing up and restoring the coordinator's databases."""

import shutil
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from cefhri.config.settings import Config
from cefhri.federation.coordinator_service import open_authority, open_registry
from cefhri.operations.backup_archive import OWNER_ONLY_MODE, BackupManifest, create_archive, write_manifest
from cefhri.storage.process_lock import acquire_process_lock
from cefhri.storage.quarantine import choose_quarantine_path, replace_database
from edge_models.errors import StorageError
from fl_coordinator.errors import CredentialsError, ProtocolError
from fl_coordinator.pki.authority import CertificateAuthority
from fl_coordinator.storage.database import CorruptedDatabaseError
from fl_coordinator.storage.members import MemberStore
from fl_coordinator.storage.registry import ModelRegistry


class CoordinatorRestoreResult(NamedTuple):
    """The databases that a restore replaced, and where it keeps the damaged files."""

    has_restored_authority: bool
    has_restored_registry: bool
    quarantine_paths: list[Path]


def back_up_coordinator(config: Config, path: Path) -> None:
    """Write the coordinator's databases, with the plant's private key, to `path`. It may be running.

    Raises:
        StorageError, CorruptedDatabaseError: A database is corrupted. No file is written.
    """
    # Opening the authority parses its key.
    if config.authority_path.exists():
        _require_intact(config, config.authority_path)
    with (
        create_archive(path) as archive,
        closing(open_authority(config)) as authority,
        closing(open_registry(config)) as registry,
        tempfile.TemporaryDirectory(dir=config.coordinator_directory) as temporary_directory,
    ):
        write_manifest(archive, BackupManifest(plant=config.plant))
        for database in (authority, registry):
            snapshot_path = Path(temporary_directory, database.path.name)
            database.copy_to(snapshot_path)
            _require_intact(config, snapshot_path)
            archive.write(snapshot_path, snapshot_path.name)


def restore_coordinator(config: Config, archive: zipfile.ZipFile) -> CoordinatorRestoreResult:
    """Replace each of the coordinator's databases that is missing or corrupted with the one in `archive`.

    An intact database is newer than the backup's, and is kept. So a damaged registry undoes no revocation.

    Raises:
        StorageError: Both are intact, the intact authority is another, or the coordinator is running.
    """
    if corrupted_member := archive.testzip():
        raise zipfile.BadZipFile(f"{corrupted_member} is damaged")
    directory = config.coordinator_directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        source_paths = {
            path: Path(archive.extract(path.name, temporary_directory))
            for path in (config.authority_path, config.registry_path)
        }
        damaged_paths = [path for path in source_paths if describe_damage(config, path)]
        for path in damaged_paths:
            if damage := describe_damage(config, source_paths[path]):
                raise zipfile.BadZipFile(f"{path.name} is damaged: {damage}")
        has_authority = config.authority_path not in damaged_paths
        if not damaged_paths or (has_authority and not _is_same_authority(config, source_paths)):
            raise StorageError(
                f"{directory} already holds a plant.",
                hint="Stop its coordinator, and move that directory away.",
            )
        directory.mkdir(mode=0o700, exist_ok=True)
        quarantine_paths = []
        with acquire_process_lock(config.registry_path, f"A coordinator for {config.plant}"):
            for path in damaged_paths:
                quarantine_path = choose_quarantine_path(path)
                with replace_database(path, quarantine_path) as new_path:
                    shutil.move(source_paths[path], new_path)
                    new_path.chmod(OWNER_ONLY_MODE)
                quarantine_paths += [quarantine_path] if quarantine_path else []
    return CoordinatorRestoreResult(
        not has_authority, config.registry_path in damaged_paths, quarantine_paths
    )


def _require_intact(config: Config, path: Path) -> None:
    """Raise StorageError if the database at `path` is damaged."""
    if damage := describe_damage(config, path):
        raise StorageError(
            f"No backup was written, because {path.name} is damaged: {damage}.",
            hint="Stop the coordinator, and restore an earlier backup with `cefhri restore`.",
        )


def describe_damage(config: Config, path: Path) -> str | None:
    """Return how the authority or registry at `path`, which has its usual name, is damaged, or None."""
    # Opening a missing database could create it.
    if not path.exists():
        return "the file is missing"
    try:
        if path.name == config.registry_path.name:
            _verify_registry(path)
        else:
            with closing(MemberStore(path)) as member_store:
                member_store.verify_integrity()
            CertificateAuthority(path, config.plant).close()
    except (CorruptedDatabaseError, CredentialsError, ProtocolError) as error:
        return error.message.rstrip(".")
    except (ValueError, TypeError):
        return "a record cannot be parsed"
    return None


def _verify_registry(path: Path) -> None:
    """Raise CorruptedDatabaseError unless the registry's pages, reports and versions' checksums are valid."""
    with closing(ModelRegistry(path)) as registry:
        registry.verify_integrity()
        for report in registry.iter_reports():
            if report.version:
                registry.get_version(report.version.number)


def _is_same_authority(config: Config, source_paths: dict[Path, Path]) -> bool:
    """Return whether the coordinator's authority has the root certificate of the backup's."""
    with (
        closing(open_authority(config)) as authority,
        closing(CertificateAuthority(source_paths[config.authority_path], config.plant)) as backup_authority,
    ):
        return authority.certificate == backup_authority.certificate
