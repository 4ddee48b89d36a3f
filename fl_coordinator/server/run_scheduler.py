"""Deciding when a training run starts, and with which clients."""

from dataclasses import dataclass

from fl_coordinator.protocol.limits import HEARTBEAT_INTERVAL_S, MIN_CLIP_COUNT
from fl_coordinator.server.assessment import PlantAssessment
from fl_coordinator.server.client_manager import ClientManager
from fl_coordinator.server.compatibility import find_model_settings
from fl_coordinator.server.input_digest import compute_input_digest, format_plan_inputs
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.server.run_state import RunSpec
from fl_coordinator.server.schedule import WindowOccurrence
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.storage.reports import RunOutcome, RunReport

# A run with unchanged inputs is attempted again after this long.
RETRY_INTERVAL_S = 3600.0
# A requested run waits only for the clients to answer the coordinator's call.
REQUEST_DEBOUNCE_S = 2 * HEARTBEAT_INTERVAL_S
# Continuous labelling delays a run by at most this multiple of the debounce time.
MAX_DEBOUNCE_FACTOR = 5

_DAY_S = 86_400
# A clock that is set back to less than this before a window's start does not repeat the window's run.
_MAX_CLOCK_STEP_S = 3600
_MAX_NAMED_CLIENTS = 8
# The outcomes of a run that produced a candidate.
_CANDIDATE_OUTCOMES: tuple[RunOutcome, ...] = ("promoted", "dropped")


@dataclass(frozen=True)
class SkippedRun:
    """The scheduler's decision that a window or a request has passed without a run."""

    report: RunReport


@dataclass(frozen=True)
class _Participants:
    """The clients with which a run can start now."""

    compatibility_hash: str
    input_digests: dict[str, str]


@dataclass(frozen=True)
class _Blocked:
    """Why no run can start now, as a clause for users."""

    reason: str


