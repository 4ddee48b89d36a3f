"""The `cefhri simulate` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.data import FrameRateOption, LabelColumnOption, RegionOption, TopicOption, VideosOption
from cefhri.cli.decisions import format_decision_metrics
from cefhri.cli.options import AsJson, Backbone, ConfigFile, Epochs, ImageSize, Ray, Rounds, Seed, Train, Val
from cefhri.cli.output import print_result, report_skipped, show_elapsed_time
from cefhri.config.recipes import RECIPES

if TYPE_CHECKING:
    from cefhri.simulation.simulate import SimulationResult


def run_simulation(
    train_path: Train,
    val_path: Val,
    output_directory: Annotated[
        Path, typer.Option("--out", help="Gets DIR/model and DIR/report.html.", metavar="DIR")
    ],
    cell_count: Annotated[int, typer.Option("--cells", min=1)] = 3,
    split: Annotated[str, typer.Option(help="iid, dirichlet:A or group:REGEX.")] = "iid",
    seed: Seed = 0,
    recipe: Annotated[str | None, typer.Option(help=f"One of {', '.join(RECIPES)}.")] = None,
    round_count: Rounds = None,
    epoch_count: Epochs = None,
    cells_per_round: Annotated[
        int | None, typer.Option(min=1, help="Sample this many cells for each round of training.")
    ] = None,
    aggregator: Annotated[str | None, typer.Option(help="fedavg, fedprox or fedadam.")] = None,
    backbone: Backbone = None,
    image_size: ImageSize = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also run each cell alone, and all clips pooled.")
    ] = False,
    cache_directory: Annotated[
        Path | None,
        typer.Option("--cache", help="Keep the clips' frozen features here, for other runs.", metavar="DIR"),
    ] = None,
    ray_address: Ray = None,
    region: RegionOption = None,
    topic: TopicOption = None,
    frame_rate_hz: FrameRateOption = None,
    video_directory: VideosOption = None,
    label_column: LabelColumnOption = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Simulate a plant's night, and score the resulting model.

    After an interrupt, the same command resumes from the last completed round.
    """
    from cefhri.simulation.simulate import simulate

    with show_elapsed_time("Simulating") as track_progress:
        result = simulate(
            train_path,
            val_path,
            output_directory,
            cells=cell_count,
            split=split,
            seed=seed,
            recipe=recipe,
            rounds=round_count,
            epochs=epoch_count,
            cells_per_round=cells_per_round,
            aggregator=aggregator,
            backbone=backbone,
            image_size=image_size,
            compare=compare,
            cache=cache_directory,
            ray=ray_address,
            region=region,
            topic=topic,
            frame_rate=frame_rate_hz,
            videos=video_directory,
            label_column=label_column,
            config=config_path,
            track_progress=track_progress,
        )
    report_skipped(result.skipped)
    print_result(as_json, result.to_dict(), _format_summary(result))


def _format_summary(result: "SimulationResult") -> str:
    """Format the decision metrics, accuracy, upload size, output paths and weighted metrics of `result`."""
    lines = [
        *format_decision_metrics(result),
        f"Accuracy {result.accuracy:.1%} on {result.clip_count} clips, and no cell uploaded over "
        f"{result.upload_bytes_max / 1e6:.2f} MB. "
        f"See {result.report_path}; the model is {result.model_path}.",
        f"Federated: {_format_metrics(result.precision, result.recall, result.f1)}",
    ]
    if comparison := result.comparison:
        metrics = _format_metrics(comparison.pooled_precision, comparison.pooled_recall, comparison.pooled_f1)
        lines.append(f"Pooled:    {metrics}")
    return "\n".join(lines)


def _format_metrics(precision: float, recall: float, f1: float) -> str:
    """Format the weighted metrics as percentages."""
    return f"weighted precision {precision:.1%}, recall {recall:.1%}, F1 {f1:.1%}."
