"""Tracking which clients are online and available, from the statuses that they send."""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from fl_coordinator.protocol.limits import MIN_CLIP_COUNT, OFFLINE_TIMEOUT_S
from fl_coordinator.protocol.messages import ClientStatus

MAX_PREVIOUS_INSTANCES = 8

log = logging.getLogger(__name__)


@dataclass
class ClientRecord:
    """A client's latest status. Times are on the monotonic clock."""

    status: ClientStatus
    last_seen_s: float
    previous_instance_ids: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_PREVIOUS_INSTANCES))
    """If one of these reports again, the client was not restarted: two processes share its identity."""
    last_duplicate_s: float = float("-inf")
    """When that last happened."""
    status_count: int = 0
    """How many statuses it has sent."""

    def is_online(self, now_s: float) -> bool:
        """Return whether the client has reported within `OFFLINE_TIMEOUT_S`."""
        return now_s - self.last_seen_s < OFFLINE_TIMEOUT_S

    def has_duplicate_identity(self, now_s: float) -> bool:
        """Return whether two processes have reported under this id within `OFFLINE_TIMEOUT_S`."""
        return now_s - self.last_duplicate_s < OFFLINE_TIMEOUT_S


@dataclass(frozen=True)
class InvalidStatus:
    """Why a client's latest status could not be decoded, and its time on the monotonic clock."""

    reason: str
    received_s: float

    def is_recent(self, now_s: float) -> bool:
        """Return whether it was received within `OFFLINE_TIMEOUT_S`."""
        return now_s - self.received_s < OFFLINE_TIMEOUT_S


class ClientManager:
    """The coordinator's view of its clients. Times are on the monotonic clock.

    Attributes:
        enrolled_ids: The clients that hold a valid certificate. The coordinator keeps it current.
        records: The record of each client that has sent a status, by client id.
        invalid_statuses: The clients whose latest status could not be decoded, by client id.
        last_change_s: When a client last came online or changed its labels.
    """

    def __init__(self) -> None:
        self.enrolled_ids: set[str] = set()
        self.records: dict[str, ClientRecord] = {}
        self.invalid_statuses: dict[str, InvalidStatus] = {}
        self.last_change_s = 0.0
        self._last_available_s: dict[str, float] = {}

    def update_status(self, client_id: str, status: ClientStatus, now_s: float) -> bool:
        """Record a client's status, and return whether it has just come online or restarted."""
        was_offline = client_id not in self.records or not self.records[client_id].is_online(now_s)
        record = self.records.setdefault(client_id, ClientRecord(status, now_s))
        previous_status = record.status
        record.status = status
        record.last_seen_s = now_s
        record.status_count += 1
        self.invalid_statuses.pop(client_id, None)
        if was_offline and not status.is_faulty:
            _log_client_online(client_id, status.clip_count)

        has_new_instance = status.instance_id != previous_status.instance_id
        if has_new_instance:
            self._detect_duplicate_identity(client_id, now_s)
            record.previous_instance_ids.append(previous_status.instance_id)

        if record.has_duplicate_identity(now_s):
            self._last_available_s.pop(client_id, None)
        else:
            if was_offline or status.labels_digest != previous_status.labels_digest:
                self.last_change_s = now_s
            if not status.is_busy:
                self._last_available_s[client_id] = now_s
        return was_offline or has_new_instance

    def remove_client(self, client_id: str) -> None:
        """Delete all that is recorded about a client, if anything is."""
        self.records.pop(client_id, None)
        self.invalid_statuses.pop(client_id, None)
        self._last_available_s.pop(client_id, None)

    def reset_timeouts(self, now_s: float, expected_ids: Iterable[str] = ()) -> None:
        """Restart the timeouts that are running, because the coordinator itself could receive no status.

        `expected_ids` count as available from now on, even if they have not reported yet.
        """
        for record in self.records.values():
            if record.is_online(now_s):
                record.last_seen_s = now_s
        self._last_available_s = dict.fromkeys([*self.get_available_ids(now_s), *expected_ids], now_s)
        self.last_change_s = now_s

    def get_online_clients(self, now_s: float) -> dict[str, ClientStatus]:
        """Return the status of each online client, sorted by id."""
        return {
            client_id: record.status
            for client_id, record in sorted(self.records.items())
            if record.is_online(now_s)
        }

    def get_available_ids(self, now_s: float) -> set[str]:
        """Return the clients that have reported, and were not busy, within `OFFLINE_TIMEOUT_S`."""
        return {
            client_id
            for client_id, last_available_s in self._last_available_s.items()
            if now_s - last_available_s < OFFLINE_TIMEOUT_S
        }

    def get_healthy_statuses(self) -> dict[str, ClientStatus]:
        """Return the latest status of each client, online or not, unless it is invalid or reports a fault."""
        return {
            client_id: record.status
            for client_id, record in self.records.items()
            if not record.status.is_faulty and client_id not in self.invalid_statuses
        }

    def _detect_duplicate_identity(self, client_id: str, now_s: float) -> None:
        """Flag the client if its latest status comes from an instance that another had replaced."""
        record = self.records[client_id]
        if record.status.instance_id not in record.previous_instance_ids:
            return
        if not record.has_duplicate_identity(now_s):
            log.warning(
                "Two cells say that they are %s. Enrol one under another name.",
                client_id,
                extra={"event": "twins", "cell": client_id},
            )
        record.last_duplicate_s = now_s


def _log_client_online(client_id: str, clip_count: int) -> None:
    """Log that a client has come online, and whether it has too few clips to train."""
    requirement = f"; it needs {MIN_CLIP_COUNT} to take part" if clip_count < MIN_CLIP_COUNT else ""
    log.info(
        "%s is here, with %d usable labelled clips%s.",
        client_id,
        clip_count,
        requirement,
        extra={"event": "cell_here", "cell": client_id},
    )
