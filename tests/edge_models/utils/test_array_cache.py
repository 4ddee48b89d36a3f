"""The on-disk array cache."""

import stat

import numpy as np
import pytest

from edge_models.utils.array_cache import ArrayCache

ARRAY = np.arange(6, dtype=np.float16).reshape(2, 3)


def test_array_is_stored_under_its_key_in_a_private_directory(tmp_path):
    directory = tmp_path / "parent" / "cache"
    ArrayCache(directory).save("clip-1.5", ARRAY)
    assert [path.name for path in directory.iterdir()] == ["clip-1.5.npy"]
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    np.testing.assert_array_equal(ArrayCache(directory).load("clip-1.5"), ARRAY, strict=True)


@pytest.mark.parametrize("truncated_length", [0, 20, -1])
def test_corrupted_file_is_a_miss_and_is_recomputed_once(tmp_path, truncated_length):
    cache = ArrayCache(tmp_path)
    assert cache.load("key") is None
    cache.save("key", ARRAY)
    path = tmp_path / "key.npy"
    path.write_bytes(path.read_bytes()[:truncated_length])
    assert cache.load("key") is None
    np.testing.assert_array_equal(cache.get_or_compute("key", lambda: ARRAY + 1), ARRAY + 1)
    np.testing.assert_array_equal(cache.get_or_compute("key", lambda: ARRAY + 2), ARRAY + 1)
