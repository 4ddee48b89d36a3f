"""Merging a cell's backup into a clip store."""

import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from cefhri.config.settings import Config
from cefhri.operations.backup_archive import MEMBER_ERRORS, BackupManifest, get_video_member_name
from cefhri.storage.cell import open_clip_store
from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.disclosure import DisclosureControl
from cefhri.storage.holdout import HoldoutSplit
from cefhri.storage.integrity import compute_checksum, describe_video_damage, read_verified_video
from cefhri.storage.process_lock import acquire_process_lock
from cefhri.storage.repair import RepairResult, repair_database
from cefhri.storage.retention import convert_retention_period
from cefhri.storage.retention_clock import estimate_age
from cefhri.storage.tombstones import append_tombstones, load_tombstones, parse_successors
from edge_models.errors import VideoError


@dataclass
class CellRestoreResult:
    """What a restore did with the backup's clips.

    Attributes:
        cell: The cell that was restored.
        repair: How its corrupted database was rebuilt first, or None if that was intact.
        restored_count: The clips that the cell now has, with an intact video and the backup's label.
        added_count: Those that it lacked.
        replaced_count: The clips whose missing or damaged video was replaced.
        deleted_count: The clips that stay deleted, because they were forgotten or expired after the backup.
        expired_count: The clips that were left out, because they are older than `cell.keep_labelled_days`.
        reannotated_count: The clips that keep an annotation that differs from the backup's.
        damage_by_id: By their id in the backup, the clips that have no intact video in either place, and how
            the backup's is damaged.
    """

    cell: str
    repair: RepairResult | None
    restored_count: int = 0
    added_count: int = 0
    replaced_count: int = 0
    deleted_count: int = 0
    expired_count: int = 0
    reannotated_count: int = 0
    damage_by_id: dict[int, str] = field(default_factory=dict)


def restore_cell(
    config: Config, cell: str, manifest: BackupManifest, archive: zipfile.ZipFile, *, undo_changes: bool
) -> CellRestoreResult:
    """Merge the backup's clips and records into the store of `cell`, after repairing its database.

    Deletions and annotations from after the backup are kept, unless `undo_changes` is true.
    """
    result = CellRestoreResult(cell, repair_database(config.get_cell_directory(cell)))
    clip_store = open_clip_store(config, cell)
    directory = clip_store.directory
    with acquire_process_lock(directory / "trainer", f"A trainer for {cell}"):
        append_tombstones(directory, manifest.tombstones - load_tombstones(directory))
        clip_store.trained_clips.raise_forgotten_count(manifest.forgotten_count)
        retention_period_s = convert_retention_period(config.cell.keep_labelled_days)
        merger = _ClipMerger(clip_store, archive, result, retention_period_s, undo_changes=undo_changes)
        try:
            for clip in manifest.clips:
                merger.merge_clip(clip, _estimate_clip_age(clip, manifest))
        finally:
            # Also after a failure, such as a full disk, or the restored clips would count as held out.
            HoldoutSplit(clip_store).mark_trained(merger.map_ids(manifest.trained_clip_ids))
        clip_store.trained_clips.add_spans(manifest.trained_spans)
        disclosed_ids = {label: merger.map_ids(ids) for label, ids in manifest.disclosed_ids.items()}
        disclosure = DisclosureControl(directory, clip_store.trained_clips.load_ids)
        disclosure.save_disclosed_ids(disclosed_ids | disclosure.load_disclosed_ids())
    return result


