"""An on-disk cache of NumPy arrays."""

from collections.abc import Callable
from pathlib import Path

from edge_models.schema import Array
from edge_models.utils.files import load_array, save_array


class ArrayCache:
    """Stores each array as `<directory>/<key>.npy`.

    Writes are atomic, so threads and processes may share a directory. Nothing is ever evicted.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Cached frames and features may show workers, so only the owner may read them.
        directory.mkdir(0o700, parents=True, exist_ok=True)

    def load(self, key: str) -> Array | None:
        """Return the array stored under `key`, or None if its file is missing or corrupted."""
        return load_array(self._get_path(key))

    def save(self, key: str, array: Array) -> None:
        """Store `array` under `key`, replacing any earlier one."""
        save_array(self._get_path(key), array)

    def get_or_compute(self, key: str, compute: Callable[[], Array]) -> Array:
        """Return the array stored under `key`. On a miss, call `compute` and store its result."""
        array = self.load(key)
        if array is None:
            array = compute()
            self.save(key, array)
        return array

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.npy"
