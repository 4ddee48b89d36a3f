"""Recognising a bag and its storage files by their names."""

import os
import re
from pathlib import Path

METADATA_NAME = "metadata.yaml"
COMPRESSED_SUFFIX = ".zstd"

_STORAGE_NAME = re.compile(r"(?P<stem>[^.].*)(?P<suffix>\.mcap|\.db3)(\.zstd)?", re.IGNORECASE)
_DATE = r"_\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d"
# rosbag2 names a split `<number>_<prefix>_<date>`, or in earlier releases `<prefix>_<number>`.
_SPLIT_STEMS = (
    re.compile(rf"(?P<number>\d+)_(?P<prefix>.+){_DATE}"),
    re.compile(r"(?P<prefix>.+)_(?P<number>0|[1-9]\d*)"),
)


def get_storage_suffix(path: Path) -> str | None:
    """Return `.mcap` or `.db3` if `path` names a storage file, compressed or not, or else None."""
    match = _STORAGE_NAME.fullmatch(path.name)
    return match["suffix"].lower() if match else None


def parse_split_name(name: str) -> tuple[str, int | None]:
    """Return the prefix and the number of a storage file's `name`, or its stem and None if it is no split."""
    stem = match["stem"] if (match := _STORAGE_NAME.fullmatch(name)) else name
    for pattern in _SPLIT_STEMS:
        if match := pattern.fullmatch(stem):
            return match["prefix"], int(match["number"])
    return stem, None


def list_storage_files(directory: Path) -> list[Path]:
    """List the storage files directly in `directory`, in the order of their split numbers."""
    paths = {path for path in directory.iterdir() if get_storage_suffix(path) and path.is_file()}
    # A recorder that is killed while it compresses a file leaves the original and a partial copy.
    paths -= {path.with_name(path.name + COMPRESSED_SUFFIX) for path in paths}
    return sorted(paths, key=lambda path: (parse_split_name(path.name)[1] or 0, path.name))


def has_metadata(directory: Path) -> bool:
    """Return whether `directory` has a readable `metadata.yaml`, which may be empty."""
    return os.access(directory / METADATA_NAME, os.R_OK)


def is_bag_directory(directory: Path) -> bool:
    """Return whether the storage files in `directory` are one recording, and not a recording each.

    A killed recorder leaves no metadata. Its splits are then named after the directory or, if that has been
    renamed, they follow each other in time.
    """
    if not os.access(directory, os.R_OK | os.X_OK) or not (paths := list_storage_files(directory)):
        return False
    if has_metadata(directory):
        return True
    prefixes, numbers = zip(*(parse_split_name(path.name) for path in paths), strict=True)
    if len(set(prefixes)) > 1 or None in numbers or len(set(numbers)) < len(numbers):
        return False
    directory_name = directory.resolve().name
    if prefixes[0] in (directory_name, re.sub(f"{_DATE}$", "", directory_name)):
        return True
    if len(paths) == 1:
        return numbers == (0,)
    # Imported here because it is slow to import, and few directories get this far.
    from edge_models.video.rosbag.recording import are_consecutive

    return are_consecutive(paths[0], paths[1])
