"""Post-training int8 quantization of a network's frozen layers.

A few channels and tokens are outliers, so plain round-to-nearest changes the features by a fifth. Channels
are therefore balanced against the weights and mixed by a Hadamard rotation first. No scale depends on another
frame, so streams that share a batch do not affect one another.
"""

import functools
from collections.abc import Collection, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from edge_models.backbones.vit import PIXEL_MIDPOINT, LayerScale, PatchEmbedding, TransformerBlock
from edge_models.export.calibration import generate_calibration_frames
from edge_models.export.quantized_layers import (
    INT8_MAX,
    FusedAttention,
    GroupwiseQuantizedLinear,
    HadamardRotation,
    IntegerLinear,
    PerTokenQuantizedLinear,
    QuantizedWeight,
    StaticQuantizer,
)
from edge_models.nn.network import Network, get_block_stages
from edge_models.nn.temporal_cache import TemporalCache
from edge_models.schema import WINDOW_LENGTH
from edge_models.tensor_names import BACKBONE_PREFIX

CALIBRATION_FRAME_COUNT = 96


@torch.no_grad()
def quantize_network(network: Network, image_size: int, versioned_names: Collection[str]) -> None:
    """Replace the backbone's layers with int8 ones, after which `network` can only be exported.

    The embedding, a block or the integration layer stays in float32 if it has a tensor in `versioned_names`.
    """

    def is_frozen(module_name: str) -> bool:
        return not any(name.startswith(f"{BACKBONE_PREFIX}{module_name}.") for name in versioned_names)

    backbone = network.tower
    frames = generate_calibration_frames(CALIBRATION_FRAME_COUNT, image_size, seed=0)
    x = torch.from_numpy(frames).unflatten(0, (-1, WINDOW_LENGTH))
    x, activations = _record_linear_inputs(network, range(1), backbone.embedding, x)
    if is_frozen("embedding"):
        _quantize_embedding(backbone.embedding, activations["project"])
    for index, block in enumerate(backbone.blocks):
        x, activations = _record_linear_inputs(network, get_block_stages(index), block, x)
        if is_frozen(f"blocks.{index}"):
            _quantize_attention(cast(TransformerBlock, block), activations)
            has_adapter = str(index) in network.adapters
            _quantize_mlp(cast(TransformerBlock, block), activations, has_adapter=has_adapter)
    if backbone.integration and is_frozen("integration"):
        _quantize_groupwise(backbone.integration)