class _ClipMerger:
    """Restores clips one at a time, and counts each outcome in `result`."""

    def __init__(
        self,
        clip_store: ClipStore,
        archive: zipfile.ZipFile,
        result: CellRestoreResult,
        retention_period_s: float | None,
        *,
        undo_changes: bool,
    ) -> None:
        self._store = clip_store
        self._archive = archive
        self._result = result
        self._retention_period_s = retention_period_s
        self._undo_changes = undo_changes
        tombstones = load_tombstones(clip_store.directory)
        self._tombstones = set() if undo_changes else tombstones
        self._clips_by_key = {clip.backup_key: clip for clip in clip_store.list_clips()}
        # A row that a repair has estimated has nothing but its video in common with the backup's.
        self._estimated_clips_by_checksum: dict[str | None, list[Clip]] = {}
        self._shortened_clips_by_key: dict[str, Clip] = {}
        keys_by_checksum = parse_successors(tombstones)
        for clip in clip_store.list_estimated_clips():
            if clip.sha256 in keys_by_checksum:
                self._shortened_clips_by_key[keys_by_checksum[clip.sha256]] = clip
            self._estimated_clips_by_checksum.setdefault(clip.sha256, []).append(clip)
        self._never_annotated_ids = clip_store.list_never_annotated_ids()
        self._stored_ids_by_backup_id: dict[int, int] = {}

    def map_ids(self, backup_ids: Iterable[int]) -> set[int]:
        """Return the ids in the store of those of `backup_ids` that have been merged."""
        id_map = self._stored_ids_by_backup_id
        return {id_map[clip_id] for clip_id in backup_ids if clip_id in id_map}

    def merge_clip(self, clip: Clip, age_s: float) -> None:
        """Add the backup's `clip`, or else restore the video and the label of its stored copy."""
        clip = replace(clip, first_id=clip.original_id)
        stored_clip = (
            self._clips_by_key.get(clip.backup_key)
            or self._adopt_estimated_clip(clip)
            or self._adopt_shortened_clip(clip)
        )
        if stored_clip is None:
            self._add_clip(clip, age_s)
            return
        self._stored_ids_by_backup_id[clip.id] = stored_clip.id
        is_intact = self._restore_video(clip, stored_clip)
        has_label = self._restore_label(clip, stored_clip)
        self._result.restored_count += is_intact and has_label
        self._result.reannotated_count += is_intact and not has_label

    def _adopt_estimated_clip(self, clip: Clip) -> Clip | None:
        """Give the estimated clip with the video of `clip` its metadata, and return it, if there is one."""
        if not self._estimated_clips_by_checksum:
            return None
        mp4, _ = self._read_video(clip)
        candidates = self._estimated_clips_by_checksum.get(compute_checksum(mp4)) if mp4 else None
        if not candidates:
            return None
        # Several clips may have the same video.
        match = next((candidate for candidate in candidates if candidate.id == clip.id), candidates[0])
        candidates.remove(match)
        self._store.replace_video(replace(clip, id=match.id), mp4)
        return self._store.require_clips([match.id])[0]

    def _adopt_shortened_clip(self, clip: Clip) -> Clip | None:
        """Like `_adopt_estimated_clip`, for an estimated clip whose video was cut from that of `clip`."""
        match = self._shortened_clips_by_key.pop(clip.key, None)
        if match is None:
            return None
        # Which end was cut is not known, so the position is dropped. It is usually the context.
        duration_s = min(clip.duration_s, match.video_duration_s)
        shortened_clip = replace(
            clip,
            id=match.id,
            duration_s=duration_s,
            context_duration_s=round(match.video_duration_s - duration_s, 6),
            original_key=clip.key,
            stream_id=None,
            stream_time_s=None,
        )
        self._store.replace_video(shortened_clip, self._store.get_video_path(match.id).read_bytes())
        return self._store.require_clips([match.id])[0]

    def _add_clip(self, clip: Clip, age_s: float) -> None:
        """Add `clip`, unless it has been deleted, has expired, or has a damaged video."""
        if not self._tombstones.isdisjoint((clip.backup_key, clip.revision_key)):
            self._result.deleted_count += 1
            return
        if self._retention_period_s and age_s > self._retention_period_s:
            self._result.expired_count += 1
            return
        mp4, damage = self._read_video(clip)
        if mp4 is None:
            self._result.damage_by_id[clip.id] = damage
            return
        if compute_checksum(mp4) in self._tombstones:
            self._result.deleted_count += 1
            return
        self._stored_ids_by_backup_id[clip.id] = self._store.add_backup_clip(clip, mp4, age_s)
        self._result.added_count += 1
        self._result.restored_count += 1

    def _restore_video(self, clip: Clip, stored_clip: Clip) -> bool:
        """Replace the video of `stored_clip` if it is damaged, and return whether it is intact afterwards."""
        stored_mp4, _ = read_verified_video(stored_clip, self._store.get_video_path(stored_clip.id))
        is_same_revision = clip.revision_key == stored_clip.revision_key
        # Without a checksum, only a comparison reveals a flipped bit.
        if stored_mp4 and (stored_clip.sha256 or not is_same_revision):
            return True
        if is_same_revision and not clip.sha256:
            clip = replace(clip, sha256=stored_clip.sha256)
        mp4, damage = self._read_video(clip)
        if stored_mp4 and mp4 in (None, stored_mp4):
            return True
        # A clip whose backup is still longer has had forgotten frames cut out.
        if mp4 and stored_clip.original_key and clip.video_duration_s > stored_clip.video_duration_s:
            mp4, damage = _cut_like_stored_clip(mp4, clip, stored_clip), "cannot be decoded"
            clip = stored_clip
        if mp4 is None:
            self._result.damage_by_id[clip.id] = damage
            return False
        self._store.replace_video(replace(clip, id=stored_clip.id, first_id=stored_clip.first_id), mp4)
        self._result.replaced_count += 1
        return True

    def _restore_label(self, clip: Clip, stored_clip: Clip) -> bool:
        """Label `stored_clip` unless a person has annotated it, and return whether it has the label now."""
        if stored_clip.annotation == clip.label:
            return True
        may_change = self._undo_changes or stored_clip.id in self._never_annotated_ids
        change = {stored_clip.id: (stored_clip.annotation, clip.label)}
        return may_change and bool(self._store.compare_and_set_annotations(change))

    def _read_video(self, clip: Clip) -> tuple[bytes | None, str]:
        """Return the backup's video of `clip`, or else None and how it is damaged."""
        try:
            mp4 = self._archive.read(get_video_member_name(clip))
        except MEMBER_ERRORS as error:
            return None, f"cannot be read ({error})"
        damage = describe_video_damage(clip, mp4)
        return (None, damage) if damage else (mp4, "")


def _cut_like_stored_clip(mp4: bytes, clip: Clip, stored_clip: Clip) -> bytes | None:
    """Return the part of the video `mp4` of `clip` that `stored_clip` has kept, or None if that fails."""
    # Imported lazily, because a coordinator has no video libraries.
    from cefhri.storage.video_files import cut_video

    end_s = clip.video_duration_s - (clip.recorded_at - stored_clip.recorded_at)
    with suppress(VideoError):
        return cut_video(mp4, end_s - stored_clip.video_duration_s, end_s)
    return None


def _estimate_clip_age(clip: Clip, manifest: BackupManifest) -> float:
    """Return the present age of a backup's clip. A backup of format 1 or 2 has only its timestamp."""
    if clip.id in manifest.ages_s:
        return manifest.ages_s[clip.id] + estimate_age(manifest.created_at)
    return estimate_age(clip.recorded_at)
