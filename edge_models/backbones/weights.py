"""Conversions of checkpoint tensors that several model types need."""

from collections.abc import Mapping

import torch
from torch import Tensor

from edge_models.backbones.vit import PIXEL_MIDPOINT
from edge_models.backbones.vit_config import ViTConfig

StateDict = dict[str, Tensor]


def rename_layers(source_weights: StateDict, source_layer_names: Mapping[str, str]) -> StateDict:
    """Return the weight and bias of each layer; `source_layer_names` maps its name to the checkpoint's."""
    return {
        f"{name}.{suffix}": source_weights[f"{source_name}.{suffix}"]
        for name, source_name in source_layer_names.items()
        for suffix in ("weight", "bias")
    }


def convert_patch_projection(kernel: Tensor, bias: Tensor | float, config: ViTConfig) -> StateDict:
    """Convert a patch convolution [width, 3, ...] to a linear layer, with `mean` and `std` folded in."""
    scaled_kernel = kernel.movedim(1, -1) / torch.tensor(config.std)
    bias_terms = scaled_kernel * (PIXEL_MIDPOINT / 255 - torch.tensor(config.mean))
    return {
        "embedding.project.weight": (scaled_kernel * PIXEL_MIDPOINT / 255).flatten(1),
        "embedding.project.bias": bias_terms.flatten(1).sum(dim=1) + bias,
    }
