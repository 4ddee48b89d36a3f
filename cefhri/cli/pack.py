"""The `cefhri pack` command."""

from pathlib import Path
from typing import Annotated

import typer

from cefhri.cli.options import ConfigFile


def pack_models(
    output_directory: Annotated[
        Path, typer.Argument(help="To carry in. It may hold other checkpoints.", metavar="DIR")
    ],
    config_path: ConfigFile = None,
) -> None:
    """Download the config's backbone and person detector into a directory, for a plant with no internet."""
    from cefhri.config.settings import load_config
    from cefhri.doctor.detector import explain_unused_detector
    from edge_models.backbones import checkpoint
    from edge_models.errors import InvalidArgumentError

    config = load_config(config_path)
    sources = {"backbone": config.model.backbone}
    if explanation := explain_unused_detector(config):
        print(explanation)
    else:
        sources["detector"] = config.cell.detector
    if all(Path(source).is_absolute() for source in sources.values()):
        descriptions = " and ".join(
            f"the {role} is the directory {source}" for role, source in sources.items()
        )
        raise InvalidArgumentError(
            f"There is nothing to download: {descriptions}.",
            hint="Copy each directory to the cells as it is.",
        )
    for role, source in sources.items():
        if Path(source).is_absolute():
            print(f"The {role} is the directory {source}, and is not packed. Copy it to the cells as it is.")
        else:
            packed_directory = checkpoint.pack_checkpoint(source, output_directory, role)
            sha256 = checkpoint.compute_weights_sha256(packed_directory)
            print(f"The {role} is in {packed_directory}, with the SHA-256 {sha256}.")
    print(
        f"Copy {output_directory} to each cell, and set {checkpoint.PACKED_BACKBONES_VARIABLE} there to the "
        "copy's path."
    )
