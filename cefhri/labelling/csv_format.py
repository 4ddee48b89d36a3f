"""Labels as CSV, for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo

from cefhri.labelling.label_import import LabelRecord
from cefhri.storage.clip_store import ClipStore
from edge_models.errors import DatasetError
from edge_models.schema import Action
from edge_models.utils.tables import parse_table

COLUMNS = (
    "clip",
    "label",
    "model_label",
    "skipped",
    "cell",
    "recorded_at",
    "duration_s",
    "file",
    "key",
    "exported_label",
)
# A spreadsheet evaluates a field that starts with =, +, - or @, and may also start a field after a semicolon
# or a tab. Export escapes such text with an apostrophe, and import removes it.
_FIELD_START = r"(^|[;\t\r\n])"
_FORMULA_LOOKAHEAD = r"(?=[\s\"']*[=+\-@\uff1d\uff0b\uff0d\uff20])"
_FORMULA = re.compile(_FIELD_START + _FORMULA_LOOKAHEAD)
_ESCAPED_FORMULA = re.compile(f"{_FIELD_START}'{_FORMULA_LOOKAHEAD}")
# A spreadsheet may save the id 3 as 3.0 or 3,00.
_CLIP_ID = re.compile(r"(\d{1,18})([.,]00?)?")


def export_csv(store: ClipStore, actions: Sequence[Action], time_zone: tzinfo | None) -> bytes:
    """Return a row for every clip, in UTF-8 with the byte order mark that Excel needs to detect it."""
    names_by_id: dict[str | None, str] = {action.id: action.name for action in actions}
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(COLUMNS)
    for clip in store.list_clips():
        label = names_by_id.get(clip.label, clip.label or "")
        recorded_at = datetime.fromtimestamp(clip.recorded_at, time_zone).astimezone(time_zone)
        row = {
            "clip": str(clip.id),
            "label": label,
            "model_label": names_by_id.get(clip.pseudo_label, clip.pseudo_label or ""),
            "skipped": "yes" if clip.skipped else "",
            "cell": store.directory.name,
            "recorded_at": recorded_at.isoformat(timespec="seconds"),
            "duration_s": f"{clip.duration_s:g}",
            "file": str(store.get_video_path(clip.id)),
            "key": clip.key,
            "exported_label": label,
        }
        writer.writerow([_FORMULA.sub(r"\1'", row[column]) for column in COLUMNS])
    return buffer.getvalue().encode("utf-8-sig", "replace")


def parse_csv(text: str) -> Iterator[LabelRecord]:
    """Iterate over the rows that have a label. `model_label` is ignored, or it would become an operator's.

    Raises:
        DatasetError: The header is missing or ambiguous or, during iteration, a row is malformed.
    """
    table = parse_table(text, _is_header)
    if not table:
        raise DatasetError(
            "The file has no header with `clip` and `label`.",
            hint="Export the labels, and fill in that file.",
        )
    for column in ("clip", "key", "label"):
        # Raises if the column occurs twice.
        table.find_column(column)
    return (_parse_row(row, f"line {line_number}") for line_number, row in table.rows if row["label"])


def _is_header(columns: list[str]) -> bool:
    """Return whether `columns` have a label and a way to identify the clip."""
    return "label" in columns and ("clip" in columns or "key" in columns)


def _parse_row(row: dict[str, str], location: str) -> LabelRecord:
    """Return the record of `row`, whose keys are the normalized column names."""
    clip_text = row.get("clip", "")
    clip_key = row.get("key", "")
    id_match = _CLIP_ID.fullmatch(clip_text)
    if not id_match and not clip_key:
        raise DatasetError(
            f"Nothing was imported. At {location}, the clip is {clip_text[:40]!r}.",
            hint="Give its id, in digits.",
        )
    return LabelRecord(
        location=location,
        clip_id=int(id_match[1]) if id_match else None,
        clip_key=clip_key,
        label=_ESCAPED_FORMULA.sub(r"\1", row["label"]),
        exported_label=_ESCAPED_FORMULA.sub(r"\1", row.get("exported label", "")),
        cell=row.get("cell", ""),
    )
