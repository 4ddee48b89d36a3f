"""The checkpoint that `cefhri distill` writes: a `VisionTransformer` with fewer blocks than its teacher."""

from pathlib import Path
from typing import Any, Literal

import safetensors.torch

from edge_models.backbones.checkpoint import CONFIG_FILENAME, WEIGHTS_FILENAME
from edge_models.backbones.vit_config import ViTConfig
from edge_models.backbones.weights import StateDict
from edge_models.schema import FrozenModel, TeacherInfo
from edge_models.utils.files import atomic_write

FORMAT_VERSION = 1


class StudentConfig(FrozenModel):
    """The `config.json` of a distilled backbone."""

    model_type: Literal["cefhri-student"] = "cefhri-student"
    format_version: int = FORMAT_VERSION
    licence: str
    teacher: TeacherInfo
    layout: ViTConfig


def save_student(config: StudentConfig, weights: StateDict, directory: Path) -> None:
    """Write a distilled backbone atomically to `directory`, with the file names of a hub checkpoint."""
    contiguous_weights = {name: tensor.contiguous() for name, tensor in weights.items()}
    with atomic_write(directory) as temporary_directory:
        temporary_directory.mkdir()
        (temporary_directory / CONFIG_FILENAME).write_text(config.model_dump_json(indent=2), encoding="utf-8")
        (temporary_directory / WEIGHTS_FILENAME).write_bytes(safetensors.torch.save(contiguous_weights))


def parse_config(config_json: dict[str, Any]) -> ViTConfig:
    """Read a distilled backbone's `config.json`. Raise ValueError if it has a newer format."""
    if config_json["format_version"] > FORMAT_VERSION:
        raise ValueError("a newer cefhri distilled it")
    return StudentConfig.model_validate(config_json).layout


def convert_weights(source_weights: StateDict, config: ViTConfig) -> StateDict:
    """Return `source_weights`, which already have the names of a `VisionTransformer`."""
    return source_weights
