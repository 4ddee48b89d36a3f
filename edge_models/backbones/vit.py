"""The layers of a vision transformer, shared by every backbone type.

Attributes that hold parameters are stored tensor keys, as `edge_models.nn` explains.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_models.backbones.vit_config import TransformerConfig, ViTConfig
from edge_models.schema import WINDOW_LENGTH

PIXEL_MIDPOINT = 128
"""The uint8 value that `PixelNormalization` maps to 0."""
# For fewer tokens, the backward pass of PyTorch's fused attention takes several times as long in bfloat16.
_MIN_FUSED_ATTENTION_TOKENS = 300


class PixelNormalization(nn.Module):
    """Scales uint8 pixels to -1..1. The checkpoint's own normalisation is folded into the next layer."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.tensor(1 / PIXEL_MIDPOINT, device="cpu"), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return `pixels` in -1..1, in the module's floating-point type."""
        return pixels.to(self.scale.dtype) * self.scale - 1


def resize_position_embeddings(positions: Tensor, grid: int, *, has_class_token: bool) -> Tensor:
    """Interpolate position embeddings [..., tokens, width] bicubically to `grid` patches a side."""
    class_positions, patch_positions = positions.tensor_split([int(has_class_token)], dim=-2)
    source_grid = round(patch_positions.shape[-2] ** 0.5)
    if source_grid == grid:
        return positions
    width = positions.shape[-1]
    planes = patch_positions.reshape(-1, source_grid, source_grid, width).permute(0, 3, 1, 2)
    resized = functional.interpolate(planes, (grid, grid), mode="bicubic").permute(0, 2, 3, 1)
    patch_positions = resized.reshape(*positions.shape[:-2], grid**2, width)
    return torch.cat([class_positions, patch_positions], dim=-2)


class PatchEmbedding(nn.Module):
    """Projects patches to tokens, and adds any class token and the position embeddings."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        width = config.blocks.width
        self.patch_size = config.patch
        self.grid = config.grid
        self.tubelet_size = config.tubelet
        self.normalize_pixels: nn.Module = PixelNormalization()
        self.project = nn.Linear(self.tubelet_size * self.patch_size**2 * 3, width)
        self.class_token = nn.Parameter(torch.empty(width)) if config.class_token else None
        # With joint attention, each tubelet of a window has its own position embeddings.
        time_shape = (WINDOW_LENGTH // self.tubelet_size,) if config.blocks.joint else ()
        positions = torch.empty(*time_shape, int(config.class_token) + self.grid**2, width)
        self.positions = nn.Parameter(positions) if config.learnt_positions else nn.Buffer(positions)
        self.norm = nn.LayerNorm(width) if config.first_norm else nn.Identity()

    def forward(self, frames: Tensor) -> Tensor:
        """Map uint8 RGB [batch, time, size, size, 3] to [batch, time / tubelet_size, tokens, width]."""
        batch_size, frame_count = frames.shape[:2]
        grid = frames.shape[2] // self.patch_size
        pixels = self.normalize_pixels(frames)
        tiles = pixels.reshape(-1, grid, self.patch_size, grid, self.patch_size * 3)
        patches = tiles.transpose(2, 3).reshape(batch_size, frame_count, grid**2, -1)
        if self.tubelet_size > 1:
            patches = patches.unflatten(1, (-1, self.tubelet_size)).transpose(2, 3).flatten(3)
        tokens = self.project(patches)
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(*tokens.shape[:2], 1, -1), tokens], dim=2)
        output: Tensor = self.norm(tokens + self._resize_positions(grid))
        return output

    def fix_grid(self, grid: int) -> None:
        """Resize the position embeddings for good, so that an exported graph has no interpolation."""
        self.positions.data = self._resize_positions(grid)
        self.grid = grid

    def _resize_positions(self, grid: int) -> Tensor:
        """Return the position embeddings for `grid` patches a side, of which a person's crop has fewer."""
        return resize_position_embeddings(self.positions, grid, has_class_token=self.class_token is not None)


