"""Damaging a plant's files as a failing disk or a careless command would."""

import random
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cefhri.storage import paths

# What a cell or a coordinator must be able to lose without a backup, relative to its directory.
_WORKING_FILE_PATTERNS = (
    f"{paths.FEATURE_CACHE_DIRECTORY}/*",
    f"{paths.DOWNLOAD_DIRECTORY}/*",
    paths.OUTBOX_FILE,
    paths.RESIDUAL_FILE,
    paths.DISCLOSED_CLIPS_RECORD,
    "updates/*",
)


def damage_files(file_paths: Iterable[Path], rng: random.Random) -> int:
    """Delete, empty, truncate or overwrite each of `file_paths` that exists, and return their number."""
    damaged_count = 0
    for path in file_paths:
        # A running process may have deleted the file.
        with suppress(FileNotFoundError, IsADirectoryError):
            data = path.read_bytes()
            damaged_data = rng.choice([None, b"", data[: len(data) // 2], rng.randbytes(len(data))])
            if damaged_data is None:
                path.unlink()
            else:
                path.write_bytes(damaged_data)
            damaged_count += 1
    return damaged_count


def damage_working_files(directory: Path, rng: random.Random) -> int:
    """Damage the caches, transfers and records in a cell's or coordinator's `directory`. Return how many."""
    return damage_files([path for pattern in _WORKING_FILE_PATTERNS for path in directory.glob(pattern)], rng)


def damage_served_model(cell_directory: Path, rng: random.Random) -> None:
    """Delete all model versions of a cell, or damage the files of the one that it serves."""
    model_directory = cell_directory / paths.MODEL_DIRECTORY
    if rng.random() < 0.5:
        shutil.rmtree(model_directory, ignore_errors=True)
    else:
        damage_files(list(model_directory.glob("current/*")), rng)
