"""The sufficient statistics of LDA. Summed over clients, they equal those of the pooled clips.

A descriptor consists of named feature groups. Covariances are computed only within a group, which keeps the
statistics small.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from fl_coordinator.aggregation.bounds import FeatureSummary
from fl_coordinator.errors import InvalidUpdateError
from fl_coordinator.serialization.tensors import Array, PackableTensors, QuantizedTensor, Tensors

# About four bits for each correlation. The solver's shrinkage covers the quantization error.
CORRELATION_SCALE = 1 / 20
# Adding to a sum of megabytes costs more than one clip's outer product, so clips are summed in batches.
CLIP_BATCH_SIZE = 64
# Features are normalised and far smaller. Within this limit, pooled class offsets cannot overflow float16.
MAX_FEATURE_MAGNITUDE = 1e4
# A quantized correlation may slightly exceed 1.
MAX_CORRELATION = 1.1

# The encoded statistics are `_CLIP_COUNTS`, `_CROP_COUNT` unless it is 0, and `<group><suffix>` for each of
# the suffixes.
_CLIP_COUNTS = "clips"
_CROP_COUNT = "crops"
_MEAN_SUFFIX = ".centre"
_CLASS_OFFSETS_SUFFIX = ".offsets"
_DEVIATION_SUFFIX = ".deviation"
_CORRELATION_SUFFIX = ".correlation"

DescriptorsByGroup = Mapping[str, Array]
"""The descriptors of one clip, as [windows, features] for each feature group."""


@dataclass(frozen=True)
class GroupMoments:
    """The moments of one feature group. Each clip has weight 1, however many windows it has.

    The aliases are checkpoint keys.
    """

    class_clip_counts: Annotated[Array, Field(alias="clips")]
    """[classes]"""
    class_sums: Annotated[Array, Field(alias="by_label")]
    """The sum of each class's features, [classes, features]."""
    outer_product_sum: Annotated[Array, Field(alias="products")]
    """[features, features]"""

    @property
    def class_means(self) -> Array:
        """The mean feature of each class, [classes, features]. It is zero for a class without clips."""
        divisors = np.where(self.class_clip_counts > 0, self.class_clip_counts, np.inf)
        means: Array = self.class_sums / divisors[:, None]
        return means

    @property
    def covariance(self) -> Array:
        """The within-class covariance, [features, features]."""
        scatter = self.outer_product_sum - self.class_means.T @ self.class_sums
        covariance: Array = scatter / self.class_clip_counts.sum()
        return covariance

    def add_scaled(self, other: "GroupMoments", factor: float) -> "GroupMoments":
        """Return `self + factor * other`."""
        return GroupMoments(
            self.class_clip_counts + factor * other.class_clip_counts,
            self.class_sums + factor * other.class_sums,
            self.outer_product_sum + factor * other.outer_product_sum,
        )


