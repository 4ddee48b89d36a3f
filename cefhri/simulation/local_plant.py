"""A plant in one process: the real coordinator and clients, connected by an in-memory broker."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace

from cefhri.config.settings import Config
from cefhri.errors import SimulationError
from cefhri.federation.client import FederatedClient
from cefhri.federation.credentials import ClientCredentials, initialize_plant
from cefhri.federation.shared_settings import build_shared_settings
from cefhri.federation.trainer_interface import Trainer
from cefhri.simulation.deferred_executor import DeferredExecutor
from cefhri.simulation.in_memory_broker import InMemoryBroker
from fl_coordinator.protocol.limits import HEARTBEAT_INTERVAL_S
from fl_coordinator.server.coordinator import Coordinator
from fl_coordinator.server.observer import RoundResult, RunObserver
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.server.run_state import RunState
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.storage.reports import RunReport

# The coordinator's name on the broker. No cell's name is empty.
_COORDINATOR_NAME = ""
# Both are in simulated time. The first is added to the plan's `debounce_s`.
_START_TIMEOUT_S = 5 * HEARTBEAT_INTERVAL_S
_DELIVERY_TIMEOUT_S = 10 * HEARTBEAT_INTERVAL_S


class _RoundRecorder(RunObserver):
    """An observer that queues the run's state for each completed round, to be handled outside the tick."""

    def __init__(self) -> None:
        self.completed_rounds: deque[RunState] = deque()

    def on_round_completed(self, state: RunState, result: RoundResult) -> None:
        """Queue `state`."""
        self.completed_rounds.append(state)


class LocalPlant:
    """A coordinator, and a federated client for each of `trainers`, which are keyed by cell name.

    The plan's training window is ignored. With `parallel`, each cell computes on its own thread.
    """

    def __init__(
        self, config: Config, plan: TrainingPlan, trainers: Mapping[str, Trainer], *, parallel: bool = False
    ) -> None:
        self.broker = InMemoryBroker(config.plant)
        authority = initialize_plant(config, trainers)
        self.coordinator = Coordinator(
            replace(plan, window=None, settings=build_shared_settings(config)),
            ModelRegistry(config.registry_path),
            authority,
            self.broker.create_transport(_COORDINATOR_NAME),
        )
        self.broker.handlers[_COORDINATOR_NAME] = self.coordinator
        self._executor = DeferredExecutor(parallel=parallel)
        for name, trainer in trainers.items():
            self.broker.handlers[name] = FederatedClient(
                ClientCredentials(config, name), trainer, self.broker.create_transport(name), self._executor
            )

    def step(self) -> None:
        """Step the broker once, and run the jobs that the clients have submitted.

        Raises:
            SimulationError: A cell's computation failed, or the coordinator cannot write to its disk.
        """
        self.broker.step()
        self._executor.run_pending_jobs()
        if disk_error := self.coordinator.disk_error:
            raise SimulationError(disk_error.message, hint=disk_error.hint)

    def run_training(self, on_round_end: Callable[[RunState], None] | None = None) -> RunReport | None:
        """Step until a training run has ended and the cells have its model.

        Args:
            on_round_end: Called with the live state after each step in which a round was aggregated.

        Returns:
            The run's report, or None if no run starts.
        """
        if not self._wait_for_run_start():
            return None
        recorder = _RoundRecorder()
        self.coordinator.add_observer(recorder)
        try:
            while self.coordinator.is_training:
                self.step()
                while on_round_end and recorder.completed_rounds:
                    on_round_end(recorder.completed_rounds.popleft())
        finally:
            self.coordinator.remove_observer(recorder)
        self._wait_for_model_delivery()
        return self.coordinator.get_status(self.broker.now_s).last_report

    def _wait_for_run_start(self) -> bool:
        """Step until a training run is active. Return False on timeout."""
        deadline_s = self.broker.now_s + self.coordinator.plan.debounce_s + _START_TIMEOUT_S
        while not self.coordinator.is_training:
            if self.broker.now_s > deadline_s:
                return False
            self.step()
        return True

    def _wait_for_model_delivery(self) -> None:
        """Step until every cell has installed or rejected the served version, or until the timeout."""
        deadline_s = self.broker.now_s + _DELIVERY_TIMEOUT_S
        while not self.coordinator.is_model_delivered(self.broker.now_s) and self.broker.now_s < deadline_s:
            self.step()
