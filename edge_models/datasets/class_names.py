"""Replacing the class numbers of an annotation file with class names."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from edge_models.datasets.records import ListEntry
from edge_models.errors import DatasetError
from edge_models.schema import normalize_label
from edge_models.utils.tables import decode_text

# The fraction of entries whose number must match their directory, for directories to name the classes.
# The other entries are taken as corrected labels whose files were not moved.
MIN_AGREEMENT = 0.9
_CLASS_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0+)?")
_CLASS_INDEX_LINE = re.compile(r"\s*(\d{1,9})[\s,;]+(\S.*?)[\s,;]*")
_NAMES_HINT = "Replace the numbers with the class names."


def assign_class_names(entries: Sequence[ListEntry], list_directory: Path) -> list[ListEntry]:
    """Return `entries` with class names as their labels.

    If no entry has a label, each takes the name of its file's directory. If all labels are numbers, they are
    mapped to the names of their files' directories, or else by the `classInd.txt` in `list_directory`.
    Otherwise the labels are unchanged.

    Raises:
        DatasetError: The numbers conflict with `classInd.txt`, or match it in two ways.
    """
    directory_names = [PureWindowsPath(entry.file_name).parent.name for entry in entries]
    if all(entry.label is None for entry in entries):
        return [entry._replace(label=name) for entry, name in zip(entries, directory_names, strict=True)]
    numbers = [_parse_class_number(entry.label) for entry in entries]
    if any(entry.label and number is None for entry, number in zip(entries, numbers, strict=True)):
        return list(entries)
    pair_counts = Counter(
        (number, name) for number, name in zip(numbers, directory_names, strict=True) if number is not None
    )
    class_names = _map_numbers_to_names(pair_counts, _read_class_index(list_directory))
    if class_names is None:
        return list(entries)
    return [
        entry if number is None else entry._replace(label=class_names[number])
        for entry, number in zip(entries, numbers, strict=True)
    ]


def _parse_class_number(label: str | None) -> int | None:
    """Return `label` as an integer, also if it is written like `3.0` or `3,0`, or None if it is not one."""
    match = _CLASS_NUMBER.fullmatch(label or "")
    return int(match[1]) if match else None


def _map_numbers_to_names(
    pair_counts: Counter[tuple[int, str]], class_index: dict[int, str]
) -> dict[int, str] | None:
    """Return the name of each class number, or None if neither the directories nor `class_index` give one.

    Args:
        pair_counts: The number of entries for each (class number, directory name).
        class_index: The contents of `classInd.txt`. It is empty if there is no such file.
    """
    majority_names: dict[int, str] = {}
    for (number, name), _ in pair_counts.most_common():
        majority_names.setdefault(number, name)
    if class_index:
        known_labels = {normalize_label(name) for name in class_index.values()}
        are_directories_classes = all(normalize_label(name) in known_labels for _, name in pair_counts)
    else:
        are_directories_classes = len(majority_names) > 1 and all(name for _, name in pair_counts)
    agreement = sum(pair_counts[pair] for pair in majority_names.items()) / max(1, pair_counts.total())
    is_one_to_one = len(majority_names) == len(set(majority_names.values()))
    if are_directories_classes and agreement >= MIN_AGREEMENT and is_one_to_one:
        return majority_names
    if not class_index:
        return None
    if are_directories_classes:
        raise DatasetError("The class numbers do not follow the files' directories.", hint=_NAMES_HINT)
    return _look_up_class_names(set(majority_names), class_index)


def _read_class_index(directory: Path) -> dict[int, str]:
    """Parse the `number name` lines of the `classInd.txt` in `directory`, if it has one."""
    paths = [path for path in directory.iterdir() if path.name.lower() == "classind.txt"]
    if not paths:
        return {}
    lines = decode_text(paths[0].read_bytes()).splitlines()
    matches = (_CLASS_INDEX_LINE.fullmatch(line[:1000]) for line in lines)
    return {int(match[1]): match[2] for match in matches if match}


def _look_up_class_names(numbers: set[int], class_index: dict[int, str]) -> dict[int, str]:
    """Look `numbers` up in `class_index`, where either may count from 0 while the other counts from 1."""
    offsets = (0, -1) if 0 in class_index else (0, 1)
    valid_offsets = [
        offset for offset in offsets if all(number + offset in class_index for number in numbers)
    ]
    if len(valid_offsets) != 1:
        cause = "may count from 0 or from 1" if valid_offsets else "are not all in classInd.txt"
        raise DatasetError(f"The class numbers {cause}.", hint=_NAMES_HINT)
    return {number: class_index[number + valid_offsets[0]] for number in numbers}