@dataclass(frozen=True)
class SufficientStatistics:
    """All that the LDA solver needs to know about a set of labelled clips."""

    groups: Annotated[dict[str, GroupMoments], Field(alias="parts")]
    crop_count: Annotated[float, Field(alias="crops")] = 0
    """How many of the clips are crops of a person. A model gets the framing that it has learned from."""

    @property
    def class_clip_counts(self) -> Array:
        """The number of clips of each class. It is fractional if a client's weight was bounded."""
        return next(iter(self.groups.values())).class_clip_counts

    @classmethod
    def from_clips(
        cls, clips: Iterable[tuple[DescriptorsByGroup, int]], class_count: int
    ) -> "SufficientStatistics":
        """Compute the statistics of at least one clip, each given as its descriptors and class index."""
        return cls.from_sum(cls(_compute_moments(batch, class_count)) for batch in _iter_batches(clips))

    @classmethod
    def from_sum(cls, terms: Iterable["SufficientStatistics"]) -> "SufficientStatistics":
        """Add up at least one term, holding one in memory at a time."""
        remaining_terms = iter(terms)
        total = next(remaining_terms)
        for term in remaining_terms:
            total = total._add_scaled(term, 1)
        return total

    def subtract(self, other: "SufficientStatistics") -> "SufficientStatistics":
        """Return the statistics without the clips of `other`."""
        remainder = self._add_scaled(other, -1)
        # Counts can be fractional, and rounding error must not leave a removed class with a nonzero count.
        is_removed = np.abs(remainder.class_clip_counts) < 1e-5 * self.class_clip_counts
        counts = np.where(is_removed, 0, remainder.class_clip_counts)
        groups = {
            group: replace(moments, class_clip_counts=counts) for group, moments in remainder.groups.items()
        }
        return replace(remainder, groups=groups)

    def scale(self, factor: float) -> "SufficientStatistics":
        """Return the statistics with each clip counted `factor` times."""
        return self if factor == 1 else self._add_scaled(self, factor - 1)

    def encode(self, correlation_scale: float = CORRELATION_SCALE) -> PackableTensors:
        """Return tensors to send, with the correlations quantized in steps of `correlation_scale`.

        They hold means, deviations and correlations, which tolerate rounding. Raw sums would not.
        """
        counts = self.class_clip_counts
        tensors: dict[str, Array | QuantizedTensor] = {_CLIP_COUNTS: counts.astype(np.float32)}
        if self.crop_count:
            tensors[_CROP_COUNT] = np.array([self.crop_count], np.float32)
        for group, moments in self.groups.items():
            covariance = moments.covariance
            deviation = np.sqrt(np.maximum(np.diag(covariance), 1e-12))
            correlation = (covariance / np.outer(deviation, deviation)).clip(-1, 1)
            mean = moments.class_sums.sum(axis=0) / counts.sum()
            class_offsets = (moments.class_means - mean) * (counts > 0)[:, None]
            tensors[group + _MEAN_SUFFIX] = mean.astype(np.float32)
            tensors[group + _CLASS_OFFSETS_SUFFIX] = class_offsets.astype(np.float16)
            tensors[group + _DEVIATION_SUFFIX] = deviation.astype(np.float32)
            tensors[group + _CORRELATION_SUFFIX] = QuantizedTensor.from_array(
                correlation[_build_upper_triangle_mask(len(mean))], correlation_scale
            )
        return tensors

    @classmethod
    def decode(cls, tensors: Tensors) -> "SufficientStatistics":
        """Rebuild statistics from the tensors of `encode`, which must have passed `validate_statistics`."""
        counts = tensors[_CLIP_COUNTS].astype(np.float64)
        groups = {}
        for group, dim in _get_group_dims(tensors).items():
            mean = tensors[group + _MEAN_SUFFIX].astype(np.float64)
            class_means = mean + tensors[group + _CLASS_OFFSETS_SUFFIX]
            class_sums = class_means * counts[:, None]
            deviation = tensors[group + _DEVIATION_SUFFIX].astype(np.float64)
            # In place, because the coordinator does this for every client.
            products = np.eye(dim)
            upper_triangle = _build_upper_triangle_mask(dim)
            products[upper_triangle] = products.T[upper_triangle] = tensors[group + _CORRELATION_SUFFIX]
            products *= counts.sum() * deviation
            products *= deviation[:, None]
            products += class_means.T @ class_sums
            groups[group] = GroupMoments(counts, class_sums, products)
        return cls(groups, float(np.sum(tensors.get(_CROP_COUNT, 0))))

    def _add_scaled(self, other: "SufficientStatistics", factor: float) -> "SufficientStatistics":
        """Return `self + factor * other`."""
        return SufficientStatistics(
            {
                group: moments.add_scaled(other.groups[group], factor)
                for group, moments in self.groups.items()
            },
            self.crop_count + factor * other.crop_count,
        )


