"""Tombstones: the keys of deleted clips that a backup may hold, so that a restore does not add them again.

They are in an append-only file, which outlasts a corrupted database. A key is a hash, and shows nothing.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from cefhri.storage import paths

_SUCCESSOR_SEPARATOR = ">"


def append_tombstones(cell_directory: Path, keys: Iterable[str]) -> None:
    """Append `keys` durably, creating the file if necessary."""
    with (cell_directory / paths.TOMBSTONE_FILE).open("a") as file:
        # The separator comes first, so that a partial write cannot merge with the next key.
        file.writelines(f"\n{key}" for key in keys)
        file.flush()
        os.fsync(file.fileno())


def load_tombstones(cell_directory: Path) -> set[str]:
    """Return all keys that were appended. A corrupted part of the file loses only its own keys."""
    try:
        return set((cell_directory / paths.TOMBSTONE_FILE).read_bytes().decode("ascii", "ignore").split())
    except FileNotFoundError:
        return set()


def format_successor(key: str, checksum: str) -> str:
    """Return the entry that says that the clip `key` now has the shortened video with `checksum`."""
    return f"{key}{_SUCCESSOR_SEPARATOR}{checksum}"


def parse_successors(entries: Iterable[str]) -> dict[str, str]:
    """Return the key by checksum for each of `entries` that is from `format_successor`."""
    parts = (entry.partition(_SUCCESSOR_SEPARATOR) for entry in entries)
    return {checksum: key for key, _, checksum in parts if checksum}
