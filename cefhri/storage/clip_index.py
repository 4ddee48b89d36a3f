"""Named queries on the metadata and labels of a cell's clips."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from cefhri.storage._clip_rows import IN_IDS, SELECT_CLIPS, parse_clip_row
from cefhri.storage._database import ClipDatabase
from cefhri.storage.clip import SKIP_ANNOTATION, Clip, ClipState
from cefhri.storage.database_process import isolatable
from cefhri.storage.embeddings import EmbeddingStore
from cefhri.storage.trained_clips import TrainedClipStore
from edge_models.errors import StorageError

_ANNOTATE_CLIP = "UPDATE clips SET label = ?, model_label = NULL, skipped = ? WHERE id = ?"
_STATE_CONDITIONS = {
    ClipState.LABELLED: "label IS NOT NULL",
    ClipState.PSEUDO_LABELLED: "model_label IS NOT NULL",
    ClipState.SKIPPED: "skipped",
    ClipState.UNANNOTATED: "label IS NULL AND NOT skipped",
}


class ClipIndex:
    """The metadata and labels of a cell's clips. Any thread or process may call any method.

    Attributes:
        directory: The cell's directory, which the constructor creates and closes to other users.
    """

    def __init__(self, directory: Path, *, is_lazy: bool = False) -> None:
        """With `is_lazy`, the first query opens the database, and each later one retries after a failure."""
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        # The clips show workers.
        directory.chmod(0o700)
        if not is_lazy:
            self.trained_clips = TrainedClipStore(self._database)

    @cached_property
    def _database(self) -> ClipDatabase:
        return ClipDatabase(self.directory)

    @cached_property
    def embeddings(self) -> EmbeddingStore:
        """The queries on the clips' embeddings."""
        return EmbeddingStore(self._database)

    @cached_property
    def trained_clips(self) -> TrainedClipStore:
        """The queries on the record of trained clips."""
        return TrainedClipStore(self._database)

    @property
    def database_path(self) -> Path:
        """The path of the SQLite file."""
        return self._database.path

    def check_database(self) -> None:
        """Read the whole database, and raise CorruptedDatabaseError if it is inconsistent."""
        self._database.check_integrity()
        # SQLite does not check that text is valid UTF-8.
        self.list_clips()

    def list_clips(self, *, labelled: bool | None = None) -> list[Clip]:
        """Return clips oldest first: all of them, or those with or without a person's label."""
        conditions = {None: "", True: "WHERE label IS NOT NULL", False: "WHERE label IS NULL"}
        return self._select_clips(f"{conditions[labelled]} ORDER BY id")

    def list_clips_page(
        self, state: ClipState, *, limit: int, before_id: int | None = None, action_id: str | None = None
    ) -> list[Clip]:
        """Return up to `limit` clips in `state`, newest first.

        Args:
            state: The annotation state to list.
            limit: The maximum number of clips.
            before_id: If set, only clips with a smaller id are returned.
            action_id: If set, only clips with this label or pseudo-label are returned.
        """
        conditions = [_STATE_CONDITIONS[state]]
        parameters: list[object] = []
        if before_id is not None:
            conditions.append("id < ?")
            parameters.append(before_id)
        if action_id is not None:
            conditions.append("? IN (label, model_label)")
            parameters.append(action_id)
        # A backward scan by id stops at the limit, whereas an index would make SQLite sort every match.
        clause = f"NOT INDEXED WHERE {' AND '.join(conditions)} ORDER BY id DESC LIMIT ?"
        return self._select_clips(clause, [*parameters, limit])

    def list_pseudo_labelled_clips(self) -> list[Clip]:
        """Return the clips that have a pseudo-label, oldest first."""
        return self._select_clips(f"WHERE {_STATE_CONDITIONS[ClipState.PSEUDO_LABELLED]} ORDER BY id")

    def list_never_annotated_ids(self) -> set[int]:
        """Return the ids of the clips that are not skipped and have never had a label."""
        query = "SELECT id FROM clips WHERE coalesce(label, unlabelled_at) IS NULL AND NOT skipped"
        return {clip_id for (clip_id,) in self._database.fetch_rows(query)}

    def list_estimated_clips(self) -> list[Clip]:
        """Return the clips whose rows a repair estimated from their video files."""
        return self._select_clips("WHERE estimated")

    def get_retention_time_s(self) -> float:
        """Return the time of the retention clock at its last update."""
        return float(self._database.fetch_rows("SELECT time_s FROM retention_clock")[0][0])

    def get_clip_ages(self) -> dict[int, float]:
        """Return each clip's age in seconds by id, as of the last update of the retention clock."""
        return dict(self._database.fetch_rows("SELECT id, time_s - stored_at_s FROM clips, retention_clock"))

    def count_forgotten_trained_clips(self) -> int:
        """Return how often a person has forgotten a clip that was trained on, or a part of one."""
        return int(self._database.fetch_rows("SELECT trained_clips FROM forgotten_count")[0][0])

    def get_forgotten_end_s(self, stream_id: str) -> float:
        """Return the stream time at which the last forgotten clip of a stream ends, or 0."""
        query = "SELECT total(end_s) FROM forgotten_streams WHERE stream_id = ?"
        return float(self._database.fetch_rows(query, [stream_id])[0][0])

    def get_clips(self, clip_ids: Iterable[int]) -> list[Clip]:
        """Return the clips with `clip_ids` in that order, omitting duplicates and unknown ids."""
        unique_ids = list(dict.fromkeys(clip_ids))
        clips = self._select_clips(f"WHERE id {IN_IDS}", [json.dumps(unique_ids)])
        clips_by_id = {clip.id: clip for clip in clips}
        return [clips_by_id[clip_id] for clip_id in unique_ids if clip_id in clips_by_id]

    def require_clips(self, clip_ids: Sequence[int]) -> list[Clip]:
        """Return the clips with `clip_ids`, or raise StorageError if one does not exist."""
        clips = self.get_clips(clip_ids)
        missing_ids = set(clip_ids) - {clip.id for clip in clips}
        if missing_ids:
            raise _create_missing_clip_error(min(missing_ids))
        return clips

    def get_related_clip_ids(self, clip_ids: Iterable[int]) -> list[int]:
        """Return `clip_ids` and, transitively, the clips that they were trimmed from or trimmed into."""
        neighbor_ids = defaultdict(list)
        for clip_id, parent_id in self._database.fetch_rows("SELECT id, cut_from FROM clips WHERE cut_from"):
            neighbor_ids[clip_id].append(parent_id)
            neighbor_ids[parent_id].append(clip_id)
        related_ids: dict[int, None] = {}
        pending_ids = deque(clip_ids)
        while pending_ids:
            clip_id = pending_ids.popleft()
            related_ids[clip_id] = None
            pending_ids.extend(neighbor_ids.pop(clip_id, ()))
        return list(related_ids)

    def count_clips_by_label(self) -> dict[str, int]:
        """Return the number of clips that people have labelled with each action id."""
        query = "SELECT label, count(*) FROM clips WHERE label IS NOT NULL GROUP BY label"
        return dict(self._database.fetch_rows(query))

    def set_label(self, clip_ids: Sequence[int], label: str | None) -> None:
        """Assign one label to all of `clip_ids`, as `set_labels` does."""
        self.set_labels(dict.fromkeys(clip_ids, label))

    def set_labels(self, labels: Mapping[int, str | None], *, mark_skipped: bool = False) -> None:
        """Store a person's labels by clip id in one transaction, and clear those clips' pseudo-labels.

        Args:
            labels: The action id for each clip, or None to remove its label.
            mark_skipped: Whether the clips with None count as skipped.

        Raises:
            StorageError: A clip does not exist. No label has changed.
        """
        with self._database.begin_transaction() as transaction:
            for clip_id, label in labels.items():
                is_skipped = mark_skipped and label is None
                cursor = transaction.connection.execute(_ANNOTATE_CLIP, (label, is_skipped, clip_id))
                if not cursor.rowcount:
                    raise _create_missing_clip_error(clip_id)

    def compare_and_set_annotations(self, changes: Mapping[int, tuple[str | None, str | None]]) -> list[int]:
        """Change the annotation of each clip that still has the expected one, and return those clips' ids.

        Args:
            changes: For each clip id, the expected and the new value of `Clip.annotation`.
        """
        query = f"{_ANNOTATE_CLIP} AND CASE WHEN skipped THEN ? ELSE label END IS ?"
        changed_ids = []
        with self._database.begin_transaction() as transaction:
            for clip_id, (expected, annotation) in changes.items():
                is_skipped = annotation == SKIP_ANNOTATION
                label = None if is_skipped else annotation
                parameters = (label, is_skipped, clip_id, SKIP_ANNOTATION, expected)
                if transaction.connection.execute(query, parameters).rowcount:
                    changed_ids.append(clip_id)
        return changed_ids

    @isolatable
    def set_pseudo_labels(self, labels: Mapping[int, str | None], *, keep_existing: bool = False) -> None:
        """Store pseudo-labels by clip id, except on clips that a person has annotated.

        All earlier pseudo-labels are cleared first, unless `keep_existing` is true.
        """
        query = "UPDATE clips SET model_label = ? WHERE id = ? AND label IS NULL AND NOT skipped"
        with self._database.begin_transaction() as transaction:
            connection = transaction.connection
            if not keep_existing:
                connection.execute("UPDATE clips SET model_label = NULL WHERE model_label IS NOT NULL")
            connection.executemany(query, [(label, clip_id) for clip_id, label in labels.items()])

    def _select_clips(self, clause: str, parameters: Sequence[object] = ()) -> list[Clip]:
        """Return the clips that `SELECT ... FROM clips` followed by the SQL `clause` yields."""
        rows = self._database.fetch_rows(f"{SELECT_CLIPS} {clause}", parameters)
        return [parse_clip_row(row) for row in rows]


def _create_missing_clip_error(clip_id: int) -> StorageError:
    """Return the error for a `clip_id` that is not in the store."""
    return StorageError(
        f"There is no clip {clip_id}; an unlabelled clip may have been evicted.",
        hint="See `cefhri clips list`.",
    )
