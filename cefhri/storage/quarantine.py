"""Corrupted files, which a repair or a restore keeps for a time beside their replacements."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cefhri.storage import paths
from edge_models.utils.files import atomic_write

_TIMES_ADAPTER = TypeAdapter(dict[str, float])


def choose_quarantine_path(database_path: Path) -> Path | None:
    """Return the first unused name `<database_path>.damaged-N`, or None if there is no file to keep."""
    if not database_path.exists():
        return None
    candidates = (Path(f"{database_path}.damaged-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


@contextmanager
def replace_database(database_path: Path, quarantine_path: Path | None) -> Iterator[Path]:
    """Yield a path for the new database. On success it replaces the old one, which gets `quarantine_path`."""
    with atomic_write(database_path) as temporary_path:
        yield temporary_path
        # SQLite would roll the old file's journal back into the new one.
        journal_path = Path(f"{database_path}-journal")
        if quarantine_path:
            with suppress(FileNotFoundError):
                journal_path.rename(f"{quarantine_path}-journal")
            database_path.rename(quarantine_path)
        journal_path.unlink(missing_ok=True)


def delete_quarantined_files(cell_directory: Path) -> list[Path]:
    """Delete and return all of a cell's quarantined files."""
    quarantined_paths = _list_quarantined_files(cell_directory)
    for path in [*quarantined_paths, cell_directory / paths.QUARANTINE_TIMES_RECORD]:
        path.unlink(missing_ok=True)
    return quarantined_paths


def expire_quarantined_files(cell_directory: Path, now_s: float, period_s: float) -> list[Path]:
    """Delete and return the quarantined files that this function first saw over `period_s` ago.

    `now_s` is the retention time, because a file's own times would follow a jump of the system clock.
    """
    record_path = cell_directory / paths.QUARANTINE_TIMES_RECORD
    recorded_times_s: dict[str, float] = {}
    with suppress(FileNotFoundError, ValidationError):
        recorded_times_s = _TIMES_ADAPTER.validate_json(record_path.read_bytes())
    times_s = {}
    expired_paths = []
    for path in _list_quarantined_files(cell_directory):
        # A repair restarts the retention clock.
        first_seen_s = min(recorded_times_s.get(path.name, now_s), now_s)
        if now_s - first_seen_s > period_s:
            path.unlink(missing_ok=True)
            expired_paths.append(path)
        else:
            times_s[path.name] = first_seen_s
    if times_s != recorded_times_s:
        with atomic_write(record_path) as temporary_path:
            temporary_path.write_bytes(_TIMES_ADAPTER.dump_json(times_s))
    return expired_paths


def _list_quarantined_files(cell_directory: Path) -> list[Path]:
    """Return a cell's quarantined databases and videos."""
    patterns = (f"{paths.CLIP_DATABASE}.damaged-*", f"{paths.VIDEO_DIRECTORY}/*.mp4.damaged")
    return sorted(path for pattern in patterns for path in cell_directory.glob(pattern))
