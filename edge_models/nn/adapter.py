"""The spatio-temporal adapter of CEFHRI, and the designs that the paper compares it with."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_models.nn.temporal_cache import TemporalCache
from edge_models.schema import ADAPTER_KERNEL_SIZE, Architecture


class Adapter(nn.Module):
    """A down-projection, a depthwise convolution over three frames (`taps`), and an up-projection.

    The paper's adapter is linear, and sees one frame on each side. The causal one sees two frames back, and
    adds a GELU. AdaptFormer has a ReLU in place of the convolution.
    """

    def __init__(self, width: int, architecture: Architecture, seed: int) -> None:
        super().__init__()
        bottleneck_dim = architecture.adapter_width
        self.scale = architecture.adapter_scale
        self._is_causal = architecture.family.is_streaming
        self._has_convolution = architecture.adapter != "adaptformer"
        # Every cell must draw the same values, and NumPy guarantees that only for RandomState.
        rng = np.random.RandomState(seed)
        self.down = _create_parameter(rng.uniform(-1, 1, (width, bottleneck_dim)) / width**0.5)
        self.down_bias = _create_parameter(np.zeros(bottleneck_dim))
        if self._has_convolution:
            self.taps = _create_parameter(rng.uniform(-1, 1, (ADAPTER_KERNEL_SIZE, bottleneck_dim)))
            self.taps_bias = _create_parameter(np.zeros(bottleneck_dim))
        # Zero, so that a new adapter does not change the backbone's output.
        self.up = _create_parameter(np.zeros((bottleneck_dim, width)))
        self.up_bias = _create_parameter(np.zeros(width))

    def forward(self, x: Tensor, cache: TemporalCache) -> Tensor:
        """Return the residual to add for tokens [batch, time, tokens, width], in the same shape."""
        hidden = x.float() @ self.down + self.down_bias
        if not self._has_convolution:
            hidden = hidden.relu()
        elif self._is_causal:
            hidden = functional.gelu(self._convolve(cache.prepend_context(hidden, ADAPTER_KERNEL_SIZE - 1)))
        else:
            # `functional.pad` exports as Pad-19, which has no CUDA kernel before ONNX Runtime 1.25.
            zero_frame = torch.zeros_like(hidden[:, :1])
            hidden = self._convolve(torch.cat([zero_frame, hidden, zero_frame], dim=1))
        return ((self.scale * hidden) @ self.up + self.scale * self.up_bias).to(x.dtype)

    def _convolve(self, padded: Tensor) -> Tensor:
        """Apply the depthwise convolution along the time axis, which the caller has padded."""
        frame_count = padded.shape[1] - ADAPTER_KERNEL_SIZE + 1
        output: Tensor = self.taps_bias
        for offset in range(ADAPTER_KERNEL_SIZE):
            output = output + padded[:, offset : offset + frame_count] * self.taps[offset]
        return output


def _create_parameter(values: np.typing.ArrayLike) -> nn.Parameter:
    """Return `values` as a float32 parameter."""
    return nn.Parameter(torch.tensor(values, dtype=torch.float32))
