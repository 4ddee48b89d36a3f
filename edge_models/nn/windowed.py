"""The CEFHRI paper's recognizer, which runs a whole window of frames for each prediction."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from edge_models.backbones.loading import Checkpoint
from edge_models.nn.network import ClipInputs, Network, ProbeSteps, drop_context_frames
from edge_models.nn.temporal_cache import TemporalCache
from edge_models.schema import WINDOW_LENGTH, Action, Array, Framing, Manifest, Tensors
from edge_models.tensor_names import HEAD_MEAN, HEAD_MEAN_SQUARE
from edge_models.video.person_clips import ClipFrames
from edge_models.video.windows import select_evaluation_windows


class WindowedNetwork(Network):
    """The network of the windowed family. It uses no motion and no state, so those are zero placeholders."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self.group_dims = {"pooled": self.tower.width}
        self.head = nn.Linear(self.tower.width, len(manifest.labels))
        self.requires_grad_(False).eval()

    @property
    def frozen_stage_count(self) -> int:
        """Always 0: training crops the frames at random, so no stage's output can be reused."""
        return 0

    def compute_tokens(self, windows: Tensor) -> Tensor:
        """Map uint8 RGB [batch, window, size, size, 3] to the last block's [batch, time, tokens, width]."""
        return self.run_stages(windows, 0, self.stage_count, TemporalCache()).float()

    def compute_descriptors(self, windows: Tensor) -> Tensor:
        """Return the normalised mean of each window's tokens, [batch, width]."""
        descriptors: Tensor = self.tower.norm(self.compute_tokens(windows).mean(dim=(1, 2)))
        return descriptors

    def compute_window_descriptors(self, windows: Array) -> Array:
        """Run `compute_descriptors` on a NumPy array, and return a NumPy array."""
        return self.compute_descriptors(self.to_tensor(windows)).cpu().numpy()

    def compute_clip_inputs(self, clip: ClipFrames) -> ClipInputs:
        """Return the frames unchanged."""
        return ClipInputs(clip.pixels, _create_motion_placeholder(len(clip.pixels)))

    def compute_clip_descriptors(
        self, inputs: ClipInputs, context_frame_count: int, framing: Framing = "frame"
    ) -> Array:
        """Return the descriptors of a few evenly spaced windows after the context frames."""
        frames = drop_context_frames(inputs.x, context_frame_count)
        return self.compute_window_descriptors(select_evaluation_windows(frames))

    def run_step(
        self, frames: Tensor, motion: Tensor, reset_mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run one whole window of each stream, and return the descriptors and a copy of `state`."""
        return self.compute_descriptors(frames), state + 0

    def compute_probe_steps(self, frames: Array, rng: np.random.RandomState) -> ProbeSteps:
        """Fill each step's window with a random selection of `frames`."""
        step_count = len(frames)
        windows = frames[rng.randint(step_count, size=(step_count, WINDOW_LENGTH))]
        descriptors = self.compute_descriptors(self.to_tensor(windows))
        return ProbeSteps(windows, _create_motion_placeholder(step_count), descriptors, torch.zeros(1, 1))

    def initialize_base_tensors(self, checkpoint: Checkpoint, labels: Sequence[Action]) -> Tensors:
        """Return the base model's tensors, including BatchNorm's statistics, which are not parameters."""
        statistics = {name: np.zeros(self.tower.width, np.float32) for name in (HEAD_MEAN, HEAD_MEAN_SQUARE)}
        return super().initialize_base_tensors(checkpoint, labels) | statistics


def _create_motion_placeholder(row_count: int) -> Array:
    return np.zeros((row_count, 1), np.float32)
