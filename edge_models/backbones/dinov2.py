"""The converter of DINOv2 checkpoints."""

from typing import Any

from edge_models.backbones.vit_config import TransformerConfig, ViTConfig
from edge_models.backbones.weights import StateDict, convert_patch_projection, rename_layers

# The position embeddings are stored for 518 pixels, but DINOv2's own processor resizes to this.
_DEFAULT_IMAGE_SIZE = 224
_BLOCK_LAYER_NAMES = {
    "norm1": "norm1",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "out": "attention.output.dense",
    "norm2": "norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}


def parse_config(config_json: dict[str, Any]) -> ViTConfig:
    """Convert DINOv2's `config.json`. Raise ValueError for the giant model, whose MLP is a SwiGLU."""
    if config_json.get("use_swiglu_ffn"):
        raise ValueError("of DINOv2, the small, base and large models are read, but not the giant")
    width = config_json["hidden_size"]
    eps = config_json["layer_norm_eps"]
    blocks = TransformerConfig(
        depth=config_json["num_hidden_layers"],
        width=width,
        hidden=int(width * config_json["mlp_ratio"]),
        heads=config_json["num_attention_heads"],
        activation=config_json["hidden_act"],
        eps=eps,
        gains=True,
    )
    image_size = min(config_json["image_size"], _DEFAULT_IMAGE_SIZE)
    return ViTConfig(blocks=blocks, size=image_size, patch=config_json["patch_size"], last_eps=eps)


def convert_weights(source_weights: StateDict, config: ViTConfig) -> StateDict:
    """Convert DINOv2's tensors to those of a `VisionTransformer`."""
    source_weights = {name.removeprefix("dinov2."): tensor for name, tensor in source_weights.items()}
    projection = "embeddings.patch_embeddings.projection"
    weights = convert_patch_projection(
        source_weights[f"{projection}.weight"], source_weights[f"{projection}.bias"], config
    )
    weights["embedding.class_token"] = source_weights["embeddings.cls_token"][0, 0]
    weights["embedding.positions"] = source_weights["embeddings.position_embeddings"][0]
    source_layer_names = {"norm": "layernorm"}
    for index in range(config.blocks.depth):
        block = f"blocks.{index}"
        source_block = f"encoder.layer.{index}"
        for name, source_name in _BLOCK_LAYER_NAMES.items():
            source_layer_names[f"{block}.{name}"] = f"{source_block}.{source_name}"
        weights[f"{block}.gain1.factors"] = source_weights[f"{source_block}.layer_scale1.lambda1"]
        weights[f"{block}.gain2.factors"] = source_weights[f"{source_block}.layer_scale2.lambda1"]
    return weights | rename_layers(source_weights, source_layer_names)
