"""The command `cefhri round start`."""

from typing import Annotated

import typer

from cefhri.cli.options import ConfigFile

app = typer.Typer(help="Run a night out of its window.", no_args_is_help=True, rich_markup_mode=None)


@app.command("start")
def start_training_run(
    wait_for_end: Annotated[
        bool, typer.Option("--wait", help="Wait for its end; exit with 1 if it promoted nothing.")
    ] = False,
    config_path: ConfigFile = None,
) -> None:
    """Have the running coordinator start a night now, even if no label has changed."""
    from cefhri.config.settings import load_config
    from cefhri.operations.training_run import request_training_run, wait_for_training_run

    config = load_config(config_path)
    request = request_training_run(config)
    if request.was_already_active:
        print("A night is under way already.")
    report = wait_for_training_run(config, request, until_ended=wait_for_end)
    if report is None:
        print("The night has started. `cefhri status` shows how it goes.")
        return
    print(report.detail)
    raise typer.Exit(0 if report.version else 1)
