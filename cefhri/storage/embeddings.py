"""Clip embeddings: one vector for each clip, by which active learning compares and selects clips."""

import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cefhri.active_learning.label_codes import SKIPPED, UNANNOTATED
from cefhri.storage._database import ClipDatabase
from cefhri.storage.database_process import isolatable
from edge_models.schema import Array, get_first_scored_index

# The maximum number of unannotated clips in a pool. Selecting among more takes longer and gains nothing.
MAX_POOL_SIZE = 20_000
_STORED_DTYPE = np.float16


class ClipEmbedding(NamedTuple):
    """The mean descriptor of a clip.

    Attributes:
        compatibility_hash: Identifies the model settings under which embeddings are comparable.
        group_dims: The dimension of each feature group of `vector`.
        vector: Shape [sum(group_dims)].
    """

    compatibility_hash: str
    group_dims: tuple[int, ...]
    vector: Array


class EmbeddingPool(NamedTuple):
    """The embeddings that active learning selects from.

    Attributes:
        clip_ids: In ascending order, shape [clips].
        vectors: float16, shape [clips, sum(group_dims)].
        group_dims: The dimension of each feature group.
    """

    clip_ids: Array
    vectors: Array
    group_dims: tuple[int, ...]


def compute_clip_embedding(
    descriptors: Sequence[Array],
    compatibility_hash: str,
    group_dims: tuple[int, ...],
    context_frame_count: int = 0,
) -> ClipEmbedding:
    """Average a clip's `descriptors`, one for each frame, over the frames that are scored."""
    first_frame = get_first_scored_index(len(descriptors), context_frame_count)
    return ClipEmbedding(compatibility_hash, group_dims, np.mean(descriptors[first_frame:], axis=0))


def insert_embedding(connection: sqlite3.Connection, clip_id: int, embedding: ClipEmbedding) -> None:
    """Store `embedding` in the caller's transaction, unless clip `clip_id` no longer exists."""
    dims_text = " ".join(map(str, embedding.group_dims))
    vector_bytes = embedding.vector.astype(_STORED_DTYPE).tobytes()
    connection.execute(
        "REPLACE INTO summaries SELECT id, ?, ?, ? FROM clips WHERE id = ?",
        (embedding.compatibility_hash, dims_text, vector_bytes, clip_id),
    )


class EmbeddingStore:
    """Named queries on clip embeddings, available as `ClipStore.embeddings`. A clip has at most one."""

    def __init__(self, database: ClipDatabase) -> None:
        self._database = database

    @isolatable
    def save_embedding(self, clip_id: int, embedding: ClipEmbedding) -> None:
        """Store or replace the embedding of clip `clip_id`, if that clip still exists."""
        with self._database.begin_transaction() as transaction:
            insert_embedding(transaction.connection, clip_id, embedding)

    def transfer_embedding(self, source_clip_id: int, target_clip_id: int) -> None:
        """Move the source clip's embedding, if it has one, to the target clip."""
        with self._database.begin_transaction() as transaction:
            transaction.connection.execute(
                "UPDATE OR REPLACE summaries SET clip = ? WHERE clip = ?", (target_clip_id, source_clip_id)
            )

    def load_pool(self, compatibility_hash: str) -> EmbeddingPool:
        """Load the embeddings of all annotated clips and of up to `MAX_POOL_SIZE` unannotated ones.

        The unannotated clips are those that the buffer keeps longest: not routine, and newest.
        """
        embedded_clips = "SELECT id, widths, row FROM clips JOIN summaries ON clip = id WHERE basis = ?"
        query = f"""{embedded_clips} AND (label IS NOT NULL OR skipped)
            UNION ALL SELECT * FROM ({embedded_clips} AND id IN (
                SELECT id FROM clips WHERE label IS NULL AND NOT skipped ORDER BY routine, id DESC LIMIT ?
            ))"""
        parameters = (compatibility_hash, compatibility_hash, MAX_POOL_SIZE)
        rows = sorted(self._database.fetch_rows(query, parameters))
        if not rows:
            return EmbeddingPool(np.empty(0, np.int64), np.empty((0, 1), _STORED_DTYPE), (1,))
        clip_ids, dims_texts, vector_bytes = zip(*rows, strict=True)
        group_dims = tuple(map(int, dims_texts[0].split()))
        vectors = np.frombuffer(b"".join(vector_bytes), _STORED_DTYPE).reshape(-1, sum(group_dims))
        return EmbeddingPool(np.array(clip_ids, np.int64), vectors, group_dims)

    def load_label_indices(self, clip_ids: Array, action_ids: Sequence[str]) -> Array:
        """Return the annotation of each of the ascending `clip_ids` as an index into `action_ids`.

        A clip without an annotation has `UNANNOTATED`. A skipped clip has `SKIPPED`, and so does a clip whose
        label is not in `action_ids`.
        """
        index_by_action = {action_id: index for index, action_id in enumerate(action_ids)}
        query = "SELECT id, label FROM clips WHERE label IS NOT NULL OR skipped ORDER BY id"
        rows = self._database.fetch_rows(query)
        annotated_ids = np.array([clip_id for clip_id, _ in rows], np.int64)
        annotations = np.array([index_by_action.get(label, SKIPPED) for _, label in rows], np.int64)
        label_indices = np.full(len(clip_ids), UNANNOTATED)
        label_indices[np.isin(clip_ids, annotated_ids)] = annotations[np.isin(annotated_ids, clip_ids)]
        return label_indices

    def list_unembedded_clip_ids(self, compatibility_hash: str) -> list[int]:
        """Return up to `MAX_POOL_SIZE` ids of clips that lack an embedding for `compatibility_hash`.

        These clips were imported, restored, or recorded under other `model` settings. Labelled clips come
        first, then the newest. Skipped clips are omitted.
        """
        query = """SELECT id FROM clips WHERE NOT skipped
            AND id NOT IN (SELECT clip FROM summaries WHERE basis = ?)
            ORDER BY label IS NULL, id DESC LIMIT ?"""
        rows = self._database.fetch_rows(query, (compatibility_hash, MAX_POOL_SIZE))
        return [clip_id for (clip_id,) in rows]

    def get_pool_signature(self, compatibility_hash: str) -> tuple[int, float]:
        """Return the count and the sum of the embedded clips' ids, which change when the pool does."""
        query = "SELECT count(*), total(clip) FROM summaries WHERE basis = ?"
        clip_count, id_sum = self._database.fetch_rows(query, [compatibility_hash])[0]
        return clip_count, id_sum
