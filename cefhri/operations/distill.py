"""The checks and settings of `cefhri distill`, which need no PyTorch and so fail without delay."""

from dataclasses import dataclass
from pathlib import Path

from cefhri.config.settings import load_config
from edge_models.datasets import load_unlabelled_directory
from edge_models.errors import InvalidArgumentError
from edge_models.schema import ModelSpec, RuntimeConfig
from edge_models.video.source import VideoSource


@dataclass(frozen=True)
class DistillationInputs:
    """The validated arguments of `edge_models.training.distillation.distill_backbone`."""

    model_spec: ModelSpec
    runtime: RuntimeConfig
    videos: list[VideoSource]
    output_directory: Path


def prepare_distillation(
    video_directory: Path,
    output_directory: Path,
    *,
    backbone: str | None = None,
    image_size: int | None = None,
    config_path: Path | None = None,
) -> DistillationInputs:
    """List the videos, load the config with the paper's recipe, and create `output_directory`.

    `backbone` and `image_size` override the config.

    Raises:
        InvalidArgumentError: `output_directory` is a file, or is not empty.
    """
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise InvalidArgumentError(f"{output_directory} is not empty.", hint="Give a new directory to --out.")
    videos = load_unlabelled_directory(video_directory)
    config = load_config(config_path).with_overrides(
        model={"backbone": backbone, "image_size": image_size}, night={"recipe": "paper", "rounds": 1}
    )
    # An unwritable path fails here, and not after hours of training.
    output_directory.mkdir(parents=True, exist_ok=True)
    return DistillationInputs(config.model_spec, config.cell, videos, output_directory.resolve())
