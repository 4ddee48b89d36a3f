"""A cell's clips on disk, under a size limit. The recognizer, the trainer and `cefhri clips` share them."""

import errno
import io
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cefhri.storage import paths
from cefhri.storage._clip_rows import (
    IN_IDS,
    delete_clip_features,
    delete_clip_rows,
    delete_derived_files,
    insert_clip_row,
    update_clip_metadata,
)
from cefhri.storage._database import Transaction
from cefhri.storage.clip import Clip, StreamPosition
from cefhri.storage.clip_index import ClipIndex
from cefhri.storage.database_process import isolatable
from cefhri.storage.embeddings import ClipEmbedding, insert_embedding
from cefhri.storage.eviction import SELECT_DISK_USAGE, ClipEvictor, DiskUsage
from cefhri.storage.integrity import compute_checksum, describe_file_damage
from cefhri.storage.retention_clock import advance_clock, estimate_age
from cefhri.storage.trained_clips import count_as_forgotten, inherit_record
from edge_models.errors import StorageError
from edge_models.schema import Array, Framing
from edge_models.utils.files import atomic_write, load_array


class StoreFullError(StorageError):
    """Labelled clips, which are never evicted, leave no room for another clip."""


class ClipStore(ClipIndex):
    """A `ClipIndex` together with the clips' video files and cached features.

    Attributes:
        capacity_bytes: The limit on the total size of those files. See `cefhri.storage.eviction`.
    """

    def __init__(self, directory: Path, capacity_mb: float, *, is_lazy: bool = False) -> None:
        super().__init__(directory, is_lazy=is_lazy)
        self.capacity_bytes = int(capacity_mb * 1e6)

    def get_video_path(self, clip_id: int) -> Path:
        """Return the path of a clip's MP4 file."""
        return paths.get_video_path(self.directory, clip_id)

    def get_disk_usage(self) -> DiskUsage:
        """Return the sizes of the stored videos and cached features."""
        return DiskUsage(*self._database.fetch_rows(SELECT_DISK_USAGE)[0])

    def add_clip(
        self,
        mp4: bytes,
        duration_s: float,
        context_duration_s: float = 0.0,
        label: str | None = None,
        predicted_label: str | None = None,
        import_digest: str | None = None,
        recorded_at: float | None = None,
        *,
        embedding: ClipEmbedding | None = None,
        is_routine: bool = False,
        parent_clip_id: int | None = None,
        framing: Framing = "frame",
        stream_position: StreamPosition | None = None,
        age_s: float | None = None,
    ) -> int:
        """Store a clip, evicting others if necessary, and return its id.

        Args:
            mp4: The encoded video, context frames included.
            duration_s: The duration without the context frames.
            context_duration_s: The duration of the context frames.
            label: The action id that a person assigned.
            predicted_label: The label that the cell predicted while it recorded the clip.
            import_digest: The hash of an imported video. If a stored clip has it, only its label is updated.
            recorded_at: The Unix time of the clip's end. The default is now.
            embedding: Stored in the same transaction.
            is_routine: Whether to evict this clip before the others.
            parent_clip_id: The clip that this one was trimmed from, whose age and trained state it inherits.
            framing: Whether `mp4` has one person's crops or whole frames.
            stream_position: The clip's end among its camera's frames.
            age_s: The clip's age for its expiry. The default follows from `recorded_at`.

        Raises:
            StoreFullError: The labelled clips leave no room, within the capacity or on the disk.
        """
        if age_s is None:
            age_s = 0.0 if recorded_at is None else estimate_age(recorded_at)
        clip = Clip(
            id=0,
            recorded_at=time.time() if recorded_at is None else recorded_at,
            duration_s=duration_s,
            context_duration_s=context_duration_s,
            label=label,
            predicted_label=predicted_label,
            size_bytes=len(mp4),
            import_digest=import_digest,
            framing=framing,
            imported_label=label if import_digest else None,
            sha256=compute_checksum(mp4),
            stream_id=stream_position.stream_id if stream_position else None,
            stream_time_s=stream_position.time_s if stream_position else None,
        )
        with self._database.begin_transaction() as transaction:
            connection = transaction.connection
            existing_id = _relabel_imported_clip(connection, import_digest, label)
            if existing_id is None:
                clip_id = self._insert_clip(
                    transaction, clip, mp4, age_s, routine=is_routine, cut_from=parent_clip_id
                )
                if embedding:
                    insert_embedding(connection, clip_id, embedding)
                if parent_clip_id:
                    _inherit_age(connection, clip_id, parent_clip_id)
                    inherit_record(connection, clip_id, parent_clip_id)
                return clip_id
        if self.find_damaged_clips(self.get_clips([existing_id])):
            (existing,) = self.require_clips([existing_id])
            self.replace_video(
                replace(clip, id=existing_id, recorded_at=existing.recorded_at, first_id=existing.first_id),
                mp4,
            )
        return existing_id

    def add_backup_clip(self, clip: Clip, mp4: bytes, age_s: float) -> int:
        """Store `clip` of a backup, with its video `mp4`, under a new id. Return that id.

        Raises:
            StoreFullError: The labelled clips leave no room.
        """
        with self._database.begin_transaction() as transaction:
            new_clip = replace(clip, id=0, sha256=compute_checksum(mp4))
            return self._insert_clip(transaction, new_clip, mp4, age_s, routine=False)

    def replace_video(self, clip: Clip, mp4: bytes | None, *, tombstones: Sequence[str] = ()) -> None:
        """Give the stored clip `clip.id` the video `mp4` and the metadata of `clip`, but keep its annotation.

        Everything that was computed from the old video is deleted. This works on a full disk, if `mp4` fits
        into the old file's space.

        Args:
            clip: The new metadata. Its size and checksum are ignored.
            mp4: The new video, or None to leave the clip without a file until a restore.
            tombstones: The entries to append if the old video is replaced because it has forgotten frames.
        """
        checksum = None if mp4 is None else compute_checksum(mp4)
        new_clip = replace(clip, size_bytes=len(mp4 or b""), sha256=checksum)

        def replace_in_transaction(transaction: Transaction) -> None:
            if not transaction.connection.execute("SELECT 1 FROM clips WHERE id = ?", [clip.id]).fetchone():
                return
            update_clip_metadata(transaction.connection, new_clip)
            delete_clip_features(transaction, [clip.id])
            delete_derived_files(transaction, [clip.id])
            if tombstones:
                transaction.tombstones.extend(tombstones)
                count_as_forgotten(transaction.connection, [clip.id])
            if mp4 is None:
                transaction.paths_to_delete.append(self.get_video_path(clip.id))
            else:
                self._write_video(transaction.connection, clip.id, mp4)

        self._database.run_deletion(replace_in_transaction)

    def find_damaged_clips(self, clips: Sequence[Clip]) -> dict[int, str]:
        """Return, by id, how the video of each of `clips` is missing or damaged, such as "is gone".

        This costs one `stat` for each clip. It finds bit rot only after `record_verification` has.
        """
        query = f"SELECT id, verified_mtime_ns FROM clips WHERE id {IN_IDS}"
        mtimes_ns = dict(self._database.fetch_rows(query, [json.dumps([clip.id for clip in clips])]))
        return {
            clip.id: damage
            for clip in clips
            if (damage := describe_file_damage(clip, self.get_video_path(clip.id), mtimes_ns.get(clip.id)))
        }

    def select_intact_clips(self, clips: Sequence[Clip]) -> list[Clip]:
        """Return `clips` without those that `find_damaged_clips` finds."""
        damaged_ids = self.find_damaged_clips(clips)
        return [clip for clip in clips if clip.id not in damaged_ids]

    def record_verification(self, intact_clips: Sequence[Clip], damaged_clips: Sequence[Clip]) -> None:
        """Record the result of reading whole video files, for `find_damaged_clips`.

        Args:
            intact_clips: Clips with their `sha256`, which is stored if the row has none.
            damaged_clips: Clips whose files are damaged.
        """
        add_checksum = "UPDATE clips SET sha256 = ? WHERE id = ? AND bytes = ? AND sha256 IS NULL"
        mark_damaged = "UPDATE clips SET verified_mtime_ns = 0 WHERE id = ? AND bytes = ?"
        with self._database.begin_transaction() as transaction:
            for clip in intact_clips:
                parameters = (clip.sha256, clip.id, clip.size_bytes)
                if transaction.connection.execute(add_checksum, parameters).rowcount:
                    self._record_mtime(transaction.connection, clip.id)
            transaction.connection.executemany(
                mark_damaged, [(clip.id, clip.size_bytes) for clip in damaged_clips]
            )

    def remove_clips(self, clip_ids: Iterable[int], *, is_forgotten: bool = True) -> None:
        """Delete clips and all data derived from them, except model versions. Unknown ids are ignored.

        With `is_forgotten`, they count towards `count_forgotten_trained_clips`.
        """
        stored_ids = {clip.id for clip in self.get_clips(clip_ids)}

        def remove_in_transaction(transaction: Transaction) -> None:
            _purge_clips(transaction, stored_ids)
            if is_forgotten:
                count_as_forgotten(transaction.connection, stored_ids)

        self._database.run_deletion(remove_in_transaction)

    def remove_expired_clips(
        self, *, unlabelled_period_s: float | None, labelled_period_s: float | None, grace_period_s: float
    ) -> list[int]:
        """Remove the clips that are older than their retention period, in one transaction. Return their ids.

        Args:
            unlabelled_period_s: The period of clips without a person's label. None is unlimited.
            labelled_period_s: The same for labelled clips.
            grace_period_s: How long a clip is kept in any case after its label was removed.
        """
        start_grace = """UPDATE clips SET grace_start_s = ?
            WHERE unlabelled_at IS NOT NULL AND grace_start_s IS NULL"""
        select_expired = """SELECT id FROM clips
            WHERE :now - stored_at_s > CASE WHEN label IS NULL THEN :unlabelled ELSE :labelled END
            AND (grace_start_s IS NULL OR :now - grace_start_s > :grace)"""
        periods = {"unlabelled": unlabelled_period_s, "labelled": labelled_period_s, "grace": grace_period_s}

        def remove_in_transaction(transaction: Transaction) -> list[int]:
            now_s = advance_clock(transaction.connection)
            transaction.connection.execute(start_grace, [now_s])
            rows = transaction.connection.execute(select_expired, periods | {"now": now_s})
            clip_ids = [clip_id for (clip_id,) in rows]
            _purge_clips(transaction, set(clip_ids))
            return clip_ids

        return self._database.run_deletion(remove_in_transaction)

    def mark_streams_forgotten(self, positions: Iterable[StreamPosition]) -> None:
        """Record `positions` for `get_forgotten_end_s`, and drop the records of streams without clips."""
        drop_streams = """DELETE FROM forgotten_streams
            WHERE stream_id NOT IN (SELECT stream_id FROM clips WHERE stream_id IS NOT NULL)"""
        upsert = """INSERT INTO forgotten_streams VALUES (?, ?)
            ON CONFLICT (stream_id) DO UPDATE SET end_s = max(end_s, excluded.end_s)"""
        rows = list(positions)

        def mark_in_transaction(transaction: Transaction) -> None:
            transaction.connection.execute(drop_streams)
            transaction.connection.executemany(upsert, rows)

        self._database.run_deletion(mark_in_transaction)

    def remove_orphaned_files(self) -> None:
        """Delete the files of removed clips, which a crash between commit and deletion leaves behind."""
        # An id above `last_id` may be that of a clip whose transaction has not been committed.
        ((last_id,),) = self._database.fetch_rows("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")
        stored_ids = {clip_id for (clip_id,) in self._database.fetch_rows("SELECT id FROM clips")}
        for path in paths.list_video_files(self.directory) + paths.list_feature_cache_files(self.directory):
            if path.stem.isdecimal() and int(path.stem) <= last_id and int(path.stem) not in stored_ids:
                path.unlink(missing_ok=True)

    def load_features(self, clip_id: int, key: str) -> Array | None:
        """Return the clip's features cached under `key`, or None if they are missing or corrupted."""
        if not self._has_cache_row(clip_id, key):
            return None
        return load_array(paths.get_feature_cache_path(self.directory, clip_id))

    def save_features(self, clip_id: int, key: str, features: Array) -> None:
        """Replace the clip's cached features. Nothing is cached if they would exceed the cache quota.

        In a full store, this evicts unlabelled clips or other cached features.
        """
        buffer = io.BytesIO()
        np.save(buffer, features, allow_pickle=False)
        if not self._reserve_cache_space(clip_id, key, buffer.tell()):
            return
        # Written without the lock. Until then, the row without its file is a cache miss.
        cache_path = paths.get_feature_cache_path(self.directory, clip_id)
        with atomic_write(cache_path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
        if not self._has_cache_row(clip_id, key):
            cache_path.unlink(missing_ok=True)

    def _has_cache_row(self, clip_id: int, key: str) -> bool:
        """Return whether the database lists features of clip `clip_id` under `key`."""
        query = "SELECT 1 FROM caches WHERE clip = ? AND key = ?"
        return bool(self._database.fetch_rows(query, (clip_id, key)))

    @isolatable
    def _reserve_cache_space(self, clip_id: int, key: str, size_bytes: int) -> bool:
        """Delete the clip's cached features, and return whether a row for `size_bytes` more was inserted."""
        paths.get_feature_cache_path(self.directory, clip_id).unlink(missing_ok=True)
        with self._database.begin_transaction() as transaction:
            transaction.connection.execute("DELETE FROM caches WHERE clip = ?", (clip_id,))
            evictor = ClipEvictor(transaction, self.capacity_bytes)
            if evictor.usage.cache_bytes + size_bytes > evictor.cache_quota_bytes:
                return False
            evictor.evict_until_free(size_bytes)
            # This inserts no row if the clip has been removed or evicted.
            query = "INSERT INTO caches SELECT id, ?, ? FROM clips WHERE id = ?"
            return bool(transaction.connection.execute(query, (key, size_bytes, clip_id)).rowcount)

    def _insert_clip(
        self, transaction: Transaction, clip: Clip, mp4: bytes, age_s: float, **other_columns: object
    ) -> int:
        """Make room for `mp4`, insert the row of `clip`, write its file, and return its id."""
        evictor = ClipEvictor(transaction, self.capacity_bytes)
        self._require_space(evictor.usage.labelled_bytes + len(mp4), evictor.limit_bytes)
        evictor.evict_until_free(len(mp4))
        stored_at_s = advance_clock(transaction.connection) - age_s
        clip_id = insert_clip_row(transaction.connection, clip, stored_at_s=stored_at_s, **other_columns)
        self._write_video(transaction.connection, clip_id, mp4)
        return clip_id

    def _write_video(self, connection: sqlite3.Connection, clip_id: int, mp4: bytes) -> None:
        """Write a clip's video durably: atomically, or over its old file if the disk is full."""
        path = self.get_video_path(clip_id)
        try:
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(mp4)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
                raise
            with path.open("r+b") as file:
                file.truncate(file.write(mp4))
                os.fsync(file.fileno())
        self._record_mtime(connection, clip_id)

    def _record_mtime(self, connection: sqlite3.Connection, clip_id: int) -> None:
        """Record that the clip's file matches its checksum at its current mtime."""
        with suppress(FileNotFoundError):
            mtime_ns = self.get_video_path(clip_id).stat().st_mtime_ns
            connection.execute("UPDATE clips SET verified_mtime_ns = ? WHERE id = ?", (mtime_ns, clip_id))

    def _require_space(self, required_bytes: int, limit_bytes: int) -> None:
        """Raise StoreFullError if `required_bytes` exceed the capacity, or `limit_bytes` on this disk."""
        if required_bytes > self.capacity_bytes:
            raise StoreFullError(
                f"Labelled clips fill the {self.capacity_bytes / 1e6:g} MB clip buffer, which takes no more.",
                hint="Raise `cell.buffer_mb`, or remove some with `cefhri clips forget`.",
            )
        if required_bytes > limit_bytes:
            raise StoreFullError(
                f"The disk under {self.directory} is nearly full.", hint="Free some space on it."
            )


def _purge_clips(transaction: Transaction, clip_ids: set[int]) -> None:
    """Delete `clip_ids` with their files, and the updates that were computed from them."""
    delete_clip_rows(transaction, clip_ids)
    delete_derived_files(transaction, clip_ids)


def _inherit_age(connection: sqlite3.Connection, clip_id: int, parent_clip_id: int) -> None:
    """Give a trimmed clip the age of its parent."""
    query = """UPDATE clips SET stored_at_s = parent.stored_at_s FROM clips AS parent
        WHERE parent.id = ? AND clips.id = ?"""
    connection.execute(query, (parent_clip_id, clip_id))


def _relabel_imported_clip(
    connection: sqlite3.Connection, import_digest: str | None, label: str | None
) -> int | None:
    """Apply the `label` of a repeated import to the clip with `import_digest`, and return its id or None.

    A person's correction or skip is kept, unless `label` differs from that of the previous import.
    """
    row = connection.execute("SELECT id FROM clips WHERE origin = ?", (import_digest,)).fetchone()
    if row is None:
        return None
    (clip_id,) = row
    query = """UPDATE clips SET label = :label, imported_as = :label, model_label = NULL, skipped = 0
        WHERE id = :id AND (imported_as IS NOT :label OR (label IS NULL AND NOT skipped))"""
    connection.execute(query, {"label": label, "id": clip_id})
    return int(clip_id)
