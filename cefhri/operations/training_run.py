"""Asking a running coordinator for a training run: what `cefhri round start` does."""

import time
from contextlib import closing
from dataclasses import dataclass

from cefhri.config.settings import Config
from cefhri.errors import ServiceError
from cefhri.federation.coordinator_service import is_coordinator_running, open_registry, read_live_overview
from fl_coordinator.storage.reports import RunReport

# A requested run is skipped unless it starts within this time, which is long enough for the cells to
# answer a coordinator that has only just started.
START_TIMEOUT_S = 15.0
# A coordinator that has neither started nor skipped the run after this time is unresponsive.
RESPONSE_TIMEOUT_S = 4 * START_TIMEOUT_S
_POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class RunRequest:
    """The registry's state when a training run was requested."""

    was_already_active: bool
    """Whether a run was active, in which case no other was requested."""
    previous_run_numbers: list[int]
    """The number of the last recorded run, if any, which changes when the run ends or is skipped."""


def request_training_run(config: Config) -> RunRequest:
    """Ask the coordinator on this machine to start a training run now, unless one is active.

    Raises:
        ServiceError: If the coordinator is not running.
    """
    with closing(open_registry(config)) as registry:
        if not is_coordinator_running(config):
            raise ServiceError(
                "The coordinator is not running.", hint="Start it, or run `cefhri coordinator --once`."
            )
        run_numbers = registry.list_run_numbers(limit=1)
        is_active = registry.has_active_run()
        if not is_active:
            registry.request_run(deadline_s=time.time() + START_TIMEOUT_S)
    return RunRequest(was_already_active=is_active, previous_run_numbers=run_numbers)


def wait_for_training_run(config: Config, request: RunRequest, *, until_ended: bool) -> RunReport | None:
    """Wait until the requested run has started or, with `until_ended`, until it has ended.

    Returns:
        The run's report if it has ended or was skipped, or None if it is still active.

    Raises:
        ServiceError: If the coordinator stops, or does not react within `RESPONSE_TIMEOUT_S`.
    """
    deadline_s = time.monotonic() + RESPONSE_TIMEOUT_S
    with closing(open_registry(config)) as registry:

        def has_run_ended() -> bool:
            return registry.list_run_numbers(limit=1) != request.previous_run_numbers

        while not has_run_ended():
            overview = read_live_overview(config)
            if overview is None:
                raise ServiceError(
                    "The coordinator has stopped.", hint="Start it again, and the night goes on."
                )
            is_active = registry.has_active_run()
            if is_active and not until_ended:
                return None
            # The run may have ended since the loop's condition was checked.
            if not is_active and time.monotonic() > deadline_s and not has_run_ended():
                if overview.error_message:
                    raise ServiceError(overview.error_message)
                raise ServiceError("The coordinator does not answer.", hint="Check its log.")
            time.sleep(_POLL_INTERVAL_S)
        return registry.get_last_report()
