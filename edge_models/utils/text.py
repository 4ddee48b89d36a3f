"""Keeping control characters in users' text away from terminals and exported files."""

import re

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
"""A character that drives a terminal, breaks a line, reorders the text after it or is invalid in XML."""


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text`, except a newline, with its Python escape sequence."""
    return CONTROL_CHARACTER.sub(lambda match: match[0] if match[0] == "\n" else ascii(match[0])[1:-1], text)