class Attention(nn.Module):
    """Multi-head scaled dot-product attention, without projections."""

    def __init__(self, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Map three tensors [batch, tokens, width] to the shape of `query`."""
        query, key, value = (self._split_heads(x) for x in (query, key, value))
        if key.shape[2] >= _MIN_FUSED_ATTENTION_TOKENS:
            output = functional.scaled_dot_product_attention(query, key, value)
        else:
            scores = (query * query.shape[3] ** -0.5) @ key.transpose(2, 3)
            output = scores.softmax(dim=3) @ value
        return output.transpose(1, 2).flatten(2)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape [batch, tokens, width] to [batch, heads, tokens, width / heads]."""
        return torch.unflatten(x, 2, (self.head_count, -1)).transpose(1, 2)


class CrossFrameMessage(nn.Module):
    """X-CLIP's message tokens, which the frames of a window exchange by attention."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.write = nn.Linear(width, width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(head_count)

    def forward(self, class_token: Tensor) -> Tensor:
        """Map class tokens [batch, time, 1, width] to message tokens of the same shape."""
        token: Tensor = self.write(class_token[:, :, 0])
        normalized = self.norm(token)
        attended = self.attention(self.query(normalized), self.key(normalized), self.value(normalized))
        message: Tensor = token + self.out(attended)
        return message[:, :, None]


class SingleFrameMessage(nn.Module):
    """X-CLIP's message token for a causal network, in which each frame attends only to itself.

    Attention over one token is linear in that token, so the single layer `read` replaces it.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.write = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.read = nn.Linear(width, width)

    def forward(self, class_token: Tensor) -> Tensor:
        """Map class tokens [batch, time, 1, width] to message tokens of the same shape."""
        token: Tensor = self.write(class_token)
        message: Tensor = token + self.read(self.norm(token))
        return message


class LayerScale(nn.Module):
    """A factor for each channel."""

    def __init__(self, factors: Tensor) -> None:
        super().__init__()
        self.factors = nn.Parameter(factors, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        """Multiply the last axis of `x` by the factors."""
        return x * self.factors


class TransformerBlock(nn.Module):
    """A pre-norm transformer block over [batch, time, tokens, width]. A causal one keeps frames apart."""

    def __init__(self, config: TransformerConfig, *, is_causal: bool) -> None:
        super().__init__()
        width = config.width
        self.has_joint_attention = config.joint
        self.message: nn.Module | None = None
        if config.message:
            self.message = SingleFrameMessage(width) if is_causal else CrossFrameMessage(width, config.heads)
        self.norm1 = nn.LayerNorm(width, config.eps)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=config.key_bias)
        self.value = nn.Linear(width, width)
        self.attention = Attention(config.heads)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width, config.eps)
        self.fc1 = nn.Linear(width, config.hidden)
        self.activation = nn.SiLU() if config.activation == "silu" else nn.GELU()
        self.fc2 = nn.Linear(config.hidden, width)
        self.gain1 = LayerScale(torch.empty(width)) if config.gains else nn.Identity()
        self.gain2 = LayerScale(torch.empty(width)) if config.gains else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Run the attention and then the MLP."""
        return self.run_mlp(self.run_attention(x))

    def run_attention(
        self, x: Tensor, *, class_token_only: bool = False, prompts: Tensor | None = None
    ) -> Tensor:
        """Add the attention branch to `x`.

        Args:
            x: Tokens, [batch, time, tokens, width].
            class_token_only: Compute and return only the first token of each frame.
            prompts: Extra keys and values, [count, width], which are not in the output.
        """
        context = x if self.message is None else torch.cat([x, self.message(x[:, :, :1])], dim=2)
        if class_token_only:
            x = x[:, :, :1]
        query_count = x.shape[2]
        if self.has_joint_attention:
            context = context.flatten(1, 2)[:, None]
            query_count = x.shape[1] * query_count
        if prompts is not None:
            context = torch.cat([context, prompts.to(x.dtype).expand(*context.shape[:2], -1, -1)], dim=2)
        normalized = self.norm1(context).flatten(0, 1)
        query = self.query(normalized[:, :query_count])
        attended = self.attention(query, self.key(normalized), self.value(normalized))
        output: Tensor = x + self.gain1(self.out(attended.reshape(x.shape)))
        return output

    def run_mlp(self, x: Tensor, parallel_branch: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Add the MLP branch to `x`, and any `parallel_branch` of the same normalised input."""
        normalized = self.norm2(x)
        output: Tensor = x + self.gain2(self.fc2(self.activation(self.fc1(normalized))))
        return output if parallel_branch is None else output + parallel_branch(normalized)


class MultiFrameIntegration(nn.Module):
    """X-CLIP's transformer across a window's frames. Its output is in the space of the text embeddings."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.empty(WINDOW_LENGTH, config.width))
        self.blocks = nn.Sequential(*(TransformerBlock(config, is_causal=True) for _ in range(config.depth)))

    def forward(self, feature_windows: Tensor) -> Tensor:
        """Map [batch, time, window, width] to [batch, time, width]."""
        attended: Tensor = self.blocks(feature_windows + self.positions)
        return (attended + feature_windows).mean(dim=2)


class VisionTransformer(nn.Module):
    """The pretrained layers of a recognizer. It has no `forward`: `nn.network.Network` runs it in stages.

    Only a causal one has X-CLIP's `project` and `integration` after the final norm.

    Attributes:
        width: The length of a token.
        feature_dim: The length of a frame's feature, after `project`.
    """

    def __init__(self, config: ViTConfig, *, is_causal: bool) -> None:
        super().__init__()
        integration_config = config.integration if is_causal else None
        self.width = config.blocks.width
        self.feature_dim = integration_config.width if integration_config else self.width
        self.embedding = PatchEmbedding(config)
        self.blocks = nn.ModuleList(
            TransformerBlock(config.blocks, is_causal=is_causal) for _ in range(config.blocks.depth)
        )
        self.norm = nn.LayerNorm(self.width, config.last_eps)
        self.project = (
            nn.Linear(self.width, self.feature_dim, bias=False) if integration_config else nn.Identity()
        )
        self.integration = MultiFrameIntegration(integration_config) if integration_config else None
