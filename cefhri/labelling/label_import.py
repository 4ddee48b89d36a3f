"""Validation and storage of labels that were made outside the cell, whatever their file format."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from edge_models.errors import CefhriError, DatasetError
from edge_models.schema import Action, find_action, normalize_label


class LabelRecord(NamedTuple):
    """One label of an imported file. The strings that the file does not give are empty.

    Attributes:
        location: Where it is in the file, such as "line 3".
        clip_id: Identifies the clip if there is no `clip_key`.
        clip_key: The clip's `Clip.key`.
        label: The name or id of an action.
        exported_label: The label that the clip had when the file was exported.
        cell: The cell that the file was exported from.
    """

    location: str
    clip_id: int | None
    clip_key: str
    label: str
    exported_label: str = ""
    cell: str = ""


class ImportResult(NamedTuple):
    """The number of clips that an import did and did not change, and the records whose clips are missing."""

    changed_count: int
    unchanged_count: int
    missing_locations: list[str]

    @property
    def summary(self) -> str:
        """The result as text for the operator."""
        if not (self.changed_count or self.unchanged_count):
            return "The file holds no labels. Fill in its `label` column, or annotate its tasks."
        text = f"Imported {self.changed_count} labels; {self.unchanged_count} needed no change."
        if self.missing_locations:
            text += (
                f" This cell lacks the clips of {len(self.missing_locations)} more,"
                f" the first at {self.missing_locations[0]}."
            )
        return text


class _ResolvedLabel(NamedTuple):
    """An action id, and the location of the first record that gives it to a clip."""

    action_id: str
    location: str


def apply_label_records(
    store: ClipStore, actions: Sequence[Action], records: Iterable[LabelRecord], *, replace: bool
) -> ImportResult:
    """Store the labels of `records` atomically.

    Raises:
        DatasetError: A record is invalid, the cell has none of the clips, or a label would change an
            operator's annotation and `replace` is false. Nothing is stored then.
    """
    clips_by_id = {clip.id: clip for clip in store.list_clips()}
    clips_by_key = {clip.key: clip for clip in clips_by_id.values()}
    resolver = _LabelResolver(actions)
    missing_locations = []
    matched_ids = set()
    for record in records:
        if record.clip_key:
            clip = clips_by_key.get(record.clip_key.lower())
        else:
            _check_cell_name(record, store.directory.name)
            clip = clips_by_id.get(record.clip_id or 0)
        if clip is None:
            missing_locations.append(record.location)
            continue
        matched_ids.add(clip.id)
        # An unedited record must not overwrite the cell's annotation, which may be newer.
        if normalize_label(record.label) != normalize_label(record.exported_label) or clip.annotation is None:
            resolver.add_record(record, clip)
    if missing_locations and not matched_ids:
        raise DatasetError(
            f"This cell has none of the file's {len(missing_locations)} labelled clips.",
            hint="They are another cell's, or have expired.",
        )
    changes = {
        clip_id: label
        for clip_id, label in resolver.labels_by_clip_id.items()
        if label.action_id != clips_by_id[clip_id].label
    }
    if not replace:
        _check_no_overwrite(changes, clips_by_id)
    store.set_labels({clip_id: label.action_id for clip_id, label in changes.items()})
    return ImportResult(len(changes), len(matched_ids) - len(changes), missing_locations)


class _LabelResolver:
    """Resolves the records' labels to action ids, and collects one for each clip."""

    def __init__(self, actions: Sequence[Action]) -> None:
        self.labels_by_clip_id: dict[int, _ResolvedLabel] = {}
        self._actions = actions
        self._action_ids_by_label: dict[str, str] = {action.id: action.id for action in actions}

    def add_record(self, record: LabelRecord, clip: Clip) -> None:
        """Collect the label of `record`; raise DatasetError if it is unknown or an earlier record differs."""
        action_id = self._resolve_action_id(record, clip)
        first = self.labels_by_clip_id.setdefault(clip.id, _ResolvedLabel(action_id, record.location))
        if first.action_id != action_id:
            raise DatasetError(
                f"Nothing was imported. Clip {clip.id} is {first.action_id!r} at {first.location} "
                f"and {action_id!r} at {record.location}.",
                hint="Keep one.",
            )

    def _resolve_action_id(self, record: LabelRecord, clip: Clip) -> str:
        """Return the id of the action that `record` names. A clip may keep the id of a retired action."""
        if record.label in self._action_ids_by_label:
            return self._action_ids_by_label[record.label]
        if record.label == clip.label:
            return record.label
        try:
            action_id = find_action(self._actions, record.label).id
        except CefhriError as error:
            raise DatasetError(
                f"Nothing was imported. At {record.location}, {error.message}", hint=error.hint
            ) from error
        self._action_ids_by_label[record.label] = action_id
        return action_id


def _check_cell_name(record: LabelRecord, cell: str) -> None:
    """Raise DatasetError if `record` names a cell other than `cell`, whose clip ids mean other clips."""
    if record.cell and record.cell.casefold() != cell.casefold():
        raise DatasetError(
            f"Nothing was imported. The clip at {record.location} is of the cell {record.cell[:70]!r}.",
            hint="Import the file there, or keep its `key` column.",
        )


def _check_no_overwrite(changes: dict[int, _ResolvedLabel], clips_by_id: dict[int, Clip]) -> None:
    """Raise DatasetError if any of `changes` is to a clip that an operator has labelled or skipped."""
    annotated_ids = [clip_id for clip_id in changes if clips_by_id[clip_id].annotation is not None]
    if annotated_ids:
        raise DatasetError(
            f"Nothing was imported. {len(annotated_ids)} clips were skipped or have another label here, "
            f"such as clip {annotated_ids[0]} at {changes[annotated_ids[0]].location}.",
            hint="To replace those, import it again with `replace`.",
        )
