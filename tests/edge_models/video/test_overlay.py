import numpy as np
import pytest

from edge_models.roi import FULL_FRAME, Region
from edge_models.tracking.zones import Zone, ZoneMap, parse_polygon
from edge_models.video import overlay
from edge_models.video.overlay import PersonAnnotation, draw_caption, draw_people, draw_zone_map

RIGHT_HALF = Region(0.5, 0, 1, 1)


@pytest.fixture
def image():
    return np.zeros((200, 200, 3), np.uint8)


def test_boxes_are_mapped_into_the_region_and_the_primary_person_is_marked(image):
    people = [
        PersonAnnotation(7, Region(0.55, 0.4, 0.65, 0.9), "red", 0.5),
        PersonAnnotation(8, Region(0.8, 0.4, 0.9, 0.9), "blue", 0.5),
    ]
    draw_people(image, people, RIGHT_HALF)
    assert tuple(image[150, 20]) == overlay.PRIMARY_PERSON_COLOR
    assert tuple(image[150, 120]) == overlay.OTHER_PERSON_COLOR
    assert not image[150, 25:55].any()


def test_zones_and_masks_are_outlined_only_where_they_are_visible(image):
    hidden_zone = Zone("left", parse_polygon([0, 0, 0.4, 1]))
    draw_zone_map(image, ZoneMap((hidden_zone,)), RIGHT_HALF)
    assert not image.any()
    zone_map = ZoneMap((Zone("bench", parse_polygon([0, 0, 0.7, 1])),), (parse_polygon([0.9, 0, 1, 1]),))
    draw_zone_map(image, zone_map, RIGHT_HALF)
    assert tuple(image[100, 80]) == overlay.ZONE_COLOR
    assert tuple(image[100, 160]) == overlay.MASK_OUTLINE_COLOR
    assert tuple(image[190, 1]) == overlay.ZONE_COLOR


@pytest.mark.parametrize("size", [1, 48])
@pytest.mark.parametrize("label", ["拿起零件 😀", "lösen\nЖд", "long " * 100], ids=["CJK", "mixed", "long"])
def test_any_label_can_be_drawn_on_a_small_image(size, label):
    annotated = draw_caption(np.zeros((size, size, 3), np.uint8), label)
    draw_people(annotated, [PersonAnnotation(1, FULL_FRAME, label, 1)], FULL_FRAME)
    assert annotated.any()


def test_accents_are_removed_for_an_ascii_font(image, monkeypatch):
    monkeypatch.setattr(overlay, "_HAS_UNICODE_FONT", False)
    assert np.array_equal(draw_caption(image, "lösen\n拿"), draw_caption(image, "losen ?"))
