"""Loading a checkpoint of any supported model type as a `VisionTransformer`."""

from functools import cached_property
from typing import Any, Protocol

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.nn import functional

from edge_models.backbones import dinov2, student, videomae, xclip
from edge_models.backbones.checkpoint import (
    CONFIG_FILENAME,
    PREPROCESSOR_FILENAME,
    WEIGHTS_FILENAME,
    compute_weights_sha256,
    locate_checkpoint,
    read_json,
)
from edge_models.backbones.licence import read_licence
from edge_models.backbones.vit import VisionTransformer, resize_position_embeddings
from edge_models.backbones.vit_config import ViTConfig
from edge_models.backbones.weights import StateDict
from edge_models.errors import ModelError
from edge_models.schema import UNKNOWN, BackboneInfo, Manifest


class CheckpointConverter(Protocol):
    """The functions of a module that supports one model type."""

    def parse_config(self, config_json: dict[str, Any]) -> ViTConfig:
        """Convert the checkpoint's `config.json`, or raise ValueError with a clause that says why not."""

    def convert_weights(self, source_weights: StateDict, config: ViTConfig) -> StateDict:
        """Convert the checkpoint's tensors to those of a `VisionTransformer`."""


CONVERTERS: dict[str, CheckpointConverter] = {
    "xclip": xclip,
    "videomae": videomae,
    "dinov2": dinov2,
    "cefhri-student": student,
}
"""The converter for each `model_type` in a checkpoint's `config.json`."""


class Checkpoint:
    """A pretrained backbone on disk. Its methods raise `ModelError` if it is unsupported or corrupted.

    Attributes:
        source: Its Hugging Face name or absolute path.
        directory: The directory of its files.
        model_type: Its key in `CONVERTERS`.
        vit_config: Its hyperparameters, for the requested image size.
    """

    def __init__(self, source: str, image_size: int | None = None) -> None:
        """Locate `source` and read its config. `image_size` defaults to the checkpoint's own."""
        self.source = source
        self.directory = locate_checkpoint(source)
        self._config_json = read_json(self.directory / CONFIG_FILENAME)
        self.model_type = str(self._config_json.get("model_type"))
        if self.model_type not in CONVERTERS:
            raise ModelError(
                f"The backbone {source} is a {self.model_type!r} model.",
                hint="Use X-CLIP, VideoMAE, DINOv2, or a directory from `cefhri distill`.",
            )
        self._converter = CONVERTERS[self.model_type]
        self.vit_config = self._read_vit_config(image_size)
        if self.vit_config.size % self.vit_config.patch:
            raise ModelError(
                f"The image size is {self.vit_config.size}, but {source} has patches of "
                f"{self.vit_config.patch} pixels.",
                hint="Use a multiple of that.",
            )

    @cached_property
    def backbone_info(self) -> BackboneInfo:
        """The record of this checkpoint that a manifest stores."""
        return BackboneInfo(
            source=self.source,
            sha256=compute_weights_sha256(self.directory),
            licence=self._read_licence(),
            teacher=self._config_json.get("teacher"),
        )

    def load_weights(self) -> StateDict:
        """Return the tensors in float32, under the names of a `VisionTransformer` with `vit_config`."""
        path = self.directory / WEIGHTS_FILENAME
        try:
            source_weights = {name: tensor.float() for name, tensor in load_file(path).items()}
            weights = self._converter.convert_weights(source_weights, self.vit_config)
            positions = weights["embedding.positions"]
        except SafetensorError as error:
            raise ModelError(f"{path} is damaged ({error}).", hint="Download it again.") from error
        except KeyError as error:
            raise ModelError(
                f"{path} lacks the tensor {error}.", hint="Use the file that its config is for."
            ) from error
        config = self.vit_config
        positions = resize_position_embeddings(positions, config.grid, has_class_token=config.class_token)
        return weights | {"embedding.positions": positions}

    def _read_vit_config(self, image_size: int | None) -> ViTConfig:
        """Convert the config, overriding it with `image_size` and the preprocessor's normalisation."""
        preprocessor_path = self.directory / PREPROCESSOR_FILENAME
        preprocessor = read_json(preprocessor_path) if preprocessor_path.exists() else {}
        overrides = {
            "mean": preprocessor.get("image_mean"),
            "std": preprocessor.get("image_std"),
            "size": image_size,
        }
        try:
            fields = self._converter.parse_config(self._config_json).model_dump()
            fields |= {key: value for key, value in overrides.items() if value}
            return ViTConfig.model_validate(fields)
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"The backbone {self.source} cannot be used: {_describe_config_error(error)}.",
                hint="Use another.",
            ) from error

    def _read_licence(self) -> str:
        """Return the licence from the model card, or else from the config or the model type's default."""
        default_licence = videomae.DEFAULT_LICENCE if self.model_type == "videomae" else UNKNOWN
        return read_licence(self.directory) or default_licence


def load_backbone(manifest: Manifest) -> VisionTransformer:
    """Build the backbone of `manifest` on the CPU, with its pretrained weights.

    Raises:
        ModelError: The checkpoint has other weights than the manifest records, does not fit its own config,
            or cannot run frame by frame for a streaming family.
    """
    checkpoint = Checkpoint(manifest.backbone.source, manifest.preprocessing.size)
    block_config = checkpoint.vit_config.blocks
    is_causal = manifest.family.is_streaming
    if compute_weights_sha256(checkpoint.directory) != manifest.backbone.sha256:
        raise ModelError(
            f"{checkpoint.source} does not hold the weights that this model was made with.",
            hint=f"Restore the checkpoint whose SHA-256 is {manifest.backbone.sha256}.",
        )
    if is_causal and block_config.joint:
        raise ModelError(
            f"The backbone {checkpoint.source} needs all frames of a window at once, so it cannot stream.",
            hint="Use it with the recipe `paper`, or use X-CLIP or DINOv2.",
        )
    with torch.device("meta"):
        backbone = VisionTransformer(checkpoint.vit_config, is_causal=is_causal)
    weights = checkpoint.load_weights()
    if is_causal and block_config.message:
        for index in range(block_config.depth):
            weights |= _fold_message_attention(weights, f"blocks.{index}.message")
    for name, expected in backbone.state_dict().items():
        if name not in weights or weights[name].shape != expected.shape:
            raise ModelError(
                f"The weights of {checkpoint.source} do not fit its config, at {name}.",
                hint="Copy both again.",
            )
    backbone.load_state_dict(weights, strict=False, assign=True)
    return backbone


def _describe_config_error(error: Exception) -> str:
    """Return the clause that says what is wrong with a checkpoint's config."""
    if isinstance(error, ValidationError):
        first_error = error.errors()[0]
        return f"its {first_error['loc'][0]} cannot be {first_error['input']!r}"
    if isinstance(error, KeyError):
        return f"its config lacks {error}"
    return str(error)


def _fold_message_attention(weights: StateDict, prefix: str) -> StateDict:
    """Compose a message layer's value and output projections into the `read` of `SingleFrameMessage`."""
    out_weight = weights[f"{prefix}.out.weight"]
    out_bias = weights[f"{prefix}.out.bias"]
    return {
        f"{prefix}.read.weight": out_weight @ weights[f"{prefix}.value.weight"],
        f"{prefix}.read.bias": functional.linear(weights[f"{prefix}.value.bias"], out_weight, out_bias),
    }
