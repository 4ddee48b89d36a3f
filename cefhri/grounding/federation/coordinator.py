"""The coordinator of grounding clients on other machines. It needs no PyTorch."""

import functools
import logging
import shutil
import time

from cefhri.config.settings import Config
from cefhri.federation.coordinator_service import CoordinatorService, start_coordinator_service
from fl_coordinator.errors import QuorumError
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.storage.reports import RunReport

log = logging.getLogger(__name__)


def run_coordinator(config: Config, plan: TrainingPlan) -> RunReport:
    """Coordinate one training run, until every contributing client has installed or rejected the result.

    After an interrupt, the same call resumes. The run has its own registry, so it cannot affect the
    recognizer's model versions.

    Raises:
        QuorumError: The run produced no model, or a client rejected the result.
    """
    state_directory = config.coordinator_directory / "grounding"
    with start_coordinator_service(config, plan, state_directory / "registry.db") as service:
        log.info("Waiting for %d clients at %s:%d.", plan.min_client_count, *config.broker.address)
        _wait_for_training(service)
        status = service.coordinator.get_status(time.monotonic())
        if status.served_model is None:
            raise QuorumError(describe_failure(status.last_report))
        report = status.served_model.report
        client_ids = list(report.contributors)
        log.info(
            "Waiting for %s to install the result. To abandon it, delete %s.",
            ", ".join(client_ids),
            state_directory,
        )
        rejecting_ids = _wait_for_delivery(service, client_ids, status.served_model.version.tag)
    shutil.rmtree(state_directory)
    if rejecting_ids:
        raise QuorumError(
            f"No model was made for {', '.join(rejecting_ids)}, whose data or checkpoints have changed."
        )
    return report


def describe_failure(report: RunReport | None) -> str:
    """Return the outcome of a failed run, followed by the note on each client; empty without a report."""
    return " ".join([report.detail, *report.notes.values()]) if report else ""


def _wait_for_training(service: CoordinatorService) -> None:
    """Run `service` until it serves a model or a run has failed, and warn of incompatible clients."""
    previous_report = service.coordinator.get_status(time.monotonic()).last_report
    warn_once = functools.cache(log.warning)

    def has_training_ended() -> bool:
        """Return whether there is a model or a new report, after checking the clients' compatibility."""
        status = service.coordinator.get_status(time.monotonic())
        online_clients = status.online_clients
        if len({client.compatibility_hash for client in online_clients.values()}) > 1:
            warn_once(
                "Not all of %s have the same --modules, --width, --seed and backbone.",
                ", ".join(online_clients),
            )
        has_new_report = status.last_report is not previous_report
        return status.served_model is not None or (has_new_report and status.active_run is None)

    service.run_until(has_training_ended)


def _wait_for_delivery(service: CoordinatorService, client_ids: list[str], version_tag: str) -> list[str]:
    """Run `service` until all `client_ids` install or reject a version; return those that reject it."""

    def have_all_responded() -> bool:
        """Return whether every client's latest status names `version_tag`."""
        clients = service.coordinator.get_status(time.monotonic()).clients
        responded_ids = {
            client_id
            for client_id, client in clients.items()
            if version_tag in (client.status.installed_tag, client.status.rejected_tag)
        }
        return responded_ids.issuperset(client_ids)

    service.run_until(have_all_responded)
    clients = service.coordinator.get_status(time.monotonic()).clients
    return [client_id for client_id in client_ids if clients[client_id].status.rejected_tag]
