"""A backbone with its adapters and prompts: the base class of every model family's network."""

import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from edge_models.backbones.loading import Checkpoint, load_backbone
from edge_models.backbones.vit import TransformerBlock
from edge_models.nn.adapter import Adapter
from edge_models.nn.temporal_cache import TemporalCache
from edge_models.nn.trainable import TrainableModule
from edge_models.schema import Action, Array, Framing, Manifest, Tensors, filter_names
from edge_models.tensor_names import ADAPTER_PREFIX, BACKBONE_PREFIX, HEAD_PREFIX, PROMPT_PREFIX
from edge_models.video.person_clips import ClipFrames

# The standard deviation of the initial weights of a backbone that is trained from scratch.
SCRATCH_INIT_STD = 0.02


class ClipInputs(NamedTuple):
    """A clip's input to the trainable part of a network. The field names are stored in feature caches.

    Attributes:
        x: The input of the first stage that is not frozen, [time, ...]: frames for stage 0, and else tokens.
        motion: The output of `MotionEstimator` at each frame, [time, values].
    """

    x: Array
    motion: Array


class ProbeSteps(NamedTuple):
    """The inputs and outputs of a few consecutive calls of `Network.run_step` for one stream.

    Attributes:
        frames: uint8 RGB [steps, time, size, size, 3].
        motion: [steps, values].
        descriptors: [steps, features].
        state: The state after the last step, [1, values].
    """

    frames: Array
    motion: Array
    descriptors: Tensor
    state: Tensor


