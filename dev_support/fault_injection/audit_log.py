"""The records that the worker processes write for the audit, and the hooks that write them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy

from cefhri.federation.trainer_interface import InterruptCheck, TaskResult, Trainer, TrainerWrapper
from edge_models.utils.files import atomic_write
from fl_coordinator.protocol.messages import Task
from fl_coordinator.serialization.tensors import Tensors, pack_tensors, unpack_tensors
from fl_coordinator.server.observer import RoundResult, RunObserver
from fl_coordinator.server.run_state import RunState
from fl_coordinator.strategies.closed_form_head import ClosedFormHeadStrategy
from fl_coordinator.strategies.phases.lda_statistics import LdaStatisticsPhase
from fl_coordinator.strategies.phases.training import TrainingPhase

# The names under which a round's tensors are saved.
DELTAS_BEFORE = "deltas_before"
DELTAS_AFTER = "deltas_after"
CLASS_SUMS = "class_sums"


class LabelRecord(NamedTuple):
    """A label that a cell's clip store has acknowledged."""

    cell: str
    clip_id: int
    label: str | None
    video_sha256: str


@dataclass(frozen=True)
class AuditLog:
    """Files in `directory` that several processes write, any of which can be killed at any time."""

    directory: Path

    @property
    def process_log_path(self) -> Path:
        """The file to which all worker processes append their log messages."""
        return self.directory / "processes.log"

    def append_label(self, record: LabelRecord) -> None:
        """Append `record` to the list of labels, in a single write."""
        with self._labels_path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def load_labels(self) -> list[LabelRecord]:
        """Load all label records."""
        return [LabelRecord(*json.loads(line)) for line in self._labels_path.read_text().splitlines()]

    def save_update(self, packed_tensors: bytes) -> None:
        """Save a client's update under its SHA-256, by which a round's record refers to it."""
        self._write_file(hashlib.sha256(packed_tensors).hexdigest(), packed_tensors)

    def load_update(self, sha256: str) -> Tensors:
        """Load and dequantize the update with the digest `sha256`."""
        return unpack_tensors((self.directory / sha256).read_bytes())

    def save_round_tensors(self, task_id: str, name: str, tensors: Tensors) -> None:
        """Save `tensors` of the round `task_id` under `name`, replacing those of an earlier attempt."""
        self._write_file(f"{task_id}.{name}", safetensors.numpy.save(tensors))

    def load_round_tensors(self, task_id: str, name: str) -> Tensors:
        """Load the tensors of the round `task_id` that were saved under `name`."""
        return safetensors.numpy.load_file(self.directory / f"{task_id}.{name}")

    @property
    def _labels_path(self) -> Path:
        """The file with one JSON `LabelRecord` per line."""
        return self.directory / "labels.jsonl"

    def _write_file(self, filename: str, data: bytes) -> None:
        """Write `data` atomically."""
        with atomic_write(self.directory / filename) as temporary_path:
            temporary_path.write_bytes(data)


class UpdateRecorder(TrainerWrapper):
    """A trainer that saves each result of `wrapped` in `audit_log`, before the client sends it."""

    def __init__(self, wrapped: Trainer, audit_log: AuditLog) -> None:
        super().__init__(wrapped)
        self._audit_log = audit_log

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Run `task` on the wrapped trainer, and save its result."""
        result = super().run_task(task, tensors, check_interrupt)
        self._audit_log.save_update(pack_tensors(result.tensors))
        return result


class AggregateRecorder(RunObserver):
    """An observer that saves the aggregate of each training round and statistics round in `audit_log`.

    It writes before the coordinator's next checkpoint, so every round in a report has its tensors.
    """

    def __init__(self, audit_log: AuditLog) -> None:
        self._audit_log = audit_log

    def on_round_started(self, state: RunState, task: Task) -> None:
        """Save the global deltas from which a training round starts."""
        if task.phase == TrainingPhase.name:
            self._audit_log.save_round_tensors(task.id, DELTAS_BEFORE, state.strategy.parameter_deltas)

    def on_round_completed(self, state: RunState, result: RoundResult) -> None:
        """Save the global deltas after a training round, or the class sums after a statistics round."""
        strategy = state.strategy
        task = result.task
        if task.phase == TrainingPhase.name:
            self._audit_log.save_round_tensors(task.id, DELTAS_AFTER, strategy.parameter_deltas)
        elif task.phase == LdaStatisticsPhase.name:
            assert isinstance(strategy, ClosedFormHeadStrategy) and strategy.pooled_statistics
            groups = strategy.pooled_statistics.groups
            class_sums = {group: moments.class_sums for group, moments in groups.items()}
            self._audit_log.save_round_tensors(task.id, CLASS_SUMS, class_sums)
