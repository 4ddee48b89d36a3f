"""aimNet, the aligning, integrating and mapping network of Liu et al. (2020), and its concept detector.

The names of attributes that hold parameters are stored as tensor names, and those of `SharedModules` also
seed its initial weights. Do not rename them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cefhri.config.grounding_defaults import ATTENTION_HEAD_COUNT
from cefhri.grounding.schema import FEATURE_COUNT, AimNetConfig
from edge_models.backbones.vit import Attention

# Scales of the residual branches. Adam changes a wide layer's output fastest, so unscaled branches would
# outweigh the image features within the first steps.
ATTENTION_GAIN = 0.15
FEED_FORWARD_GAIN = 0.03
# Limits overfitting: memorized concepts are correct only in training, and the decoder would rely on them.
DETECTION_GAIN = 0.5
# A channel is dropped from all patches of an image at once, because the patches are correlated.
CHANNEL_DROPOUT = 0.3


class AttentionBlock(nn.Module):
    """Multi-head attention followed by a feed-forward network, each with pre-norm and a residual."""

    def __init__(self, config: AimNetConfig) -> None:
        super().__init__()
        width = config.width
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.attention = Attention(ATTENTION_HEAD_COUNT)
        self.fc1 = nn.Linear(width, config.feed_forward)
        self.fc2 = nn.Linear(config.feed_forward, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        """Let `x` attend to `context`. Both, and the result, are [images, features, width]."""
        normalized_x = self.norm1(x)
        normalized_context = self.norm1(context)
        attended = self.attention(
            self.query(normalized_x), self.key(normalized_context), self.value(normalized_context)
        )
        x = x + self.out(attended) * ATTENTION_GAIN
        output: Tensor = x + self.fc2(self.fc1(self.norm2(x)).relu_()) * FEED_FORWARD_GAIN
        return output


class SharedModules(nn.Module):
    """The federated modules. None of their parameters is specific to a word or a task."""

    def __init__(self, config: AimNetConfig, patch_width: int) -> None:
        super().__init__()
        self.project = nn.Linear(patch_width, config.width)
        self.norm = nn.LayerNorm(config.width)
        self.detect = nn.Linear(patch_width, config.width) if config.modules != "none" else None
        self.aligning = _create_block_pair(config, "aligning")
        self.integrating = _create_block_pair(config, "integrating")

    def project_patches(self, patches: Tensor) -> tuple[Tensor, Tensor | None]:
        """Project `patches` [images, FEATURE_COUNT, patch width] to [images, FEATURE_COUNT, width], twice.

        Returns:
            The visual features, and the patches in the word embedding space. The latter is None for the
            baseline, which detects no concepts.
        """
        patches = functional.layer_norm(patches, patches.shape[2:])
        if self.training:
            patches = patches * functional.dropout(torch.ones_like(patches[:, :1]), CHANNEL_DROPOUT)
        patch_embeddings = self.detect(patches) * DETECTION_GAIN if self.detect else None
        return self.norm(self.project(patches)), patch_embeddings

    def forward(self, visual: Tensor, textual: Tensor) -> tuple[Tensor, Tensor]:
        """Apply cross-attention (aligning) and then self-attention (integrating): equations 1 to 4."""
        if self.aligning:
            visual, textual = self.aligning[0](visual, textual), self.aligning[1](textual, visual)
        if self.integrating:
            visual = self.integrating[0](visual, visual)
            textual = self.integrating[1](textual, textual)
        return visual, textual


def _create_block_pair(config: AimNetConfig, module_name: str) -> nn.ModuleList:
    """Return the blocks for the visual and the textual features, or none if `config` omits the module."""
    if config.modules not in ("both", module_name):
        return nn.ModuleList()
    return nn.ModuleList([AttentionBlock(config), AttentionBlock(config)])


class MappingModule(nn.Module):
    """A client's task-specific MLP (equation 5), which fuses the visual and textual features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.map = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
        self.norm = nn.LayerNorm(width)
        # 2 * tanh(x / 2) starts close to the identity.
        for layer, gain in ((self.map[0], 0.5), (self.map[2], 2)):
            layer.weight.data = gain * torch.eye(width)
            layer.bias.data = torch.zeros(width)

    def forward(self, visual: Tensor, textual: Tensor) -> Tensor:
        """Return the normalized sum of both kinds of mapped features, which is the decoder's input."""
        fused: Tensor = self.norm(self.map(visual) + self.map(textual))
        return fused


class ConceptDetector(nn.Module):
    """Multiple-instance learning with a noisy OR: an image shows a concept if any of its patches does."""

    def __init__(self, concept_count: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(concept_count))

    def initialize_bias(self, frequencies: Tensor) -> None:
        """Set the bias from `frequencies` [concepts], the fraction of images that show each concept."""
        self.bias.data = (frequencies.clamp(1e-4, 0.9) / FEATURE_COUNT).log()

    def forward(self, patch_embeddings: Tensor, concept_embeddings: Tensor) -> Tensor:
        """Return the evidence [images, concepts]: -log of the probability that no patch shows the concept."""
        logits = (patch_embeddings @ concept_embeddings.T).float() + self.bias
        return functional.softplus(logits).sum(dim=1)

    @staticmethod
    def compute_probabilities(evidence: Tensor) -> Tensor:
        """Convert the output of `forward` to the probability that each image shows each concept."""
        return -torch.expm1(-evidence)

    @classmethod
    def compute_loss(cls, evidence: Tensor, is_present: Tensor) -> Tensor:
        """Return the binary cross-entropy, summed over concepts and averaged over images."""
        positive_losses = -(cls.compute_probabilities(evidence) + 1e-9).log()
        return torch.where(is_present, positive_losses, evidence).sum(dim=1).mean()
