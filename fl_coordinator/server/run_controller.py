"""Driving one training run through its rounds. It is checkpointed before each, so it survives a crash."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fl_coordinator.aggregation.bounds import UpdateWeight
from fl_coordinator.errors import CoordinatorError, QuorumError
from fl_coordinator.protocol.interfaces import Transport
from fl_coordinator.protocol.messages import BlobReference, ModelVersion, Task, WeightsReference
from fl_coordinator.serialization.state import dump_state
from fl_coordinator.serialization.tensors import pack_tensors
from fl_coordinator.server.candidate_review import review_candidate
from fl_coordinator.server.client_manager import ClientManager
from fl_coordinator.server.observer import RoundResult, RunObserver
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.server.retraction import StatusConfirmation
from fl_coordinator.server.round import Round
from fl_coordinator.server.run_state import RunState
from fl_coordinator.server.status import RunProgress
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.storage.reports import RoundRecord, RunReport, UpdateRecord
from fl_coordinator.strategies.phases.base import ClientUpdate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """How a run ended."""

    report: RunReport
    packed_tensors: bytes | None = None
    """Those of `report.version`, if the candidate was promoted."""


@dataclass(frozen=True)
class RunContext:
    """The parts of a coordinator that all its runs share."""

    plan: TrainingPlan
    registry: ModelRegistry
    client_manager: ClientManager
    transport: Transport
    observers: Sequence[RunObserver]

    @property
    def download_root(self) -> Path:
        """The directory that has a subdirectory of downloaded updates for each task."""
        return self.registry.path.parent / "updates"

    def delete_downloads(self, keep_task_id: str | None = None) -> None:
        """Delete the downloaded updates of every task except `keep_task_id`."""
        for task_directory in self.download_root.glob("*"):
            if task_directory.name != keep_task_id:
                shutil.rmtree(task_directory)


class RunController:
    """Opens and closes the rounds of one run. Constructing it opens the round at which `state` stands.

    `now_s` is always on the monotonic clock, and `wall_time_s` is Unix time.

    Attributes:
        state: The run's checkpointed state.
        round: The open round.
        broadcast_data: The packed tensors to which the open round's task refers.
    """

    round: Round
    broadcast_data: bytes

    def __init__(self, state: RunState, context: RunContext, now_s: float, wall_time_s: float) -> None:
        self.state = state
        self._context = context
        self._confirmation: StatusConfirmation | None = None
        self._open_round(now_s, wall_time_s)

    def advance_run(
        self, baseline_report: RunReport | None, now_s: float, wall_time_s: float
    ) -> RunResult | None:
        """Close the open round if it is due and open the next. Return the result if the run has ended.

        `baseline_report` is that of the served version, if the run's clients can serve it.
        """
        if self._confirmation:
            return self._finish_run(baseline_report) if self._confirmation.is_complete(now_s) else None

        state = self.state
        window = state.spec.enforced_window
        has_window_ended = window is not None and wall_time_s >= window.end
        is_past_training_deadline = window is not None and wall_time_s >= window.training_deadline

        self.round.tick(now_s)
        if is_past_training_deadline and state.strategy.stop_early():
            state.report_notes.append("Training was stopped by the end of the window.")
        elif has_window_ended or self._is_round_ready_to_close(now_s):
            if failure := self._complete_round(has_window_ended=has_window_ended):
                return failure
        else:
            return None

        if state.strategy.is_finished:
            self._confirmation = StatusConfirmation(
                self._context.client_manager, self._context.transport, now_s
            )
            return None
        if has_window_ended:
            return self.fail_run("The night failed: its window ended before the gate.")
        state.sampled_ids = ()
        self._open_round(now_s, wall_time_s)
        return None

    def fail_run(self, detail: str) -> RunResult:
        """Return the result of this run as a failure that `detail` explains."""
        return RunResult(self.state.create_report("failed", detail))

    def find_revoked_contributors(self) -> list[str]:
        """Return the clients that have had an update aggregated in this run and are no longer enrolled."""
        revoked_ids = self.state.spec.input_digests.keys() - self._context.client_manager.enrolled_ids
        return [
            client_id
            for client_id in sorted(revoked_ids)
            if any(client_id in record.updates for record in self.state.rounds)
        ]

    def get_progress(self) -> RunProgress:
        """Return a snapshot of the run's position."""
        strategy = self.state.strategy
        return RunProgress(
            run_id=strategy.run_id,
            started_at=self.state.started_at,
            phase=self.round.task.phase,
            round_number=min(strategy.phase_index + 1, len(strategy.phases)),
            max_round_count=len(strategy.phases),
            pending_ids=frozenset(self.round.pending_ids),
        )

    def _open_round(self, now_s: float, wall_time_s: float) -> None:
        """Open the round of the strategy's current phase. A resumed round keeps its participants."""
        state = self.state
        strategy = state.strategy
        phase = strategy.current_phase
        seed = (state.seed * 1000 + strategy.phase_index) % (1 << 31)
        if not state.sampled_ids:
            state.sampled_ids = self._sample_clients(seed, now_s)
            self._context.registry.save_checkpoint(dump_state(state))

        self.broadcast_data = pack_tensors(phase.get_broadcast_tensors())
        task = Task(
            id=f"{strategy.run_id}-{strategy.phase_index}",
            run_id=strategy.run_id,
            phase=phase.name,
            weights=self._create_weights_reference(self.broadcast_data),
            training=strategy.recipe.training,
            seed=seed,
            round_index=strategy.training_round_count,
            max_rounds=strategy.recipe.round_count,
        )
        self._context.delete_downloads(keep_task_id=task.id)

        deadline_s = now_s + self._context.plan.round_timeout_s
        window = state.spec.enforced_window
        # A straggler may take a third of the remaining window, which leaves time for the later rounds.
        self._straggler_deadline_s = now_s + (window.end - wall_time_s) / 3 if window else deadline_s
        download_directory = self._context.download_root / task.id
        self.round = Round(
            phase, task, state.sampled_ids, self._context.transport, download_directory, deadline_s
        )
        log.info(
            "Round %d of at most %d: %s.",
            strategy.phase_index + 1,
            len(strategy.phases),
            phase.name,
            extra={"event": "round", "night": strategy.run_id},
        )
        for observer in tuple(self._context.observers):
            observer.on_round_started(state, task)

    def _sample_clients(self, seed: int, now_s: float) -> tuple[str, ...]:
        """Have the current phase choose its participants from the run's clients that are still enrolled."""
        client_manager = self._context.client_manager
        client_ids = [
            client_id
            for client_id in self.state.spec.input_digests
            if client_id in client_manager.enrolled_ids
        ]
        all_available_ids = client_manager.get_available_ids(now_s)
        available_ids = [client_id for client_id in client_ids if client_id in all_available_ids]
        return self.state.strategy.current_phase.sample_clients(client_ids, available_ids, seed)

    def _get_quorum(self) -> int:
        """Return how many usable updates the open round needs."""
        return self.round.phase.get_quorum(self._context.plan.min_client_count)

    def _is_round_ready_to_close(self, now_s: float) -> bool:
        """Return whether the round can close. It awaits available clients until the straggler deadline."""
        awaited_ids: set[str] = set()
        if now_s < self._straggler_deadline_s:
            awaited_ids = self._context.client_manager.get_available_ids(now_s)
        return self.round.is_ready_to_close(awaited_ids, self._get_quorum(), now_s)

    def _complete_round(self, *, has_window_ended: bool) -> RunResult | None:
        """Aggregate the open round. If that fails, stop training early, or else return the run's failure."""
        state = self.state
        try:
            result = self._close_round()
            state.strategy.complete_round(result.updates, result.weights)
        except CoordinatorError as error:
            if has_window_ended:
                return self.fail_run("The night failed: its window ended.")
            if not state.strategy.stop_early():
                return self.fail_run(f"The night failed: {error}")
            note = f"Training ended early: {error}"
            state.report_notes.append(note)
            log.warning("%s", note, extra={"event": "cut_short", "night": state.strategy.run_id})
            return None
        # A run that resumes from an observer's dump of `state` must sample the next round's clients itself.
        state.sampled_ids = ()
        for observer in tuple(self._context.observers):
            observer.on_round_completed(state, result)
        return None

    def _close_round(self) -> RoundResult:
        """Weigh the open round's updates, and add the round to the run's records.

        Raises:
            QuorumError: Too few updates are usable.
        """
        updates = self.round.close()
        weights = self.round.phase.weigh_updates(updates)
        for client_id, weight in weights.items():
            if weight.is_rejected:
                self.round.exclude_client(client_id, weight.reason)
                del updates[client_id]
            elif weight.reason:
                self.round.add_note(client_id, f"bounded, as {weight.reason}")

        has_quorum = len(updates) >= self._get_quorum()
        task = self.round.task
        update_records = _create_update_records(updates, weights) if has_quorum else {}
        self.state.rounds.append(
            RoundRecord(task_id=task.id, phase=task.phase, updates=update_records, notes=self.round.notes)
        )
        self.state.absent_ids |= self.round.pending_ids | self.round.failed_ids
        if not has_quorum:
            raise QuorumError(
                f"{len(updates)} cells gave a usable answer, and `night.min_cells` is "
                f"{self._context.plan.min_client_count}."
            )
        return RoundResult(task, updates, weights)

    def _finish_run(self, baseline_report: RunReport | None) -> RunResult:
        """Review the finished strategy's candidate, and make it a new version if it is promoted."""
        state = self.state
        strategy = state.strategy
        registry = self._context.registry
        review = review_candidate(strategy, baseline_report, self._context.client_manager.enrolled_ids)
        if review.outcome != "promoted":
            return RunResult(state.create_report(review.outcome, review.reason))

        packed_tensors = pack_tensors(strategy.get_candidate_tensors())
        version = ModelVersion(
            number=registry.get_next_version_number(),
            weights=self._create_weights_reference(packed_tensors),
            # Without shared labels the heads stay on the clients, so two versions may have equal tensors.
            run_id=None if strategy.labels else strategy.run_id,
        )
        if registry.get_selection().is_pinned:
            sentences = [f"Version {version.number} passed the gate, and waits for the pin to be lifted."]
        else:
            sentences = [f"Version {version.number} was promoted."]
        if strategy.has_promotion_gate:
            sentences.append(review.reason)
        sentences += state.report_notes + strategy.get_report_notes()
        return RunResult(state.create_report("promoted", " ".join(sentences), version), packed_tensors)

    def _create_weights_reference(self, packed_tensors: bytes) -> WeightsReference:
        """Return the reference by which clients download `packed_tensors` as a model of this run."""
        return WeightsReference(
            compatibility_hash=self.state.spec.compatibility_hash,
            labels=self.state.strategy.labels,
            blob=BlobReference.from_bytes(packed_tensors),
        )


def _create_update_records(
    updates: Mapping[str, ClientUpdate], weights: Mapping[str, UpdateWeight]
) -> dict[str, UpdateRecord]:
    """Return the report's record of each aggregated update, by client id."""
    return {
        client_id: UpdateRecord(
            sha256=update.blob.sha256,
            size_bytes=update.blob.size_bytes,
            clip_count=update.clip_count,
            weight=weights[client_id].weight,
            scale=weights[client_id].scale,
        )
        for client_id, update in updates.items()
    }
