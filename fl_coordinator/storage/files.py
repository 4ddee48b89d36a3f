"""Atomic replacement of small files."""

import os
from pathlib import Path


def write_file_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace the file at `path`, so that it is never partly written, even after a power failure."""
    temporary_path = path.with_suffix(".new")
    temporary_path.touch(mode)
    # The umask may have cleared some bits of `mode`.
    temporary_path.chmod(mode)
    with temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file)
    temporary_path.replace(path)
    flush_directory(path.parent)


def flush_directory(directory: Path) -> None:
    """Call fsync on `directory`, so that a power failure cannot undo a rename or a link in it."""
    file_descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(file_descriptor)
    finally:
        os.close(file_descriptor)
