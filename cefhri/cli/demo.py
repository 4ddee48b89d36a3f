"""The `cefhri demo` command."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.options import AsJson, ConfigFile, Rounds
from cefhri.cli.output import console, print_result, report_skipped, track_progress

if TYPE_CHECKING:
    from cefhri.demo.plant import DemoPlant
    from cefhri.demo.runner import DemoResult


def start_demo(
    train_directory: Annotated[
        Path | None, typer.Option("--train", help="Real clips to partition among the cells.", metavar="DATA")
    ] = None,
    val_directory: Annotated[
        Path | None, typer.Option("--val", help="Real clips to play and to score on.", metavar="DATA")
    ] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="A new directory to keep the plant in.", metavar="DIR")
    ] = None,
    round_count: Rounds = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Run a broker, a coordinator and three ROS cells through one night, on this machine.

    Without --train and --val, the video is synthetic. At a terminal, the cells then run until Ctrl-C.
    """
    from cefhri.demo.runner import run_demo

    def handle_completion(result: "DemoResult", plant: "DemoPlant") -> None:
        report_skipped(result.skipped)
        print_result(as_json, result.to_dict(), _format_summary(result))
        if not as_json and sys.stdin.isatty():
            _keep_plant_running(plant)

    run_demo(
        train_directory,
        val_directory,
        output_directory,
        round_count=round_count,
        config=config_path,
        print_message=console.print,
        track_progress=track_progress,
        on_complete=handle_completion,
    )


def _format_summary(result: "DemoResult") -> str:
    """Format the accuracy before and after training, and the number of live predictions."""
    clip_noun = "synthetic clips" if result.is_synthetic else "clips"
    return (
        f"Accuracy on {result.clip_count} held-out {clip_noun}: "
        f"{result.accuracy_before:.1%} before the night, {result.accuracy_after:.1%} after. "
        f"The cells made {result.prediction_count} live decisions."
    )


def _keep_plant_running(plant: "DemoPlant") -> None:
    """Print the pages' URLs, and block until Ctrl-C."""
    plant.print_page_urls()
    console.print(f"The cells are still running, in ROS domain {plant.ros_domain_id}. Ctrl-C stops them.")
    with suppress(KeyboardInterrupt):
        plant.run_until_interrupted()
