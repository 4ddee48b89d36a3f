"""Fixtures for dataset layouts. The videos are empty files, since loading a dataset opens none."""

import pytest


@pytest.fixture
def create_files():
    """Return a function that creates empty files, with their directories, under a root."""

    def create(root, *relative_paths):
        for relative_path in relative_paths:
            path = root / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    return create
