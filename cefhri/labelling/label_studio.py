"""Labels as Label Studio's tasks. The tasks refer to the cell's own files, so no video is copied."""

import json
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from pydantic import BaseModel, TypeAdapter, ValidationError

from cefhri.labelling.label_import import LabelRecord
from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from edge_models.errors import DatasetError
from edge_models.schema import Action

# The name of the CSV format's column, so that Label Studio's own CSV export can be imported too.
_CONTROL_NAME = "label"


class _ResultValue(BaseModel):
    choices: list[str] = []


class _Result(BaseModel):
    from_name: str = ""
    value: _ResultValue = _ResultValue()


class _Annotation(BaseModel):
    was_cancelled: bool = False
    result: list[_Result] = []


class _TaskData(BaseModel):
    clip: int | None = None
    key: str = ""
    cell: str = ""
    exported_label: str = ""


class _Task(BaseModel):
    data: _TaskData
    annotations: list[_Annotation] = []


def export_interface(actions: Sequence[Action], frame_rate_hz: float) -> bytes:
    """Return the XML labelling config of a Label Studio project: a video, and a choice of `actions`."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Header", value="$note")
    ElementTree.SubElement(view, "Video", name="video", value="$video", frameRate=f"{frame_rate_hz:g}")
    choices = ElementTree.SubElement(view, "Choices", name=_CONTROL_NAME, toName="video", showInline="true")
    for action in actions:
        ElementTree.SubElement(choices, "Choice", value=action.name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode").encode()


def export_tasks(store: ClipStore, actions: Sequence[Action]) -> bytes:
    """Return JSON with a task for every clip."""
    names_by_id: dict[str | None, str] = {action.id: action.name for action in actions}
    return json.dumps([_build_task(store, clip, names_by_id) for clip in store.list_clips()]).encode()


def parse_tasks(text: str) -> Iterator[LabelRecord]:
    """Yield a record for each label in the annotations of a JSON export. Predictions are ignored.

    Raises:
        DatasetError: `text` is not a list of tasks, or an annotated task identifies no clip.
    """
    try:
        tasks = TypeAdapter(list[_Task]).validate_json(text)
    except ValidationError as error:
        cause = _describe_first_error(error)
        raise DatasetError(
            f"The file does not hold Label Studio's tasks of a cell's clips ({cause}).",
            hint="Export them as JSON, not JSON-MIN.",
        ) from error
    for number, task in enumerate(tasks, 1):
        data = task.data
        labels = {label for annotation in task.annotations for label in _list_choices(annotation)}
        if labels and not (data.clip or data.key):
            raise DatasetError(
                f"Nothing was imported. Task {number} names no clip.",
                hint="Annotate only the exported tasks.",
            )
        # A correction may be a second annotation beside the exported one, which it then supersedes.
        corrections = labels - {data.exported_label}
        for label in sorted(corrections or labels):
            yield LabelRecord(f"task {number}", data.clip, data.key, label, data.exported_label, data.cell)


def _build_task(store: ClipStore, clip: Clip, names_by_id: dict[str | None, str]) -> dict[str, Any]:
    """Return the task for `clip`, with an operator's label as annotation and a pseudo-label as prediction."""
    annotations = []
    if clip.label in names_by_id:
        annotations.append(_build_choice(names_by_id[clip.label]))
    predictions = []
    if clip.pseudo_label in names_by_id:
        predictions.append(
            _build_choice(names_by_id[clip.pseudo_label]) | {"model_version": "model-labelled"}
        )
    data = {
        "video": f"/data/local-files/?d={store.get_video_path(clip.id).relative_to(store.directory)}",
        "note": f"Label what happens from {clip.context_duration_s:g} s on.",
        "cell": store.directory.name,
        "clip": clip.id,
        "key": clip.key,
        "exported_label": names_by_id.get(clip.label, ""),
    }
    return {"data": data, "annotations": annotations, "predictions": predictions}


def _build_choice(action_name: str) -> dict[str, Any]:
    """Return an annotation or prediction that chooses `action_name`."""
    value = {"choices": [action_name]}
    return {"result": [{"from_name": _CONTROL_NAME, "to_name": "video", "type": "choices", "value": value}]}


def _list_choices(annotation: _Annotation) -> list[str]:
    """Return the choices of the label control or, if it is absent, of any control; none if cancelled."""
    if annotation.was_cancelled:
        return []
    label_results = [result for result in annotation.result if result.from_name == _CONTROL_NAME]
    return [choice for result in label_results or annotation.result for choice in result.value.choices]


def _describe_first_error(error: ValidationError) -> str:
    """Return the task number, if any, the field and the message of the first validation error."""
    details = error.errors()[0]
    location = details["loc"]
    description = " ".join([*map(str, location[1:]), details["msg"]])
    if location and isinstance(location[0], int):
        return f"task {location[0] + 1}, {description}"
    return description
