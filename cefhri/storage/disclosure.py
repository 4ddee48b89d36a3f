"""Disclosure control: which clips may enter the per-label sums, so that no sum reveals a single clip."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cefhri.storage import paths
from cefhri.storage.clip import Clip
from edge_models.errors import StorageError
from edge_models.utils.files import atomic_write

_RECORD_ADAPTER = TypeAdapter(dict[str, set[int]])
# In place of a label, which is never empty: the clips that the sums of a lost record may have contained.
_LOST_RECORD_KEY = ""

log = logging.getLogger(__name__)


class DisclosureControl:
    """Records which clips each label's last transmitted sum contained, to prevent differencing attacks.

    The record is stored twice. If both files are corrupted, any clip that `get_trained_ids` returns may have
    been in any sum, so a label's next sum must contain two other clips.
    """

    def __init__(self, cell_directory: Path, get_trained_ids: Callable[[], set[int]] | None = None) -> None:
        self._record_path = cell_directory / paths.DISCLOSED_CLIPS_RECORD
        self._copy_path = self._record_path.with_suffix(".copy.json")
        self._get_trained_ids = get_trained_ids
        # A status, on the client's event loop, may repair the record while a task updates it.
        self._lock = threading.RLock()

    def select_disclosable_clips(self, clips: Iterable[Clip], label_ids: Collection[str]) -> list[Clip]:
        """Return those of `clips` with a label in `label_ids` that may enter the next sums.

        A label's sum must not contain exactly one clip, nor differ from its previous sum by exactly one.
        """
        candidates = [clip for clip in clips if clip.label in label_ids]
        disclosed_ids = self.load_disclosed_ids()
        selected_ids: set[int] = set()
        for label, clip_ids in _group_ids_by_label(candidates).items():
            if not _is_blocked_by_lost_record(label, clip_ids, disclosed_ids):
                selected_ids |= _select_disclosable_ids(clip_ids, disclosed_ids.get(label, set()))
        return [clip for clip in candidates if clip.id in selected_ids]

    def describe_lost_record(self, clips: Iterable[Clip]) -> str | None:
        """Return which labels of `clips` are withheld because the record was lost, or None if none is."""
        disclosed_ids = self.load_disclosed_ids()
        blocked_labels = [
            repr(label)
            for label, clip_ids in sorted(_group_ids_by_label(clips).items())
            if len(clip_ids) > 1 and _is_blocked_by_lost_record(label, clip_ids, disclosed_ids)
        ]
        if not blocked_labels:
            return None
        return (
            f"{self._record_path.name} was damaged. So that no sum reveals a single clip, each of these "
            f"actions is withheld until two more clips are labelled with it: {', '.join(blocked_labels)}."
        )

    def record_disclosure(self, clips: Iterable[Clip]) -> None:
        """Record `clips` as the contents of their labels' sums. Other labels keep their record."""
        with self._lock:
            self.save_disclosed_ids(self.load_disclosed_ids() | _group_ids_by_label(clips))

    def save_disclosed_ids(self, ids_by_label: dict[str, set[int]]) -> None:
        """Replace the whole record with `ids_by_label`."""
        for path in (self._record_path, self._copy_path):
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(_RECORD_ADAPTER.dump_json(ids_by_label))

    def load_disclosed_ids(self) -> dict[str, set[int]]:
        """Return the clip ids in each label's last sum.

        Raises:
            StorageError: The record and its copy are corrupted, and there is no `get_trained_ids`.
        """
        with self._lock:
            existing_paths = list(filter(Path.exists, (self._record_path, self._copy_path)))
            for path in existing_paths:
                with suppress(ValidationError):
                    return _RECORD_ADAPTER.validate_json(path.read_bytes())
            return self._replace_lost_record() if existing_paths else {}

    def _replace_lost_record(self) -> dict[str, set[int]]:
        """Save and return a record in which any trained clip may have been in any label's last sum."""
        if self._get_trained_ids is None:
            raise StorageError(
                f"{self._record_path} is corrupted.", hint="Start the cell, whose trainer replaces it."
            )
        log.warning("%s is corrupted, so each action's next sum needs two new clips.", self._record_path)
        record = {_LOST_RECORD_KEY: self._get_trained_ids()}
        self.save_disclosed_ids(record)
        return record


def _is_blocked_by_lost_record(label: str, clip_ids: set[int], disclosed_ids: dict[str, set[int]]) -> bool:
    """Return whether a sum of `clip_ids` could differ by one clip from a sum whose record was lost."""
    if label in disclosed_ids or _LOST_RECORD_KEY not in disclosed_ids:
        return False
    return len(clip_ids - disclosed_ids[_LOST_RECORD_KEY]) <= 1


def _select_disclosable_ids(current_ids: set[int], previous_ids: set[int]) -> set[int]:
    """Return the subset of one label's `current_ids` that may be summed after a sum of `previous_ids`."""
    selected_ids = current_ids
    if len(current_ids ^ previous_ids) == 1:
        was_clip_added = previous_ids < current_ids
        # An added clip waits for a second one. After a removal, the newest clip is withheld too.
        selected_ids = previous_ids if was_clip_added else current_ids - {max(current_ids)}
    return selected_ids if len(selected_ids) > 1 else set()


def _group_ids_by_label(clips: Iterable[Clip]) -> dict[str, set[int]]:
    """Return the ids of `clips`, keyed by label. Every clip must be labelled."""
    ids_by_label: dict[str, set[int]] = {}
    for clip in clips:
        ids_by_label.setdefault(str(clip.label), set()).add(clip.id)
    return ids_by_label
