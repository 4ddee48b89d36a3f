"""What an experiment stores on disk: the result of a finished training run, and a checkpoint until then."""

import functools
import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError

from cefhri.simulation.results import CurvePoint
from edge_models.datasets import SkippedFile
from edge_models.evaluation.results import EvaluationResult
from edge_models.utils.files import atomic_write
from fl_coordinator.serialization.state import dump_state, load_state
from fl_coordinator.server.run_state import RunState
from fl_coordinator.storage.reports import RunReport

_SOURCE_PACKAGES = ("cefhri", "edge_models", "fl_coordinator")

_RecordT = TypeVar("_RecordT")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """The result of one simulated training run.

    Attributes:
        key: The hash of the run's inputs, which is also the name of its directory.
        report: The coordinator's report.
        evaluation: The served model's result on the validation videos.
        curve: The learning curve. It is empty unless it was requested.
        trained_parameters: The number of parameters that the run trained.
        uploaded_bytes: The MQTT bytes that each cell sent.
        downloaded_bytes: The MQTT bytes that each cell received.
        skipped: The training videos that could not be imported.
    """

    key: str
    report: RunReport
    evaluation: EvaluationResult
    curve: list[CurvePoint]
    trained_parameters: int
    uploaded_bytes: list[int]
    downloaded_bytes: list[int]
    skipped: list[SkippedFile]


@dataclass
class RunCheckpoint:
    """The state of an unfinished training run after its last completed round.

    Attributes:
        skipped: The training videos that could not be imported.
        run_state: The coordinator's state, or None before the first round has completed.
        curve: The points of the learning curve so far.
        sent_bytes: The broker's count of the bytes sent, by participant.
        received_bytes: The broker's count of the bytes received, by participant.
    """

    skipped: list[SkippedFile]
    run_state: RunState | None = None
    curve: list[CurvePoint] = field(default_factory=list)
    sent_bytes: dict[str, int] = field(default_factory=dict)
    received_bytes: dict[str, int] = field(default_factory=dict)


def compute_result_key(*inputs: object) -> str:
    """Hash the `repr` of `inputs` into the key of a stored result.

    The project's source code is hashed too, so that a result is never reused after the code has changed.
    """
    return hashlib.sha256(repr((inputs, _hash_source_code())).encode()).hexdigest()[:16]


@functools.cache
def _hash_source_code() -> str:
    """Return the SHA-256 of all Python files in `_SOURCE_PACKAGES`."""
    digest = hashlib.sha256()
    for package in _SOURCE_PACKAGES:
        for path in sorted(Path(str(files(package))).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def escape_skipped(skipped: Iterable[SkippedFile]) -> list[SkippedFile]:
    """Escape the bytes of file names that are not valid UTF-8, so that `skipped` can be stored as JSON."""

    def escape_text(text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    return [SkippedFile(Path(escape_text(str(path))), escape_text(reason)) for path, reason in skipped]


def save_record(record: RunResult | RunCheckpoint, path: Path) -> None:
    """Write `record` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(dump_state(record))


def load_record(record_type: type[_RecordT], path: Path) -> _RecordT | None:
    """Load the record at `path`, or return None if it is missing or corrupted."""
    if not path.exists():
        return None
    try:
        return load_state(record_type, path.read_bytes())
    except (ValueError, KeyError, SafetensorError):
        log.warning("%s is corrupted or from another version, so that night is run again.", path)
        return None
