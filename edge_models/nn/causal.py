"""The default recognizer: causal ST-adapters, and a descriptor of four feature groups."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_models.backbones.loading import Checkpoint
from edge_models.backbones.xclip import embed_label_names
from edge_models.nn.descriptor import (
    FLOW_GROUP_DIM,
    compute_flow_features,
    compute_slope_features,
    pool_moving_patches,
)
from edge_models.nn.network import get_block_stages
from edge_models.nn.streaming import StreamingNetwork
from edge_models.nn.temporal_cache import TemporalCache
from edge_models.schema import FEATURE_GROUPS, WINDOW_LENGTH, Action, Manifest, normalize_label

# The mover group pools the patch tokens this many blocks from the end. Later tokens carry less of a hand and
# more of the scene.
MOVER_BLOCKS_FROM_END = 4


class CausalNetwork(StreamingNetwork):
    """The network of the causal family, whose descriptor concatenates `FEATURE_GROUPS`."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        dims = {
            "content": self.tower.feature_dim,
            "flow": FLOW_GROUP_DIM,
            "mover": self.tower.width,
            "slope": self.tower.feature_dim,
        }
        self.group_dims = {group: dims[group] for group in FEATURE_GROUPS}
        self.head = nn.Linear(sum(dims.values()), len(manifest.labels))
        mover_block_index = max(0, len(self.tower.blocks) - MOVER_BLOCKS_FROM_END)
        attention_stage, mlp_stage = get_block_stages(mover_block_index)
        # The tokens are pooled before this stage. The last block's attention drops the patch tokens.
        self._mover_stage = attention_stage if len(self.tower.blocks) == 1 else mlp_stage
        self.requires_grad_(False).eval()

    @property
    def frozen_stage_count(self) -> int:
        """The number of stages before the mover pooling and before every versioned parameter."""
        if self.architecture.tuned or self.prompts:
            return 0
        adapter_stages = [get_block_stages(int(block_index))[1] for block_index in self.adapters]
        return min([self._mover_stage, *adapter_stages])

    def compute_descriptors(
        self,
        x: Tensor,
        motion: Tensor,
        start_stage: int = 0,
        cache: TemporalCache | None = None,
        first_frame: int = 0,
    ) -> Tensor:
        """Return the concatenated feature groups of the window at each frame from `first_frame` on."""
        cache = cache or TemporalCache()
        tokens = self.run_stages(x, start_stage, self._mover_stage, cache)
        mover_features = pool_moving_patches(tokens[:, :, 1:], motion)
        frame_features = self.compute_frame_features(tokens, self._mover_stage, cache)
        feature_windows = cache.create_windows(frame_features, WINDOW_LENGTH, first_frame)
        integration = self.tower.integration
        content = integration(feature_windows) if integration else feature_windows.mean(dim=2)
        # Motion is measured between frames, so a window has one step fewer than it has frames.
        step_count = WINDOW_LENGTH - 1
        groups = {
            "content": functional.normalize(content, dim=-1),
            "flow": compute_flow_features(cache.create_windows(motion, step_count, first_frame)),
            "mover": cache.create_windows(mover_features, step_count, first_frame).mean(dim=2),
            "slope": compute_slope_features(feature_windows),
        }
        return torch.cat([groups[name] for name in FEATURE_GROUPS], dim=-1)

    def _initialize_head(self, checkpoint: Checkpoint, labels: Sequence[Action]) -> None:
        """With X-CLIP, make the head compare the content group with the label names' text embeddings."""
        super()._initialize_head(checkpoint, labels)
        if checkpoint.model_type == "xclip":
            names = [normalize_label(action.name) for action in labels]
            embeddings = embed_label_names(checkpoint.directory, names)
            self.head.weight[:, : embeddings.shape[1]] = embeddings
