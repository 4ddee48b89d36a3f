"""Partitioning a dataset among cells."""

from collections import Counter
from pathlib import Path

import pytest

from cefhri.simulation.partitioning import partition_dataset
from edge_models.datasets import LabelledVideo
from edge_models.errors import DatasetError, InvalidArgumentError

VIDEOS = [
    LabelledVideo(Path(f"set7/{label}/s{person}_{index}.mp4"), label)
    for label in "abcdefgh"
    for person in range(9)
    for index in range(3)
]


def count_majority_label_clips(rule):
    """Sum, over four cells, the clip count of each cell's most frequent label."""
    partitions = partition_dataset(VIDEOS, 4, rule, 0)
    return sum(max(Counter(video.label for video in partition).values()) for partition in partitions)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rule", ["iid", "dirichlet:0.1", r"group:s(\d+)_"])
def test_each_clip_is_in_one_partition_that_the_seed_determines(rule, seed):
    partitions = partition_dataset(VIDEOS, 8, rule, seed)
    assert sorted(video for partition in partitions for video in partition) == VIDEOS
    assert min(map(len, partitions)) >= 10
    assert partitions == partition_dataset(VIDEOS, 8, rule, seed)
    assert partitions != partition_dataset(VIDEOS, 8, rule, seed + 1)


def test_a_low_concentration_skews_the_labels():
    assert count_majority_label_clips("dirichlet:0.1") > 2 * count_majority_label_clips("iid")


def test_a_group_stays_in_one_partition():
    partitions = partition_dataset(VIDEOS, 3, r"group:s\d+", 0)
    person_counts = [len({video.path.name[:2] for video in partition}) for partition in partitions]
    assert person_counts == [3, 3, 3]


@pytest.mark.parametrize(
    ("cell_count", "rule", "error_type", "expected_message"),
    [
        (3, "random", InvalidArgumentError, "Use iid"),
        (3, "dirichlet:0", InvalidArgumentError, "above 0"),
        (3, "dirichlet:nan", InvalidArgumentError, "above 0"),
        (3, "group:(", InvalidArgumentError, "not a regular expression"),
        (3, "group:zebra", InvalidArgumentError, "does not match"),
        (10, r"group:s\d", DatasetError, "9 groups for 10 cells"),
        (30, "iid", DatasetError, "too few"),
    ],
)
def test_an_impossible_split_raises_with_its_cause(cell_count, rule, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        partition_dataset(VIDEOS, cell_count, rule, 0)
