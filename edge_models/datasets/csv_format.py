"""Annotation tables with a header, listing whole clips or, as in InHARD, time spans of long recordings."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from edge_models.datasets.records import ListEntry
from edge_models.datasets.time_values import TIME_VALUE, TimeParser
from edge_models.errors import DatasetError
from edge_models.schema import normalize_label
from edge_models.utils.tables import Table, parse_table
from edge_models.video.source import MEDIA_SUFFIXES

# The normalized names that each column may have, in order of preference.
_PATH_COLUMNS = (
    "path",
    "file path",
    "video path",
    "file name",
    "filename",
    "file",
    "video",
    "video id",
    "clip",
    "recording",
    "media file name",
    "media file path",
    "media file",
)
_LABEL_COLUMNS = ("meta action label", "label", "action label", "class", "action", "behavior", "behaviour")
_PERSON_COLUMNS = ("subject", "person")
_SUBSET_COLUMNS = ("subset", "split")
_TIME_COLUMN_TEMPLATES = ("action {} rgb sec", "{} s", "{} sec", "{} seconds", "{} (s)", "{} time", "{}")
# A column that seems to hold times, perhaps in other units. Ignoring it would label whole recordings.
_TIME_LIKE_COLUMN = re.compile(r"start|begin|\bt?end|stop|onset|offset|^(from|to|in|out|t0|t1)$")
# The same holds for a range such as `1-3` or `[1, 3]` in one field, and for a position beside a duration.
_RANGE_COLUMN = re.compile(r"segment|interval|range|span|time")
_RANGE_VALUE = re.compile(r"[\d.,:]+ *(-|to) *[\d.,:]+|[\[(]+[\d.: ]+,[\d.: ]+[\])]+")
_POSITION_COLUMN = re.compile(r"(time|timestamp|position|t)( |$)")
_POSITION_VALUE = re.compile(r"\d{1,5}([.,]\d*)?")
_DURATION_COLUMN = re.compile(r"(duration|length)( |$)")
# Annotation tools such as Label Studio and VIA export regions as JSON in one field.
_JSON_OBJECT = re.compile(r'\[?\{ *"')


class _Columns(NamedTuple):
    """The name of the column for each field, or None if the table has none."""

    path: str
    label: str
    person: str | None
    subset: str | None
    start: str | None
    end: str | None


def parse_csv_entries(text: str, label_column: str | None) -> Iterator[ListEntry] | None:
    """Return an iterator over the entries of a delimited table, or None if `text` has no header.

    The iterator raises `DatasetError` if a required column is missing, or a row is malformed.
    """
    table = parse_table(text, _is_header)
    return None if table is None else _parse_rows(table, label_column)


def find_label_column(table: Table, label_column: str | None) -> str:
    """Return the column `label_column`, or by default a usual one. Raise `DatasetError` if absent."""
    label = table.find_column(*((normalize_label(label_column),) if label_column else _LABEL_COLUMNS))
    if not label:
        raise DatasetError(
            f"The table has no column {label_column or 'label'!r}.",
            hint=f"Give --label-column one of: {_format_column_names(table)}.",
        )
    return label


def _format_column_names(table: Table) -> str:
    """Join the names of the columns of `table`, for an error message."""
    return ", ".join(filter(None, table.header))[:500]


def _is_header(fields: list[str]) -> bool:
    """Return whether a row has several fields, among them a path column's name but no media file's name."""
    has_path_column = len(fields) > 1 and any(field in _PATH_COLUMNS for field in fields)
    return has_path_column and not any(field.endswith(tuple(MEDIA_SUFFIXES)) for field in fields)


def _parse_rows(table: Table, label_column: str | None) -> Iterator[ListEntry]:
    """Yield an entry for each row of `table`, apart from notes and rows of totals."""
    columns = _find_columns(table, label_column)
    time_parser = TimeParser()
    first_row_by_file: dict[str, dict[str, str]] = {}
    for line_number, row in table.rows:
        file_name = row[columns.path]
        lacks_start = columns.start is not None and not row[columns.start]
        is_note = not row[columns.label] and (not file_name or lacks_start)
        if is_note:
            continue
        if _JSON_OBJECT.match(row[columns.label]):
            raise DatasetError(
                f"At line {line_number}, the label is JSON: {row[columns.label][:60]}",
                hint="Convert the export to one row for each span, with the columns `path,start,end,label`.",
            )
        span = None
        if columns.start and columns.end:
            span = time_parser.parse_span(row[columns.start], row[columns.end], line_number)
        else:
            first_row = first_row_by_file.setdefault(file_name, row)
            _reject_unrecognized_spans(first_row, row, columns.label, line_number)
        person = row[columns.person] if columns.person else ""
        subset = row[columns.subset] if columns.subset else ""
        yield ListEntry(f"line {line_number}", file_name, row[columns.label], span, person, subset)


def _find_columns(table: Table, label_column: str | None) -> _Columns:
    """Identify the columns of `table`. Raise `DatasetError` if it lacks labels or has unusable times."""
    path = table.find_column(*_PATH_COLUMNS)
    assert path, "A header has a path column."
    person = table.find_column(*_PERSON_COLUMNS)
    subset = table.find_column(*_SUBSET_COLUMNS)
    label = find_label_column(table, label_column)
    start = table.find_column(*(template.format("start") for template in _TIME_COLUMN_TEMPLATES))
    end = table.find_column(
        *(template.format(word) for word in ("end", "stop") for template in _TIME_COLUMN_TEMPLATES)
    )
    if not (start and end) and any(map(_TIME_LIKE_COLUMN.search, table.header)):
        raise DatasetError(
            "The table's times need the columns `start` and `end`, in seconds.",
            hint=f"It has: {_format_column_names(table)}.",
        )
    return _Columns(path, label, person, subset, start, end)


def _reject_unrecognized_spans(
    first_row: dict[str, str], row: dict[str, str], label_column: str, line_number: int
) -> None:
    """Raise `DatasetError` if `row` seems to be a span, or differs from its file's `first_row` in time."""
    for column, value in row.items():
        is_position = _POSITION_COLUMN.match(column) and _POSITION_VALUE.fullmatch(value)
        is_range = _RANGE_COLUMN.search(column) and _RANGE_VALUE.fullmatch(value)
        if is_range or (is_position and any(map(_DURATION_COLUMN.match, row))):
            raise DatasetError(
                f"At line {line_number}, {column!r} seems to give a time span.",
                hint="Give spans as the columns `start` and `end`, in seconds. Otherwise remove the column.",
            )
        if column not in ("", label_column) and value != first_row[column] and TIME_VALUE.fullmatch(value):
            raise DatasetError(
                f"Line {line_number} repeats a file with another {column!r}.",
                hint="If its rows are time spans, give them the columns `start` and `end`. "
                "Otherwise keep one.",
            )
