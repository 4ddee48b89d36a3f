"""Backups, as zip archives, of the coordinator or of a cell's labelled clips."""

import time
import zipfile
from pathlib import Path
from typing import NamedTuple

from cefhri.config.settings import Config
from cefhri.federation.coordinator_service import has_coordinator_files
from cefhri.operations.backup_archive import (
    BackupManifest,
    create_archive,
    get_video_member_name,
    open_archive,
    write_manifest,
)
from cefhri.operations.cell_restore import CellRestoreResult, restore_cell
from cefhri.operations.coordinator_backup import CoordinatorRestoreResult, restore_coordinator
from cefhri.storage.cell import list_local_cells, open_clip_store, resolve_cell_name
from cefhri.storage.disclosure import DisclosureControl
from cefhri.storage.holdout import HoldoutSplit
from cefhri.storage.tombstones import load_tombstones
from cefhri.storage.verification import iter_verified_videos
from edge_models.errors import InvalidArgumentError
from fl_coordinator.protocol.limits import MIN_CLIP_COUNT


class CellBackupResult(NamedTuple):
    """The number of clips in a cell's backup, and how the video of each omitted clip is damaged."""

    cell: str
    clip_count: int
    damage_by_id: dict[int, str]


def select_backup_cell(config: Config, requested_name: str | None) -> str | None:
    """Return the cell to back up, or None for the coordinator.

    The coordinator is the default, unless this machine has cells and no coordinator.
    """
    if requested_name is None and (has_coordinator_files(config) or not list_local_cells(config)):
        return None
    return resolve_cell_name(config, requested_name)


def back_up_cell(config: Config, cell: str, path: Path) -> CellBackupResult:
    """Write the intact labelled clips of `cell`, but not its private key, to `path`. It may be running.

    Raises:
        CorruptedDatabaseError: The cell's database is corrupted. No file is written.
    """
    clip_store = open_clip_store(config, cell)
    clip_store.check_database()
    saved_clips = []
    damage_by_id: dict[int, str] = {}
    with create_archive(path) as archive:
        labelled_clips = clip_store.list_clips(labelled=True)
        ages_s = clip_store.get_clip_ages()
        for clip, mp4 in iter_verified_videos(clip_store, labelled_clips, damage_by_id):
            archive.writestr(zipfile.ZipInfo(get_video_member_name(clip)), mp4)
            saved_clips.append(clip)
        # Training runs after the backup will use every clip that is not held out, so all count as trained on.
        holdout = HoldoutSplit(clip_store)
        holdout_fraction = config.build_plan().recipe.training.holdout_fraction
        training_clips = holdout.select_training_clips(saved_clips, holdout_fraction, MIN_CLIP_COUNT)
        manifest = BackupManifest(
            plant=config.plant,
            cell=cell,
            created_at=time.time(),
            clips=saved_clips,
            ages_s={clip.id: ages_s[clip.id] for clip in saved_clips if clip.id in ages_s},
            trained_clip_ids=holdout.get_trained_clip_ids() | {clip.id for clip in training_clips},
            trained_spans=clip_store.trained_clips.load_spans(),
            disclosed_ids=DisclosureControl(
                clip_store.directory, holdout.get_trained_clip_ids
            ).load_disclosed_ids(),
            tombstones=load_tombstones(clip_store.directory),
            forgotten_count=clip_store.count_forgotten_trained_clips(),
        )
        write_manifest(archive, manifest)
    return CellBackupResult(cell, len(saved_clips), damage_by_id)


def restore_backup(
    config: Config, path: Path, cell: str | None = None, *, undo_changes: bool = False
) -> CellRestoreResult | CoordinatorRestoreResult:
    """Restore what is missing or damaged from the backup at `path`.

    Args:
        config: The plant's config.
        path: The backup.
        cell: The cell to restore the clips to. The default is the one that they came from.
        undo_changes: Whether to also undo the cell's deletions and annotations since the backup.

    Raises:
        InvalidArgumentError: The backup is of another plant, or is a coordinator's and has a cell's argument.
        StorageError: The backup is corrupted or too new, or the destination is occupied, in use or full.
    """
    with open_archive(path, config.plant) as (archive, manifest):
        if manifest.cell:
            return restore_cell(config, cell or manifest.cell, manifest, archive, undo_changes=undo_changes)
        if cell or undo_changes:
            option = "--cell" if cell else "--undo-changes"
            raise InvalidArgumentError(f"{path} is a coordinator's backup.", hint=f"Leave out {option}.")
        return restore_coordinator(config, archive)
