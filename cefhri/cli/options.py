"""Options that several commands share. Each has an explicit flag, so its parameter can have any name."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.config.backbone_source import resolve_backbone
from cefhri.config.recipes import MAX_EPOCHS, MAX_ROUNDS

if TYPE_CHECKING:
    from cefhri.config.settings import Config
    from cefhri.storage.clip_store import ClipStore

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", envvar="CEFHRI_CONFIG", help="The plant's YAML file.", metavar="FILE"),
]
CellName = Annotated[str | None, typer.Option("--cell", help="Needed if this machine has several cells.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Rounds = Annotated[
    int | None,
    typer.Option(
        "--rounds", min=0, max=MAX_ROUNDS, help="The most rounds of training, in place of the recipe's."
    ),
]
Epochs = Annotated[
    int | None,
    typer.Option(
        "--epochs", min=1, max=MAX_EPOCHS, help="Local epochs in a round, in place of the recipe's."
    ),
]
Seed = Annotated[int, typer.Option("--seed", min=0)]
Train = Annotated[
    Path, typer.Option("--train", help="Labelled videos to partition among the cells.", metavar="DATA")
]
Val = Annotated[Path, typer.Option("--val", help="Labelled videos to score the result on.", metavar="DATA")]
ImageSize = Annotated[
    int | None, typer.Option("--image-size", help="Pixels along a side, in place of the backbone's own.")
]
Ray = Annotated[
    str | None,
    typer.Option("--ray", help="Run the cells on Ray: its address, or local.", metavar="ADDRESS"),
]
GroundingModel = Annotated[
    Path, typer.Option("--model", help="From `cefhri grounding train`.", metavar="DIR")
]
Backbone = Annotated[
    str | None,
    typer.Option(
        "--backbone", help="A Hugging Face name, or a directory.", metavar="NAME", callback=resolve_backbone
    ),
]


def open_cell_store(
    config_path: Path | None, cell_name: str | None, create: bool = False
) -> tuple["Config", "ClipStore"]:
    """Load the config, and open the clip store of the cell that `--cell` selects.

    With `create`, the cell need not exist yet.
    """
    from cefhri.config.settings import load_config
    from cefhri.storage.cell import open_clip_store, resolve_cell_name

    config = load_config(config_path)
    return config, open_clip_store(config, resolve_cell_name(config, cell_name, create=create))
