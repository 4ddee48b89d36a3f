"""Classification heads in NumPy, which map window descriptors to a score for each label."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_models.schema import (
    FEATURE_GROUPS,
    IDLE,
    WINDOW_LENGTH,
    Action,
    Architecture,
    Array,
    Manifest,
    Tensors,
    normalize_label,
)
from edge_models.tensor_names import (
    HEAD_BIAS,
    HEAD_FUSION_WEIGHTS,
    HEAD_LEARNED_MASK,
    HEAD_MEAN,
    HEAD_MEAN_SQUARE,
    HEAD_OOD_COVARIANCE,
    HEAD_OOD_MEAN,
    HEAD_WEIGHT,
    LSTM_PREFIX,
    get_lda_tensor_name,
)

# In an out-of-distribution (OOD) score, the weight of the distance over all features, relative to that of
# the distance along the discriminant axes.
FULL_DISTANCE_WEIGHT = 0.2
# A window whose OOD score is this many standard deviations above that of held-out clips is as likely to be
# unknown as known.
OOD_THRESHOLD = 2.5
OOD_STEEPNESS = 2.0
# A static scene counts as empty from this mean squared distance to every label's mover features. A label's
# own clips lie at 1.
EMPTY_SCENE_THRESHOLD = 3.3
EMPTY_SCENE_STEEPNESS = 12
# The floor of the OOD scores' standard deviation. A cell's clips agree more closely with one another than
# they will with another day or person.
MIN_OOD_STD = 0.45
BATCH_NORM_EPS = 1e-5
# Added to the logit of a label without clips, which cannot be told from the others. Its softmax is then 0.
_MASKED_LOGIT = -1e4


class Head(ABC):
    """The interface of every model family's head.

    Attributes:
        unknown_threshold: The default score below which a prediction is `unknown`.
    """

    unknown_threshold = 0.5

    @classmethod
    @abstractmethod
    def from_tensors(cls, tensors: Tensors, manifest: Manifest) -> "Head":
        """Build the head of the model that has these `tensors` and this `manifest`."""

    @staticmethod
    def get_descriptor_dim(tensors: Tensors) -> int:
        """Return the length of the descriptors that a head with these `tensors` takes."""
        return int(tensors[HEAD_WEIGHT].shape[1])

    @staticmethod
    def get_linear_input_dim(architecture: Architecture, descriptor_dim: int) -> int:
        """Return the number of inputs of the head's linear layer."""
        return descriptor_dim

    @abstractmethod
    def compute_scores(self, descriptors: Array) -> Array:
        """Map descriptors [windows, features] to probabilities [windows, labels]."""


class LinearHead(Head):
    """A linear layer and a softmax."""

    def __init__(self, tensors: Tensors) -> None:
        self._weight = tensors[HEAD_WEIGHT]
        self._bias = tensors[HEAD_BIAS]
        if len(self._bias) == 2:
            # One of two labels always scores at least 0.5.
            self.unknown_threshold = 0.75

    @classmethod
    def from_tensors(cls, tensors: Tensors, manifest: Manifest) -> Head:
        """Build the head from `tensors` alone."""
        return cls(tensors)

    def compute_logits(self, descriptors: Array) -> Array:
        """Map descriptors [windows, features] to logits [windows, labels]."""
        logits: Array = _apply_weight(descriptors, self._weight) + self._bias
        return logits

    def compute_scores(self, descriptors: Array) -> Array:
        """Return the softmax of the logits, [windows, labels]."""
        return softmax(self.compute_logits(descriptors))


class ZeroShotHead(LinearHead):
    """The base model's head, whose weight rows are the text embeddings of the label names."""


