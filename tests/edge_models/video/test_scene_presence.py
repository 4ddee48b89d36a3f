"""When a scene may count as empty, and when it may not."""

import pytest

from dev_support.people import (
    PERSON_WIDTH,
    RATE_HZ,
    WIDTH,
    SceneStream,
    compute_person_box,
    render_scene,
    render_scenes,
)
from edge_models.tracking.detection import CONFIDENT_SCORE, PROBABLE_SCORE, Detection
from edge_models.tracking.schedule import STATIC_INTERVAL_S
from edge_models.tracking.tracker import MAX_WEAK_DURATION_S
from edge_models.tracking.zones import ZoneMap, parse_polygon

CENTER = (120, 140)
DOUBTFUL_SCORE = (PROBABLE_SCORE + CONFIDENT_SCORE) / 2
SETTLING_S = 2 * STATIC_INTERVAL_S


def set_detections(stream, *detections):
    stream.detector.detect_people = lambda rgb: list(detections)


def list_states(scene):
    return [(person.track_id, person.is_lost) for person in scene.people]


def create_stream_with_hidden_person():
    stream = SceneStream()
    stream.process_frame(render_scene(red=CENTER))
    assert list_states(stream.analyze_frames(render_scenes(SETTLING_S))[-1]) == [(1, True)]
    return stream


def test_doubtful_detection_is_neither_a_person_nor_an_empty_scene():
    stream = SceneStream()
    set_detections(stream, Detection(compute_person_box(*CENTER), DOUBTFUL_SCORE))
    assert set(stream.analyze_frames(render_scenes(1, red=CENTER))) == {((), False)}


def test_doubtful_detection_in_a_mask_leaves_the_scene_empty():
    stream = SceneStream(zone_map=ZoneMap(masks=(parse_polygon([0, 0, 0.5, 1]),)))
    set_detections(stream, Detection(compute_person_box(*CENTER), DOUBTFUL_SCORE))
    assert set(stream.analyze_frames(render_scenes(1, red=CENTER))) == {((), True)}


@pytest.mark.parametrize(("score", "is_lost"), [(DOUBTFUL_SCORE, False), (PROBABLE_SCORE / 2, True)])
def test_only_probable_detections_keep_a_track_without_limit(score, is_lost):
    stream = SceneStream()
    stream.process_frame(render_scene(red=CENTER))
    set_detections(stream, Detection(compute_person_box(*CENTER), score))
    scenes = stream.analyze_frames(render_scenes(MAX_WEAK_DURATION_S + SETTLING_S, red=CENTER))
    assert list_states(scenes[-1]) == [(1, is_lost)]


def test_person_who_stops_at_the_edge_stays_visible():
    def compute_center(time_s):
        return min(330 + 70 * time_s, WIDTH - PERSON_WIDTH / 2), 140

    scenes = SceneStream().analyze_frames(render_scenes(12, red=compute_center))
    assert all(scene.people for scene in scenes)
    assert all(list_states(scene) == [(1, False)] for scene in scenes[-5 * RATE_HZ :])


def test_person_who_walks_out_has_no_crop_once_outside():
    def compute_center(time_s):
        return 330 + 70 * time_s, 140

    scenes = SceneStream().analyze_frames(render_scenes(5, red=compute_center))
    outside_scenes = [
        scene
        for index, scene in enumerate(scenes)
        if compute_center(index / RATE_HZ)[0] > WIDTH + PERSON_WIDTH / 2
    ]
    assert not any(person.crop for scene in outside_scenes for person in scene.people)
    assert outside_scenes[-1] == ((), True)


def test_new_person_far_away_does_not_end_a_lost_track():
    scenes = create_stream_with_hidden_person().analyze_frames(render_scenes(2, blue=(400, 140)))
    assert list_states(scenes[-1]) == [(2, False), (1, True)]


def test_lost_track_survives_a_change_of_resolution():
    stream = create_stream_with_hidden_person()
    scenes = stream.analyze_frames([frame[:, : WIDTH // 2] for frame in render_scenes(1)])
    assert list_states(scenes[-1]) == [(1, True)]


def test_single_detection_that_overlaps_a_person_leaves_no_lost_track():
    stream = SceneStream()
    person = Detection(compute_person_box(*CENTER), 0.99)
    set_detections(stream, person, Detection(compute_person_box(CENTER[0], CENTER[1] - 35), 0.95))
    assert len(stream.process_frame(render_scene(red=CENTER)).scene.people) == 2
    set_detections(stream, person)
    assert len(stream.analyze_frames(render_scenes(SETTLING_S, red=CENTER))[-1].people) == 1
