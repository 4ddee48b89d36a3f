"""The cross-entropy loss of each model family on labelled clips. Each class is a `loop.Objective`."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_models.heads import BATCH_NORM_EPS
from edge_models.nn.causal import CausalNetwork
from edge_models.nn.network import ClipInputs
from edge_models.nn.recurrent import LstmNetwork
from edge_models.nn.windowed import WindowedNetwork
from edge_models.schema import WINDOW_LENGTH, Array, Framing, Tensors, get_first_scored_index
from edge_models.tensor_names import HEAD_MEAN, HEAD_MEAN_SQUARE
from edge_models.video.windows import sample_training_batch, sample_window

InterruptCheck = Callable[[], None]
"""Called between clips or batches. It may block to pause the work, or raise to stop it."""
_InputsT = TypeVar("_InputsT")

# The fraction of a training window's features that an LSTM head does not see.
LSTM_DROPOUT = 0.5


@dataclass(frozen=True)
class TrainingExample(Generic[_InputsT]):
    """A labelled clip whose inputs are loaded on demand.

    Attributes:
        load_inputs: Returns the clip in the form that the objective takes.
        label_index: The index of its label among the model's.
        context_frame_count: The number of leading frames that only fill the temporal state.
        framing: Whether the clip has a person's crops or whole frames.
    """

    load_inputs: Callable[[], _InputsT]
    label_index: int
    context_frame_count: int = 0
    framing: Framing = "frame"


@dataclass(frozen=True)
class CausalLoss:
    """The loss on one random window of each clip, preceded by the frames that the window depends on.

    Attributes:
        network: The network that is trained.
        start_stage: The stage whose input the examples load.
        check_interrupt: Called before each clip is loaded.
    """

    network: CausalNetwork
    start_stage: int
    check_interrupt: InterruptCheck

    def __call__(
        self, batch: Sequence[TrainingExample[ClipInputs]], rng: np.random.Generator
    ) -> Iterator[Tensor]:
        """Yield the batch's mean loss: as one term for each framing on a GPU, and for each clip on a CPU."""
        # A GPU is bound by kernel launches, and four clips need no more of them than one. A CPU would pay
        # for the padding, and could not pause between the clips.
        if self.network.device.type == "cuda":
            # Crops and whole frames have different token counts.
            framings = dict.fromkeys(example.framing for example in batch)
            micro_batches = [[example for example in batch if example.framing == key] for key in framings]
        else:
            micro_batches = [[example] for example in batch]
        for micro_batch in micro_batches:
            yield self.compute_total_loss(micro_batch, rng) / len(batch)

    def compute_total_loss(
        self, examples: Sequence[TrainingExample[ClipInputs]], rng: np.random.Generator
    ) -> Tensor:
        """Return the sum of the losses of `examples`, computed in one forward pass."""
        segments = [self._sample_segment(example, rng) for example in examples]
        x = self.network.to_tensor(_stack_left_padded([segment.x for segment in segments]))
        motion = self.network.to_tensor(_stack_left_padded([segment.motion for segment in segments]))
        labels = torch.tensor([example.label_index for example in examples], device=x.device)
        logits = self.network(x, motion, self.start_stage, first_frame=x.shape[1] - 1)[:, 0]
        return functional.cross_entropy(logits, labels, reduction="sum")

    def _sample_segment(self, example: TrainingExample[ClipInputs], rng: np.random.Generator) -> ClipInputs:
        """Load a clip, and return the receptive field of a randomly chosen scored frame."""
        self.check_interrupt()
        inputs = example.load_inputs()
        frame_count = len(inputs.x)
        first_scored_frame = get_first_scored_index(frame_count, example.context_frame_count, example.framing)
        stop = int(rng.integers(first_scored_frame, frame_count)) + 1
        start = max(0, stop - WINDOW_LENGTH - self.network.architecture.context_frame_count)
        return ClipInputs(inputs.x[start:stop], inputs.motion[start:stop])


class WindowedLoss:
    """The loss on a random crop of one random window of each clip, with the batch's BatchNorm statistics.

    An example loads the clip's uint8 RGB frames, [time, size, size, 3].
    """

    def __init__(self, network: WindowedNetwork, clip_count: int, check_interrupt: InterruptCheck) -> None:
        """`clip_count` is the number of examples in an epoch."""
        self._network = network
        self._check_interrupt = check_interrupt
        self._last_epoch_descriptors: deque[Array] = deque(maxlen=clip_count)

    def __call__(self, batch: Sequence[TrainingExample[Array]], rng: np.random.Generator) -> Iterator[Tensor]:
        """Yield the batch's mean loss."""
        self._check_interrupt()
        clip_loaders = [example.load_inputs for example in batch]
        windows = sample_training_batch(clip_loaders, rng, torch.get_num_threads())
        descriptors = self._network.compute_descriptors(self._network.to_tensor(windows))
        self._last_epoch_descriptors.extend(descriptors.detach().cpu().numpy())
        standardized = functional.batch_norm(descriptors, None, None, training=True, eps=BATCH_NORM_EPS)
        labels = torch.tensor([example.label_index for example in batch], device=descriptors.device)
        yield functional.cross_entropy(self._network.head(standardized), labels)

    def compute_batch_norm_statistics(self) -> Tensors:
        """Return the head's mean and mean square tensors, from the descriptors of the last epoch."""
        return compute_feature_moments([descriptor[None] for descriptor in self._last_epoch_descriptors])


@dataclass(frozen=True)
class LstmLoss:
    """The loss on one random window of each clip. An example loads the clip's features, [time, features]."""

    network: LstmNetwork
    check_interrupt: InterruptCheck

    def __call__(self, batch: Sequence[TrainingExample[Array]], rng: np.random.Generator) -> Iterator[Tensor]:
        """Yield the batch's mean loss."""
        self.check_interrupt()
        windows = np.stack([sample_window(example.load_inputs(), rng) for example in batch])
        # All frames of a window drop the same features, or the LSTM would recover them from the next frame.
        keep_mask = rng.random((len(batch), 1, windows.shape[2]), np.float32) >= LSTM_DROPOUT
        dropout_mask = self.network.to_tensor(keep_mask / np.float32(1 - LSTM_DROPOUT))
        logits = self.network.head(self.network.to_tensor(windows).flatten(1), dropout_mask)
        labels = torch.tensor([example.label_index for example in batch], device=logits.device)
        yield functional.cross_entropy(logits, labels)


def compute_feature_moments(clip_features: Sequence[Array]) -> Tensors:
    """Return the head's mean and mean square tensors, from each clip's features [rows, features].

    Every clip has the same weight. Unlike variances, the mean squares of several cells pool by averaging.
    """

    def compute_moment(power: int) -> Array:
        clip_moments = [np.mean(features.astype(float) ** power, axis=0) for features in clip_features]
        moment: Array = np.mean(clip_moments, axis=0)
        return moment.astype(np.float32)

    return {HEAD_MEAN: compute_moment(1), HEAD_MEAN_SQUARE: compute_moment(2)}


def _stack_left_padded(clips: Sequence[Array]) -> Array:
    """Stack clips [time, ...], padding the shorter ones at the start with their first frame.

    `TemporalCache` repeats the first frame in the same way, so the padding does not change the output.
    """
    batch = np.empty((len(clips), max(map(len, clips)), *clips[0].shape[1:]), clips[0].dtype)
    for padded_clip, clip in zip(batch, clips, strict=True):
        padded_clip[: -len(clip)] = clip[0]
        padded_clip[-len(clip) :] = clip
    return batch