class BatchNormLinearHead(LinearHead):
    """The CEFHRI paper's head: BatchNorm without affine parameters, then a linear layer."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self._mean = tensors[HEAD_MEAN].astype(np.float64)
        variance = np.maximum(tensors[HEAD_MEAN_SQUARE] - self._mean**2, 0)
        self._std = np.sqrt(variance + BATCH_NORM_EPS)

    def compute_logits(self, descriptors: Array) -> Array:
        """Map descriptors [windows, features] to logits [windows, labels]."""
        return super().compute_logits(self._compute_linear_input(descriptors))

    def _compute_linear_input(self, descriptors: Array) -> Array:
        """Standardise the last axis of `descriptors`."""
        standardized: Array = (descriptors - self._mean) / self._std
        return standardized


class LstmHead(BatchNormLinearHead):
    """The forward pass of `nn.recurrent.LstmClassifier`, for a recognizer that has no PyTorch."""

    def __init__(self, tensors: Tensors, layer_count: int) -> None:
        super().__init__(tensors)
        keys = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
        self._layers = [
            [tensors[f"{LSTM_PREFIX}{index}.{key}_l0"] for key in keys] for index in range(layer_count)
        ]

    @classmethod
    def from_tensors(cls, tensors: Tensors, manifest: Manifest) -> Head:
        """Build the head with as many LSTM layers as the manifest lists."""
        return cls(tensors, len(manifest.architecture.lstm))

    @staticmethod
    def get_descriptor_dim(tensors: Tensors) -> int:
        """Return the length of one frame's feature times the window length."""
        return WINDOW_LENGTH * tensors[HEAD_MEAN].size

    @staticmethod
    def get_linear_input_dim(architecture: Architecture, descriptor_dim: int) -> int:
        """Return the hidden size of the last LSTM layer."""
        return architecture.lstm[-1]

    def _compute_linear_input(self, descriptors: Array) -> Array:
        """Run the LSTM layers over each window's standardised features, and return the last output."""
        frame_features = descriptors.reshape(len(descriptors), WINDOW_LENGTH, -1)
        standardized = super()._compute_linear_input(frame_features).astype(np.float32)
        sequence: list[Array] = list(standardized.swapaxes(0, 1))
        for input_weight, hidden_weight, *biases in self._layers:
            hidden = cell_state = np.zeros((len(descriptors), hidden_weight.shape[1]), np.float32)
            for step, x in enumerate(sequence):
                gates = _apply_weight(x, input_weight) + _apply_weight(hidden, hidden_weight) + sum(biases)
                input_gate, forget_gate, candidate, output_gate = np.hsplit(gates, 4)
                cell_state = _sigmoid(forget_gate) * cell_state + _sigmoid(input_gate) * np.tanh(candidate)
                hidden = _sigmoid(output_gate) * np.tanh(cell_state)
                sequence[step] = hidden
        return sequence[-1]


@dataclass(frozen=True)
class LdaOutput:
    """The outputs of an `LdaHead`, before the feature groups are fused.

    Attributes:
        logits: Each feature group's logits and, last, the zero-shot ones, [windows, groups + 1, labels].
        ood_scores: The log distance from each label's mean, [windows, groups, labels].
        mover_group_distances: The distance from the nearest label, over all mover features, [windows].
    """

    logits: Array
    ood_scores: Array
    mover_group_distances: Array


class LdaHead:
    """A linear discriminant for each feature group, as `fl_coordinator.lda` solves it, and a zero-shot head.

    Attributes:
        learned_mask: True for each label that had clips, [labels].
    """

    def __init__(self, tensors: Tensors) -> None:
        self.learned_mask = tensors[HEAD_LEARNED_MASK] > 0
        self._groups = [_GroupDiscriminant(tensors, name) for name in FEATURE_GROUPS]
        self._split_indices = np.cumsum([group.feature_dim for group in self._groups])[:-1]
        # A scene biases the zero-shot logits whatever the action is. Centring on the plant's mean undoes it.
        center = np.concatenate([group.means[self.learned_mask].mean(axis=0) for group in self._groups])
        weight = tensors[HEAD_WEIGHT]
        self._zero_shot_head = ZeroShotHead({HEAD_WEIGHT: weight, HEAD_BIAS: -weight @ center})
        self._logit_mask = np.where(self.learned_mask, 0, _MASKED_LOGIT)

    def compute_outputs(self, descriptors: Array) -> LdaOutput:
        """Compute each feature group's logits and OOD scores for descriptors [windows, features]."""
        group_features = np.hsplit(descriptors, self._split_indices)
        distances = [
            group.compute_distances(features)
            for group, features in zip(self._groups, group_features, strict=True)
        ]
        axis_distances, full_distances = np.stack(distances, axis=2)
        zero_shot_logits = self._zero_shot_head.compute_logits(descriptors)
        logits = np.concatenate([-axis_distances / 2, zero_shot_logits[:, None]], axis=1)
        ood_scores = np.log(axis_distances + FULL_DISTANCE_WEIGHT * full_distances + 1e-6)
        mover_group_distances = full_distances[:, FEATURE_GROUPS.index("mover"), self.learned_mask].min(
            axis=1
        )
        return LdaOutput(logits + self._logit_mask, ood_scores, mover_group_distances)

    def to_linear_head(self, fusion_weights: Array) -> Tensors:
        """Return a linear head with the same softmax as the groups' logits summed with `fusion_weights`."""
        weighted_groups = list(zip(fusion_weights, self._groups, strict=True))
        weight = np.hstack([factor * group.centroids @ group.axes for factor, group in weighted_groups])
        bias = sum(-factor * (group.centroids**2).sum(axis=1) / 2 for factor, group in weighted_groups)
        return {HEAD_WEIGHT: weight, HEAD_BIAS: bias + self._logit_mask}


