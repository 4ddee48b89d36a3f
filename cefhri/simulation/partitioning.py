"""Partitioning a dataset among simulated cells."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from edge_models.datasets import LabelledVideo
from edge_models.errors import DatasetError, InvalidArgumentError
from edge_models.schema import normalize_label
from fl_coordinator.protocol.limits import MIN_CLIP_COUNT

MAX_DIRICHLET_DRAWS = 2000

Partitions = list[list[LabelledVideo]]
"""The videos of each cell."""


def partition_dataset(videos: Sequence[LabelledVideo], cell_count: int, rule: str, seed: int) -> Partitions:
    """Assign each of `videos` to one of `cell_count` cells.

    Args:
        videos: The dataset.
        cell_count: The number of partitions.
        rule: `iid` for a stratified split, `dirichlet:A` for label skew with concentration A, or
            `group:REGEX` to keep clips with the same match in one cell.
        seed: The seed of the shuffle and of the Dirichlet draws.

    Raises:
        InvalidArgumentError: `rule` is malformed, or its expression does not match every clip.
        DatasetError: There are too few clips or groups for `cell_count` cells.
    """
    if len(videos) < cell_count * MIN_CLIP_COUNT:
        raise DatasetError(
            f"{len(videos)} clips are too few for {cell_count} cells, which need {MIN_CLIP_COUNT} each.",
            hint="Lower --cells or add clips.",
        )
    method, _, argument = rule.partition(":")
    rng = np.random.default_rng(seed)
    shuffled_videos = [videos[index] for index in rng.permutation(len(videos)).tolist()]
    if rule == "iid":
        return _partition_stratified(shuffled_videos, cell_count)
    if method == "dirichlet":
        return _partition_dirichlet(shuffled_videos, cell_count, _parse_concentration(argument), rng)
    if method == "group" and argument:
        return _partition_by_group(shuffled_videos, cell_count, argument)
    raise InvalidArgumentError(f"--split is {rule!r}.", hint="Use iid, dirichlet:A or group:REGEX.")


def _partition_stratified(videos: list[LabelledVideo], cell_count: int) -> Partitions:
    """Assign the videos round-robin in label order, so that all cells get the same label distribution."""
    sorted_videos = sorted(videos, key=lambda video: normalize_label(video.label))
    return [sorted_videos[cell_index::cell_count] for cell_index in range(cell_count)]


def _parse_concentration(text: str) -> float:
    """Parse a Dirichlet concentration, which must be positive and finite."""
    with suppress(ValueError):
        concentration = float(text)
        if 0 < concentration < math.inf:
            return concentration
    raise InvalidArgumentError(
        f"The Dirichlet concentration is {text!r}.", hint="Give a number above 0, as in dirichlet:0.5."
    )


def _partition_dirichlet(
    videos: list[LabelledVideo], cell_count: int, concentration: float, rng: np.random.Generator
) -> Partitions:
    """Divide each label's videos by proportions drawn from a symmetric Dirichlet distribution.

    The draw is repeated, up to `MAX_DIRICHLET_DRAWS` times, until every cell has `MIN_CLIP_COUNT` clips.
    """
    videos_by_label = defaultdict(list)
    for video in videos:
        videos_by_label[normalize_label(video.label)].append(video)
    for _ in range(MAX_DIRICHLET_DRAWS):
        partitions: Partitions = [[] for _ in range(cell_count)]
        for label_videos in videos_by_label.values():
            proportions = rng.dirichlet([concentration] * cell_count)
            cell_indices = rng.choice(cell_count, len(label_videos), p=proportions)
            for cell_index, video in zip(cell_indices, label_videos, strict=True):
                partitions[cell_index].append(video)
        if min(map(len, partitions)) >= MIN_CLIP_COUNT:
            return partitions
    raise DatasetError(
        f"No Dirichlet {concentration:g} split gave each of {cell_count} cells {MIN_CLIP_COUNT} clips.",
        hint="Lower --cells or raise the concentration.",
    )


def _partition_by_group(videos: list[LabelledVideo], cell_count: int, expression: str) -> Partitions:
    """Group the videos by their match of `expression`, and assign each group whole to the smallest cell.

    Larger groups are assigned first, which balances the cells.
    """
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise InvalidArgumentError(
            f"{expression!r} is not a regular expression ({error}).", hint="Fix --split."
        ) from error
    videos_by_group = defaultdict(list)
    for video in videos:
        videos_by_group[_find_group_key(video, pattern)].append(video)
    if len(videos_by_group) < cell_count:
        raise DatasetError(
            f"{expression!r} finds {len(videos_by_group)} groups for {cell_count} cells.",
            hint="Lower --cells.",
        )
    partitions: Partitions = [[] for _ in range(cell_count)]
    for group_videos in sorted(videos_by_group.values(), key=len, reverse=True):
        min(partitions, key=len).extend(group_videos)
    return partitions


def _find_group_key(video: LabelledVideo, pattern: re.Pattern[str]) -> str:
    """Return the first capture group of `pattern`, or its whole match if it has no group.

    The file name is searched first, then `<directory>/<file name>`, then the video's person id.
    """
    for name in (video.path.name, f"{video.path.parent.name}/{video.path.name}", video.person):
        match = pattern.search(name)
        if match:
            return match.group(1 if pattern.groups else 0)
    raise InvalidArgumentError(
        f"{pattern.pattern!r} does not match {video.path}.", hint="It must match every clip's name."
    )
