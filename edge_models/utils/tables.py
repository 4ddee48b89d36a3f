"""Parsing user-supplied tables: delimited text in any common dialect, or JSON with a known schema."""

import csv
import functools
import io
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from edge_models.errors import DatasetError
from edge_models.schema import normalize_label

if TYPE_CHECKING:
    import _csv

MAX_FILE_BYTES = 100_000_000
# A title may precede the header, which must be among this many rows.
HEADER_SEARCH_ROWS = 20
_DELIMITERS = ",;\t|"

_Model = TypeVar("_Model", bound=BaseModel)


class Table(NamedTuple):
    """A delimited table, whose rows are parsed lazily.

    Attributes:
        header: The column names, normalized by `normalize_label`.
        rows: Each row's line number and its fields by column name, without empty rows and repeated headers.
            Iterating raises `DatasetError` at a malformed row.
        preamble: The rows above the header, such as a title.
    """

    header: list[str]
    rows: Iterator[tuple[int, dict[str, str]]]
    preamble: list[list[str]]

    def find_column(self, *names: str) -> str | None:
        """Return the first of `names` that is a column, or None. Raise `DatasetError` if it occurs twice."""
        column = next((name for name in names if name in self.header), None)
        if column and self.header.count(column) > 1:
            raise DatasetError(f"The file has two columns named {column}.", hint="Keep one.")
        return column


def decode_text(content: bytes, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Decode UTF-8 with an optional byte order mark. Raise `DatasetError` if it is invalid or too long."""
    if len(content) > max_bytes:
        raise DatasetError(f"The file is over {max_bytes // 10**6} MB.", hint="Split it.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DatasetError(
            "The file is not UTF-8 text.", hint="In a spreadsheet, save it as CSV UTF-8."
        ) from error


def parse_json(model_type: type[_Model], text: str, format_name: str) -> _Model:
    """Validate JSON `text` as `model_type`, or raise a `DatasetError` that names `format_name`."""
    try:
        return model_type.model_validate_json(text)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = " ".join(map(str, [*first_error["loc"], first_error["msg"]]))
        raise DatasetError(
            f"The file is not laid out as {format_name} ({cause}).", hint="Correct that entry."
        ) from error


def parse_table(
    text: str, is_header: Callable[[list[str]], bool], search_row_count: int = HEADER_SEARCH_ROWS
) -> Table | None:
    """Parse `text` with the first delimiter that yields a header, or return None if none does.

    `is_header` receives the normalized fields of each of the first `search_row_count` rows.
    """
    for delimiter in _DELIMITERS:
        lines = io.StringIO(text, newline="")
        create_reader = functools.partial(csv.reader, lines, delimiter=delimiter, skipinitialspace=True)
        header_reader = create_reader()
        preamble: list[list[str]] = []
        for _, row in itertools.islice(_read_numbered_rows(header_reader, 0), search_row_count):
            header = [normalize_label(field) for field in row]
            if is_header(header):
                # Without `strict`, an unclosed quote would consume the rest of the file.
                rows = _read_numbered_rows(create_reader(strict=True), header_reader.line_num)
                return Table(header, _convert_rows_to_dicts(header, rows), preamble)
            preamble.append(row)
    return None


def _read_numbered_rows(reader: "_csv.Reader", line_offset: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and stripped fields. `line_offset` lines precede the reader's."""
    line_number = line_offset + 1
    try:
        for row in reader:
            yield line_number, [field.strip() for field in row]
            line_number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise DatasetError(
            f"The file is not CSV from line {line_number} on ({error}).", hint="Check its quotes."
        ) from error


def _convert_rows_to_dicts(
    header: list[str], rows: Iterator[tuple[int, list[str]]]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Key each row's fields by `header`, padding short rows and omitting empty rows and repeated headers."""
    for line_number, row in rows:
        if any(row[len(header) :]):
            raise DatasetError(
                f"There are more fields than columns at line {line_number}.",
                hint="Quote any that hold a comma.",
            )
        if any(row) and not _is_repeated_header(row, header):
            yield line_number, dict(itertools.zip_longest(header, row[: len(header)], fillvalue=""))


def _is_repeated_header(row: list[str], header: list[str]) -> bool:
    """Return whether `row` equals `header` once normalized."""
    # The first comparison rejects nearly every row, and saves normalizing all its fields.
    return normalize_label(row[0]) == header[0] and [normalize_label(field) for field in row] == header
