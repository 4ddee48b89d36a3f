"""The `cefhri distill` command."""

from pathlib import Path
from typing import Annotated

import typer

from cefhri.cli.options import AsJson, Backbone, ConfigFile, ImageSize, Seed
from cefhri.cli.output import print_result, report_skipped, show_elapsed_time
from cefhri.config.recipes import DISTILLATION_EPOCHS


def distill_backbone(
    videos: Annotated[Path, typer.Argument(help="A directory of the owner's videos. They need no labels.")],
    dropped_block_count: Annotated[
        int, typer.Option("--drop", min=1, help="How many blocks to leave out.", metavar="N")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", help="A new directory for the smaller backbone.", metavar="DIR")
    ],
    backbone: Backbone = None,
    image_size: ImageSize = None,
    epochs: Annotated[
        int, typer.Option(min=0, help="With 0, blocks are only dropped.")
    ] = DISTILLATION_EPOCHS,
    drop_first_blocks: Annotated[
        bool, typer.Option("--first", help="Drop the first blocks, not the last.")
    ] = False,
    seed: Seed = 0,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Make a smaller backbone for the cells, so that they never hold the full one."""
    from cefhri.operations.distill import prepare_distillation

    inputs = prepare_distillation(
        videos, output_directory, backbone=backbone, image_size=image_size, config_path=config_path
    )

    # Imported after the checks, because PyTorch takes seconds to load.
    from edge_models.training import distillation

    plan = distillation.DistillationPlan(dropped_block_count, epochs, drop_first_blocks, seed)
    with show_elapsed_time("Working") as track_progress:
        result = distillation.distill_backbone(
            inputs.model_spec, plan, inputs.videos, inputs.output_directory, inputs.runtime, track_progress
        )
    fields = {
        "blocks": result.block_count,
        "clips": result.clip_count,
        "error_before": result.error_before,
        "error_after": result.error_after,
        "skipped": report_skipped(result.skipped),
        "backbone": str(output_directory),
    }
    text = (
        f"{output_directory} has {result.block_count} blocks. On {result.clip_count} clips, its mean squared "
        f"error went from {result.error_before:.3f} to {result.error_after:.3f}. "
        "Give it to the cells as `model.backbone`."
    )
    print_result(as_json, fields, text)
