"""File locks that allow only one process in each role, such as one trainer for each cell."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from edge_models.errors import StorageError

# `is_process_lock_held` takes the lock for an instant, which must not make an acquisition fail.
ACQUIRE_TIMEOUT_S = 1


@contextmanager
def acquire_process_lock(path: Path, owner_description: str) -> Iterator[None]:
    """Hold the exclusive lock `<path>.lock` for the duration of the context.

    Args:
        path: Identifies the role or resource. It need not exist.
        owner_description: The subject of the error message, such as "A trainer for cell1".

    Raises:
        StorageError: Another process holds the lock.
    """
    try:
        lock = FileLock(f"{path}.lock").acquire(timeout=ACQUIRE_TIMEOUT_S)
    except Timeout as error:
        raise StorageError(
            f"{owner_description} is already running on this machine.", hint="Stop it, or use another name."
        ) from error
    with lock:
        yield


def is_process_lock_held(path: Path) -> bool:
    """Return whether a process holds the lock that `acquire_process_lock` takes for `path`."""
    try:
        with FileLock(f"{path}.lock").acquire(blocking=False):
            return False
    except Timeout:
        return True
