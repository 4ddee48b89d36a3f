"""A summary of the plant's live state, for its page, its metrics and `cefhri status`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from fl_coordinator.errors import CoordinatorError
from fl_coordinator.protocol.limits import MIN_CLIP_COUNT
from fl_coordinator.protocol.messages import Label, hash_label_id, parse_version_number
from fl_coordinator.protocol.wire_model import WireModel
from fl_coordinator.server.status import CoordinatorStatus, RunProgress

ClientState = Literal["absent", "faulty", "twin", "other model", "busy", "working", "few labels", "ready"]
"""A client's state, as users see it. Where several apply, the first in this list is shown."""

# Above this number, pending clients are counted and not named.
_MAX_NAMED_CLIENTS = 8


class ClientOverview(WireModel):
    """An enrolled client. The optional fields are None until it has sent a status."""

    state: ClientState = "absent"
    clip_count: int | None = Field(None, alias="clips")
    version: int | None = None
    certificate_expiry_s: int | None = Field(None, alias="certificate_expires")
    error_message: str | None = Field(None, alias="trouble")


class ActionOverview(WireModel):
    """How many clips operators have labelled with an action, and on how many clients, as last reported."""

    clip_count: int = Field(alias="clips")
    client_count: int = Field(alias="cells")


class RunOverview(WireModel):
    """The progress of the active training run."""

    start_time_s: float = Field(alias="started")
    phase: str
    round_number: int = Field(alias="round")
    """Counted from 1."""
    max_rounds: int = Field(alias="rounds")
    pending_clients: tuple[str, ...] = Field(alias="waiting")
    """The clients whose results the open round waits for."""

    @classmethod
    def from_progress(cls, progress: RunProgress) -> "RunOverview":
        """Convert the coordinator's snapshot of its active run."""
        return cls(
            start_time_s=progress.started_at,
            phase=progress.phase,
            round_number=progress.round_number,
            max_rounds=progress.max_round_count,
            pending_clients=tuple(sorted(progress.pending_ids)),
        )

    def format_pending_clients(self) -> str:
        """Return the names of the pending clients if there are a few, otherwise their number."""
        if 0 < len(self.pending_clients) <= _MAX_NAMED_CLIENTS:
            return ", ".join(self.pending_clients)
        return f"{len(self.pending_clients)} cells"


class PlantOverview(WireModel):
    """The state of a running coordinator. It is kept in a file, which other processes read."""

    is_broker_connected: bool = Field(False, alias="broker")
    error_message: str | None = Field(None, alias="trouble")
    """A disk or connection error. It ends with `error_hint`."""
    error_hint: str | None = None
    clients: dict[str, ClientOverview] = Field({}, alias="cells")
    actions: dict[str, ActionOverview] = Field({})
    """The actions that have labelled clips, by id."""
    active_run: RunOverview | None = Field(None, alias="night")
    blocking_reason: str | None = Field(None, alias="obstacle")
    """Why a training run that is due has not started."""

    @classmethod
    def from_status(
        cls, status: CoordinatorStatus, labels: Sequence[Label], connection_error: CoordinatorError | None
    ) -> "PlantOverview":
        """Summarize `status`. `connection_error` says why the broker is unreachable, if it is."""
        client_ids = sorted(status.enrolled_ids)
        error = status.disk_error or connection_error
        return cls(
            is_broker_connected=connection_error is None,
            error_message=str(error) if error else None,
            error_hint=error.hint if error else None,
            clients={client_id: _summarize_client(status, client_id) for client_id in client_ids},
            actions=_summarize_actions(status, labels),
            active_run=RunOverview.from_progress(status.active_run) if status.active_run else None,
            blocking_reason=status.blocked_reason,
        )


def _summarize_actions(status: CoordinatorStatus, labels: Sequence[Label]) -> dict[str, ActionOverview]:
    """Sum the clients' clip counts for each of `labels` that a client without a fault has reported."""
    clip_counts_by_digest = defaultdict(list)
    for client_id, client in status.clients.items():
        assessment = status.assessments[client_id]
        if assessment.fault or assessment.model_mismatch:
            continue
        for digest, clip_count in client.status.class_clip_counts.items():
            clip_counts_by_digest[digest].append(clip_count)
    actions = {}
    for label in labels:
        clip_counts = clip_counts_by_digest[hash_label_id(label.id)]
        if clip_counts:
            actions[label.id] = ActionOverview(clip_count=sum(clip_counts), client_count=len(clip_counts))
    return actions


def _summarize_client(status: CoordinatorStatus, client_id: str) -> ClientOverview:
    """Return the overview of an enrolled client. Without a valid status, it has only a state and a fault."""
    assessment = status.assessments[client_id]
    state = _classify_client(status, client_id)
    if client_id not in status.clients:
        return ClientOverview(state=state, error_message=assessment.fault)
    client_status = status.clients[client_id].status
    # A client with another model only repeats that it cannot install the served version.
    own_error = None if assessment.model_mismatch else client_status.error_message
    errors = filter(None, (assessment.config_error, own_error))
    return ClientOverview(
        state=state,
        clip_count=assessment.clip_count,
        version=_get_version_number(status, client_status.installed_tag),
        certificate_expiry_s=client_status.certificate_expiry_s,
        error_message=assessment.fault or " ".join(errors) or None,
    )


def _get_version_number(status: CoordinatorStatus, installed_tag: str) -> int | None:
    """Return the number in `installed_tag`, or None if it only shares that with the served version."""
    number = parse_version_number(installed_tag)
    served = status.served_model.version if status.served_model else None
    return None if served and number == served.number and installed_tag != served.tag else number


def _classify_client(status: CoordinatorStatus, client_id: str) -> ClientState:
    """Return the first state that applies to an enrolled client."""
    assessment = status.assessments[client_id]
    client = status.clients.get(client_id)
    conditions: dict[ClientState, object] = {
        "absent": not assessment.is_online,
        "faulty": assessment.fault,
        "twin": assessment.has_duplicate_identity,
        "other model": assessment.model_mismatch,
        "busy": client and client.status.is_busy,
        "working": status.active_run and client_id in status.active_run.pending_ids,
        "few labels": assessment.clip_count < MIN_CLIP_COUNT,
    }
    return next((state for state, applies in conditions.items() if applies), "ready")
