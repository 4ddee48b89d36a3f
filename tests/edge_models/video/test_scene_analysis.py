"""Tracking, ranking and cropping people, through the preprocessor."""

import math

import numpy as np
import pytest

from dev_support.people import (
    PERSON_HEIGHT,
    RATE_HZ,
    WIDTH,
    SceneStream,
    compute_color_mask,
    compute_person_box,
    render_scene,
    render_scenes,
)
from edge_models.roi import Region
from edge_models.tracking.crop_window import PARTNER_DISTANCE, PARTNER_FRAME_COUNT, WINDOW_SCALES
from edge_models.tracking.schedule import STATIC_INTERVAL_S, TRACKING_INTERVAL_S, UNCERTAIN_INTERVAL_S
from edge_models.tracking.tracker import LOST_TIMEOUT_S, MAX_MISS_COUNT, MAX_OCCLUSION_S
from edge_models.tracking.zones import Zone, ZoneMap, parse_polygon
from edge_models.video.motion import FLOW_BIN_COUNT, estimate_clip_motion
from edge_models.video.scene_analysis import MAX_DETECTION_AGE_S

LEFT, RIGHT = (100, 160), (380, 160)
LEFT_HALF, RIGHT_HALF = parse_polygon([0, 0, 0.5, 1]), parse_polygon([0.5, 0, 1, 1])
# Upper bounds on the time until a new person has a track, and until the track of a vanished one is lost.
DETECTION_DELAY_S = TRACKING_INTERVAL_S + 2 / RATE_HZ
LOSS_DELAY_S = DETECTION_DELAY_S + MAX_MISS_COUNT * (UNCERTAIN_INTERVAL_S + 1 / RATE_HZ)


def list_track_ids(scene):
    return [person.track_id for person in scene.people]


def approximate_box(center):
    return pytest.approx(compute_person_box(*center), abs=0.02)


def compute_walker_center(time_s):
    return 60 + 70 * time_s, 160


def test_walker_keeps_the_track_id_and_is_followed_between_detections():
    stream = SceneStream()
    scenes = stream.analyze_frames(render_scenes(4, red=compute_walker_center, has_machine=True))
    for index, scene in enumerate(scenes):
        assert list_track_ids(scene) == [1]
        assert scene.people[0].box == approximate_box(compute_walker_center(index / RATE_HZ))
        assert compute_color_mask(scene.people[0].crop.pixels, "red").mean() > 0.2
    assert len(stream.detector.request_times_s) < len(scenes) / 2


def test_late_detections_are_carried_forward_to_the_current_frame():
    stream = SceneStream()
    frames = render_scenes(4, red=compute_walker_center)
    stream.process_frame(frames[0])
    stream.detector.latency_s = 0.9
    for index, scene in enumerate(stream.analyze_frames(frames[1:]), 1):
        assert list_track_ids(scene) == [1]
        assert scene.people[0].box == approximate_box(compute_walker_center(index / RATE_HZ))


def test_occluded_person_is_lost_and_returns_with_the_same_track_id():
    stream = SceneStream()
    stream.analyze_frames(render_scenes(0.4, red=LEFT))
    hidden_scenes = stream.analyze_frames(
        render_scenes(min(LOSS_DELAY_S, MAX_OCCLUSION_S - DETECTION_DELAY_S))
    )
    assert all(list_track_ids(scene) == [1] for scene in hidden_scenes)
    assert (hidden_scenes[-1].people[0].is_lost, hidden_scenes[-1].people[0].crop) == (True, None)
    (person,) = stream.analyze_frames(render_scenes(DETECTION_DELAY_S, red=LEFT))[-1].people
    assert (person.track_id, person.is_lost) == (1, False)
    assert person.box == approximate_box(LEFT)


def test_person_who_vanishes_mid_frame_is_listed_until_the_timeout():
    stream = SceneStream()
    stream.process_frame(render_scene(red=(240, 140)))
    scenes = stream.analyze_frames([render_scene()] * round((LOST_TIMEOUT_S + 1) * RATE_HZ))
    assert all(list_track_ids(scene) == [1] for scene in scenes[: round(LOST_TIMEOUT_S * RATE_HZ) - 1])
    assert scenes[-1] == ((), True)


def test_people_whose_paths_cross_keep_their_track_ids():
    frames = render_scenes(4, red=compute_walker_center, blue=lambda time_s: (380 - 70 * time_s, 190))
    first_scene, *_, last_scene = SceneStream().analyze_frames(frames)
    assert list_track_ids(first_scene) == list_track_ids(last_scene) == [1, 2]
    for first, last in zip(first_scene.people, last_scene.people, strict=True):
        assert (first.box.left < 0.5) == (last.box.left > 0.5)
        assert first.box.top == pytest.approx(last.box.top, abs=0.02)


def test_scene_is_not_known_while_the_detector_does_not_answer():
    stream = SceneStream()
    stream.process_frame(render_scene())
    stream.detector.latency_s = math.inf
    scenes = stream.analyze_frames([render_scene()] * round((MAX_DETECTION_AGE_S + 1) * RATE_HZ))
    assert (scenes[0].is_known, scenes[-1].is_known) == (True, False)
    stream.detector.latency_s = 0
    assert stream.analyze_frames([render_scene()] * round(STATIC_INTERVAL_S * RATE_HZ))[-1].is_known


def test_primary_person_is_the_one_who_has_been_present_longest():
    stream = SceneStream()
    stream.analyze_frames(render_scenes(1, blue=RIGHT))
    scenes = stream.analyze_frames(
        render_scenes(DETECTION_DELAY_S + 1, red=compute_walker_center, blue=RIGHT)
    )
    assert all(scene.people[0].box == approximate_box(RIGHT) for scene in scenes)
    assert list_track_ids(scenes[-1]) == [1, 2]


