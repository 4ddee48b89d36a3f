"""The earlier frames that causal layers need, in a whole clip and in a stream alike."""

import torch
from torch import Tensor


class TemporalCache:
    """The temporal state of one forward pass. Layers must use it in the same order on every pass.

    Without a state, the first frame is repeated, as if the scene had been static until then. Zero padding
    would instead mark the start of a clip, which the layers could learn to rely on and a stream never shows.
    """

    def __init__(self, state: Tensor | None = None, reset_mask: Tensor | None = None) -> None:
        """`state` is the last pass's `next_state`. Its rows are ignored where `reset_mask` [batch] is set."""
        self._state = state
        self._reset_mask = reset_mask
        self._next_state_segments: list[Tensor] = []

    @property
    def next_state(self) -> Tensor:
        """The activations that the next pass needs from this one, [batch, values]."""
        return torch.cat(self._next_state_segments, dim=1)

    def prepend_context(self, x: Tensor, frame_count: int) -> Tensor:
        """Put the earlier frames before `x`: [batch, time, ...] -> [batch, frame_count + time, ...].

        The last `frame_count` frames of the result are recorded in `next_state`.
        """
        context = x[:, :1].expand(-1, frame_count, *x.shape[2:])
        if self._state is not None and self._reset_mask is not None:
            repeated_frame = context.flatten(1)
            offset = sum(segment.shape[1] for segment in self._next_state_segments)
            cached_frames = self._state[:, offset : offset + repeated_frame.shape[1]]
            flat_context = torch.where(self._reset_mask[:, None], repeated_frame, cached_frames)
            context = flat_context.reshape(context.shape)
        padded = torch.cat([context, x], dim=1)
        self._next_state_segments.append(padded[:, -frame_count:].flatten(1))
        return padded

    def create_windows(self, x: Tensor, length: int, first_frame: int = 0) -> Tensor:
        """Return the window of `length` frames that ends at each frame from `first_frame` on.

        The shapes are [batch, time, ...] -> [batch, time - first_frame, length, ...].
        """
        padded = self.prepend_context(x, length - 1)
        frame_count = x.shape[1]
        shifted = [padded[:, first_frame + offset : frame_count + offset] for offset in range(length)]
        return torch.stack(shifted, dim=2)
