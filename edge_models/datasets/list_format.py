"""Annotation files of `path label` lines with no header, such as UCF101's."""

import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from edge_models.datasets.records import ListEntry
from edge_models.errors import DatasetError
from edge_models.utils.tables import HEADER_SEARCH_ROWS
from edge_models.video.source import MEDIA_SUFFIXES

MAX_LINE_LENGTH = 4096
# At most this many separators of a line are tried as the end of its path.
_MAX_SPLIT_CANDIDATES = 20

_COMMENT = re.compile(r"(^|\s)#(\s.*)?$")
_SEPARATOR_OR_END = re.compile(r"[\s,;|]+|$")
_MEDIA_SUFFIX = re.compile(rf"({'|'.join(map(re.escape, MEDIA_SUFFIXES))})\"?(?=[\s,;|]|$)", re.IGNORECASE)
# A path with a directory, or one word followed by numbers. A title has neither form.
_ENTRY_FORM = re.compile(r"\w[/\\]\w|^[^\s,;|]+([\s,;|]+\d+)+$")
_FRAME_COUNT_AND_LABEL = re.compile(r"\d+[\s,;|]+(.+)")
_QUOTED_FIELD = re.compile(r'"((?:[^"]|"")*)"')
# An integer as a spreadsheet with decimal commas saves it, such as `3,0`.
_DECIMAL_COMMA_INTEGER = re.compile(r"^(\d+),0+$")
# A further delimiter, or two numbers that look like a start and an end.
_SEVERAL_FIELDS = re.compile(r"[,;|\t]|^[\d.:]+ +[\d.:]+( |$)")

log = logging.getLogger(__name__)


def parse_list_entries(text: str, resolve_path: Callable[[str], Path | None]) -> Iterator[ListEntry]:
    """Yield an entry for each line of `text`, apart from comments, blank lines and a title.

    A path may contain spaces. It ends at its media suffix, or else where `resolve_path` finds a file for it.

    Raises:
        DatasetError: A line is binary or too long, or has more than a label after its path.
    """
    is_before_first_entry = True
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        if len(raw_line) > MAX_LINE_LENGTH or "\0" in raw_line:
            raise DatasetError(
                f"Line {line_number} is not of the form `path label`.", hint="Give a list in UTF-8."
            )
        line = _COMMENT.sub("", raw_line).strip(" \t\xa0,;|")
        if not line:
            continue
        fields = _split_after_path(line, resolve_path)
        if fields is None:
            if line.startswith("#"):
                continue
            if is_before_first_entry and line_number <= HEADER_SEARCH_ROWS and not _ENTRY_FORM.search(line):
                log.warning("Line %d of a list is taken as its title: %s", line_number, line[:60])
                continue
        is_before_first_entry = False
        file_name, remainder = fields or (line, "")
        yield ListEntry(f"line {line_number}", file_name, _parse_label(remainder, line_number))


def _split_after_path(line: str, resolve_path: Callable[[str], Path | None]) -> tuple[str, str] | None:
    """Split `line` into its path and the text of its label, or return None if no path is recognisable."""
    if suffix := _MEDIA_SUFFIX.search(line):
        return line[: suffix.end()].strip('"'), line[suffix.end() :]
    separators = list(_SEPARATOR_OR_END.finditer(line))[:_MAX_SPLIT_CANDIDATES]
    # The longest path that exists wins.
    for separator in reversed(separators):
        file_name = line[: separator.start()].strip('"')
        remainder = line[separator.end() :]
        if "/" in remainder or "\\" in remainder:
            continue
        path = resolve_path(file_name)
        if path is None:
            continue
        frame_count_match = _FRAME_COUNT_AND_LABEL.fullmatch(remainder)
        if not frame_count_match:
            return file_name, remainder
        # A directory's frame count may precede its label. After a file, the number is part of another name.
        if path.is_dir():
            return file_name, frame_count_match[1]
    return None


def _parse_label(remainder: str, line_number: int) -> str | None:
    """Extract the label from the text after a path, or return None if there is none."""
    label = remainder.strip().lstrip(",;|").strip()
    if quoted := _QUOTED_FIELD.fullmatch(label):
        return quoted[1].replace('""', '"')
    if _SEVERAL_FIELDS.search(_DECIMAL_COMMA_INTEGER.sub(r"\1", label)):
        raise DatasetError(
            f"Line {line_number} has more than a label after its path: {label[:60]!r}.",
            hint="Give the columns a header, such as `path,start,end,label`.",
        )
    return label or None
