"""The hyperparameters of a backbone, in terms that every model type shares.

The field names are stored in the `config.json` of a distilled backbone.
"""

from typing import Literal

from pydantic import PositiveInt

from edge_models.schema import FrozenModel

RgbTriple = tuple[float, float, float]


class TransformerConfig(FrozenModel):
    """The hyperparameters of a stack of transformer blocks.

    Attributes:
        depth: The number of blocks.
        width: The length of a token.
        hidden: The hidden size of the MLP.
        heads: The number of attention heads.
        activation: The activation of the MLP.
        eps: The epsilon of the blocks' LayerNorms.
        key_bias: Whether the key projection has a bias.
        gains: Whether each residual branch ends in a LayerScale.
        message: Whether each block has X-CLIP's message token.
        joint: Whether the tokens of all frames attend to one another (joint space-time attention).
    """

    depth: PositiveInt
    width: PositiveInt
    hidden: PositiveInt
    heads: PositiveInt
    activation: Literal["silu", "gelu"]
    eps: float = 1e-5
    key_bias: bool = True
    gains: bool = False
    message: bool = False
    joint: bool = False


class ViTConfig(FrozenModel):
    """The hyperparameters of a `VisionTransformer`.

    Attributes:
        blocks: The stack of blocks.
        size: The side of the images that the position embeddings are for, in pixels.
        patch: The side of a patch, in pixels.
        tubelet: The number of frames in a patch.
        class_token: Whether each frame has a class token.
        first_norm: Whether a LayerNorm follows the embedding.
        learnt_positions: Whether the position embeddings are parameters, and not fixed sinusoids.
        last_eps: The epsilon of the final LayerNorm.
        integration: X-CLIP's multi-frame integration transformer, if there is one.
        mean: The mean of each colour channel. The default is ImageNet's, which every model type uses.
        std: The standard deviation of each colour channel, with the same default.
    """

    blocks: TransformerConfig
    size: PositiveInt
    patch: PositiveInt
    tubelet: PositiveInt = 1
    class_token: bool = True
    first_norm: bool = False
    learnt_positions: bool = True
    last_eps: float = 1e-5
    integration: TransformerConfig | None = None
    mean: RgbTriple = (0.485, 0.456, 0.406)
    std: RgbTriple = (0.229, 0.224, 0.225)

    @property
    def grid(self) -> int:
        """The number of patches along a side."""
        return self.size // self.patch