def _record_linear_inputs(
    network: Network, stages: range, module: nn.Module, x: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Run `stages` on `x`. Return the output, and the input [rows, channels] of each Linear in `module`."""
    activations: dict[str, Tensor] = {}

    def record_input(name: str, _layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        activations[name] = arguments[0].flatten(0, -2)

    hooks = [
        layer.register_forward_pre_hook(functools.partial(record_input, name))
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    output = network.run_stages(x, stages.start, stages.stop, TemporalCache())
    for hook in hooks:
        hook.remove()
    return output, activations


def _quantize_embedding(embedding: PatchEmbedding, activations: Tensor) -> None:
    """Quantize the patch projection. Pixels are uint8 already, so they go into it unchanged."""
    projection = embedding.project
    weight = _quantize_weight(projection.weight.data, projection.bias, activations, use_gptq=True)
    embedding.normalize_pixels = nn.Identity()
    embedding.set_submodule("project", IntegerLinear(1 / PIXEL_MIDPOINT, weight))


def _quantize_attention(block: TransformerBlock, activations: dict[str, Tensor]) -> None:
    """Quantize the attention half of `block`, given the calibration inputs of its linear layers."""
    if block.message:
        _quantize_groupwise(block.message)

    # Attention only averages values, so rotating each head's values rotates its result at no cost.
    rotation = HadamardRotation(block.value.out_features // block.attention.head_count)
    block.value.weight.data = rotation(block.value.weight.T).T
    block.value.bias.data = rotation(block.value.bias)
    out_weight = _quantize_weight(rotation(block.out.weight), block.out.bias, rotation(activations["out"]))

    input_layers, (query, key, value) = _quantize_after_norm(
        block.norm1, [block.query, block.key, block.value], activations["key"]
    )
    block.set_submodule("norm1", nn.Sequential(block.norm1, *input_layers))
    block.set_submodule("query", query)
    block.set_submodule("key", key)
    block.set_submodule("value", value)
    block.set_submodule("attention", FusedAttention(block.attention.head_count))
    block.set_submodule("out", PerTokenQuantizedLinear(out_weight))


def _quantize_mlp(block: TransformerBlock, activations: dict[str, Tensor], *, has_adapter: bool) -> None:
    """Quantize the MLP half of `block`, given the calibration inputs of its linear layers."""
    # An adapter reads the output of the second norm too, so that norm must then stay unchanged.
    foldable_norm = None if has_adapter else block.norm2
    input_layers, (fc1,) = _quantize_after_norm(foldable_norm, [block.fc1], activations["fc1"])
    block.set_submodule("fc1", nn.Sequential(*input_layers, fc1))

    rotation = HadamardRotation(block.fc2.in_features)
    fc2_weight = _quantize_weight(rotation(block.fc2.weight), block.fc2.bias, rotation(activations["fc2"]))
    block.set_submodule("fc2", nn.Sequential(rotation, PerTokenQuantizedLinear(fc2_weight)))


def _quantize_groupwise(module: nn.Module) -> None:
    """Replace every linear layer in `module` with a `GroupwiseQuantizedLinear`."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear):
            module.set_submodule(name, GroupwiseQuantizedLinear(layer))


def _quantize_after_norm(
    foldable_norm: nn.LayerNorm | None, linears: Sequence[nn.Linear], activations: Tensor
) -> tuple[list[nn.Module], list[IntegerLinear]]:
    """Quantize linear layers that all read one LayerNorm's output, of which `activations` is a sample.

    A norm gives every token the same magnitude, so one static scale serves them all. The factors that balance
    the channels are folded into `foldable_norm` in place; without one, they become a layer.

    Returns:
        The layers that quantize the norm's output, and a replacement for each of `linears`.
    """
    weight_rms = _compute_channel_rms(torch.cat([linear.weight for linear in linears]))
    balance_factors = (weight_rms / _compute_channel_rms(activations)).sqrt()
    input_layers: list[nn.Module] = []
    if foldable_norm is None:
        input_layers.append(LayerScale(balance_factors))
    else:
        for parameter in foldable_norm.parameters():
            parameter.mul_(balance_factors)
    rotation = HadamardRotation(activations.shape[1])
    rotated = rotation(activations * balance_factors)
    scale = float(rotated.abs().max()) / INT8_MAX
    input_layers += [rotation, StaticQuantizer(scale)]
    weights = [
        _quantize_weight(rotation(linear.weight / balance_factors), linear.bias, rotated)
        for linear in linears
    ]
    return input_layers, [IntegerLinear(scale, weight) for weight in weights]


def _compute_channel_rms(rows: Tensor) -> Tensor:
    """Return the root mean square of each column, plus 5% of their mean so that none is zero."""
    rms = rows.square().mean(dim=0).sqrt()
    return rms + 0.05 * rms.mean()


def _quantize_weight(
    weight: Tensor, bias: Tensor | None, activations: Tensor, *, use_gptq: bool = False
) -> QuantizedWeight:
    """Quantize `weight` [outputs, inputs] per output channel; the new bias cancels the mean error."""
    scales = weight.abs().amax(dim=1).clamp(min=1e-12) / INT8_MAX
    scaled_weight = (weight.T / scales).contiguous()
    mean_input = activations.mean(dim=0)
    values = _round_with_gptq(scaled_weight, activations - mean_input) if use_gptq else scaled_weight.round()
    bias_correction = mean_input @ (scaled_weight - values) * scales
    return QuantizedWeight(values, scales, (0 if bias is None else bias) + bias_correction)


def _round_with_gptq(scaled_weight: Tensor, centered_activations: Tensor) -> Tensor:
    """Round [inputs, outputs] one input at a time, moving each error onto the correlated later inputs.

    Neighbouring pixels are nearly equal, so this removes nine tenths of the embedding's error. It gains
    nothing in the blocks.
    """
    hessian = centered_activations.T @ centered_activations
    hessian += 0.03 * hessian.diag().mean() * torch.eye(len(hessian))
    inverse_hessian = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    factor = torch.linalg.cholesky(inverse_hessian, upper=True)
    values = scaled_weight.clone()
    for index, row in enumerate(values):
        rounded = row.round().clamp(-INT8_MAX, INT8_MAX)
        values[index + 1 :].addr_(factor[index, index + 1 :], (rounded - row) / factor[index, index])
        row.copy_(rounded)
    return values
