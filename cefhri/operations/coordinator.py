"""Running the plant's coordinator: what `cefhri coordinator` does."""

import logging
import time
from contextlib import ExitStack

from cefhri.config.settings import Config
from cefhri.federation.coordinator_service import CoordinatorService, start_coordinator_service
from fl_coordinator.errors import CoordinatorError
from fl_coordinator.storage.reports import RunReport

# How long a single run waits, after its end, for the cells to install or reject the served version.
DELIVERY_TIMEOUT_S = 120.0

log = logging.getLogger(__name__)


def coordinate_forever(config: Config) -> None:
    """Run the coordinator, and the plant's page if it is enabled, until the process is interrupted."""
    with start_coordinator_service(config) as service, ExitStack() as exit_stack:
        _log_start(config)
        if config.page.enabled:
            _start_page(service, exit_stack)
        service.run_until(lambda: False)


def coordinate_single_run(config: Config) -> RunReport | None:
    """Run the coordinator for one training run, starting now, and return that run's report.

    It returns once the cells have the served version, or after `DELIVERY_TIMEOUT_S`.
    """
    with start_coordinator_service(config) as service:
        coordinator = service.coordinator
        previous_report = coordinator.last_report
        coordinator.registry.request_run(deadline_s=time.time() + config.night.round_deadline_s)
        _log_start(config)

        def has_run_ended() -> bool:
            # A new report alone is not enough: it may be of a stale or missed run from before the request.
            return (
                coordinator.last_report is not previous_report
                and not coordinator.is_training
                and not coordinator.registry.get_run_request_deadline_s()
            )

        service.run_until(has_run_ended)
        deadline_s = time.monotonic() + DELIVERY_TIMEOUT_S
        service.run_until(
            lambda: coordinator.is_model_delivered(time.monotonic()) or time.monotonic() > deadline_s
        )
        return coordinator.last_report


def _log_start(config: Config) -> None:
    """Log the event "start", with the plant's name and its broker's address."""
    host, port = config.broker.address
    log.info("Coordinating %s through %s:%d.", config.plant, host, port, extra={"event": "start"})


def _start_page(service: CoordinatorService, exit_stack: ExitStack) -> None:
    """Serve the plant's page until `exit_stack` closes. A failure is only logged, so training continues."""
    try:
        url = exit_stack.enter_context(service.serve_page())
    except CoordinatorError as error:
        log.warning("%s Nights go on without the page.", error, extra={"event": "page"})
    else:
        log.info("The plant's page is at %s", url, extra={"event": "page"})
