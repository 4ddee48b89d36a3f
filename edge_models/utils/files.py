"""Atomic, durable file writes, and file fingerprints."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from edge_models.schema import Array

TEMPORARY_PREFIX = ".writing-"
# No write that is still in progress is this old.
_ABANDONED_AGE_S = 3600


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` when the block ends without an exception.

    The caller creates a file, a symbolic link or a flat directory there. It is flushed to disk before the
    rename, so a power cut leaves either the old `target` or the complete new one.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=target.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, target.name)
        yield temporary_path
        if not temporary_path.is_symlink():
            for path in (*temporary_path.glob("*"), temporary_path):
                _flush_to_disk(path)
        temporary_path.replace(target)
        _flush_to_disk(target.parent)


def delete_abandoned_writes(directory: Path) -> None:
    """Delete the temporary files of `atomic_write` that killed processes left anywhere under `directory`."""
    for path in list(directory.rglob(f"{TEMPORARY_PREFIX}*")):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AGE_S:
                shutil.rmtree(path)


def get_file_fingerprint(path: Path) -> tuple[Path, int, int] | None:
    """Return the resolved path, size and modification time of a file, or None if `path` is not a file."""
    if not path.is_file():
        return None
    stat = path.stat()
    return path.resolve(), stat.st_size, stat.st_mtime_ns


def save_array(path: Path, array: Array) -> None:
    """Write `array` to `path` atomically, in NumPy's .npy format."""
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, array, allow_pickle=False)


def load_array(path: Path) -> Array | None:
    """Read a .npy file, or return None if it is missing or corrupted, which for a cache is only a miss."""
    try:
        array: Array = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError):
        return None
    return array


def _flush_to_disk(path: Path) -> None:
    """Call fsync on a file or a directory."""
    file_descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file_descriptor)
    finally:
        os.close(file_descriptor)
