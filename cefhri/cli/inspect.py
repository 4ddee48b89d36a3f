"""The `inspect` command."""

from pathlib import Path
from typing import Annotated

import typer

from cefhri.cli.data import (
    DataArgument,
    FrameRateOption,
    LabelColumnOption,
    RegionOption,
    TopicOption,
    VideosOption,
)
from cefhri.cli.options import AsJson, ConfigFile
from cefhri.cli.output import print_result, report_skipped, track_progress


def inspect_dataset(
    source: DataArgument,
    val_path: Annotated[
        Path | None, typer.Option("--val", help="A validation set to compare it with.", metavar="DATA")
    ] = None,
    sheet_path: Annotated[
        Path, typer.Option("--sheet", help="The contact sheet to write.", metavar="FILE")
    ] = Path("contact-sheet.jpg"),
    person_regex: Annotated[
        str | None, typer.Option("--people", help="Finds the person in a file's name.", metavar="REGEX")
    ] = None,
    region: RegionOption = None,
    topic: TopicOption = None,
    frame_rate_hz: FrameRateOption = None,
    video_directory: VideosOption = None,
    label_column: LabelColumnOption = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show what is understood of a dataset, and what the model will see of it. It needs no model."""
    from cefhri.inspection.dataset_inspector import inspect_datasets

    report = inspect_datasets(
        source,
        val_path,
        sheet_path=sheet_path,
        person_regex=person_regex,
        region=region,
        topic=topic,
        frame_rate_hz=frame_rate_hz,
        video_directory=video_directory,
        label_column=label_column,
        config_path=config_path,
        track_progress=track_progress,
        on_skipped=report_skipped,
    )
    print_result(as_json, report.to_dict(), report.format_text())
