"""Selecting the part of a dataset that belongs to a split, or to named subsets, people or recordings."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Literal, TypeVar

from edge_models.datasets.overlap import get_person_id
from edge_models.datasets.records import Dataset, LabelledVideo, ListEntry
from edge_models.errors import DatasetError
from edge_models.schema import normalize_label

SplitName = Literal["train", "val"]
"""What a dataset is loaded for."""

SUBSET_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""The canonical subset for each usual spelling."""

_MAX_LISTED_NAMES = 20
_Entry = TypeVar("_Entry", ListEntry, LabelledVideo)

log = logging.getLogger(__name__)


def select_entries(entries: list[_Entry], selector: str, split: SplitName | None) -> list[_Entry]:
    """Return the entries that `selector` names, or if it is empty, those of `split`.

    Args:
        entries: All the entries of a dataset.
        selector: Comma-separated names of subsets, people or recordings.
        split: None selects every entry.

    Raises:
        DatasetError: No entry has one of the names, or the dataset has several subsets but none for `split`.
    """
    if selector:
        return _select_by_name(entries, selector)
    return _select_split(entries, split) if split else entries


def group_by_subset(dataset: Dataset) -> dict[str, Dataset]:
    """Group the videos by canonical subset, with `train` and `val` first. Those without one form `all`.

    If there is a `train` but no `val`, `test` becomes `val`. The group of the first video receives all of
    `dataset.skipped`.
    """
    groups: dict[str, Dataset] = {}
    for video in dataset.videos:
        subset = get_canonical_subset(video) or "all"
        if subset not in groups:
            groups[subset] = Dataset([], [] if groups else dataset.skipped)
        groups[subset].videos.append(video)
    if "train" in groups and "test" in groups and "val" not in groups:
        groups["val"] = groups.pop("test")
    leading_groups = {subset: groups[subset] for subset in ("train", "val") if subset in groups}
    return leading_groups | groups


def get_canonical_subset(entry: ListEntry | LabelledVideo) -> str:
    """Return `train`, `val` or `test` for a usual spelling of the entry's subset, or else it case-folded."""
    subset = entry.subset.casefold()
    return SUBSET_ALIASES.get(subset, subset)


def _select_by_name(entries: list[_Entry], selector: str) -> list[_Entry]:
    """Return the entries whose subset, person or recording is among the comma-separated `selector`."""
    requested_names = {SUBSET_ALIASES.get(name, name) for name in map(normalize_label, selector.split(","))}
    names_by_entry = [_get_selectable_names(entry) for entry in entries]
    known_names = {name for names in names_by_entry for name in names}
    if unknown_names := requested_names - known_names:
        raise DatasetError(
            f"The dataset has no subset, person or recording {min(unknown_names)!r}.",
            hint=f"It has: {_format_names(known_names)}.",
        )
    return [entry for entry, names in zip(entries, names_by_entry, strict=True) if requested_names & names]


def _select_split(entries: list[_Entry], split: SplitName) -> list[_Entry]:
    """Return the entries of the subset for `split`. `test` substitutes for a missing `val`."""
    subset_counts = Counter(get_canonical_subset(entry) for entry in entries)
    # A dataset with a single subset is already a selection.
    if len(subset_counts) == 1:
        return entries
    if split in subset_counts:
        selected_subset: str = split
    elif split == "val" and "test" in subset_counts:
        selected_subset = "test"
    else:
        raise DatasetError(
            f"The dataset has no subset {split!r}.",
            hint=f"End its name in # and one of: {_format_names(subset_counts)}.",
        )
    for subset in subset_counts.keys() - SUBSET_ALIASES.values():
        log.warning(
            "%d clips are not used for %s, since their subset is %r.", subset_counts[subset], split, subset
        )
    return [entry for entry in entries if get_canonical_subset(entry) == selected_subset]


def _get_selectable_names(entry: ListEntry | LabelledVideo) -> set[str]:
    """Return the normalized names of the entry's subset, person and recording, where it has them."""
    path = PureWindowsPath(entry.file_name) if isinstance(entry, ListEntry) else entry.path
    names = (get_canonical_subset(entry), get_person_id(entry.person, path.name), path.stem)
    return {normalize_label(name) for name in names} - {""}


def _format_names(names: Iterable[str]) -> str:
    """Join the shortest `_MAX_LISTED_NAMES` non-empty `names` with commas, for an error message."""
    shortest_first = sorted(filter(None, names), key=lambda name: (len(name), name))
    return ", ".join(shortest_first[:_MAX_LISTED_NAMES])
