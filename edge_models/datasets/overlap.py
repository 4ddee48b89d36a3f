"""Detecting leakage between a training and a validation set, from paths and names alone."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from edge_models.datasets.records import LabelledVideo

# Finds the person in names such as s07_1.mp4, InHARD's P07_R01 and UCF101's v_Run_g07_c01.
DEFAULT_PERSON_PATTERN = re.compile(r"^([sp]\d+)_|_(g\d+)_c\d", re.IGNORECASE)
_FULL_SPAN = (0, math.inf)


def find_overlapping_clips(
    train: Sequence[LabelledVideo], val: Sequence[LabelledVideo]
) -> list[tuple[LabelledVideo, LabelledVideo]]:
    """Return (train clip, val clip) for each clip of `val` that overlaps one of `train` in the same file."""
    resolved_paths = {path: path.resolve() for path in {video.path for video in (*train, *val)}}
    train_by_path = defaultdict(list)
    for video in train:
        train_by_path[resolved_paths[video.path]].append((video.span or _FULL_SPAN, video))
    pairs = []
    for val_video in val:
        val_start_s, val_end_s = val_video.span or _FULL_SPAN
        for (train_start_s, train_end_s), train_video in train_by_path[resolved_paths[val_video.path]]:
            if train_start_s < val_end_s and val_start_s < train_end_s:
                pairs.append((train_video, val_video))
                break
    return pairs


def get_person_id(
    annotated_id: str, file_name: str, pattern: re.Pattern[str] = DEFAULT_PERSON_PATTERN
) -> str:
    """Return the case-folded id of the person in a clip, or an empty string if it is unknown.

    `annotated_id` takes precedence. Otherwise the id is the first non-empty group of `pattern` in
    `file_name`, or the whole match if it has no such group.
    """
    if annotated_id:
        return annotated_id.casefold()
    match = pattern.search(file_name)
    if match is None:
        return ""
    return str(next(filter(None, match.groups()), match[0])).casefold()
