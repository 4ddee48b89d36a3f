"""The queue of clips to show an operator next, each with a suggested label."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from cefhri.active_learning.query_selector import QuerySelector
from cefhri.active_learning.query_strategies import QueryStrategy
from cefhri.storage.clip import Clip, ClipState
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.model_store import ModelStore
from edge_models.model_artifact import Model
from edge_models.schema import Array

# Some of the selected clips may have been evicted since the pool was loaded.
EXTRA_QUERY_COUNT = 2
# Clips that were sent to one session are withheld from the others for this long.
LEASE_DURATION_S = 60.0
# Reloading the pool may take this fraction of the time.
MAX_RELOAD_DUTY_CYCLE = 0.03
# A request waits for a reload if the last one took less than this.
MAX_BLOCKING_LOAD_S = 0.05
_SCORING_BATCH_SIZE = 500


class ClipSuggestion(NamedTuple):
    """A clip, and the id of the action to suggest for it, if there is one."""

    clip: Clip
    action_id: str | None


class _Lease(NamedTuple):
    """The clips that were last sent to a session."""

    expires_s: float
    clip_ids: list[int]


class _PoolSnapshot(NamedTuple):
    """A query selector over the clips `clip_ids`, valid while `_get_pool_signature` returns `signature`."""

    clip_ids: Array
    selector: QuerySelector
    signature: object
    load_duration_s: float
    loaded_s: float


class AnnotationQueue:
    """Orders a cell's clips by active learning. A large pool is reloaded in the background, not awaited."""

    def __init__(self, clip_store: ClipStore, model_store: ModelStore, strategy: QueryStrategy) -> None:
        self._clip_store = clip_store
        self._model_store = model_store
        self._strategy = strategy
        manifest = model_store.base_model.manifest
        self._compatibility_hash = manifest.compatibility_hash
        self._action_ids = [action.id for action in manifest.labels]
        self._leases: dict[str, _Lease] = {}
        self._executor = ThreadPoolExecutor(1, "pool")
        self._pool_lock = threading.Lock()
        self._pool: _PoolSnapshot | None = None
        self._pending_load: Future[_PoolSnapshot] | None = self._executor.submit(self._load_pool)

    def lease_clips(self, clip_count: int, session_token: str) -> list[ClipSuggestion]:
        """Return the `clip_count` most informative clips that no other session has leased, and lease them.

        If the pool has too few, the newest unannotated clips follow, which may have no embedding yet.
        """
        pool = self._refresh_pool()
        now_s = time.monotonic()
        other_leases = {
            token: lease
            for token, lease in self._leases.items()
            if token != session_token and lease.expires_s > now_s
        }
        leased_ids = {clip_id for lease in other_leases.values() for clip_id in lease.clip_ids}
        candidate_count = clip_count + len(leased_ids)
        queries = pool.selector.select_queries(
            self._load_annotations(pool), candidate_count + EXTRA_QUERY_COUNT
        )
        labels_by_id = {int(pool.clip_ids[query.row_index]): query.suggested_label for query in queries}
        newest_clips = self._clip_store.list_clips_page(ClipState.UNANNOTATED, limit=candidate_count)
        candidates = [*self._clip_store.get_clips(labels_by_id), *newest_clips]
        clips_by_id = {clip.id: clip for clip in candidates if clip.id not in leased_ids}
        clips = list(clips_by_id.values())[:clip_count]
        new_lease = _Lease(now_s + LEASE_DURATION_S, [clip.id for clip in clips])
        self._leases = other_leases | {session_token: new_lease}
        return [self._create_suggestion(clip, labels_by_id.get(clip.id)) for clip in clips]

    def suggest_labels(self, clips: Sequence[Clip]) -> list[ClipSuggestion]:
        """Return a suggestion for each of `clips`, without leasing them."""
        pool = self._refresh_pool()
        row_indices = np.flatnonzero(np.isin(pool.clip_ids, [clip.id for clip in clips])).tolist()
        labels = pool.selector.suggest_labels(self._load_annotations(pool), row_indices)
        labels_by_id = dict(zip(pool.clip_ids[row_indices].tolist(), labels, strict=True))
        return [self._create_suggestion(clip, labels_by_id.get(clip.id)) for clip in clips]

    def _create_suggestion(self, clip: Clip, predicted_index: int | None) -> ClipSuggestion:
        """Suggest the clip's label or pseudo-label if it is a current action, or else the prediction."""
        for action_id in (clip.label, clip.pseudo_label):
            if action_id in self._action_ids:
                return ClipSuggestion(clip, action_id)
        return ClipSuggestion(clip, None if predicted_index is None else self._action_ids[predicted_index])

    def _load_annotations(self, pool: _PoolSnapshot) -> Array:
        """Return the current annotation of each clip of `pool`, as `QuerySelector` takes them."""
        return self._clip_store.embeddings.load_label_indices(pool.clip_ids, self._action_ids)

    def _refresh_pool(self) -> _PoolSnapshot:
        """Start a reload if one is due, and return the latest snapshot. It awaits a first or fast load."""
        with self._pool_lock:
            should_wait = self._pool is None or self._pool.load_duration_s < MAX_BLOCKING_LOAD_S
            if self._pending_load is None and self._is_reload_due():
                self._pending_load = self._executor.submit(self._load_pool)
            pending_load = self._pending_load
            if pending_load and (should_wait or pending_load.done()):
                # Cleared first, so that a load that raised is retried by the next request.
                self._pending_load = None
                self._pool = pending_load.result()
            assert self._pool
            return self._pool

    def _is_reload_due(self) -> bool:
        """Return whether the snapshot is missing, or is stale and may be reloaded within the duty cycle."""
        pool = self._pool
        if pool is None:
            return True
        is_fast = pool.load_duration_s < MAX_BLOCKING_LOAD_S
        is_reload_allowed = time.monotonic() - pool.loaded_s > pool.load_duration_s / MAX_RELOAD_DUTY_CYCLE
        return (is_fast or is_reload_allowed) and pool.signature != self._get_pool_signature()

    def _get_pool_signature(self) -> object:
        """Return a value that changes with the served model or the set of embedded clips."""
        embeddings = self._clip_store.embeddings
        return self._model_store.get_current_tag(), embeddings.get_pool_signature(self._compatibility_hash)

    def _load_pool(self) -> _PoolSnapshot:
        """Load the embeddings, score them with the served model, and build a query selector."""
        started_s = time.monotonic()
        model = self._model_store.load_current().model
        signature = self._get_pool_signature()
        clip_ids, embeddings, group_dims = self._clip_store.embeddings.load_pool(self._compatibility_hash)
        selector = QuerySelector(
            embeddings, group_dims, self._score_embeddings(model, embeddings), self._strategy
        )
        loaded_s = time.monotonic()
        return _PoolSnapshot(clip_ids, selector, signature, loaded_s - started_s, loaded_s)

    def _score_embeddings(self, model: Model, embeddings: Array) -> Array:
        """Return the scores [clips, configured actions] of `model`, with 0 for actions that it lacks."""
        model_indices = {action.id: index for index, action in enumerate(model.manifest.labels)}
        columns = [index for index, action_id in enumerate(self._action_ids) if action_id in model_indices]
        model_columns = [model_indices[self._action_ids[column]] for column in columns]
        scores = np.zeros((len(embeddings), len(self._action_ids)), np.float32)
        for start in range(0, len(embeddings), _SCORING_BATCH_SIZE):
            rows = slice(start, start + _SCORING_BATCH_SIZE)
            batch_scores = model.head.compute_scores(embeddings[rows].astype(np.float32))
            scores[rows, columns] = batch_scores[:, model_columns]
        return scores
