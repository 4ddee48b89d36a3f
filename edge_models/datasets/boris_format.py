"""The event tables that BORIS exports: aggregated (a row for each event) or tabular (START and STOP rows).

BORIS times an event from the start of its observation. That is the first player's media files one after
another, plus the observation's time offset.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from edge_models.datasets.csv_format import find_label_column
from edge_models.datasets.records import ListEntry
from edge_models.datasets.time_values import TimeParser
from edge_models.errors import DatasetError
from edge_models.schema import normalize_label
from edge_models.utils.tables import Table, parse_table
from edge_models.video.source import TimeSpan

# Up to version 7, a tabular export starts with its observation's settings and independent variables.
_MAX_PREAMBLE_ROWS = 200
_MEDIA_COLUMNS = ("media file name", "media file path", "media file")
_TYPE_COLUMNS = ("behavior type", "status")
_OFFSET_COLUMN = "time offset (s)"
_PLACEHOLDERS = ("NA", "LIVE", "Not found", "Not defined", "No focal subject")
_FIRST_PLAYER = re.compile(r"player #1: ?([^|]*)")


class _Event(NamedTuple):
    """A row, and its span on the observation's clock. `defect` says why it has none."""

    line_number: int
    row: dict[str, str]
    span: TimeSpan = (0, 0)
    defect: str = ""


def parse_boris_entries(text: str, label_column: str | None) -> Iterator[ListEntry] | None:
    """Return an iterator over the events of a BORIS export, or None if `text` is not one.

    The iterator raises `DatasetError` if a row is malformed, or its time cannot be related to a media file.
    """
    table = parse_table(text, _is_header, _MAX_PREAMBLE_ROWS)
    return None if table is None else _parse_table(table, label_column)


def _is_header(fields: list[str]) -> bool:
    """Return whether `fields` are the columns of an aggregated or a tabular export."""
    names = set(fields)
    has_times = "time" in names or {"start (s)", "stop (s)"} <= names
    return has_times and "behavior" in names and all(map(names.intersection, (_MEDIA_COLUMNS, _TYPE_COLUMNS)))


def _parse_table(table: Table, label_column: str | None) -> Iterator[ListEntry]:
    """Yield an entry for each event, or several if it continues into the next media file."""
    label_column = find_label_column(table, label_column or "behavior")
    type_column = table.find_column(*_TYPE_COLUMNS) or ""
    rows = [
        (line_number, {name: "" if value in _PLACEHOLDERS else value for name, value in row.items()})
        for line_number, row in table.rows
        # A note or a row of totals has neither.
        if row["behavior"] or row[type_column]
    ]
    is_aggregated = "start (s)" in table.header
    events = _read_aggregated_events(rows, type_column) if is_aggregated else _pair_events(rows, type_column)
    locator = _MediaLocator(table)
    for line_number, row, span, defect in events:
        file_name = row[locator.media_column]
        entry = ListEntry(f"line {line_number}", file_name, row[label_column], person=row.get("subject", ""))
        if defect:
            yield entry._replace(defect=defect)
            continue
        for file_name, file_span in locator.locate_span(row, span, line_number):
            yield entry._replace(file_name=file_name, span=file_span)


def _create_point_event(line_number: int, row: dict[str, str]) -> _Event:
    """Return the unusable event of a row whose type is POINT."""
    return _Event(line_number, row, defect=f"is the point event {row['behavior']!r}, which has no duration")


def _read_aggregated_events(rows: Iterable[tuple[int, dict[str, str]]], type_column: str) -> Iterator[_Event]:
    """Yield the event of each row of an aggregated export."""
    parser = TimeParser()
    for line_number, row in rows:
        if row[type_column].upper() == "POINT":
            yield _create_point_event(line_number, row)
        else:
            yield _Event(line_number, row, parser.parse_span(row["start (s)"], row["stop (s)"], line_number))


