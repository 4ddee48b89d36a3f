"""Seeded property tests of boxes, polygons and the mapping between regions."""

import cv2
import numpy as np
import pytest

from edge_models.roi import FULL_FRAME, Region
from edge_models.tracking import boxes
from edge_models.tracking.zones import ZoneMap, parse_polygon

CASE_COUNT = 200


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generate_box(rng, size=1.0):
    """Return a random box inside a square of `size`."""
    return np.sort(rng.uniform(0, size, (2, 2)), axis=0).ravel()


def rasterize_box(box):
    mask = np.zeros((20, 20), bool)
    left, top, right, bottom = box.astype(int)
    mask[top:bottom, left:right] = True
    return mask


def test_overlap_measures_equal_pixel_counts(rng):
    for _ in range(CASE_COUNT):
        first, second = (np.floor(generate_box(rng, 19)) + [0, 0, 1, 1] for _ in range(2))
        first_mask, second_mask = rasterize_box(first), rasterize_box(second)
        shared_count = (first_mask & second_mask).sum()
        assert boxes.compute_iou(first, second) == pytest.approx(
            shared_count / (first_mask | second_mask).sum()
        )
        assert boxes.compute_containment(first, second) == pytest.approx(shared_count / first_mask.sum())
        rows, columns = np.nonzero(first_mask | second_mask)
        expected_union = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert boxes.unite_boxes([first, second]).tolist() == expected_union


def test_fitted_box_is_inside_the_image_and_moves_only_if_it_must(rng):
    for _ in range(CASE_COUNT):
        image_size, size, center = rng.uniform(50, 200, 2), rng.uniform(1, 100, 2), rng.uniform(-20, 200, 2)
        box = boxes.fit_box_inside(center, size, image_size)
        image_box = np.array([0, 0, *image_size])
        assert boxes.compute_containment(box, image_box) == pytest.approx(1)
        np.testing.assert_allclose(boxes.get_box_size(box), np.minimum(size, image_size))
        if boxes.compute_containment(boxes.create_box(center, size), image_box) > 1 - 1e-6:
            np.testing.assert_allclose(boxes.get_box_center(box), center)


def test_region_mappings_are_inverse_and_associative(rng):
    for _ in range(CASE_COUNT):
        outer, middle, inner = (Region(*generate_box(rng)) for _ in range(3))
        assert outer.map_to_inside(outer.map_from_inside(inner)) == pytest.approx(inner)
        assert outer.map_from_inside(FULL_FRAME) == pytest.approx(outer)
        nested = outer.map_from_inside(middle.map_from_inside(inner))
        assert outer.map_from_inside(middle).map_from_inside(inner) == pytest.approx(nested)


def test_snapped_region_selects_the_same_pixels(rng):
    for _ in range(CASE_COUNT):
        height, width = rng.integers(1, 40, 2)
        image = np.arange(height * width).reshape(height, width)
        region = Region(*generate_box(rng))
        snapped = region.snap_to_pixels(image)
        np.testing.assert_array_equal(snapped.crop(image), region.crop(image))
        assert boxes.get_box_area(np.array(snapped)) * image.size == pytest.approx(region.crop(image).size)


def test_mask_membership_agrees_with_opencv(rng):
    for _ in range(CASE_COUNT):
        corners = rng.uniform(0, 1, (rng.integers(3, 9), 2)).astype(np.float32)
        x, y = rng.uniform(0, 1, 2)
        zone_index = ZoneMap(masks=(parse_polygon(corners.tolist()),)).find_zone_index(Region(x, y, x, y))
        assert (zone_index is None) == (cv2.pointPolygonTest(corners, (x, y), measureDist=False) > 0)


def test_position_of_a_person_is_at_the_feet():
    zone_map = ZoneMap(masks=(parse_polygon([0, 0.8, 1, 1]),))
    assert zone_map.find_zone_index(Region(0.4, 0.3, 0.5, 1)) is None
    assert zone_map.find_zone_index(Region(0.4, 0.3, 0.5, 0.79)) == 0
