"""Terminal output of the commands: results on standard output, progress and logs on standard error."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from edge_models.utils.progress import ProgressTracker
from edge_models.utils.text import escape_control_characters

if TYPE_CHECKING:
    from cefhri.config.settings import Config
    from edge_models.datasets import SkippedFile

MAX_SKIPPED_PRINTED = 50

_ItemT = TypeVar("_ItemT")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class ConsoleLogHandler(logging.Handler):
    """A log handler that prints through `console`, so that records do not corrupt a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message of `record`, with the prefix `warning: ` if its level is above INFO."""
        prefix = "warning: " if record.levelno > logging.INFO else ""
        console.print(f"{prefix}{escape_control_characters(record.getMessage())}")


def create_progress_bar() -> Progress:
    """Create a progress display on standard error that shows the percentage and the elapsed time."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        redirect_stdout=sys.stdout.isatty(),
    )


def track_progress(items: Sequence[_ItemT], description: str) -> Iterator[_ItemT]:
    """Yield `items` while showing a progress bar."""
    with create_progress_bar() as progress_bar:
        yield from progress_bar.track(items, description=description)


@contextmanager
def show_elapsed_time(description: str) -> Iterator[ProgressTracker]:
    """Show the elapsed time of an operation of unknown length.

    If the operation raises, the display is erased, so that a rejected input prints only its error.

    Yields:
        A tracker that adds a temporary progress bar for a step of known length.
    """
    progress_bar = create_progress_bar()

    def track_step(items: Sequence[_ItemT], step_description: str) -> Iterator[_ItemT]:
        task_id = progress_bar.add_task(step_description)
        yield from progress_bar.track(items, task_id=task_id)
        progress_bar.remove_task(task_id)

    progress_bar.add_task(description, total=None)
    progress_bar.start()
    try:
        yield track_step
    except BaseException:
        # `Progress.stop` would print an empty line when standard error is not a terminal.
        progress_bar.live.transient = True
        progress_bar.live.stop()
        raise
    progress_bar.stop()


def print_result(as_json: bool, fields: dict[str, Any], text: str) -> None:
    """Print `fields` as one line of JSON if `as_json` is true, and otherwise print `text`."""
    print(json.dumps(fields) if as_json else escape_control_characters(text), flush=True)


def format_timestamp(timestamp_s: float, config: "Config") -> str:
    """Format a Unix timestamp to the minute, in the plant's time zone."""
    return datetime.fromtimestamp(timestamp_s, config.night.tzinfo).strftime("%Y-%m-%d %H:%M")


def report_skipped(skipped: Iterable["SkippedFile"]) -> list[dict[str, str]]:
    """Print up to `MAX_SKIPPED_PRINTED` skipped files, and return all of them as JSON objects."""
    entries = [{"path": str(path), "reason": reason} for path, reason in skipped]
    for entry in entries[:MAX_SKIPPED_PRINTED]:
        path_prefix = "" if entry["path"] in entry["reason"] else f"{entry['path']}: "
        console.print(escape_control_characters(f"skipped: {path_prefix}{entry['reason']}"))
    if len(entries) > MAX_SKIPPED_PRINTED:
        console.print(f"skipped: {len(entries) - MAX_SKIPPED_PRINTED} more, which --json lists.")
    return entries
