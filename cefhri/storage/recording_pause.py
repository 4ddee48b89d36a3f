"""Persisting that a cell's recording is paused.

The state is the existence of an empty file, so it cannot be corrupted, and a full disk can usually store it.
"""

import os
from pathlib import Path

PAUSE_FILENAME = "recording-paused"


def is_recording_paused(cell_directory: Path) -> bool:
    """Return whether a pause is stored in `cell_directory`. If that cannot be determined, return True."""
    try:
        (cell_directory / PAUSE_FILENAME).lstat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def save_recording_pause(cell_directory: Path, is_paused: bool) -> None:
    """Store or delete the pause in `cell_directory`, and flush that to disk. Raise OSError on failure."""
    path = cell_directory / PAUSE_FILENAME
    if not is_paused:
        path.unlink(missing_ok=True)
    elif not os.path.lexists(path):
        path.touch()
    directory_descriptor = os.open(cell_directory, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