class OpenSetHead(Head):
    """A calibrated `LdaHead`. Its scores sum to under 1; the rest is the probability of an unknown action."""

    def __init__(self, tensors: Tensors, idle_index: int | None) -> None:
        """`idle_index` is the index of the label that an empty scene gets, if the model has one."""
        self._lda_head = LdaHead(tensors)
        self._fusion_weights = tensors[HEAD_FUSION_WEIGHTS]
        group_weights = self._fusion_weights[:-1] + 1e-3
        self._ood_weights = group_weights / group_weights.sum()
        self._ood_mean = tensors[HEAD_OOD_MEAN] @ self._ood_weights
        ood_variance = self._ood_weights @ tensors[HEAD_OOD_COVARIANCE] @ self._ood_weights
        self._ood_std = max(ood_variance, MIN_OOD_STD**2) ** 0.5
        self._idle_index = idle_index
        # The last feature of the flow group is 1 in a static scene, and falls to 0 with motion.
        groups_through_flow = FEATURE_GROUPS[: FEATURE_GROUPS.index("flow") + 1]
        flow_end = sum(tensors[get_lda_tensor_name(group, "deviation")].size for group in groups_through_flow)
        self._stillness_index = flow_end - 1

    @classmethod
    def from_tensors(cls, tensors: Tensors, manifest: Manifest) -> Head:
        """Build the head, or a `ZeroShotHead` if `tensors` holds no discriminants yet."""
        if HEAD_LEARNED_MASK not in tensors:
            return ZeroShotHead(tensors)
        return cls(tensors, find_idle_index(manifest.labels))

    def compute_scores(self, descriptors: Array) -> Array:
        """Return each label's probability times the probability that the action is a known one."""
        outputs = self._lda_head.compute_outputs(descriptors)
        probabilities = softmax(np.einsum("g,wgl->wl", self._fusion_weights, outputs.logits))
        best_labels = probabilities.argmax(axis=1)
        ood_scores = outputs.ood_scores[np.arange(len(best_labels)), :, best_labels] @ self._ood_weights
        z_scores = (ood_scores - self._ood_mean) / self._ood_std
        known_probability = _sigmoid(OOD_STEEPNESS * (OOD_THRESHOLD - z_scores))
        scores: Array = probabilities * known_probability[:, None]
        if self._idle_index is not None:
            # A static scene is not necessarily idle, since a held gesture is static too.
            log_ratio = np.log(outputs.mover_group_distances / EMPTY_SCENE_THRESHOLD + 1e-6)
            empty_probability = _sigmoid(EMPTY_SCENE_STEEPNESS * log_ratio)
            stillness = descriptors[:, self._stillness_index]
            scores[:, self._idle_index] += (1 - known_probability) * empty_probability * stillness
        return scores


class _GroupDiscriminant:
    """The LDA of one feature group.

    Attributes:
        means: Each label's mean, [labels, features].
        axes: The discriminant axes, [axes, features].
        centroids: The means projected onto the axes, [labels, axes].
    """

    def __init__(self, tensors: Tensors, group: str) -> None:
        self.means = tensors[get_lda_tensor_name(group, "means")].astype(np.float64)
        self.axes = tensors[get_lda_tensor_name(group, "axes")].astype(np.float64)
        std = tensors[get_lda_tensor_name(group, "deviation")].astype(np.float64)
        self.feature_dim = len(std)
        self.centroids = _apply_weight(self.means, self.axes)
        self._scale = 1 / (std * self.feature_dim**0.5)
        self._scaled_means = self.means * self._scale

    def compute_distances(self, features: Array) -> Array:
        """Return squared distances to each label, [2, windows, labels]: on the axes, and on all features."""
        axis_distances = _compute_squared_distances(_apply_weight(features, self.axes), self.centroids)
        full_distances = _compute_squared_distances(features * self._scale, self._scaled_means)
        return np.stack([axis_distances, full_distances])


def softmax(logits: Array) -> Array:
    """Compute the softmax over the last axis."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Array = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return probabilities


def _sigmoid(x: Array) -> Array:
    """Compute the logistic function without overflow."""
    probabilities: Array = 1 / (1 + np.exp(np.minimum(-x, 50)))
    return probabilities


def find_idle_index(labels: Sequence[Action]) -> int | None:
    """Return the index of the first label whose id or name is `idle`, or None."""
    for index, action in enumerate(labels):
        if IDLE in (normalize_label(action.id), normalize_label(action.name)):
            return index
    return None


def _compute_squared_distances(points: Array, centroids: Array) -> Array:
    """Return the squared Euclidean distances, [points, centroids]."""
    point_norms = np.einsum("rf,rf->r", points, points)
    centroid_norms = np.einsum("rf,rf->r", centroids, centroids)
    distances: Array = point_norms[:, None] - 2 * _apply_weight(points, centroids) + centroid_norms
    return np.maximum(distances, 0)


def _apply_weight(rows: Array, weight: Array) -> Array:
    """Return `rows @ weight.T` without BLAS, whose threads would spin on cores that the backbone needs."""
    product: Array = np.einsum("rf,lf->rl", rows, weight)
    return product
