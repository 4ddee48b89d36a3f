"""The converter of X-CLIP checkpoints, and the embedding of label names by their text tower."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edge_models.backbones.checkpoint import TOKENIZER_FILENAME
from edge_models.backbones.vit_config import TransformerConfig, ViTConfig
from edge_models.backbones.weights import StateDict, convert_patch_projection, rename_layers
from edge_models.errors import ModelError
from edge_models.schema import WINDOW_LENGTH

_ATTENTION_LAYER_NAMES = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
_BLOCK_LAYER_NAMES = {
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
    **{name: f"self_attn.{source_name}" for name, source_name in _ATTENTION_LAYER_NAMES.items()},
}
_MESSAGE_LAYER_NAMES = {
    "write": "message_fc",
    "norm": "message_ln",
    **{name: f"message_attn.{source_name}" for name, source_name in _ATTENTION_LAYER_NAMES.items()},
}
# QuickGELU is x * sigmoid(1.702 x). With the factor folded into the MLP it is SiLU, which has faster kernels.
_QUICK_GELU_FACTOR = 1.702


def parse_config(config_json: dict[str, Any]) -> ViTConfig:
    """Convert X-CLIP's `config.json`. Raise ValueError if its frame count is not the window length."""
    vision_config = config_json["vision_config"]
    if vision_config["num_frames"] != WINDOW_LENGTH:
        raise ValueError(f"it is not an {WINDOW_LENGTH}-frame X-CLIP")
    return ViTConfig(
        blocks=_parse_transformer_config(vision_config, key_prefix="", has_message_token=True),
        size=vision_config["image_size"],
        patch=vision_config["patch_size"],
        first_norm=True,
        integration=_parse_transformer_config(vision_config, key_prefix="mit_", has_message_token=False),
    )


def _parse_transformer_config(
    vision_config: dict[str, Any], *, key_prefix: str, has_message_token: bool
) -> TransformerConfig:
    """Read the stack of blocks whose keys in `vision_config` start with `key_prefix`."""
    return TransformerConfig(
        depth=vision_config[f"{key_prefix}num_hidden_layers"],
        width=vision_config[f"{key_prefix}hidden_size"],
        hidden=vision_config[f"{key_prefix}intermediate_size"],
        heads=vision_config[f"{key_prefix}num_attention_heads"],
        activation="silu",
        message=has_message_token,
    )


def convert_weights(source_weights: StateDict, config: ViTConfig) -> StateDict:
    """Convert X-CLIP's vision tower and integration transformer to the tensors of a `VisionTransformer`."""
    kernel = source_weights["vision_model.embeddings.patch_embedding.weight"]
    weights = convert_patch_projection(kernel, 0, config) | {
        "embedding.class_token": source_weights["vision_model.embeddings.class_embedding"],
        "embedding.positions": source_weights["vision_model.embeddings.position_embedding.weight"],
        "project.weight": source_weights["visual_projection.weight"],
        "integration.positions": source_weights["mit.position_embedding"][0],
    }
    vision_blocks = {
        f"blocks.{index}": f"vision_model.encoder.layers.{index}" for index in range(config.blocks.depth)
    }
    integration_depth = config.integration.depth if config.integration else 0
    all_blocks = vision_blocks | {
        f"integration.blocks.{index}": f"mit.encoder.layers.{index}" for index in range(integration_depth)
    }
    source_layer_names = {
        "embedding.norm": "vision_model.pre_layernorm",
        "norm": "vision_model.post_layernorm",
    }
    for block, source_block in vision_blocks.items():
        for name, source_name in _MESSAGE_LAYER_NAMES.items():
            source_layer_names[f"{block}.message.{name}"] = f"{source_block}.{source_name}"
    for block, source_block in all_blocks.items():
        for name, source_name in _BLOCK_LAYER_NAMES.items():
            source_layer_names[f"{block}.{name}"] = f"{source_block}.{source_name}"
    weights |= rename_layers(source_weights, source_layer_names)
    for block in all_blocks:
        weights |= _fold_quick_gelu(weights, block)
    return weights


def _fold_quick_gelu(weights: StateDict, block: str) -> StateDict:
    """Return the MLP tensors of `block`, rescaled so that SiLU gives the result of QuickGELU."""
    return {
        f"{block}.fc1.weight": weights[f"{block}.fc1.weight"] * _QUICK_GELU_FACTOR,
        f"{block}.fc1.bias": weights[f"{block}.fc1.bias"] * _QUICK_GELU_FACTOR,
        f"{block}.fc2.weight": weights[f"{block}.fc2.weight"] / _QUICK_GELU_FACTOR,
    }


@torch.no_grad()
def embed_label_names(directory: Path, names: Sequence[str]) -> Tensor:
    """Embed `names` with the text tower of the checkpoint in `directory`, as [names, features].

    The product of a row with a unit-length video embedding is that name's logit.

    Raises:
        ModelError: The checkpoint has no tokenizer.
    """
    tokenizer_path = directory / TOKENIZER_FILENAME
    if not tokenizer_path.is_file():
        raise ModelError(
            f"The backbone in {directory} has no {TOKENIZER_FILENAME}, which reads the action names.",
            hint="Add it.",
        )
    # Imported here because it takes seconds, and only a base model needs it.
    from transformers import PreTrainedTokenizerFast, XCLIPModel
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_path))
    model = XCLIPModel.from_pretrained(directory)
    max_length = model.config.text_config.max_position_embeddings
    embeddings = []
    for name in names:
        token_ids = tokenizer(name, truncation=True, max_length=max_length, return_tensors="pt").input_ids
        embeddings.append(model.get_text_features(token_ids).pooler_output)
    logit_scale: Tensor = model.logit_scale.exp()
    return logit_scale * functional.normalize(torch.cat(embeddings), dim=1)