def validate_statistics(tensors: Tensors, class_count: int, clip_count: int) -> None:
    """Raise InvalidUpdateError unless `tensors` can be the encoded statistics of `clip_count` clips."""
    group_dims = _get_group_dims(tensors)
    shapes = {name: array.shape for name, array in tensors.items()}
    if shapes.pop(_CROP_COUNT, (1,)) != (1,) or not 0 <= np.sum(tensors.get(_CROP_COUNT, 0)) <= clip_count:
        raise InvalidUpdateError(
            f"Tensor {_CROP_COUNT!r} must hold one number from 0 to clip_count={clip_count}."
        )
    if not group_dims or shapes != _get_encoded_shapes(group_dims, class_count):
        raise InvalidUpdateError(f"The tensors are not the LDA statistics of {class_count} labels.")
    counts = tensors[_CLIP_COUNTS]
    if counts.min() < 0 or (counts % 1).any() or counts.sum() != clip_count:
        raise InvalidUpdateError(
            f"Tensor {_CLIP_COUNTS!r} must hold non-negative integers that sum to clip_count={clip_count}."
        )
    for group in group_dims:
        name = group + _CORRELATION_SUFFIX
        if np.abs(tensors[name]).max(initial=0) > MAX_CORRELATION:
            raise InvalidUpdateError(f"Tensor {name!r} holds a correlation above 1.")
    for name, array in tensors.items():
        if name not in (_CLIP_COUNTS, _CROP_COUNT) and np.abs(array).max(initial=0) > MAX_FEATURE_MAGNITUDE:
            raise InvalidUpdateError(
                f"The features are out of range: tensor {name!r} exceeds {MAX_FEATURE_MAGNITUDE:g}."
            )


def summarize_features(tensors: Tensors) -> dict[str, FeatureSummary]:
    """Return the mean and total variance of each feature group, from validated, encoded statistics."""
    class_fractions = tensors[_CLIP_COUNTS] / tensors[_CLIP_COUNTS].sum()
    summaries = {}
    for group in _get_group_dims(tensors):
        class_offsets = tensors[group + _CLASS_OFFSETS_SUFFIX]
        # The mean that a client reports need not be the mean of the class means that it reports.
        mean_offset = class_fractions @ class_offsets
        between_class_variance = class_fractions @ np.square(class_offsets - mean_offset).sum(axis=1)
        within_class_variance = np.square(tensors[group + _DEVIATION_SUFFIX]).sum()
        summaries[group] = FeatureSummary(
            tensors[group + _MEAN_SUFFIX] + mean_offset, float(between_class_variance + within_class_variance)
        )
    return summaries


def _build_upper_triangle_mask(dim: int) -> Array:
    """Return a [dim, dim] mask that is true strictly above the diagonal."""
    return ~np.tri(dim, dtype=bool)


def _get_group_dims(tensors: Tensors) -> dict[str, int]:
    """Return the dimension of each non-empty feature group in encoded statistics."""
    return {
        name.removesuffix(_MEAN_SUFFIX): tensors[name].size
        for name in sorted(tensors)
        if name.endswith(_MEAN_SUFFIX) and tensors[name].size
    }


def _get_encoded_shapes(group_dims: Mapping[str, int], class_count: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that `SufficientStatistics.encode` gives."""
    shapes: dict[str, tuple[int, ...]] = {_CLIP_COUNTS: (class_count,)}
    for group, dim in group_dims.items():
        shapes[group + _MEAN_SUFFIX] = (dim,)
        shapes[group + _CLASS_OFFSETS_SUFFIX] = (class_count, dim)
        shapes[group + _DEVIATION_SUFFIX] = (dim,)
        shapes[group + _CORRELATION_SUFFIX] = (dim * (dim - 1) // 2,)
    return shapes


def _iter_batches(
    clips: Iterable[tuple[DescriptorsByGroup, int]],
) -> Iterator[list[tuple[DescriptorsByGroup, int]]]:
    """Yield `clips` in lists of up to `CLIP_BATCH_SIZE`."""
    remaining_clips = iter(clips)
    while batch := list(itertools.islice(remaining_clips, CLIP_BATCH_SIZE)):
        yield batch


def _compute_moments(
    clips: Sequence[tuple[DescriptorsByGroup, int]], class_count: int
) -> dict[str, GroupMoments]:
    """Return the float64 moments of each feature group over one batch of clips."""
    one_hot_labels = np.eye(class_count)[[class_index for _, class_index in clips]]
    first_descriptors, _ = clips[0]
    moments = {}
    for group in sorted(first_descriptors):
        clip_windows = [descriptors[group].astype(np.float64) for descriptors, _ in clips]
        weighted_windows = np.concatenate([windows / len(windows) ** 0.5 for windows in clip_windows])
        clip_means = np.stack([windows.mean(axis=0) for windows in clip_windows])
        moments[group] = GroupMoments(
            one_hot_labels.sum(axis=0), one_hot_labels.T @ clip_means, weighted_windows.T @ weighted_windows
        )
    return moments
