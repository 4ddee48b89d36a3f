"""Callbacks through which the simulator, benchmarks and tests follow training runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from fl_coordinator.aggregation.bounds import UpdateWeight
from fl_coordinator.protocol.messages import Task
from fl_coordinator.server.run_state import RunState
from fl_coordinator.storage.reports import RunReport
from fl_coordinator.strategies.phases.base import ClientUpdate


@dataclass(frozen=True)
class RoundResult:
    """The inputs of one aggregation. The mappings are keyed by client id."""

    task: Task
    updates: Mapping[str, ClientUpdate]
    """Those that were aggregated. Load their tensors within the callback, before their files are deleted."""
    weights: Mapping[str, UpdateWeight]
    """Also of the clients that the bounds rejected."""


class RunObserver:
    """Receives the events of training runs. Each method does nothing unless it is overridden.

    Callbacks run inside the coordinator's `tick`, which treats an OSError as a full disk. `state` is the live
    object, and must not be modified.
    """

    def on_run_started(self, state: RunState) -> None:
        """Handle the start of a run, or its resumption from a checkpoint."""

    def on_round_started(self, state: RunState, task: Task) -> None:
        """Handle the opening of a round, whose checkpoint has been written."""

    def on_round_completed(self, state: RunState, result: RoundResult) -> None:
        """Handle a successful aggregation. A round that fails or is abandoned has no such event.

        The strategy has advanced, and the next checkpoint is not yet written. Unless the strategy is
        finished, a run can resume from a dump of `state`.
        """

    def on_run_completed(self, report: RunReport) -> None:
        """Handle a report that has been recorded, even that of a skipped run."""
