"""The `cefhri bench` command."""

import dataclasses
from typing import Annotated

import typer

from cefhri.cli.options import AsJson, ConfigFile
from cefhri.cli.output import print_result, track_progress


def run_bench(
    camera_count: Annotated[
        int | None,
        typer.Option("--cameras", min=1, max=32, help="How many share a batch. Default: the config's."),
    ] = None,
    frame_height: Annotated[
        int, typer.Option("--height", min=90, max=4320, help="Of a 16:9 camera's frames.")
    ] = 720,
    batch_count: Annotated[int, typer.Option("--turns", min=1, help="How many decisions are timed.")] = 200,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Time a decision on this machine, from a camera's whole frame to a label."""
    from cefhri.config.settings import load_config
    from cefhri.operations.bench import measure_latency

    config = load_config(config_path)
    camera_count = camera_count or len(config.cell.effective_cameras)
    result = measure_latency(config, camera_count, frame_height, batch_count, track_progress)
    subject = "A decision" if camera_count == 1 else f"A decision for each of {camera_count} cameras"
    lines = [
        f"{subject} takes {result.decision_ms:.1f} ms (p99 {result.decision_p99_ms:.1f} ms) "
        f"at {frame_height}p.",
        f"At {config.model_spec.sample_rate_hz:g} a second, that is {result.load:.0%} of the time.",
        f"{result.precision} on {result.provider}; {result.cpu}",
    ]
    print_result(as_json, dataclasses.asdict(result), "\n".join(lines))
