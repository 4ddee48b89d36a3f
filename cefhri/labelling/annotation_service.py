"""An operator's edits to clips' annotations, with optimistic concurrency control and undo."""

import secrets
import threading
from collections.abc import Mapping
from typing import NamedTuple

from cefhri.storage.clip import SKIP_ANNOTATION, Clip
from cefhri.storage.clip_store import ClipStore
from edge_models.errors import InvalidArgumentError
from edge_models.schema import Manifest
from edge_models.video.person_clips import load_stored_clip

MAX_UNDO_COUNT = 1000


class AnnotationEdit(NamedTuple):
    """A compare-and-set of `Clip.annotation`: an action id, `SKIP_ANNOTATION`, or None if unannotated.

    Attributes:
        expected: The annotation that the clip had when the operator saw it.
        new: The annotation that the operator gave.
    """

    expected: str | None
    new: str


class EditResult(NamedTuple):
    """The outcome of an edit.

    Attributes:
        undo_token: The argument for `undo_change`, or None if nothing changed.
        conflicting_ids: The clips that were left unchanged, having been annotated elsewhere or removed.
    """

    undo_token: str | None
    conflicting_ids: list[int]


class _UndoRecord(NamedTuple):
    """The clips as they were before an edit, their new annotations by id, and the clip that a trim added."""

    original_clips: list[Clip]
    new_annotations: Mapping[int, str]
    trimmed_clip: Clip | None = None


class AnnotationService:
    """Applies edits to a cell's clips, and can undo the last `MAX_UNDO_COUNT` of them. It is thread-safe."""

    def __init__(self, store: ClipStore, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self._undo_records: dict[str, _UndoRecord] = {}
        self._lock = threading.Lock()

    def annotate_clips(self, edits: Mapping[int, AnnotationEdit]) -> EditResult:
        """Apply each of `edits`, by clip id, whose clip still has the expected annotation."""
        with self._lock:
            clips = self._store.get_clips(edits)
            changed_ids = self._store.compare_and_set_annotations(edits)
            conflicting_ids = sorted(edits.keys() - changed_ids)
            if not changed_ids:
                return EditResult(None, conflicting_ids)
            new_annotations = {clip_id: edits[clip_id].new for clip_id in changed_ids}
            original_clips = [clip for clip in clips if clip.id in new_annotations]
            return EditResult(
                self._add_undo_record(_UndoRecord(original_clips, new_annotations)), conflicting_ids
            )

    def trim_clip(self, clip_id: int, edit: AnnotationEdit, start_s: float, end_s: float) -> EditResult:
        """Store the span from `start_s` to `end_s` of a clip's file as a new clip, labelled `edit.new`.

        The original clip is marked as skipped.

        Raises:
            InvalidArgumentError: The span holds no frames.
        """
        with self._lock:
            clips = self._store.get_clips([clip_id])
            if not clips or clips[0].annotation != edit.expected:
                return EditResult(None, [clip_id])
            trimmed_id = self._add_trimmed_clip(clips[0], edit.new, start_s, end_s)
            self._store.compare_and_set_annotations({clip_id: (edit.expected, SKIP_ANNOTATION)})
            self._store.embeddings.transfer_embedding(clip_id, trimmed_id)
            record = _UndoRecord(clips, {clip_id: SKIP_ANNOTATION}, *self._store.get_clips([trimmed_id]))
            return EditResult(self._add_undo_record(record), [])

    def undo_change(self, undo_token: str) -> list[int]:
        """Revert an edit, except for clips that have been annotated again; return the reverted clips' ids.

        Raises:
            InvalidArgumentError: `undo_token` is unknown or used, or no clip can be reverted.
        """
        with self._lock:
            record = self._undo_records.pop(undo_token, None)
            if record is None:
                raise InvalidArgumentError(
                    "That change can no longer be undone.", hint="Find the clip under Labelled or Skipped."
                )
            reverted_ids = self._revert_annotations(record)
            if not reverted_ids:
                raise InvalidArgumentError(
                    "That clip has been answered again or removed since, so nothing was undone."
                )
            pseudo_labels = {clip.id: clip.pseudo_label for clip in record.original_clips}
            self._store.set_pseudo_labels(pseudo_labels, keep_existing=True)
            if record.trimmed_clip:
                self._store.embeddings.transfer_embedding(record.trimmed_clip.id, reverted_ids[0])
                self._store.remove_clips([record.trimmed_clip.id], is_forgotten=False)
            return reverted_ids

    def _add_trimmed_clip(self, clip: Clip, label: str, start_s: float, end_s: float) -> int:
        """Store a span of `clip`, preceded by the model's context frames, and return the new clip's id."""
        rate_hz = self._manifest.preprocessing.sample_rate_hz
        video_path = self._store.get_video_path(clip.id)
        frames = load_stored_clip(video_path, self._manifest.preprocessing, clip.framing)
        frame_count = len(frames.pixels)
        start_index = round(start_s * rate_hz)
        stop_index = min(round(end_s * rate_hz), frame_count)
        if not 0 <= start_index < stop_index:
            raise InvalidArgumentError(
                f"The clip has no frames from {start_s:g} s to {end_s:g} s.",
                hint="Move its start or its end.",
            )
        context_index = max(0, start_index - self._manifest.architecture.context_frame_count)
        dropped_s = (frame_count - stop_index) / rate_hz
        position = clip.stream_position
        return self._store.add_clip(
            frames.slice_frames(context_index, stop_index).encode(rate_hz),
            duration_s=(stop_index - start_index) / rate_hz,
            context_duration_s=(start_index - context_index) / rate_hz,
            label=label,
            predicted_label=clip.predicted_label,
            import_digest=clip.import_digest and f"{clip.import_digest}-{start_index}-{stop_index}",
            recorded_at=clip.recorded_at - dropped_s,
            parent_clip_id=clip.id,
            framing=clip.framing,
            stream_position=position._replace(time_s=position.time_s - dropped_s) if position else None,
        )

    def _revert_annotations(self, record: _UndoRecord) -> list[int]:
        """Restore the annotations that still have their edited value, and return those clips' ids.

        A trim is reverted only if the clip that it added is unchanged.
        """
        trimmed_clip = record.trimmed_clip
        if trimmed_clip and self._store.get_clips([trimmed_clip.id]) != [trimmed_clip]:
            return []
        return self._store.compare_and_set_annotations(
            {clip.id: (record.new_annotations[clip.id], clip.annotation) for clip in record.original_clips}
        )

    def _add_undo_record(self, record: _UndoRecord) -> str:
        """Store `record`, evict the oldest one beyond `MAX_UNDO_COUNT`, and return the new undo token."""
        undo_token = secrets.token_hex(8)
        self._undo_records[undo_token] = record
        if len(self._undo_records) > MAX_UNDO_COUNT:
            del self._undo_records[next(iter(self._undo_records))]
        return undo_token
