"""Run a coordinator without early stopping, so that its clients train for all of `night.rounds`."""

import argparse
from dataclasses import replace
from pathlib import Path

from cefhri.cli.output import ConsoleLogHandler
from cefhri.config.settings import load_config
from cefhri.federation.coordinator_service import ServiceHooks, start_coordinator_service
from cefhri.logs import set_log_handler
from fl_coordinator.protocol.messages import Task
from fl_coordinator.server.observer import RunObserver
from fl_coordinator.server.run_state import RunState

TRAINING_ROUND_MARKER = "training_round_started"
"""The line that this script prints at the start of each training round."""


class TrainingRoundPrinter(RunObserver):
    """An observer that lets the parent process count training rounds."""

    def on_round_started(self, state: RunState, task: Task) -> None:
        """Print `TRAINING_ROUND_MARKER` if `task` is a training task."""
        if task.phase == "train":
            print(TRAINING_ROUND_MARKER, flush=True)


def main() -> None:
    """Run the coordinator until this process is terminated."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True, help="the plant's config file")
    config = load_config(parser.parse_args().config)
    set_log_handler(ConsoleLogHandler())

    plan = config.build_plan()
    # Early stopping is decided at each cross-validation, so none may come before the last training round.
    recipe = replace(plan.recipe, validation_interval=plan.recipe.round_count)
    hooks = ServiceHooks(observers=[TrainingRoundPrinter()])
    with start_coordinator_service(config, replace(plan, recipe=recipe), hooks=hooks) as service:
        service.run_until(lambda: False)


if __name__ == "__main__":
    main()
