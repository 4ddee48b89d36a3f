"""The active-learning paper's recognizer: LSTM layers over the features of a frozen backbone."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from edge_models.heads import BATCH_NORM_EPS
from edge_models.nn.streaming import StreamingNetwork
from edge_models.nn.temporal_cache import TemporalCache
from edge_models.schema import WINDOW_LENGTH, Manifest


class LstmClassifier(nn.Linear):
    """Standardisation, LSTM layers, and a linear layer on their last output.

    It inherits the linear layer so that its tensors are `head.weight` and `head.bias`, as in every family.

    Attributes:
        mean: The mean of each input feature.
        square: The mean square of each input feature.
    """

    def __init__(self, feature_dim: int, hidden_dims: Sequence[int], label_count: int) -> None:
        super().__init__(hidden_dims[-1], label_count)
        self.mean = nn.Parameter(torch.zeros(feature_dim))
        self.square = nn.Parameter(torch.zeros(feature_dim))
        layer_dims = itertools.pairwise([feature_dim, *hidden_dims])
        self.lstm = nn.ModuleList(
            _create_seeded_lstm(input_dim, hidden_dim, seed=index)
            for index, (input_dim, hidden_dim) in enumerate(layer_dims)
        )

    def forward(self, descriptors: Tensor, dropout_mask: Tensor | float = 1.0) -> Tensor:
        """Map [..., window * features] to logits [..., labels]. `dropout_mask` scales the LSTM's input."""
        inverse_std = ((self.square - self.mean**2).clamp(min=0) + BATCH_NORM_EPS).rsqrt()
        frame_features = descriptors.reshape(-1, WINDOW_LENGTH, len(self.mean))
        x = (frame_features - self.mean) * (inverse_std * dropout_mask)
        for layer in self.lstm:
            x, _ = layer(x)
        return super().forward(x[:, -1].reshape(*descriptors.shape[:-1], -1))


class LstmNetwork(StreamingNetwork):
    """The network of the LSTM family. Only its head is trained, so one pass over a clip serves all rounds."""

    head: LstmClassifier

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self.group_dims = {"frames": WINDOW_LENGTH * self.tower.feature_dim}
        self.head = LstmClassifier(self.tower.feature_dim, self.architecture.lstm, len(manifest.labels))
        self.requires_grad_(False).eval()
        # cuDNN differentiates an LSTM only in training mode, which does not change this head's output.
        self.head.train()

    @property
    def frozen_stage_count(self) -> int:
        """The number of stages, all of which are frozen."""
        return self.stage_count

    def compute_descriptors(
        self,
        x: Tensor,
        motion: Tensor,
        start_stage: int = 0,
        cache: TemporalCache | None = None,
        first_frame: int = 0,
    ) -> Tensor:
        """Return the concatenated features of each window's frames, oldest first. `motion` is unused."""
        cache = cache or TemporalCache()
        frame_features = self.compute_frame_features(x, start_stage, cache)
        return cache.create_windows(frame_features, WINDOW_LENGTH, first_frame).flatten(2)


def _create_seeded_lstm(input_dim: int, hidden_dim: int, seed: int) -> nn.LSTM:
    """Create an LSTM layer whose uniform initial weights depend only on `seed`."""
    layer = nn.LSTM(input_dim, hidden_dim, batch_first=True)
    # Every cell must draw the same values, and NumPy guarantees that only for RandomState.
    rng = np.random.RandomState(seed)
    for parameter in layer.parameters():
        parameter.data.copy_(torch.tensor(rng.uniform(-1, 1, parameter.shape) * hidden_dim**-0.5))
    return layer
