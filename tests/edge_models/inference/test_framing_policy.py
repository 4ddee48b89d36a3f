"""The choice between crops of people and whole frames."""

import numpy as np
import pytest

from dev_support.models import make_base_model, make_solved_model
from dev_support.people import SceneStream, render_scene, render_scenes
from dev_support.synthetic import make_frames, write_video
from edge_models.inference.framing_policy import create_framing_classifier, survey_framing
from edge_models.roi import Region
from edge_models.schema import RuntimeConfig
from edge_models.tracking import framing
from edge_models.tracking.detection import PROBABLE_SCORE, Detection
from edge_models.tracking.options import TrackingOptions
from edge_models.tracking.schedule import CLOSE_UP_INTERVAL_S
from edge_models.tracking.zones import Zone, ZoneMap, parse_polygon
from edge_models.video.source import ReadOptions, VideoSource

IMAGE_SIZE = np.array([640, 360])
DISTANT = Detection(Region(0.4, 0.3, 0.5, 0.8), 0.99)
CLOSE_UP = Detection(Region(0.1, 0.4, 0.9, 1), 0.99)


@pytest.mark.parametrize(
    ("detections", "expected_vote"),
    [
        ([], 0),
        ([DISTANT], 1),
        ([CLOSE_UP], -1),
        ([DISTANT, CLOSE_UP], -1),
        ([DISTANT, CLOSE_UP._replace(score=PROBABLE_SCORE - 0.01)], 1),
        ([Detection(Region(0.3, 0.05, 0.6, 1), 0.99)], framing.UPRIGHT_VOTE),
        ([Detection(Region(0.3, 0.7, 0.6, 1), 0.99)], framing.CUT_OFF_VOTE),
    ],
)
def test_largest_confident_detection_votes(detections, expected_vote):
    assert framing.compute_framing_vote(detections, IMAGE_SIZE) == expected_vote


@pytest.mark.parametrize(("setting", "expected_framing"), [("auto", "frame"), ("people", "people")])
def test_votes_change_the_framing_with_bounded_hysteresis(setting, expected_framing):
    classifier = framing.FramingClassifier(setting)
    for detection in [DISTANT] * 5 * framing.MAX_VOTE_SUM + [CLOSE_UP] * framing.MAX_VOTE_SUM:
        classifier.add_detections([detection], IMAGE_SIZE)
        assert classifier.framing == "people"
    classifier.add_detections([CLOSE_UP], IMAGE_SIZE)
    assert classifier.framing == expected_framing


def test_stream_changes_from_a_close_up_to_a_wide_shot():
    stream = SceneStream()
    close_up = render_scene()
    close_up[100:, 50:400] = (220, 30, 30)
    assert stream.process_frame(close_up).scene is None
    assert (
        stream.analyze_frames(render_scenes(2 * CLOSE_UP_INTERVAL_S + 1, red=(240, 160)))[-1].people[0].crop
    )


@pytest.mark.parametrize(
    ("crop_fraction", "setting", "expected_framing", "needs_detections", "framing_after_close_up"),
    [
        (None, "auto", "people", True, "frame"),
        (0, "auto", "frame", False, "frame"),
        (0.5, "auto", "people", True, "frame"),
        (1, "auto", "people", True, "people"),
        (0, "people", "people", True, "people"),
        (1, "frame", "frame", False, "frame"),
    ],
)
def test_model_gets_the_framing_of_its_training_clips_unless_the_setting_is_explicit(
    base_model, engine, crop_fraction, setting, expected_framing, needs_detections, framing_after_close_up
):
    model = (
        base_model
        if crop_fraction is None
        else make_solved_model(base_model, 1, crop_fraction, engine.group_dims)
    )
    classifier = create_framing_classifier(model, TrackingOptions(setting))
    assert (classifier.framing, classifier.needs_detections) == (expected_framing, needs_detections)
    classifier.add_detections([CLOSE_UP], IMAGE_SIZE)
    assert classifier.framing == framing_after_close_up


def test_zones_imply_people_and_stored_close_ups_start_with_whole_frames(base_model):
    zone_map = ZoneMap((Zone("bench", parse_polygon("whole")),))
    zoned = create_framing_classifier(base_model, TrackingOptions(zone_map=zone_map), expects_close_up=True)
    zoned.add_detections([CLOSE_UP], IMAGE_SIZE)
    assert zoned.framing == "people"
    bench = create_framing_classifier(base_model, TrackingOptions(), expects_close_up=True)
    assert (bench.framing, bench.needs_detections) == ("frame", True)


def test_windowed_model_always_gets_whole_frames(videomae):
    assert not create_framing_classifier(
        make_base_model(videomae), TrackingOptions("people")
    ).needs_detections


@pytest.mark.usefixtures("rectangle_detector")
def test_survey_follows_the_majority_and_ignores_an_unreadable_video(base_model, tmp_path):
    wide_shot = VideoSource(write_video(tmp_path / "wide.mp4", render_scenes(0.4, red=(240, 160))))
    close_up = VideoSource(write_video(tmp_path / "close.mp4", make_frames("red")))
    missing = VideoSource(tmp_path / "missing.mp4")
    for sources, expected_framing in [
        ([wide_shot, missing, close_up, wide_shot, wide_shot], "people"),
        ([wide_shot, close_up, close_up], "frame"),
        ([missing], "frame"),
    ]:
        assert survey_framing(sources, base_model.manifest, RuntimeConfig()) == expected_framing


def test_survey_without_a_detector_warns_and_keeps_whole_frames(base_model, tmp_path, caplog):
    read_options = ReadOptions(tracking=TrackingOptions(detector=str(tmp_path)))
    sources = [VideoSource(tmp_path / "clip.mp4", read_options=read_options)]
    assert survey_framing(sources, base_model.manifest, RuntimeConfig()) == "frame"
    assert "there is no person detector" in caplog.text
