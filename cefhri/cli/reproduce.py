"""The `cefhri reproduce` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.data import FrameRateOption, LabelColumnOption, RegionOption, TopicOption, VideosOption
from cefhri.cli.options import AsJson, Backbone, ConfigFile, Epochs, ImageSize, Ray, Rounds, Train, Val
from cefhri.cli.output import print_result, report_skipped, show_elapsed_time
from cefhri.config.recipes import DISTILLATION_EPOCHS
from cefhri.reproduction.markdown import format_table
from cefhri.reproduction.tables import DEFAULT_TARGET_ACCURACY, PAPER_CELL_COUNT, resolve_table_name

if TYPE_CHECKING:
    from cefhri.reproduction.reproduce import ReproductionResult

_TABLE_NOTES = (
    "Formula is rounds x parameters x cells in a round x 4 bytes. Sent is all cells' MQTT packets.\n"
    "The paper's figures are for its own datasets, with VideoMAE-B, 16 cells, 40 rounds and 8 epochs."
)


def reproduce_paper_table(
    table: Annotated[str, typer.Argument(help="I, II, III, IV or V; or scratch, for Figure 5.")],
    train_path: Train,
    val_path: Val,
    output_directory: Annotated[
        Path,
        typer.Option("--out", help="Keeps each run, for other tables and after an interrupt.", metavar="DIR"),
    ] = Path("reproduction"),
    backbone: Backbone = None,
    image_size: ImageSize = None,
    cell_count: Annotated[int, typer.Option("--cells", min=1)] = PAPER_CELL_COUNT,
    round_count: Rounds = None,
    epoch_count: Epochs = None,
    alpha: Annotated[float | None, typer.Option(min=0.001, help="Run only this Dirichlet split.")] = None,
    participation: Annotated[
        float | None,
        typer.Option(
            "--share", min=0.001, max=1, help="Run only with this fraction of the cells in a round."
        ),
    ] = None,
    seed_count: Annotated[
        int, typer.Option("--seeds", min=1, help="How many runs each row is the mean of.")
    ] = 1,
    target_accuracy: Annotated[
        float, typer.Option("--target", min=0, max=1, help="Table II's accuracy to reach; 0.45 for COIN.")
    ] = DEFAULT_TARGET_ACCURACY,
    distillation_directory: Annotated[
        Path | None,
        typer.Option(
            "--distill-on", help="Table V's videos to distil on, in place of --train.", metavar="DIR"
        ),
    ] = None,
    distillation_epochs: Annotated[int, typer.Option("--distill-epochs", min=1)] = DISTILLATION_EPOCHS,
    ray_address: Ray = None,
    region: RegionOption = None,
    topic: TopicOption = None,
    frame_rate_hz: FrameRateOption = None,
    video_directory: VideosOption = None,
    label_column: LabelColumnOption = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Run one of the CEFHRI paper's tables, and print it beside the paper's figures.

    The backbone, cells, rounds and epochs are the paper's unless given. That backbone is non-commercial.
    """
    from cefhri.reproduction.reproduce import reproduce_table

    table_name = resolve_table_name(table)
    with show_elapsed_time(f"Table {table_name}") as track_progress:
        result = reproduce_table(
            table_name,
            train_path,
            val_path,
            output_directory,
            backbone=backbone,
            image_size=image_size,
            cell_count=cell_count,
            round_count=round_count,
            epoch_count=epoch_count,
            alpha=alpha,
            participation=participation,
            seed_count=seed_count,
            target_accuracy=target_accuracy,
            distillation_directory=distillation_directory,
            distillation_epochs=distillation_epochs,
            ray_address=ray_address,
            region=region,
            topic=topic,
            frame_rate_hz=frame_rate_hz,
            video_directory=video_directory,
            label_column=label_column,
            config=config_path,
            track_progress=track_progress,
        )
    report_skipped(result.skipped)
    print_result(as_json, result.to_dict(), _format_result(result))
    raise typer.Exit(1 if result.has_failed_rows else 0)


def _format_result(result: "ReproductionResult") -> str:
    """Format the settings, the Markdown table and the notes on its columns."""
    settings = ", ".join(f"{key} {value}" for key, value in result.settings.items())
    table = format_table(result.table_name, [row.to_dict() for row in result.rows])
    return f"Table {result.table_name}: {settings}\n\n{table}\n\n{_TABLE_NOTES}"
