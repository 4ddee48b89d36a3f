"""The read-only snapshot that `Coordinator.get_status` returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from fl_coordinator.errors import RegistryError
from fl_coordinator.protocol.messages import ClientStatus, Phase
from fl_coordinator.server.assessment import ClientAssessment
from fl_coordinator.storage.registry import StoredVersion
from fl_coordinator.storage.reports import RunReport


@dataclass(frozen=True)
class ClientSnapshot:
    """One client, as the coordinator sees it."""

    status: ClientStatus
    """The latest that it sent."""
    is_online: bool
    has_duplicate_identity: bool


@dataclass(frozen=True)
class RunProgress:
    """The position of the training run that is in progress."""

    run_id: str
    started_at: float
    """Unix time in seconds."""
    phase: Phase
    round_number: int
    """The open round, counted from 1 over all phases."""
    max_round_count: int
    """The number of rounds that the run has unless it stops early."""
    pending_ids: frozenset[str]
    """The clients whose update the open round is waiting for."""


@dataclass(frozen=True)
class CoordinatorStatus:
    """The state of a coordinator at one instant."""

    enrolled_ids: frozenset[str]
    clients: Mapping[str, ClientSnapshot]
    """Each client that has sent a status, online or not, sorted by id."""
    assessments: Mapping[str, ClientAssessment]
    """Each enrolled client, sorted by id."""
    active_run: RunProgress | None
    last_report: RunReport | None
    served_model: StoredVersion | None
    """None for version 0, which only the clients have."""
    served_version_number: int
    is_pinned: bool
    blocked_reason: str | None
    """Why a run that is due has not started."""
    disk_error: RegistryError | None
    """Set while the coordinator cannot write to its disk."""

    @property
    def online_clients(self) -> dict[str, ClientStatus]:
        """The status of each online client, sorted by id."""
        return {client_id: client.status for client_id, client in self.clients.items() if client.is_online}
