"""Atomic writes."""

import os

import pytest

from edge_models.utils.files import TEMPORARY_PREFIX, atomic_write, delete_abandoned_writes


def test_abandoned_writes_are_deleted_but_an_active_write_is_not(tmp_path):
    abandoned_directory = tmp_path / "clips" / f"{TEMPORARY_PREFIX}old"
    abandoned_directory.mkdir(parents=True)
    os.utime(abandoned_directory, (0, 0))
    with atomic_write(tmp_path / "clips" / "new") as temporary_path:
        temporary_path.write_text("complete")
        delete_abandoned_writes(tmp_path)
    assert [path.name for path in (tmp_path / "clips").iterdir()] == ["new"]


def test_failed_write_leaves_the_old_file(tmp_path):
    target = tmp_path / "file"
    target.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(target) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
