"""The lifecycle of training runs: starting, resuming and recording them, and tracking the served version."""

import logging
from collections.abc import Callable
from dataclasses import replace

from safetensors import SafetensorError

from fl_coordinator.serialization.state import load_state
from fl_coordinator.serialization.tensors import unpack_tensors
from fl_coordinator.server.assessment import ClientAssessor, PlantAssessment
from fl_coordinator.server.retraction import (
    MAX_RESTART_COUNT,
    find_retracting_clients,
    update_forgotten_counts,
)
from fl_coordinator.server.round import Round
from fl_coordinator.server.run_controller import RunContext, RunController, RunResult
from fl_coordinator.server.run_scheduler import RunScheduler, SkippedRun
from fl_coordinator.server.run_state import RunSpec, RunState
from fl_coordinator.storage.registry import StoredVersion
from fl_coordinator.storage.reports import RunReport
from fl_coordinator.strategies.registry import select_strategy_type

log = logging.getLogger(__name__)


class RunManager:
    """Executes one run at a time.

    `clock` returns Unix time, for the training window and the reports. Every timeout uses `now_s`, which is
    on the monotonic clock.

    Attributes:
        selection: The registry's record of which version the clients are to serve.
        served_model: That version, or None for version 0.
        last_report: The newest report in the registry.
        scheduler: Decides when the next run starts.
        controller: Drives the run that is in progress, if any.
    """

    def __init__(self, context: RunContext, clock: Callable[[], float]) -> None:
        self._context = context
        self._registry = context.registry
        self._clock = clock
        self.selection = self._registry.get_selection()
        self.served_model = self._registry.get_version(self.selection.number)
        self.last_report = self._registry.get_last_report()
        self.scheduler = RunScheduler(context.plan, context.registry, context.client_manager)
        self.controller: RunController | None = None
        self._assessor = ClientAssessor(context.plan, context.client_manager)
        # When to look for a checkpoint: at the first tick, and again after a suspension.
        self._resume_at_s: float | None = float("-inf")

    @property
    def open_round(self) -> Round | None:
        """The open round of the run that is in progress, if any."""
        return self.controller.round if self.controller else None

    def assess_plant(self, now_s: float) -> PlantAssessment:
        """Return the plant's compatibility hash, and whether each enrolled client can take part in a run."""
        return self._assessor.assess_plant(self.served_model, now_s)

    def tick(self, now_s: float) -> None:
        """Resume, start or advance a run, whichever is due."""
        self._refresh_served_model()
        if self._resume_at_s is not None:
            if now_s < self._resume_at_s:
                return
            self._resume_from_checkpoint(now_s)
            self._resume_at_s = None
        if self.controller is None:
            self._start_run_if_due(now_s)
        else:
            self._advance_run(self.controller, now_s)

    def suspend_run(self, resume_at_s: float) -> None:
        """Discard the run's in-memory state, as a crash would, and resume from its checkpoint later."""
        self.controller = None
        self._resume_at_s = resume_at_s

    def get_blobs(self) -> dict[str, bytes]:
        """Return the packed tensors that clients may download, by SHA-256."""
        blobs = {}
        if self.served_model:
            blobs[self.served_model.version.weights.blob.sha256] = self.served_model.packed_tensors
        if self.controller:
            blobs[self.controller.round.task.weights.blob.sha256] = self.controller.broadcast_data
        return blobs

    def _refresh_served_model(self) -> None:
        """Reload the served version if a promotion, rollback or pin has changed the registry's selection."""
        selection = self._registry.get_selection()
        if selection != self.selection:
            self.served_model = self._registry.get_version(selection.number)
            self.selection = selection
            log.info("Cells are to serve version %d.", selection.number, extra={"event": "serving"})

    def _get_baseline_model(self, spec: RunSpec) -> StoredVersion | None:
        """Return the served version, unless the run's clients are incompatible and so do not serve it."""
        served_model = self.served_model
        if served_model and served_model.version.weights.compatibility_hash == spec.compatibility_hash:
            return served_model
        return None

    def _start_run_if_due(self, now_s: float) -> None:
        """Start a run, or record a skipped one, if the scheduler says so."""
        decision = self.scheduler.poll_next_run(self.assess_plant(now_s), now_s, self._clock())
        if isinstance(decision, RunSpec):
            state = self._create_run_state(decision)
            log_fields = {"event": "night", "night": state.strategy.run_id}
            log.info("A night starts with %d cells.", len(decision.input_digests), extra=log_fields)
            self._activate_run(state, now_s)
        elif isinstance(decision, SkippedRun):
            self._record_result(RunResult(decision.report), now_s)

    def _create_run_state(self, spec: RunSpec, *, allow_warm_start: bool = True) -> RunState:
        """Return the initial state of a run, with the strategy that the plan's recipe selects.

        It starts from the served tensors, unless a clip that they may have learnt from has been forgotten.
        """
        plan = self._context.plan
        baseline_model = self._get_baseline_model(spec)
        baseline_counts = (baseline_model.report.forgotten_counts or {}) if baseline_model else {}
        forgotten_counts = update_forgotten_counts(baseline_counts, self._context.client_manager)
        served_tensors = {}
        if allow_warm_start and baseline_model and forgotten_counts == baseline_counts:
            served_tensors = unpack_tensors(baseline_model.packed_tensors)
        return RunState(
            select_strategy_type(plan.recipe).create(plan.recipe, plan.labels, served_tensors),
            spec,
            started_at=self._clock(),
            baseline_version=self.selection.number,
            seed=plan.seed,
            forgotten_counts=forgotten_counts,
            is_warm_start=bool(served_tensors),
        )

    def _restart_run(self, controller: RunController, retracting_ids: list[str], now_s: float) -> None:
        """Begin the run again under a new id, which discards its updates and the clients' residuals.

        After `MAX_RESTART_COUNT` restarts, it continues without `retracting_ids`, or fails without a quorum.
        """
        previous_state = controller.state
        spec = previous_state.spec
        cause = f"clips of {', '.join(retracting_ids)} were forgotten or relabelled"
        may_retry = previous_state.restart_count < MAX_RESTART_COUNT
        excluded_ids = [] if may_retry else retracting_ids
        input_digests = {
            client_id: digest
            for client_id, digest in spec.input_digests.items()
            if client_id not in excluded_ids
        }
        if len(input_digests) < self._context.plan.min_client_count:
            self._record_result(controller.fail_run(f"The night failed: {cause} again and again."), now_s)
            return
        note = "It was left out, since its clips were forgotten or relabelled again and again."
        spec = replace(
            spec,
            input_digests=self.scheduler.refresh_input_digests(input_digests),
            client_notes=spec.client_notes | dict.fromkeys(excluded_ids, note),
        )
        state = self._create_run_state(spec, allow_warm_start=may_retry)
        state.started_at = previous_state.started_at
        state.restart_count = previous_state.restart_count + 1
        state.report_notes.append(f"The night began again, since {cause}.")
        log.info("%s", state.report_notes[0], extra={"event": "restarted", "night": state.strategy.run_id})
        self._activate_run(state, now_s)

    def _resume_from_checkpoint(self, now_s: float) -> None:
        """Resume the registry's unfinished run, if any. Record it as failed if it cannot be resumed."""
        checkpoint = self._registry.load_checkpoint()
        if not checkpoint:
            # The process may have been killed between recording a run and deleting its updates.
            self._context.delete_downloads()
            return
        state = self._load_compatible_state(checkpoint)
        if state is None:
            detail = "The night was stopped, since the config or cefhri itself was changed."
            report = RunReport(outcome="failed", detail=detail, start_time_s=self._clock())
            self._record_result(RunResult(report), now_s)
            return
        log.info(
            "The night goes on from where it was.", extra={"event": "resumed", "night": state.strategy.run_id}
        )
        client_manager = self._context.client_manager
        client_manager.reset_timeouts(now_s, state.spec.input_digests.keys() & client_manager.enrolled_ids)
        self._activate_run(state, now_s)

    def _load_compatible_state(self, checkpoint: bytes) -> RunState | None:
        """Return the state in `checkpoint`, or None if it is unreadable or for other labels or recipe."""
        try:
            state = load_state(RunState, checkpoint)
        except (ValueError, KeyError, SafetensorError):
            return None
        plan = self._context.plan
        if state.strategy.recipe != plan.recipe or state.strategy.labels != plan.labels:
            return None
        return state

    def _activate_run(self, state: RunState, now_s: float) -> None:
        """Make `state` the run in progress, and open its round."""
        for observer in tuple(self._context.observers):
            observer.on_run_started(state)
        self.controller = RunController(state, self._context, now_s, self._clock())

    def _advance_run(self, controller: RunController, now_s: float) -> None:
        """Advance the run, restart it after a retraction, or abort it after a rollback or revocation."""
        if controller.state.baseline_version != self.selection.number:
            detail = "The night was stopped, since another version was chosen by hand."
            self._record_result(controller.fail_run(detail), now_s)
            return
        if revoked_ids := controller.find_revoked_contributors():
            detail = f"The night was stopped, since it had learnt from {', '.join(revoked_ids)}, now revoked."
            self._record_result(controller.fail_run(detail), now_s)
            self.scheduler.cancel_retry_delay()
            return
        if retracting_ids := find_retracting_clients(controller.state, self._context.client_manager, now_s):
            self._restart_run(controller, retracting_ids, now_s)
            return
        baseline_model = self._get_baseline_model(controller.state.spec)
        baseline_report = baseline_model.report if baseline_model else None
        if result := controller.advance_run(baseline_report, now_s, self._clock()):
            self._record_result(result, now_s)

    def _record_result(self, result: RunResult, now_s: float) -> None:
        """Store a run's result in the registry, end the run, and serve its version if it has one."""
        report = result.report.model_copy(update={"end_time_s": result.report.end_time_s or self._clock()})
        self._registry.record_run(report, result.packed_tensors)
        self.controller = None
        self.last_report = report
        self.scheduler.handle_run_completed(report, now_s)
        level = logging.INFO if report.version else logging.WARNING
        log.log(level, "%s", report.detail, extra={"event": report.outcome, "night": report.run_id})
        self._refresh_served_model()
        for observer in tuple(self._context.observers):
            observer.on_run_completed(report)
        self._context.delete_downloads()