def test_zone_order_takes_precedence_over_time_present():
    stream = SceneStream(zone_map=ZoneMap((Zone("bench", RIGHT_HALF), Zone("aisle", LEFT_HALF))))
    assert stream.analyze_frames(render_scenes(1, red=LEFT))[-1].people[0].zone == "aisle"
    scene = stream.analyze_frames(render_scenes(DETECTION_DELAY_S, red=LEFT, blue=RIGHT))[-1]
    assert [(person.track_id, person.zone) for person in scene.people] == [(2, "bench"), (1, "aisle")]


def test_time_outside_the_zones_does_not_count():
    def compute_center(time_s):
        return 100 + 70 * max(time_s - DETECTION_DELAY_S, 0), 60

    stream = SceneStream(zone_map=ZoneMap((Zone("bench", RIGHT_HALF),)))
    frames = render_scenes(
        DETECTION_DELAY_S + 3, red=compute_center, blue=lambda time_s: (400, 200) if time_s else None
    )
    assert list_track_ids(stream.analyze_frames(frames)[-1]) == [2, 1]


@pytest.mark.parametrize("zone_map", [ZoneMap((Zone("bench", RIGHT_HALF),)), ZoneMap(masks=(LEFT_HALF,))])
def test_person_outside_the_zones_or_in_a_mask_does_not_count(zone_map):
    (person,) = SceneStream(zone_map=zone_map).process_frame(render_scene(red=LEFT, blue=RIGHT)).scene.people
    assert person.box == approximate_box(RIGHT)


def test_boxes_and_zones_are_fractions_of_the_whole_frame_with_a_region_of_interest():
    region = Region(0.5, 0.2, 1, 1)
    zones = (Zone("left", LEFT_HALF), Zone("corner", parse_polygon([0.75, 0.7, 0.85, 0.8])))
    frame = render_scene(red=LEFT, blue=RIGHT)
    (person,) = SceneStream(region, zone_map=ZoneMap(zones)).process_frame(frame).scene.people
    assert (person.zone, person.box, person.crop.box) == ("corner", approximate_box(RIGHT), person.box)
    window_pixels = person.crop.window.crop(frame)
    assert window_pixels.shape[:2] == pytest.approx([WINDOW_SCALES[1] * PERSON_HEIGHT] * 2, abs=4)
    np.testing.assert_allclose(person.crop.pixels.mean(axis=(0, 1)), window_pixels.mean(axis=(0, 1)), atol=1)


def test_masks_are_painted_in_a_whole_frame_and_the_detector_does_not_run():
    zone_map = ZoneMap(masks=(parse_polygon([0.7, 0, 1, 1]),))
    stream = SceneStream(Region(0.5, 0, 1, 1), framing="frame", zone_map=zone_map)
    frame = render_scene(red=(290, 160), blue=RIGHT)
    sample = stream.process_frame(frame)
    assert (sample.scene, stream.detector.request_times_s) == (None, [])
    assert compute_color_mask(sample.pixels, "red").any()
    assert not compute_color_mask(sample.pixels, "blue").any()
    assert compute_color_mask(frame, "blue").any()


def test_people_past_the_limit_are_listed_without_a_crop():
    frame = render_scene(red=LEFT, green=(240, 160), blue=RIGHT)
    people = SceneStream(max_people=2).process_frame(frame).scene.people
    assert [person.crop is not None for person in people] == [True, True, False]
    assert not any(person.is_lost for person in people)


def test_partner_widens_the_crop():
    partner_center = (200 + round(0.9 * PARTNER_DISTANCE * PERSON_HEIGHT), 160)
    frames = render_scenes((PARTNER_FRAME_COUNT + 2) / RATE_HZ, red=(200, 160), blue=partner_center)
    scenes = SceneStream().analyze_frames(frames)
    first_window, last_window = (scene.people[0].crop.window for scene in (scenes[0], scenes[-1]))
    assert last_window.right - last_window.left > 1.2 * (first_window.right - first_window.left)
    assert last_window.left < compute_person_box(200, 160).left
    assert last_window.right > compute_person_box(*partner_center).right


def test_passer_by_is_hidden_from_the_crop_and_does_not_widen_it():
    frames = render_scenes(2.4, blue=lambda time_s: (70 + 70 * time_s, 150), red=(240, 160))
    frames.insert(0, frames[0])
    scenes = SceneStream().analyze_frames(frames)
    worker_index = next(index for index, person in enumerate(scenes[0].people) if person.box.left > 0.4)
    crops = [scene.people[worker_index].crop for scene in scenes]
    assert (
        max(crop.window.right - crop.window.left for crop in crops) * WIDTH
        < 1.1 * WINDOW_SCALES[1] * PERSON_HEIGHT
    )
    assert compute_color_mask(crops[-3].window.crop(frames[-3]), "blue").mean() > 0.1
    assert max(compute_color_mask(crop.pixels, "blue").mean() for crop in crops) < 0.02


@pytest.mark.parametrize("direction", [1, -1])
def test_flow_of_a_followed_walker_is_not_cancelled(direction):
    frames = render_scenes(2, red=lambda time_s: (240 + direction * 70 * time_s, 160))
    crops = [scene.people[0].crop for scene in SceneStream().analyze_frames(frames)]
    pixels = np.stack([crop.pixels for crop in crops])
    motion = estimate_clip_motion(pixels, 2, [crop.window for crop in crops])
    mean_x, mean_y = motion[3:, FLOW_BIN_COUNT : FLOW_BIN_COUNT + 2].mean(axis=0)
    assert direction * mean_x > 0.5
    assert abs(mean_y) < 0.3 * abs(mean_x)
