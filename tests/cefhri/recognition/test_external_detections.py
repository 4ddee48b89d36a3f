"""`ExternalDetectionSource`, without ROS, on a simulated clock."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from cefhri.recognition.external_detections import ExternalDetection, ExternalDetectionSource
from edge_models.roi import FULL_FRAME, Region
from edge_models.tracking.detection import CONFIDENT_SCORE, DetectionRequest
from edge_models.tracking.framing import FramingClassifier
from edge_models.tracking.options import TrackingOptions
from edge_models.video.scene_analysis import SceneAnalyzer

FRAME = np.zeros((200, 400, 3), np.uint8)
START_S = 1000


@pytest.fixture
def clock():
    return SimpleNamespace(time_s=0.0)


@pytest.fixture
def source(clock):
    return ExternalDetectionSource(FULL_FRAME, lambda: clock.time_s)


def make_person(center_x=100, class_id="person"):
    return ExternalDetection(class_id, center_x, 100, 40, 100)


def get_boxes(detections, region=FULL_FRAME):
    source = ExternalDetectionSource(region)
    future = source.submit_request(DetectionRequest(START_S, region.crop(FRAME)))
    source.add_message(START_S, detections)
    assert all(detection.score >= CONFIDENT_SCORE for detection in future.result(0))
    return [pytest.approx(tuple(detection.box)) for detection in future.result(0)]


def get_center_pixels(future):
    return sorted(round((box.left + box.right) / 2 * FRAME.shape[1]) for box, _ in future.result(0))


def test_pixels_become_fractions_of_the_region_and_boxes_outside_it_are_dropped():
    boxes = get_boxes([make_person(center_x) for center_x in (300, 200, 180, 900)], Region(0.5, 0.25, 1, 1))
    assert boxes == [(0.4, 0, 0.6, 2 / 3), (0, 0, 0.1, 2 / 3)]


def test_a_rotated_box_becomes_its_enclosing_box():
    assert get_boxes([make_person()._replace(angle_rad=math.pi / 2)]) == [(0.125, 0.4, 0.375, 0.6)]


@pytest.mark.parametrize(
    "fields",
    [{"center_x": math.nan}, {"angle_rad": math.inf}, {"height": 1e308}, {"width": 0}, {"height": -5}],
    ids=str,
)
def test_an_invalid_box_is_dropped(fields):
    assert get_boxes([make_person()._replace(**fields)]) == []


@pytest.mark.parametrize(
    ("class_id", "expected_count"),
    [("person", 1), ("Person", 1), ("0", 1), ("1", 0), ("forklift", 0), ("", 0)],
)
def test_only_people_are_kept(class_id, expected_count):
    assert len(get_boxes([make_person(class_id=class_id)])) == expected_count


def test_a_buffered_message_completes_the_request_for_its_frame(source):
    for index in range(20):
        source.add_message(START_S + index / 30, [make_person(100 + index)])
    assert get_center_pixels(source.submit_request(DetectionRequest(START_S + 0.4, FRAME))) == [112]


def test_a_request_waits_for_the_message_of_a_late_detector(source):
    future = source.submit_request(DetectionRequest(START_S + 1, FRAME))
    for index in range(6):
        assert not future.done()
        source.add_message(START_S + index / 5, [make_person(100 + index)])
    assert get_center_pixels(future) == [105]


def test_the_boxes_of_a_slow_detector_are_interpolated_to_the_frame(source, clock):
    source.add_message(START_S, [make_person(40), make_person(200)])
    future = source.submit_request(DetectionRequest(START_S + 0.5, FRAME))
    clock.time_s += 0.5
    source.add_message(START_S + 1, [make_person(370), make_person(180), make_person(80)])
    assert get_center_pixels(future) == [60, 190, 370]


@pytest.mark.parametrize("stamp_s", [0, 1.8e9], ids=["zero", "another clock"])
def test_a_message_without_a_usable_stamp_is_matched_by_arrival(source, clock, stamp_s):
    source.add_message(stamp_s, [make_person(50)])
    clock.time_s += 10
    future = source.submit_request(DetectionRequest(START_S, FRAME))
    assert not future.done()
    clock.time_s += 0.1
    source.add_message(stamp_s, [make_person(300)])
    assert get_center_pixels(future) == [300]


def test_messages_from_before_a_backward_jump_are_not_used(source, clock):
    source.add_message(START_S + 60, [make_person()])
    clock.time_s += 0.5
    assert not source.submit_request(DetectionRequest(START_S, FRAME)).done()


def analyze_stream(source, clock, duration_s, message_times_s, latency_s=0.0):
    """Return the scenes at 5 Hz, for a standing person who is detected in the frames at `message_times_s`."""
    analyzer = SceneAnalyzer(lambda: source, FramingClassifier("people"), TrackingOptions(), 32, is_live=True)
    source.add_message(START_S, [make_person()])
    remaining_times_s = list(message_times_s)
    scenes = []
    for index in range(5 * duration_s):
        clock.time_s = index / 5
        while remaining_times_s and remaining_times_s[0] + latency_s <= clock.time_s:
            source.add_message(START_S + remaining_times_s.pop(0), [make_person()])
        scenes.append(analyzer.analyze_frame(FRAME, START_S + clock.time_s, FULL_FRAME, is_restart=not index))
    return scenes


@pytest.mark.parametrize(("period_s", "latency_s"), [(0.033, 0), (0.2, 2), (1, 1), (2, 0.1)])
def test_a_track_persists_with_a_slow_or_late_detector(source, clock, period_s, latency_s):
    scenes = analyze_stream(source, clock, 10, np.arange(period_s, 10, period_s), latency_s)
    assert all([person.track_id for person in scene.people] == [1] for scene in scenes)


def test_the_scene_is_unknown_during_an_outage_and_recovers_after_it(source, clock):
    scenes = analyze_stream(source, clock, 9, np.arange(8, 9, 0.2))
    assert not any(scene.is_known for scene in scenes[26:40])
    assert all(scene.people for scene in scenes if scene.is_known)
    assert [person.is_lost for person in scenes[-1].people] == [False]


def test_copies_of_unusable_camera_timestamps_are_matched_by_arrival(source):
    future = source.submit_request(DetectionRequest(START_S, FRAME))
    source.add_message(1.6, [make_person()])
    assert not future.done()
    source.uses_timestamps = False
    source.add_message(1.6, [make_person()])
    assert get_center_pixels(future) == [100]
