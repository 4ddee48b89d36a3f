"""Layers that export as ONNX Runtime's int8 operators. Except for the rotation, PyTorch cannot run them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.onnx.ops import symbolic

from edge_models.backbones.vit import Attention
from edge_models.utils import cpu

INT8_OPSET = 23
"""The first opset that has the fused Attention operator."""
INT8_MAX = 127
ZERO_POINT = 128
MAX_ROTATION_SIZE = 64


class QuantizedWeight(NamedTuple):
    """The weight of a linear layer, `values * scales`, and its bias.

    Attributes:
        values: Integers in -127..127, held as floats, [inputs, outputs].
        scales: The scale of each output channel, [outputs].
        bias: [outputs].
    """

    values: Tensor
    scales: Tensor
    bias: Tensor


class IntegerLinear(nn.Module):
    """A linear layer from quantized uint8 [..., inputs] to float32 [..., outputs].

    An input `q` stands for `(q - ZERO_POINT) * input_scale`.
    """

    def __init__(self, input_scale: float, weight: QuantizedWeight, *, has_bias: bool = True) -> None:
        super().__init__()
        self.input_scale = nn.Buffer(torch.tensor(input_scale))
        self.zero_point = nn.Buffer(torch.tensor(ZERO_POINT, dtype=torch.uint8))
        # Some CPUs saturate in the uint8 x int8 product, and need uint8 weights. ONNX Runtime can convert the
        # weights itself, but 1.23 aborts when it does.
        self.is_unsigned = cpu.has_int8_saturation()
        values = (weight.values.int() + ZERO_POINT).byte() if self.is_unsigned else weight.values.char()
        self.weight_values = nn.Buffer(values)
        self.weight_scales = nn.Buffer(weight.scales)
        self.bias = nn.Buffer(weight.bias) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Emit a MatMulIntegerToFloat node."""
        inputs = [
            x,
            self.weight_values,
            self.input_scale,
            self.weight_scales,
            self.zero_point,
            self.zero_point if self.is_unsigned else None,
            self.bias,
        ]
        shape = *x.shape[:-1], len(self.weight_scales)
        return symbolic(
            "com.microsoft::MatMulIntegerToFloat", inputs, dtype=torch.float32, shape=shape, version=1
        )


class HadamardRotation(nn.Module):
    """An orthogonal mix of up to 64 neighbouring channels, so that no outlier channel sets the scale."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # A regular Hadamard matrix, whose rows have equal sums. Sylvester's would concentrate the mean of
        # GELU's output in one channel.
        matrix = torch.ones(1, 1)
        while len(matrix) < MAX_ROTATION_SIZE and width % (4 * len(matrix)) == 0:
            matrix = torch.kron(matrix, 0.5 - torch.eye(4))
        self.matrix = nn.Buffer(matrix)

    def forward(self, x: Tensor) -> Tensor:
        """Rotate the last axis of `x`."""
        return (x.reshape(-1, len(self.matrix)) @ self.matrix).reshape(x.shape)


class StaticQuantizer(nn.Module):
    """Quantizes every token with one calibrated scale, as the input of an `IntegerLinear`."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.tensor(scale))
        self.zero_point = nn.Buffer(torch.tensor(ZERO_POINT, dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        """Emit a QuantizeLinear node."""
        return _quantize_linear(x, self.scale, self.zero_point)


class PerTokenQuantizedLinear(nn.Module):
    """A linear layer that quantizes each token with its own scale, which costs four more passes over it."""

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.linear = IntegerLinear(1.0, weight, has_bias=False)
        self.bias = nn.Buffer(weight.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Map float32 [..., inputs] to float32 [..., outputs]."""
        tokens = x.flatten(0, -2)
        scales = torch.maximum(tokens.amax(dim=1), -tokens.amin(dim=1)) / INT8_MAX
        quantized = _quantize_linear(tokens, scales, self.linear.zero_point.expand(scales.shape))
        output: Tensor = self.linear(quantized) * scales[:, None] + self.bias
        return output.reshape(*x.shape[:-1], len(self.bias))


class GroupwiseQuantizedLinear(nn.Module):
    """A linear layer with a scale for each group of input channels. It is fast for a few tokens only."""

    GROUP_SIZE = 128

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        padding = -linear.in_features % self.GROUP_SIZE
        groups = functional.pad(linear.weight, (0, padding)).unflatten(1, (-1, self.GROUP_SIZE))
        self.weight_scales = nn.Buffer(groups.abs().amax(dim=2).clamp(min=1e-12) / INT8_MAX)
        values = (groups / self.weight_scales[..., None]).round() + ZERO_POINT
        self.weight_values = nn.Buffer(values.to(torch.uint8))
        self.bias = nn.Buffer(linear.bias.data)

    def forward(self, x: Tensor) -> Tensor:
        """Emit a MatMulNBits node."""
        inputs = [x, self.weight_values, self.weight_scales, None, None, self.bias]
        attributes: dict[str, Any] = {
            "bits": 8,
            "block_size": self.GROUP_SIZE,
            # Level 4 quantizes the input to int8 too.
            "accuracy_level": 4,
            "K": x.shape[-1],
            "N": len(self.bias),
        }
        shape = *x.shape[:-1], len(self.bias)
        return symbolic(
            "com.microsoft::MatMulNBits", inputs, attributes, dtype=x.dtype, shape=shape, version=1
        )


class FusedAttention(Attention):
    """Attention as a single ONNX operator, which reads the heads without transposing them."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Emit an Attention node."""
        attributes: dict[str, Any] = {"q_num_heads": self.head_count, "kv_num_heads": self.head_count}
        inputs = [query, key, value]
        return symbolic(
            "Attention", inputs, attributes, dtype=query.dtype, shape=query.shape, version=INT8_OPSET
        )


def _quantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Emit a node that quantizes `x` to uint8, with one scale or with one for each row."""
    # ONNX Runtime 1.23, the last for Python 3.10, lacks the standard operator in this opset.
    operator = "com.microsoft::QuantizeLinear"
    inputs = [x, scale, zero_point]
    return symbolic(operator, inputs, {"axis": 0}, dtype=torch.uint8, shape=x.shape, version=1)
