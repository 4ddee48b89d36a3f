"""The base class of the networks that run each frame once and keep the past in a `TemporalCache`."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from edge_models.nn.network import ClipInputs, Network, ProbeSteps, drop_context_frames
from edge_models.nn.temporal_cache import TemporalCache
from edge_models.schema import Array, Framing, get_first_scored_index
from edge_models.video.motion import estimate_clip_motion
from edge_models.video.person_clips import ClipFrames

# The frozen stages process each frame independently, so a long clip goes through them in chunks.
FROZEN_CHUNK_FRAMES = 16


class StreamingNetwork(Network):
    """Maps a sequence of frames to a descriptor at each frame, using only that frame and earlier ones."""

    @abstractmethod
    def compute_descriptors(
        self,
        x: Tensor,
        motion: Tensor,
        start_stage: int = 0,
        cache: TemporalCache | None = None,
        first_frame: int = 0,
    ) -> Tensor:
        """Return the descriptor at each frame from `first_frame` on, [batch, time - first_frame, features].

        `x` is the input of `start_stage`, and `motion` is the output of `MotionEstimator` at the same frames.
        """

    def forward(self, x: Tensor, motion: Tensor, start_stage: int = 0, first_frame: int = 0) -> Tensor:
        """Return the logits [batch, time - first_frame, labels] of `compute_descriptors`."""
        logits: Tensor = self.head(self.compute_descriptors(x, motion, start_stage, first_frame=first_frame))
        return logits

    def compute_frame_features(self, x: Tensor, start_stage: int, cache: TemporalCache) -> Tensor:
        """Return each frame's projected class token [batch, time, features], from `start_stage`'s input."""
        tokens = self.run_stages(x, start_stage, self.stage_count, cache)
        features: Tensor = self.tower.project(self.tower.norm(tokens[:, :, 0].float()))
        return features

    def compute_clip_inputs(self, clip: ClipFrames) -> ClipInputs:
        """Estimate a clip's motion, and run its frames through the frozen stages to float16 tokens."""
        frames = clip.pixels
        motion = estimate_clip_motion(
            frames, frames.shape[1] // self.tower.embedding.patch_size, clip.list_windows()
        )
        stop_stage = self.frozen_stage_count
        if stop_stage == 0:
            return ClipInputs(frames, motion)
        chunks = self.to_batch(frames).split(FROZEN_CHUNK_FRAMES, dim=1)
        tokens = torch.cat(
            [self.run_stages(chunk, 0, stop_stage, TemporalCache()) for chunk in chunks], dim=1
        )
        return ClipInputs(tokens[0].half().cpu().numpy(), motion)

    def compute_clip_descriptors(
        self, inputs: ClipInputs, context_frame_count: int, framing: Framing = "frame"
    ) -> Array:
        """Return the descriptor at each frame from the first scored one on, [windows, features]."""
        descriptors = self.compute_descriptors(
            self.to_batch(inputs.x),
            self.to_batch(inputs.motion),
            self.frozen_stage_count,
            first_frame=get_first_scored_index(len(inputs.x), context_frame_count, framing),
        )
        return descriptors[0].cpu().numpy()

    def compute_clip_features(self, inputs: ClipInputs, context_frame_count: int) -> Array:
        """Return the feature of each frame after the context frames, [time, features]."""
        x = self.to_batch(inputs.x)
        features = self.compute_frame_features(x, self.frozen_stage_count, TemporalCache())
        return drop_context_frames(features[0].cpu().numpy(), context_frame_count)

    def run_step(
        self, frames: Tensor, motion: Tensor, reset_mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run one frame of each stream, and return the descriptors and the next state."""
        cache = TemporalCache(state, reset_mask)
        descriptors = self.compute_descriptors(frames, motion, cache=cache)[:, 0]
        return descriptors, cache.next_state

    def compute_probe_steps(self, frames: Array, rng: np.random.RandomState) -> ProbeSteps:
        """Return the inputs, reference descriptors and final state for `frames`. `rng` is unused.

        The frames run as one clip, so that the probe also checks the state between the steps.
        """
        motion = estimate_clip_motion(frames, self.tower.embedding.grid)
        cache = TemporalCache()
        descriptors = self.compute_descriptors(self.to_batch(frames), self.to_batch(motion), cache=cache)[0]
        return ProbeSteps(frames[:, None], motion, descriptors, cache.next_state)
