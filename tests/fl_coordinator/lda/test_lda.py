"""The sufficient statistics, and the head that is solved from them."""

from dataclasses import replace

import numpy as np
import pytest

from fl_coordinator.errors import InvalidUpdateError
from fl_coordinator.lda.solver import solve_lda
from fl_coordinator.lda.statistics import CORRELATION_SCALE, SufficientStatistics, validate_statistics
from fl_coordinator.protocol.tensor_names import HEAD_CROP_FRACTION
from fl_coordinator.serialization.tensors import pack_tensors, unpack_tensors


def compute_statistics(features, labels, class_count=4):
    """Return the statistics of one single-window clip for each row of `features`, in the group "x"."""
    clips = [({"x": row[None]}, label) for row, label in zip(features, labels, strict=True)]
    return SufficientStatistics.from_clips(clips, class_count)


def encode_and_decode(statistics):
    """Return `statistics` as a receiver would see them, after quantization."""
    return SufficientStatistics.decode(unpack_tensors(pack_tensors(statistics.encode())))


def compute_class_distances(head, features):
    """Return the squared distance of each row from each class mean along the head's axes."""
    return (((features[:, None] - head["head.x.means"]) @ head["head.x.axes"].T) ** 2).sum(axis=2)


@pytest.mark.parametrize("seed", range(10))
def test_the_quantized_statistics_of_skewed_clients_sum_to_those_of_the_pooled_clips(seed):
    rng = np.random.default_rng(seed)
    labels = np.sort(rng.integers(0, 3, 200))
    noise = rng.normal(size=(200, 12)) @ rng.normal(size=(12, 12))
    features = (noise + 3 * rng.normal(size=(3, 12))[labels] + 1000) * rng.uniform(0.01, 1, 12)
    partitions = np.split(np.arange(200), [rng.integers(10, 190)])
    moments = SufficientStatistics.from_sum(
        encode_and_decode(compute_statistics(features[indices], labels[indices])) for indices in partitions
    ).groups["x"]

    expected_means = np.array([features[labels == label].mean(axis=0) for label in range(3)])
    expected_covariance = np.cov((features - expected_means[labels]).T, bias=True)
    deviation = np.sqrt(np.diag(expected_covariance))
    assert np.abs((moments.class_means[:3] - expected_means) / deviation).max() < 0.01
    correlation_error = (moments.covariance - expected_covariance) / np.outer(deviation, deviation)
    assert np.abs(correlation_error).max() < 0.51 * CORRELATION_SCALE


def test_subtracting_clips_gives_the_statistics_of_the_remainder():
    features = np.random.default_rng(0).normal(size=(100, 5))
    labels = np.arange(100) % 4
    remainder = compute_statistics(features, labels).subtract(compute_statistics(features[:30], labels[:30]))
    expected = compute_statistics(features[30:], labels[30:])
    np.testing.assert_allclose(remainder.groups["x"].covariance, expected.groups["x"].covariance)


def test_subtracting_a_bounded_clients_clips_leaves_a_count_of_exactly_zero():
    features = np.random.default_rng(0).normal(size=(40, 5))
    labels = np.arange(40) // 10
    bounded_statistics = compute_statistics(features[:10], labels[:10]).scale(0.3)
    other_statistics = compute_statistics(features[10:], labels[10:])
    pooled_statistics = encode_and_decode(
        SufficientStatistics.from_sum([bounded_statistics, other_statistics])
    )
    assert pooled_statistics.subtract(bounded_statistics).class_clip_counts.tolist() == [0, 10, 10, 10]


def test_a_long_clip_weighs_no_more_than_a_short_one():
    def compute_moments(window_count):
        descriptors = {"x": np.tile([1.0, 2], (window_count, 1))}
        return SufficientStatistics.from_clips([(descriptors, 0)], 2).groups["x"]

    short_moments = compute_moments(1)
    long_moments = compute_moments(9)
    np.testing.assert_allclose(short_moments.outer_product_sum, long_moments.outer_product_sum)
    np.testing.assert_allclose(short_moments.class_sums, long_moments.class_sums)


def test_a_class_between_two_others_is_not_masked_and_constant_features_are_harmless():
    labels = np.arange(90) % 3
    informative_feature = labels + np.random.default_rng(0).normal(0, 0.1, 90)
    features = np.stack([informative_feature, np.ones(90), np.zeros(90)], axis=1)
    head = solve_lda(encode_and_decode(compute_statistics(features, labels)))
    assert head["head.learnt"].tolist() == [1, 1, 1, 0]
    assert np.array_equal(compute_class_distances(head, features)[:, :3].argmin(axis=1), labels)


def test_quantization_does_not_break_the_head_of_many_clips_with_low_rank_features():
    rng = np.random.default_rng(0)
    labels = np.arange(4000) % 4
    features = (rng.normal(size=(4000, 6)) + 6 * np.eye(6)[labels]) @ rng.normal(size=(6, 200))
    head = solve_lda(encode_and_decode(compute_statistics(features, labels)))
    assert np.mean(compute_class_distances(head, features).argmin(axis=1) == labels) > 0.99


@pytest.fixture
def frame_statistics():
    """The statistics of 20 clips of whole frames."""
    return compute_statistics(np.random.default_rng(0).normal(size=(20, 5)), np.arange(20) % 4)


def test_the_crop_fraction_survives_encoding_scaling_and_subtraction(frame_statistics):
    crop_statistics = encode_and_decode(replace(frame_statistics, crop_count=20)).scale(0.3)
    pooled_statistics = encode_and_decode(SufficientStatistics.from_sum([frame_statistics, crop_statistics]))
    assert solve_lda(pooled_statistics)[HEAD_CROP_FRACTION] == pytest.approx([6 / 26], abs=1e-5)
    assert solve_lda(crop_statistics)[HEAD_CROP_FRACTION] == 1
    assert solve_lda(pooled_statistics.subtract(frame_statistics))[HEAD_CROP_FRACTION] == 1


def test_whole_frames_add_no_tensor_to_the_statistics_or_the_head(frame_statistics):
    assert "crops" not in frame_statistics.encode()
    assert HEAD_CROP_FRACTION not in solve_lda(encode_and_decode(frame_statistics))


@pytest.mark.parametrize("crop_counts", [[-1], [21], [np.nan], [1, 1], []])
def test_an_invalid_crop_count_is_rejected(frame_statistics, crop_counts):
    tensors = unpack_tensors(pack_tensors(replace(frame_statistics, crop_count=20).encode()))
    validate_statistics(tensors, class_count=4, clip_count=20)
    with pytest.raises(InvalidUpdateError, match="'crops' must hold one number"):
        validate_statistics(tensors | {"crops": np.float32(crop_counts)}, class_count=4, clip_count=20)
