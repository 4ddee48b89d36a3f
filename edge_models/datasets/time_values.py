"""Parsing the times in an annotation table."""

import re

from edge_models.errors import DatasetError
from edge_models.video.source import TimeSpan

# [[hours:]minutes:]seconds, with an optional decimal mark and fraction, exponent and unit.
TIME_VALUE = re.compile(
    r"(?:(?:(\d{1,4}):)?(\d{1,5}):)?(\d{1,10}|(?=[.,]\d))"
    r"(?:([.,])(\d*))?([eE][+-]?\d{1,2})?(?: ?s)?"
)


class TimeParser:
    """Parses the times of one table, all of which must use the same decimal mark."""

    def __init__(self) -> None:
        self._decimal_marks: set[str] = set()

    def parse_span(self, start_text: str, end_text: str, line_number: int) -> TimeSpan:
        """Parse a start and an end. If either is missing, return an empty span, which the loader skips."""
        if not (start_text and end_text):
            return (0, 0)
        return self.parse_seconds(start_text, line_number), self.parse_seconds(end_text, line_number)

    def parse_seconds(self, text: str, line_number: int) -> float:
        """Convert seconds or h:mm:ss to seconds, or raise `DatasetError`."""
        match = TIME_VALUE.fullmatch(text)
        if match is None:
            raise DatasetError(
                f"At line {line_number}, the time is {text[:40]!r}.", hint="Give seconds, or h:mm:ss."
            )
        hours, minutes, seconds, decimal_mark, fraction, exponent = match.groups("")
        if decimal_mark:
            self._decimal_marks.add(decimal_mark)
        if len(self._decimal_marks) > 1:
            raise DatasetError(
                f"At line {line_number}, the time {text!r} has another decimal mark than those before it.",
                hint="Use one throughout, and none for thousands.",
            )
        return 3600 * int(hours or 0) + 60 * int(minutes or 0) + float(f"0{seconds}.{fraction}{exponent}")
