"""Rebuilding a corrupted clip database from its readable rows and from the video files."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from cefhri.storage import paths
from cefhri.storage._clip_rows import CLIP_COLUMNS, insert_clip_row
from cefhri.storage._database import CorruptedDatabaseError
from cefhri.storage._sqlite_pages import iter_leaf_rows
from cefhri.storage.clip import RECORDED_FRAME_COUNT, Clip
from cefhri.storage.clip_index import ClipIndex
from cefhri.storage.disclosure import DisclosureControl
from cefhri.storage.integrity import compute_checksum
from cefhri.storage.migrations import apply_migrations
from cefhri.storage.process_lock import acquire_process_lock
from cefhri.storage.quarantine import choose_quarantine_path, replace_database
from cefhri.storage.trained_clips import record_all_clips
from edge_models.errors import StorageError
from edge_models.schema import WINDOW_LENGTH

# Clips with higher ids than any that is left may have existed, and an id is never reused.
_SKIPPED_ID_COUNT = 1000
_FORMAT_1_COLUMN_COUNT = 14
# The columns beside those of `Clip` that are kept, and their values in a row that lacks them.
_OTHER_COLUMNS = {"routine": 0, "cut_from": None, "unlabelled_at": None, "stored_at_s": 0, "estimated": 0}
_CLIP_ADAPTER = TypeAdapter(Clip)


class RepairResult(NamedTuple):
    """The outcome of rebuilding a database.

    Attributes:
        cause: The message of the error that the old database raised.
        salvaged_count: The number of clips whose rows were read, annotations included.
        estimated_count: The number of clips that were added from their files, without annotations.
        unreadable_paths: The new paths of the files that had no row and cannot be decoded.
        quarantine_path: Where the old database is, or None if it was missing.
    """

    cause: str
    salvaged_count: int
    estimated_count: int
    unreadable_paths: list[Path]
    quarantine_path: Path | None


def repair_database(cell_directory: Path) -> RepairResult | None:
    """Rebuild the cell's clip database, keeping the clips' ids. Return None if it is intact.

    Raises:
        StorageError: The database is corrupted and the cell is running, or its format is too new.
    """
    try:
        ClipIndex(cell_directory).check_database()
    except CorruptedDatabaseError as error:
        cell = cell_directory.name
        with (
            acquire_process_lock(cell_directory / "recognizer", f"A recognizer for {cell}"),
            acquire_process_lock(cell_directory / "trainer", f"A trainer for {cell}"),
        ):
            return _rebuild_database(cell_directory, error.message)
    return None


def _rebuild_database(cell_directory: Path, cause: str) -> RepairResult:
    """Replace the database, which raised the error `cause`."""
    old_path = cell_directory / paths.CLIP_DATABASE
    quarantine_path = choose_quarantine_path(old_path)
    # Cached features are not salvaged, and the new database may need their space.
    shutil.rmtree(cell_directory / paths.FEATURE_CACHE_DIRECTORY, ignore_errors=True)
    with (
        replace_database(old_path, quarantine_path) as new_path,
        closing(sqlite3.connect(new_path)) as connection,
    ):
        apply_migrations(connection)
        with connection:
            salvaged_ids = _salvage_clips(connection, old_path) if quarantine_path else set()
            # The retention clock resumes at the newest clip, so that none expires early.
            connection.execute(
                "UPDATE clips SET stored_at_s = stored_at_s - ?", [_get_newest_time_s(connection)]
            )
            video_paths = {
                int(path.stem): path
                for path in paths.list_video_files(cell_directory)
                if path.stem.isdecimal() and int(path.stem) not in salvaged_ids
            }
            unreadable_paths = [
                path.rename(f"{path}.damaged")
                for clip_id, path in sorted(video_paths.items())
                if not _estimate_clip(connection, clip_id, path)
            ]
            _salvage_trained_clips(connection, old_path)
            _reserve_ids(connection, cell_directory, max([0, *salvaged_ids, *video_paths]))
    estimated_count = len(video_paths) - len(unreadable_paths)
    return RepairResult(cause, len(salvaged_ids), estimated_count, unreadable_paths, quarantine_path)


def _salvage_clips(connection: sqlite3.Connection, old_path: Path) -> set[int]:
    """Copy the valid rows of the table `clips` from the file at `old_path`, and return their ids."""
    salvaged_ids = set()
    for row in _iter_clip_rows(connection, old_path):
        with suppress(ValidationError, OverflowError, sqlite3.IntegrityError):
            clip = _CLIP_ADAPTER.validate_python({key: row[key] for key in CLIP_COLUMNS if key in row})
            other_columns = {
                column: row[column] if isinstance(row.get(column), int | float) else default
                for column, default in _OTHER_COLUMNS.items()
            }
            salvaged_ids.add(insert_clip_row(connection, clip, **other_columns))
    return salvaged_ids


def _iter_clip_rows(connection: sqlite3.Connection, old_path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows that have as many values as `clips` has had columns, which no other table's do."""
    columns = [name for _, name, *_ in connection.execute("PRAGMA table_info(clips)")]
    for row_id, values in iter_leaf_rows(old_path):
        if _FORMAT_1_COLUMN_COUNT <= len(values) <= len(columns) and row_id:
            # A row that was written before a migration lacks the columns that it added.
            yield dict(zip(columns, values, strict=False)) | {"id": row_id}


