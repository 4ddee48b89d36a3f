"""How the demo displays the coordinator's log."""

import logging

import pytest

from cefhri.demo.plant import format_coordinator_line
from cefhri.logs import create_json_handler


@pytest.mark.parametrize(
    ("level", "extra", "expected_text"),
    [
        ("INFO", {"event": "start"}, None),
        ("INFO", {"event": "page"}, None),
        ("WARNING", {"event": "page"}, "warning: Coordinating"),
        ("INFO", {"event": "round"}, "Coordinating"),
        ("INFO", {}, "Coordinating"),
    ],
)
def test_a_record_is_hidden_by_its_event_and_not_by_its_text(level, extra, expected_text):
    record = logging.makeLogRecord({"msg": "Coordinating", "levelname": level, **extra})
    assert format_coordinator_line(create_json_handler().format(record)) == expected_text


@pytest.mark.parametrize("line", ["error: The broker did not start.", "{not JSON", "12"])
def test_a_line_that_is_not_a_json_object_is_unchanged(line):
    assert format_coordinator_line(line) == line