class RunScheduler:
    """Starts a run on request, or in the plan's window once enough clients have new labels.

    `now_s` is always on the monotonic clock, and `wall_time_s` is Unix time.

    Attributes:
        blocked_reason: Why a run that is due has not started.
    """

    def __init__(self, plan: TrainingPlan, registry: ModelRegistry, client_manager: ClientManager) -> None:
        self.blocked_reason: str | None = None
        self._plan = plan
        self._registry = registry
        self._client_manager = client_manager
        self._plan_inputs = format_plan_inputs(plan)
        self._trained_digests = self._load_trained_digests()
        self._attempted_digests: dict[str, str] = {}
        self._retry_at_s = 0.0
        self._debounce_start_s: float | None = None
        self._open_window: WindowOccurrence | None = None
        self._has_checked_downtime = False
        self._first_future_window_name: str | None = None

    def poll_next_run(
        self, assessment: PlantAssessment, now_s: float, wall_time_s: float
    ) -> RunSpec | SkippedRun | None:
        """Return a run to start, a skipped run to record, or None if there is nothing to do yet.

        Call this only between runs.
        """
        if not self._has_checked_downtime:
            if missed_run := self._find_window_missed_in_downtime(wall_time_s):
                return missed_run
            self._has_checked_downtime = True

        self._release_future_windows(wall_time_s)
        current_window = self._get_current_window(wall_time_s)
        window_name = current_window.name if current_window else None
        if skipped_run := self._update_open_window(current_window, assessment, wall_time_s):
            return skipped_run

        request_deadline_s = self._registry.get_run_request_deadline_s()
        is_requested = request_deadline_s is not None
        if not is_requested and not self._is_run_scheduled():
            self.blocked_reason = None
            self._debounce_start_s = None
            return None

        selection = self._select_participants(assessment, now_s, is_requested=is_requested)
        if isinstance(selection, _Blocked):
            self.blocked_reason = selection.reason
            has_request_expired = request_deadline_s is not None and wall_time_s > request_deadline_s
            return (
                self._skip_blocked_run(window_name, wall_time_s, assessment) if has_request_expired else None
            )
        self.blocked_reason = None
        self._attempted_digests = selection.input_digests
        enforced_window = None if is_requested else self._open_window
        model_settings = find_model_settings(
            self._client_manager.get_healthy_statuses(),
            selection.compatibility_hash,
            self._plan.model_settings,
        )
        return RunSpec(
            selection.compatibility_hash,
            selection.input_digests,
            window_name,
            enforced_window,
            assessment.get_client_notes(),
            model_settings,
        )

    def refresh_input_digests(self, input_digests: dict[str, str]) -> dict[str, str]:
        """Return `input_digests` updated to the clients' latest statuses, for a run that begins again."""
        statuses = self._client_manager.get_healthy_statuses()
        self._attempted_digests = input_digests | {
            client_id: compute_input_digest(statuses[client_id], self._plan_inputs)
            for client_id in input_digests.keys() & statuses.keys()
        }
        return self._attempted_digests

    def handle_run_completed(self, report: RunReport, now_s: float) -> None:
        """Take note of a recorded report, so that the same inputs do not start another run at once."""
        self._trained_digests = self._load_trained_digests()
        self.blocked_reason = None
        if report.outcome != "skipped":
            self._retry_at_s = now_s + RETRY_INTERVAL_S

    def cancel_retry_delay(self) -> None:
        """Allow the inputs of the last run to be attempted again before `RETRY_INTERVAL_S` has passed."""
        self._attempted_digests = {}

    def _release_future_windows(self, wall_time_s: float) -> None:
        """Let each window that is yet to open have a run, even if it had one while the clock was ahead."""
        if self._plan.window is None:
            return
        window_name = self._plan.window.get_next(wall_time_s + _MAX_CLOCK_STEP_S).name
        if window_name != self._first_future_window_name:
            self._registry.clear_windows_from(window_name)
            self._first_future_window_name = window_name

    def _get_current_window(self, wall_time_s: float) -> WindowOccurrence | None:
        """Return the occurrence of the plan's window that contains `wall_time_s`, if any."""
        if self._plan.window is None:
            return None
        window = self._plan.window.get_current_or_next(wall_time_s)
        return window if window.start <= wall_time_s else None

    def _update_open_window(
        self, current_window: WindowOccurrence | None, assessment: PlantAssessment, wall_time_s: float
    ) -> SkippedRun | None:
        """Track the window in which a run may still start. Report one that has just closed unused."""
        previous_window = self._open_window
        is_open = current_window is not None and wall_time_s < current_window.training_deadline
        self._open_window = current_window if is_open else None
        if previous_window is None or previous_window == self._open_window:
            return None
        if self.blocked_reason and not self._registry.get_window_outcomes(previous_window.name):
            return self._skip_blocked_run(previous_window.name, previous_window.start, assessment)
        return None

    def _is_run_scheduled(self) -> bool:
        """Return whether the plan has no window, or one is open that has produced no candidate yet."""
        if self._plan.window is None:
            return True
        if self._open_window is None:
            return False
        return self._registry.get_window_outcomes(self._open_window.name).isdisjoint(_CANDIDATE_OUTCOMES)

    def _select_participants(
        self, assessment: PlantAssessment, now_s: float, *, is_requested: bool
    ) -> _Participants | _Blocked:
        """Return the eligible clients, or why they cannot start."""
        # Any other obstacle restarts the debounce period.
        debounce_start_s = now_s if self._debounce_start_s is None else self._debounce_start_s
        self._debounce_start_s = None

        statuses = self._client_manager.get_healthy_statuses()
        eligible_clients = {
            client_id: statuses[client_id]
            for client_id, client in assessment.clients.items()
            if client.exclusion_reason is None
        }
        if assessment.compatibility_hash is None or not eligible_clients:
            return _Blocked(_describe_empty_plant(assessment))
        input_digests = {
            client_id: compute_input_digest(status, self._plan_inputs)
            for client_id, status in eligible_clients.items()
        }
        idle_digests = {
            client_id: digest
            for client_id, digest in input_digests.items()
            if not eligible_clients[client_id].is_busy
        }
        if len(idle_digests) < self._plan.min_client_count:
            return _Blocked(
                f"{len(input_digests)} cells have enough labels, {len(idle_digests)} of those are not busy, "
                f"and `night.min_cells` is {self._plan.min_client_count}"
            )
        if not is_requested and (blocked := self._check_for_new_inputs(idle_digests, now_s)):
            return blocked
        if now_s < self._get_debounce_end_s(debounce_start_s, is_requested=is_requested):
            self._debounce_start_s = debounce_start_s
            return _Blocked("cells or labels are still changing")

        return _Participants(assessment.compatibility_hash, input_digests)

    def _check_for_new_inputs(self, idle_digests: dict[str, str], now_s: float) -> _Blocked | None:
        """Block a run whose inputs have already been trained on, or were attempted too recently."""
        if idle_digests.items() <= self._trained_digests.items():
            return _Blocked("no cell that is free has new labels")
        if idle_digests.items() <= self._attempted_digests.items() and now_s < self._retry_at_s:
            return _Blocked("the last night is tried again only after an hour")
        return None

    def _get_debounce_end_s(self, debounce_start_s: float, *, is_requested: bool) -> float:
        """Return when clients and labels will have been unchanged for long enough, or the delay's limit."""
        debounce_s = self._plan.debounce_s
        if is_requested:
            debounce_s = min(debounce_s, REQUEST_DEBOUNCE_S)
        return min(
            self._client_manager.last_change_s + debounce_s,
            debounce_start_s + MAX_DEBOUNCE_FACTOR * debounce_s,
        )

    def _find_window_missed_in_downtime(self, wall_time_s: float) -> SkippedRun | None:
        """Report the latest window if it opened and closed after the last report."""
        last_report = self._registry.get_last_report()
        if self._plan.window is None or last_report is None:
            return None
        window = self._plan.window.get_current_or_next(wall_time_s - _DAY_S)
        if not last_report.end_time_s < window.start < window.end <= wall_time_s:
            return None
        report = RunReport(
            outcome="skipped",
            detail="The night was skipped: the coordinator was not running.",
            window_name=window.name,
            start_time_s=window.start,
            end_time_s=window.end,
        )
        return SkippedRun(report)

    def _skip_blocked_run(
        self, window_name: str | None, start_time_s: float, assessment: PlantAssessment
    ) -> SkippedRun:
        """Report a run that `blocked_reason` has prevented."""
        detail = f"The night was skipped: {self.blocked_reason}."
        return SkippedRun(
            RunReport(
                outcome="skipped",
                detail=detail,
                window_name=window_name,
                start_time_s=start_time_s,
                client_notes=assessment.get_client_notes() or None,
            )
        )

    def _load_trained_digests(self) -> dict[str, str]:
        """Return the input digests of the last run that produced a candidate.

        Earlier runs do not count, because each run fits its head from scratch.
        """
        last_report = self._registry.get_last_report(*_CANDIDATE_OUTCOMES)
        return last_report.input_digests if last_report else {}


def _describe_empty_plant(assessment: PlantAssessment) -> str:
    """Return the clause that says why no client is eligible."""
    online_clients = {
        client_id: client for client_id, client in assessment.clients.items() if client.is_online
    }
    if not online_clients:
        return "no cell is connected"
    unable_ids = [
        client_id for client_id, client in online_clients.items() if client.fault or client.model_mismatch
    ]
    if not unable_ids:
        return f"no cell has {MIN_CLIP_COUNT} usable labelled clips"
    subject = ", ".join(unable_ids) if len(unable_ids) <= _MAX_NAMED_CLIENTS else f"{len(unable_ids)} cells"
    return (
        f"{subject} cannot take part, and no other connected cell has {MIN_CLIP_COUNT} usable labelled clips"
    )
