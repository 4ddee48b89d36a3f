"""Keeping the clips that a client has forgotten or relabelled out of the versions that follow."""

from collections.abc import Mapping

from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message, Transport
from fl_coordinator.protocol.limits import HEARTBEAT_INTERVAL_S
from fl_coordinator.server.client_manager import ClientManager
from fl_coordinator.server.run_state import RunState

# A client that retracts clips after this many restarts is left out, so that the run ends.
MAX_RESTART_COUNT = 3
CONFIRMATION_TIMEOUT_S = 5 * HEARTBEAT_INTERVAL_S


def update_forgotten_counts(counts: Mapping[str, int], client_manager: ClientManager) -> dict[str, int]:
    """Return `counts` updated to each client's latest `forgotten_count`, and without zeros."""
    updated_counts = dict(counts)
    for client_id, record in client_manager.records.items():
        # A faulty client may be unable to read its count.
        if record.status.forgotten_count or not record.status.is_faulty:
            updated_counts[client_id] = record.status.forgotten_count or 0
    return {client_id: count for client_id, count in updated_counts.items() if count}


def find_retracting_clients(state: RunState, client_manager: ClientManager, now_s: float) -> list[str]:
    """Return the clients that have forgotten or relabelled clips which may be in the run's tensors."""
    retracting_ids = []
    forgotten_counts = update_forgotten_counts(state.forgotten_counts, client_manager)
    for client_id, record in sorted(client_manager.records.items()):
        # The served version's tensors may have learnt from a client that is not in this run.
        has_influence = state.is_warm_start or client_id in state.spec.input_digests
        has_forgotten = forgotten_counts.get(client_id) != state.forgotten_counts.get(client_id)
        is_stale = record.status.stale_run_id == state.strategy.run_id
        if has_influence and (has_forgotten or is_stale) and not record.has_duplicate_identity(now_s):
            retracting_ids.append(client_id)
    return retracting_ids


class StatusConfirmation:
    """Asks for every client's status, since one may have retracted clips after its last heartbeat."""

    def __init__(self, client_manager: ClientManager, transport: Transport, now_s: float) -> None:
        self._client_manager = client_manager
        self._deadline_s = now_s + CONFIRMATION_TIMEOUT_S
        self._initial_counts = {
            client_id: self._get_status_count(client_id)
            for client_id in client_manager.get_available_ids(now_s)
            | set(client_manager.get_online_clients(now_s))
        }
        transport.send_message(Message(topics.CALL, b""))

    def is_complete(self, now_s: float) -> bool:
        """Return whether each online client has sent another status, or the timeout has elapsed."""
        return now_s >= self._deadline_s or all(
            self._get_status_count(client_id) != count for client_id, count in self._initial_counts.items()
        )

    def _get_status_count(self, client_id: str) -> int:
        """Return how many statuses a client has sent."""
        record = self._client_manager.records.get(client_id)
        return record.status_count if record else 0
