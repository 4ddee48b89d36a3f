"""The command `cefhri coordinator`."""

from contextlib import suppress
from typing import Annotated

import typer

from cefhri.cli.options import ConfigFile
from cefhri.logs import create_json_handler, set_log_handler


def run_coordinator(
    config_path: ConfigFile = None,
    single_run: Annotated[
        bool, typer.Option("--once", help="Run one night now and exit; with 1 if it promoted nothing.")
    ] = False,
) -> None:
    """Run the plant's coordinator and its page, and its broker unless the config names another."""
    from cefhri.config.settings import load_config
    from cefhri.operations.coordinator import coordinate_forever, coordinate_single_run

    config = load_config(config_path)
    if config.log_format == "json":
        set_log_handler(create_json_handler(plant=config.plant))
    with suppress(KeyboardInterrupt):
        if single_run:
            report = coordinate_single_run(config)
            raise typer.Exit(0 if report and report.version else 1)
        coordinate_forever(config)