def _pair_events(rows: Iterable[tuple[int, dict[str, str]]], type_column: str) -> list[_Event]:
    """Pair each START row with the next STOP of the same observation, subject, behaviour and modifiers."""
    parser = TimeParser()
    events = []
    open_events: dict[tuple[str, ...], _Event] = {}
    timed_rows = [(parser.parse_seconds(row["time"], number), number, row) for number, row in rows]
    for time_s, line_number, row in sorted(timed_rows):
        key = tuple(
            normalize_label(value)
            for name, value in row.items()
            if name in ("observation id", "subject", "behavior") or name.startswith("modifier")
        )
        event_type = row[type_column].upper()
        if event_type == "POINT":
            events.append(_create_point_event(line_number, row))
        elif event_type not in ("START", "STOP"):
            raise DatasetError(
                f"At line {line_number}, the {type_column} is {row[type_column][:40]!r}.",
                hint="Give START, STOP or POINT.",
            )
        elif event_type == "START":
            if key in open_events:
                events.append(open_events[key])
            open_events[key] = _Event(line_number, row, (time_s, time_s), "is a START with no STOP")
        elif start := open_events.pop(key, None):
            events.append(start._replace(span=(start.span[0], time_s), defect=""))
        else:
            events.append(_Event(line_number, row, defect="is a STOP with no START"))
    return sorted([*events, *open_events.values()], key=lambda event: event.line_number)


class _MediaLocator:
    """Converts spans on an observation's clock to spans of its media files.

    Attributes:
        media_column: The column that names the file in which an event starts.
    """

    def __init__(self, table: Table) -> None:
        self.media_column = table.find_column(*_MEDIA_COLUMNS) or ""
        settings = [(normalize_label(row[0]), row[1]) for row in table.preamble if len(row) > 1]
        self._default_offset = dict(settings).get(_OFFSET_COLUMN, "")
        self._has_unmeasured_playlist = sum(name == "player #1" for name, _ in settings) > 1
        self._first_file_names: dict[str, str] = {}

    def locate_span(
        self, row: dict[str, str], span: TimeSpan, line_number: int
    ) -> list[tuple[str, TimeSpan]]:
        """Return each file that `span` overlaps, at least one, with that part in the file's own time."""
        offset_s = _parse_signed_seconds(row.get(_OFFSET_COLUMN) or self._default_offset or "0", line_number)
        start_s, end_s = max(0, span[0] - offset_s), span[1] - offset_s
        playlist = self._read_playlist(row, line_number)
        parts = []
        for file_name, duration_s in playlist:
            part = (round(max(0, start_s), 6), round(min(end_s, duration_s), 6))
            if part[0] < part[1]:
                parts.append((file_name, part))
            start_s, end_s = start_s - duration_s, end_s - duration_s
        return parts or [(playlist[0][0], (0, 0))]

    def _read_playlist(self, row: dict[str, str], line_number: int) -> list[tuple[str, float]]:
        """Return the first player's files with their durations. The last one's is infinite."""
        file_name = row[self.media_column]
        if first_player := _FIRST_PLAYER.match(row.get("source", "")):
            *file_names, last_file_name = first_player[1].split(";")
            if not file_names:
                return [(file_name or last_file_name, math.inf)]
            durations = row.get("media duration (s)", "").split("|")[0].split(";")[:-1]
            if len(durations) == len(file_names):
                durations_s = [_parse_signed_seconds(duration, line_number) for duration in durations]
                return [*zip(file_names, durations_s, strict=True), (last_file_name, math.inf)]
            self._has_unmeasured_playlist = True
        first_file_name = self._first_file_names.setdefault(row.get("observation id", ""), file_name)
        if self._has_unmeasured_playlist or file_name != first_file_name:
            raise DatasetError(
                f"The observation at line {line_number} has several media files, but not their durations.",
                hint="Export it with BORIS 9, which writes them.",
            )
        return [(file_name, math.inf)]


def _parse_signed_seconds(text: str, line_number: int) -> float:
    """Parse a time that may be negative, and may have another decimal mark than the events."""
    seconds = TimeParser().parse_seconds(text.removeprefix("-"), line_number)
    return -seconds if text.startswith("-") else seconds
