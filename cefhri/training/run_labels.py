"""The labels that a cell has trained on in its latest run, so that a correction can restart that run."""

from collections.abc import Iterable

from pydantic import BaseModel, Field, ValidationError

from cefhri.storage import paths
from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from edge_models.utils.files import atomic_write


class _Record(BaseModel):
    """The contents of the record's file."""

    run_id: str | None = None
    labels: dict[int, str | None] = Field(default_factory=dict)
    """By clip id, the label with which the run first used each clip."""


class RunLabelRecord:
    """A file in the cell's directory, so that a restart of the trainer does not hide a correction."""

    def __init__(self, clip_store: ClipStore) -> None:
        self._clip_store = clip_store
        self._path = clip_store.directory / paths.RUN_LABELS_RECORD

    def add_clips(self, run_id: str, clips: Iterable[Clip]) -> None:
        """Record the labels that people gave to `clips`, and discard those of any other run."""
        record = self._load_record()
        previous_labels = record.labels if record.run_id == run_id else {}
        labels = {clip.id: clip.label for clip in clips if not clip.pseudo_label} | previous_labels
        new_record = _Record(run_id=run_id, labels=labels)
        if new_record != record:
            with atomic_write(self._path) as temporary_path:
                temporary_path.write_text(new_record.model_dump_json(), encoding="utf-8")

    def find_stale_run_id(self, labelled_clips: Iterable[Clip]) -> str | None:
        """Return the recorded run's id if one of its clips is still stored, with another label or none."""
        record = self._load_record()
        current_labels = {clip.id: clip.label for clip in labelled_clips}
        changed_ids = [
            clip_id for clip_id, label in record.labels.items() if current_labels.get(clip_id) != label
        ]
        # A clip that is gone has expired, or is counted as forgotten.
        return record.run_id if changed_ids and self._clip_store.get_clips(changed_ids) else None

    def _load_record(self) -> _Record:
        """Read the record, which is empty if its file is missing or corrupted."""
        try:
            return _Record.model_validate_json(self._path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return _Record()
