"""Logging setup for the project's packages."""

import logging

PACKAGES = ("cefhri", "cefhri_ros", "edge_models", "fl_coordinator")


def set_log_handler(handler: logging.Handler) -> None:
    """Make `handler` the only handler of each logger in `PACKAGES`, at level INFO."""
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)


def create_json_handler(**static_fields: str) -> logging.Handler:
    """Create a handler that writes each record as one line of JSON to standard error.

    A line has `time`, `level`, `message`, the `static_fields` and the record's `extra` fields.
    """
    from pythonjsonlogger.json import JsonFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(
            ["levelname", "message"],
            rename_fields={"levelname": "level"},
            static_fields=static_fields,
            timestamp="time",
        )
    )
    return handler
