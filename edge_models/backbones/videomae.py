"""The converter of VideoMAE checkpoints."""

from typing import Any

import torch
from torch import Tensor

from edge_models.backbones.vit_config import TransformerConfig, ViTConfig
from edge_models.backbones.weights import StateDict, convert_patch_projection, rename_layers
from edge_models.schema import WINDOW_LENGTH

DEFAULT_LICENCE = "cc-by-nc-4.0"
"""The licence of every checkpoint that VideoMAE's authors published."""
_BLOCK_LAYER_NAMES = {
    "norm1": "layernorm_before",
    "query": "attention.attention.query",
    "value": "attention.attention.value",
    "out": "attention.output.dense",
    "norm2": "layernorm_after",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}


def parse_config(config_json: dict[str, Any]) -> ViTConfig:
    """Convert VideoMAE's `config.json`. Raise ValueError if its tubelet size does not divide a window."""
    if config_json["tubelet_size"] not in (1, 2, 4, WINDOW_LENGTH):
        raise ValueError(f"its tubelets do not divide {WINDOW_LENGTH} frames")
    blocks = TransformerConfig(
        depth=config_json["num_hidden_layers"],
        width=config_json["hidden_size"],
        hidden=config_json["intermediate_size"],
        heads=config_json["num_attention_heads"],
        activation=config_json["hidden_act"],
        # The usual 1e-12 is zero in half precision.
        eps=max(config_json["layer_norm_eps"], 1e-6),
        key_bias=False,
        joint=True,
    )
    return ViTConfig(
        blocks=blocks,
        size=config_json["image_size"],
        patch=config_json["patch_size"],
        tubelet=config_json["tubelet_size"],
        class_token=False,
        learnt_positions=False,
    )


def convert_weights(source_weights: StateDict, config: ViTConfig) -> StateDict:
    """Convert VideoMAE's tensors to those of a `VisionTransformer`, with positions for one window."""
    width = config.blocks.width
    # A checkpoint that was never fine-tuned has no norm after the pooling.
    default_norm = {"fc_norm.weight": torch.ones(width), "fc_norm.bias": torch.zeros(width)}
    source_weights = default_norm | {_normalize_name(name): tensor for name, tensor in source_weights.items()}
    projection = "embeddings.patch_embeddings.projection"
    weights = convert_patch_projection(
        source_weights[f"{projection}.weight"], source_weights[f"{projection}.bias"], config
    )
    tubelet_count = WINDOW_LENGTH // config.tubelet
    positions = _compute_sinusoidal_positions(tubelet_count * config.grid**2, width)
    weights["embedding.positions"] = positions.unflatten(0, (tubelet_count, -1))
    source_layer_names = {"norm": "fc_norm"}
    for index in range(config.blocks.depth):
        block = f"blocks.{index}"
        source_block = f"encoder.layer.{index}"
        for name, source_name in _BLOCK_LAYER_NAMES.items():
            source_layer_names[f"{block}.{name}"] = f"{source_block}.{source_name}"
        weights[f"{block}.key.weight"] = source_weights[f"{source_block}.attention.attention.key.weight"]
    return weights | rename_layers(source_weights, source_layer_names)


def _normalize_name(name: str) -> str:
    """Strip the model prefix from a tensor name, and unify the two spellings of the attention biases."""
    return name.removeprefix("videomae.").replace("q_bias", "query.bias").replace("v_bias", "value.bias")


def _compute_sinusoidal_positions(token_count: int, width: int) -> Tensor:
    """Return the interleaved sine and cosine position embeddings, [token_count, width]."""
    exponents = torch.arange(0, width, 2, dtype=torch.float64) / width
    angles = torch.arange(token_count)[:, None] / 10000**exponents
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1).float()
