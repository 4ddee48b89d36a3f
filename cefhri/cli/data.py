"""The argument and options of the commands that read videos. `cefhri.datasets` interprets their values."""

from pathlib import Path
from typing import Annotated

import typer

DataArgument = Annotated[
    Path,
    typer.Argument(
        help="A directory with a directory of videos for each action, a list, a CSV of time spans, "
        "or COIN's JSON.",
        metavar="DATA",
    ),
]
RegionOption = Annotated[
    str | None,
    typer.Option(
        "--region",
        help="The part of the frame to use: left,top,right,bottom from 0 to 1; a camera of the config; "
        "whole; or inhard-top, inhard-left or inhard-right.",
    ),
]
TopicOption = Annotated[
    str | None, typer.Option("--topic", help="The image topic to read from bags that have several.")
]
FrameRateOption = Annotated[
    float | None,
    typer.Option(
        "--frame-rate",
        min=1,
        max=1000,
        help="Frames a second in directories of frames, in place of 30, and in bare streams such as "
        "raw H.264.",
    ),
]
VideosOption = Annotated[
    Path | None, typer.Option("--videos", help="Where a list's videos are, if not beside it.", metavar="DIR")
]
LabelColumnOption = Annotated[
    str | None,
    typer.Option("--label-column", help="The column that has the labels; for COIN, label or class."),
]
