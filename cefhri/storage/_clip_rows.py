"""Reading, inserting and deleting rows of the `clips` table. Only `cefhri.storage` may import this module."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple
from typing import Any

from cefhri.storage import paths
from cefhri.storage._database import Transaction
from cefhri.storage.clip import Clip

# In the order of the fields of `Clip`.
CLIP_COLUMNS = (
    "id",
    "recorded_at",
    "duration_s",
    "lead_in_s",
    "label",
    "seen_as",
    "bytes",
    "origin",
    "model_label",
    "skipped",
    "framing",
    "imported_as",
    "sha256",
    "original_key",
    "stream_id",
    "stream_time_s",
    "first_id",
)
SELECT_CLIPS = f"SELECT {', '.join(CLIP_COLUMNS)} FROM clips"
# The parameter is a JSON array.
IN_IDS = "IN (SELECT value FROM json_each(?))"
_SKIPPED_INDEX = CLIP_COLUMNS.index("skipped")
_PRESERVED_COLUMNS = ("id", "label", "model_label", "skipped")
# These files are computed from all training clips together, and the cell can continue without them.
_DERIVED_FILES = (paths.OUTBOX_FILE, paths.RESIDUAL_FILE)


def parse_clip_row(row: Sequence[Any]) -> Clip:
    """Convert a row of `SELECT_CLIPS`, in which `skipped` is an integer."""
    values = list(row)
    values[_SKIPPED_INDEX] = bool(values[_SKIPPED_INDEX])
    return Clip(*values)


def insert_clip_row(connection: sqlite3.Connection, clip: Clip, **other_columns: object) -> int:
    """Insert `clip` with the values of `other_columns`, and return its id. An id of 0 is assigned anew."""
    row = _convert_to_row(clip) | {"id": clip.id or None} | other_columns
    query = f"INSERT INTO clips ({', '.join(row)}) VALUES ({', '.join(f':{column}' for column in row)})"
    clip_id = connection.execute(query, row).lastrowid
    assert clip_id is not None
    return clip_id


def update_clip_metadata(connection: sqlite3.Connection, clip: Clip) -> None:
    """Store the fields of `clip` in its row, except for its annotation and pseudo-label."""
    assignments = [f"{column} = :{column}" for column in CLIP_COLUMNS if column not in _PRESERVED_COLUMNS]
    query = f"UPDATE clips SET {', '.join(assignments)}, estimated = 0 WHERE id = :id"
    connection.execute(query, _convert_to_row(clip))


def delete_clip_rows(transaction: Transaction, clip_ids: Collection[int]) -> None:
    """Delete clips with their files, and leave a tombstone for each one that has ever had a label."""
    parameters = [json.dumps(list(clip_ids))]
    query = f"{SELECT_CLIPS} WHERE id {IN_IDS} AND coalesce(label, unlabelled_at) IS NOT NULL"
    rows = transaction.connection.execute(query, parameters).fetchall()
    transaction.tombstones.extend(parse_clip_row(row).backup_key for row in rows)
    transaction.connection.execute(f"DELETE FROM clips WHERE id {IN_IDS}", parameters)
    delete_clip_features(transaction, clip_ids)
    transaction.paths_to_delete.extend(
        paths.get_video_path(transaction.cell_directory, clip_id) for clip_id in clip_ids
    )


def delete_clip_features(transaction: Transaction, clip_ids: Collection[int]) -> None:
    """Delete the clips' cached features and embeddings."""
    for table in ("caches", "summaries"):
        transaction.connection.execute(
            f"DELETE FROM {table} WHERE clip {IN_IDS}", [json.dumps(list(clip_ids))]
        )
    transaction.paths_to_delete.extend(
        paths.get_feature_cache_path(transaction.cell_directory, clip_id) for clip_id in clip_ids
    )


def delete_derived_files(transaction: Transaction, clip_ids: Iterable[int]) -> None:
    """Delete the updates that were computed from the training clips, if one of `clip_ids` is among those."""
    query = f"SELECT 1 FROM trained_clips WHERE clip {IN_IDS}"
    if transaction.connection.execute(query, [json.dumps(list(clip_ids))]).fetchone():
        transaction.paths_to_delete.extend(transaction.cell_directory / path for path in _DERIVED_FILES)


def _convert_to_row(clip: Clip) -> dict[str, object]:
    """Return the fields of `clip` by column."""
    return dict(zip(CLIP_COLUMNS, astuple(clip), strict=True))
