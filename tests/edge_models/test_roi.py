"""The region of interest."""

import numpy as np
import pytest

from edge_models.roi import parse_region


@pytest.mark.parametrize("seed", range(10))
def test_region_is_the_same_part_at_any_resolution_and_never_empty(seed):
    rng = np.random.default_rng(seed)
    (left, right), (top, bottom) = np.sort(rng.random((2, 2)))
    region = parse_region(f"{left}, {top}, {right}, {bottom}")
    for height, width in ((1, 1), (3, 2), (480, 640), (1081, 1921)):
        coordinates = np.dstack(np.meshgrid(np.arange(width) / width, np.arange(height) / height))
        corners = region.crop(coordinates)[[0, -1], [0, -1]].ravel()
        np.testing.assert_allclose(corners, region, atol=1.5 / min(height, width))
