"""The record of the clips that were trained on, whose time spans keep their neighbours out of the holdout."""

import json
import logging
import sqlite3
from collections.abc import Collection, Sequence

from pydantic import TypeAdapter, ValidationError

from cefhri.storage import paths
from cefhri.storage._clip_rows import IN_IDS
from cefhri.storage._database import ClipDatabase, Transaction
from cefhri.storage.database_process import isolatable

Span = tuple[float, float]
"""The Unix times of the start and end of a recorded clip's video."""

# An imported clip has no span.
_INSERT_CLIPS = """INSERT OR IGNORE INTO trained_clips SELECT id,
    CASE WHEN origin IS NULL THEN recorded_at - duration_s - lead_in_s END,
    CASE WHEN origin IS NULL THEN recorded_at END FROM clips"""
_INSERT_ROW = "INSERT OR IGNORE INTO trained_clips VALUES (?, ?, ?)"

log = logging.getLogger(__name__)


class TrainedClipStore:
    """Named queries on the table `trained_clips`, available as `ClipStore.trained_clips`.

    The constructor moves the JSON record of formats 1 and 2 into the table.
    """

    def __init__(self, database: ClipDatabase) -> None:
        self._database = database
        self._record_path = database.path.with_name(paths.TRAINED_CLIPS_RECORD)
        if self._record_path.exists() and not self._import_record():
            log.warning("%s is corrupted, so only clips added from now on are held out.", self._record_path)

    def load_ids(self) -> set[int]:
        """Return the ids of the trained clips, and of deleted ones that have not been pruned."""
        rows = self._database.fetch_rows("SELECT clip FROM trained_clips WHERE clip IS NOT NULL")
        return {clip_id for (clip_id,) in rows}

    def load_spans(self) -> list[Span]:
        """Return the spans of the trained clips that were recorded, deleted ones included."""
        return self._database.fetch_rows("SELECT start_s, end_s FROM trained_clips WHERE end_s IS NOT NULL")

    def list_deleted_rows(self) -> dict[int, Span | None]:
        """Return the span, by row id, of each trained clip that is not in the store."""
        query = """SELECT trained_clips.rowid, start_s, end_s FROM trained_clips
            LEFT JOIN clips ON id = clip WHERE id IS NULL"""
        rows = self._database.fetch_rows(query)
        return {row_id: None if end_s is None else (start_s, end_s) for row_id, start_s, end_s in rows}

    @isolatable
    def add_clips(self, clip_ids: Collection[int]) -> None:
        """Record `clip_ids`, and the clips that were trimmed from them. A deleted clip gets no span."""
        with self._database.begin_transaction() as transaction:
            connection = transaction.connection
            for condition in (f"id {IN_IDS}", f"cut_from AND cut_from {IN_IDS}"):
                connection.execute(f"{_INSERT_CLIPS} WHERE {condition}", [json.dumps(list(clip_ids))])
            connection.executemany(_INSERT_ROW, [(clip_id, None, None) for clip_id in clip_ids])

    def add_spans(self, spans: Collection[Span]) -> None:
        """Record the spans of trained clips that have no id in this store."""
        new_spans = set(spans) - set(self.load_spans())
        with self._database.begin_transaction() as transaction:
            transaction.connection.executemany(_INSERT_ROW, [(None, *span) for span in new_spans])

    def raise_forgotten_count(self, min_count: int) -> None:
        """Make the count of forgotten trained clips at least `min_count`, which is from a backup."""
        query = "UPDATE forgotten_count SET trained_clips = max(trained_clips, ?)"
        with self._database.begin_transaction() as transaction:
            transaction.connection.execute(query, [min_count])

    def remove_rows(self, row_ids: Sequence[int]) -> None:
        """Delete the rows with `row_ids`, which are from `list_deleted_rows`."""
        query = f"DELETE FROM trained_clips WHERE rowid {IN_IDS}"
        self._database.run_deletion(
            lambda transaction: transaction.connection.execute(query, [json.dumps(row_ids)])
        )

    @isolatable
    def _import_record(self) -> bool:
        """Import and delete the JSON record. If it is corrupted, record every clip and return False."""

        def import_in_transaction(transaction: Transaction) -> bool:
            transaction.paths_to_delete.append(self._record_path)
            try:
                record = TypeAdapter(dict[int, Span | None]).validate_json(self._record_path.read_bytes())
            except FileNotFoundError:
                # Another process has imported it.
                return True
            except ValidationError:
                record_all_clips(transaction.connection)
                return False
            rows = [(clip_id, *(span or (None, None))) for clip_id, span in record.items()]
            transaction.connection.executemany(_INSERT_ROW, rows)
            return True

        return self._database.run_deletion(import_in_transaction)


def record_all_clips(connection: sqlite3.Connection) -> None:
    """Record every stored clip as trained on, in the caller's transaction."""
    connection.execute(_INSERT_CLIPS)


def count_as_forgotten(connection: sqlite3.Connection, clip_ids: Collection[int]) -> None:
    """Add the trained clips among `clip_ids` to the count of forgotten ones, in the caller's transaction."""
    count_query = f"SELECT count(*) FROM trained_clips WHERE clip {IN_IDS}"
    query = f"UPDATE forgotten_count SET trained_clips = trained_clips + ({count_query})"
    connection.execute(query, [json.dumps(list(clip_ids))])


def inherit_record(connection: sqlite3.Connection, clip_id: int, parent_clip_id: int) -> None:
    """Record a trimmed clip as trained on if its parent is, in the caller's transaction."""
    condition = "id = ? AND EXISTS (SELECT 1 FROM trained_clips WHERE clip = ?)"
    connection.execute(f"{_INSERT_CLIPS} WHERE {condition}", (clip_id, parent_clip_id))