def _get_newest_time_s(connection: sqlite3.Connection) -> float:
    """Return the retention time at which the newest clip was stored, or 0 without clips."""
    return float(connection.execute("SELECT coalesce(max(stored_at_s), 0) FROM clips").fetchone()[0])


def _estimate_clip(connection: sqlite3.Connection, clip_id: int, path: Path) -> bool:
    """Insert an unannotated clip for the video at `path`, and return whether that could be decoded."""
    # Imported lazily, because a coordinator has no video libraries.
    from cefhri.storage.video_files import probe_video

    try:
        mp4 = path.read_bytes()
    except OSError:
        return False
    properties = probe_video(mp4)
    if properties is None:
        return False
    # A recorded clip has up to a window of context frames. A longer video is an import or a labelled span.
    extra_frame_count = properties.frame_count - RECORDED_FRAME_COUNT
    context_frame_count = extra_frame_count if 0 < extra_frame_count <= WINDOW_LENGTH else 0
    clip = Clip(
        id=clip_id,
        recorded_at=path.stat().st_mtime,
        duration_s=(properties.frame_count - context_frame_count) / properties.rate_hz,
        context_duration_s=context_frame_count / properties.rate_hz,
        label=None,
        predicted_label=None,
        size_bytes=len(mp4),
        import_digest=None,
        framing=properties.framing,
        sha256=compute_checksum(mp4),
    )
    insert_clip_row(connection, clip, routine=False, estimated=True)
    return True


def _salvage_trained_clips(connection: sqlite3.Connection, old_path: Path) -> None:
    """Copy the record of trained clips. If it cannot be read whole, every clip counts as trained on."""
    if old_path.with_name(paths.TRAINED_CLIPS_RECORD).exists():
        return
    try:
        with closing(sqlite3.connect(f"{old_path.absolute().as_uri()}?mode=ro", uri=True)) as old_connection:
            trained_rows = old_connection.execute("SELECT clip, start_s, end_s FROM trained_clips").fetchall()
            count_rows = old_connection.execute("SELECT trained_clips FROM forgotten_count").fetchall()
        connection.executemany("INSERT INTO trained_clips VALUES (?, ?, ?)", trained_rows)
        connection.executemany("UPDATE forgotten_count SET trained_clips = ?", count_rows)
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        record_all_clips(connection)


def _reserve_ids(connection: sqlite3.Connection, cell_directory: Path, last_id: int) -> None:
    """Make the next clip's id higher than `last_id`, and than any id that a record may refer to."""
    used_ids = [last_id, connection.execute("SELECT coalesce(max(clip), 0) FROM trained_clips").fetchone()[0]]
    with suppress(StorageError):
        used_ids += set().union(*DisclosureControl(cell_directory).load_disclosed_ids().values())
    connection.execute("DELETE FROM sqlite_sequence")
    connection.execute("INSERT INTO sqlite_sequence VALUES ('clips', ?)", [max(used_ids) + _SKIPPED_ID_COUNT])