class Network(TrainableModule, ABC):
    """A recognizer in PyTorch. Training runs it on clips, and the ONNX graph is its `run_step`.

    The backbone runs as a sequence of stages: the embedding, and then each block's attention and its MLP.

    Attributes:
        tower: The backbone.
        adapters: The adapter of each adapted block, by block index.
        prompts: The prompt tokens of each block, if the architecture has any.
        head: The classifier that training differentiates. Inference uses `edge_models.heads` instead.
        group_dims: The length of each feature group of a descriptor, in order.
        stage_count: The number of stages.
    """

    head: nn.Linear
    group_dims: dict[str, int]

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        self.architecture = manifest.architecture
        self.family = manifest.family
        self.tower = load_backbone(manifest)
        self.adapters = self._create_adapters()
        self.prompts = self._create_prompts()
        self.stage_count = get_block_stages(len(self.tower.blocks) - 1).stop

    @property
    def versioned_parameter_names(self) -> list[str]:
        """The names of the parameters that a model version holds. The others are read from the backbone."""
        patterns = [f"{prefix}*" for prefix in (ADAPTER_PREFIX, PROMPT_PREFIX, HEAD_PREFIX)]
        return filter_names(dict(self.named_parameters()), [*patterns, *self.architecture.tuned])

    @property
    @abstractmethod
    def frozen_stage_count(self) -> int:
        """The number of leading stages whose output for a clip is the same in every model version."""

    @abstractmethod
    def compute_clip_inputs(self, clip: ClipFrames) -> ClipInputs:
        """Run the frozen stages on the frames of `clip`.

        If `frozen_stage_count` is not 0, the result is worth caching.
        """

    @abstractmethod
    def compute_clip_descriptors(
        self, inputs: ClipInputs, context_frame_count: int, framing: Framing = "frame"
    ) -> Array:
        """Return the descriptors of the windows that a clip is scored on, [windows, features].

        The first `context_frame_count` frames precede the labelled action.
        """

    @abstractmethod
    def run_step(
        self, frames: Tensor, motion: Tensor, reset_mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the descriptors and the next state of one inference step; `export.graph_io` has the shapes.

        `frames` has a time axis even for a single frame, because TensorRT cannot reshape uint8 to add one.
        """

    @abstractmethod
    def compute_probe_steps(self, frames: Array, rng: np.random.RandomState) -> ProbeSteps:
        """Make one step's inputs for each of `frames` [steps, size, size, 3], and compute their outputs."""

    def initialize_base_tensors(self, checkpoint: Checkpoint, labels: Sequence[Action]) -> Tensors:
        """Reset the head of a newly built network, and return the tensors of the base model (version 0)."""
        self._initialize_head(checkpoint, labels)
        tensors = self.get_parameter_arrays(self.versioned_parameter_names)
        if not self.architecture.pretrained:
            tensors |= {
                name: _draw_scratch_tensor(name, array)
                for name, array in tensors.items()
                if name.startswith(BACKBONE_PREFIX)
            }
        return tensors

    def set_compute_dtype(self, dtype: torch.dtype, trainable_names: Collection[str]) -> None:
        """Compute the stages in `dtype` from now on. Only `trainable_names` can be trained afterwards.

        The layers after the stages stay in float32, which the differences between frames need.
        """
        self.dtype = dtype
        # Autocast would convert the frozen weights again for each clip, which is up to a third of its time.
        for module_name in ("tower.embedding", "tower.blocks"):
            for layer_name, layer in self.get_submodule(module_name).named_modules(prefix=module_name):
                if isinstance(layer, nn.Linear) and f"{layer_name}.weight" not in trainable_names:
                    layer.weight.data = layer.weight.data.to(dtype)

    def to_batch(self, clip_array: Array) -> Tensor:
        """Convert one clip's frames, tokens or motion [time, ...] to a tensor [1, time, ...]."""
        return self.to_tensor(clip_array[None])

    def run_stages(self, x: Tensor, start_stage: int, stop_stage: int, cache: TemporalCache) -> Tensor:
        """Run `x` through the stages from `start_stage` up to, but not including, `stop_stage`.

        `x` is frames [batch, time, size, size, 3] if `start_stage` is 0, and else tokens [batch, time,
        tokens, width].
        """
        with self.autocast():
            for stage in range(start_stage, stop_stage):
                x = self._run_stage(x, stage, cache)
        return x

    def _run_stage(self, x: Tensor, stage: int, cache: TemporalCache) -> Tensor:
        """Run the embedding, or one block's attention or MLP with any adapter that belongs to it."""
        if stage == 0:
            tokens: Tensor = self.tower.embedding(x)
            return tokens
        block_index = (stage - 1) // 2
        block = cast(TransformerBlock, self.tower.blocks[block_index])
        adapter = None
        if str(block_index) in self.adapters:
            adapter = functools.partial(self.adapters[str(block_index)], cache=cache)
        is_sequential = self.architecture.adapter == "sequential"
        is_mlp_stage = stage % 2 == 0
        if is_mlp_stage:
            return block.run_mlp(x, parallel_branch=None if is_sequential else adapter)
        if adapter and is_sequential:
            x = x + adapter(x)
        # A streaming network reads only the class token after the last block.
        is_last_block = block_index == len(self.tower.blocks) - 1
        return block.run_attention(
            x,
            class_token_only=self.family.is_streaming and is_last_block,
            prompts=self.prompts[block_index] if self.prompts else None,
        )

    def _initialize_head(self, checkpoint: Checkpoint, labels: Sequence[Action]) -> None:
        """Zero the head's linear layer, so that every label gets the same score."""
        self.head.weight.zero_()
        self.head.bias.zero_()

    def _create_adapters(self) -> nn.ModuleDict:
        """Create an adapter for each of the last `adapter_blocks` blocks, seeded with its block index."""
        depth = len(self.tower.blocks)
        adapter_blocks = self.architecture.adapter_blocks
        first_index = 0 if adapter_blocks is None else max(0, depth - adapter_blocks)
        return nn.ModuleDict(
            {
                str(index): Adapter(self.tower.width, self.architecture, seed=index)
                for index in range(first_index, depth)
            }
        )

    def _create_prompts(self) -> nn.ParameterList:
        """Create each block's prompt tokens, seeded with its block index. The list may be empty."""
        prompts = nn.ParameterList()
        if self.architecture.prompts:
            width = self.tower.width
            for index in range(len(self.tower.blocks)):
                values = np.random.RandomState(index).uniform(-1, 1, (self.architecture.prompts, width))
                prompts.append(torch.tensor(values * (3 / width) ** 0.5, dtype=torch.float32))
        return prompts


def get_block_stages(block_index: int) -> range:
    """Return the two stage indices of a block: its attention and its MLP."""
    return range(1 + 2 * block_index, 3 + 2 * block_index)


def drop_context_frames(per_frame: Array, context_frame_count: int) -> Array:
    """Return the rows of `per_frame` [time, ...] after the context frames, or at least the last row."""
    return per_frame[min(context_frame_count, len(per_frame) - 1) :]


def _draw_scratch_tensor(name: str, pretrained: Array) -> Array:
    """Return the from-scratch initial value of the backbone tensor `name`, shaped like `pretrained`."""
    if name.endswith(".bias"):
        return np.zeros_like(pretrained)
    if pretrained.ndim == 1 and not name.endswith("class_token"):
        return np.ones_like(pretrained)
    # Every cell must draw the same values, and NumPy guarantees that only for RandomState.
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    return rng.normal(0, SCRATCH_INIT_STD, pretrained.shape).astype(np.float32)
