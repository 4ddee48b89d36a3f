"""The demo's synthetic video."""

import re
from pathlib import Path

import numpy as np
import pytest

from cefhri.demo import workcell
from edge_models.inference.detector import PersonDetector
from edge_models.schema import IDLE, RuntimeConfig
from edge_models.tracking.boxes import get_image_size
from edge_models.tracking.detection import CONFIDENT_SCORE
from edge_models.tracking.framing import compute_framing_vote
from edge_models.tracking.options import DEFAULT_DETECTOR


def compute_change_mask(first_frame, second_frame):
    """Return which pixels differ by more than the sensor noise."""
    return np.abs(first_frame.astype(int) - second_frame).max(axis=2) > 20


@pytest.fixture(scope="module")
def detector():
    return PersonDetector(DEFAULT_DETECTOR, RuntimeConfig())


def test_frames_are_determined_by_the_seed():
    first, repeated, other = (workcell.render_frames(workcell.ACTIONS[0], 1, seed)[0] for seed in (0, 0, 3))
    assert (first.shape, first.dtype) == ((480, 640, 3), np.uint8)
    np.testing.assert_array_equal(first, repeated)
    assert compute_change_mask(first, other).any()


@pytest.mark.parametrize("action", workcell.MOVING_ACTIONS)
def test_robot_moves_independently_of_the_action(action):
    idle_frames = workcell.render_frames(IDLE, 3, seed=1)
    robot_mask = compute_change_mask(idle_frames[0], idle_frames[2])
    worker_mask = compute_change_mask(idle_frames[2], workcell.render_frames(action, 3, seed=1)[2])
    assert robot_mask.sum() > 500
    assert not (robot_mask & worker_mask).any()
    assert 0.3 < worker_mask.any(axis=1).mean() < 0.6


def test_index_of_a_dataset_clip_selects_the_room_in_its_name():
    for seed, (path, _) in enumerate(workcell.list_dataset_clips(Path("train"), Path("val"))):
        assert int(re.match(workcell.ROOM_PATTERN, path.name)[1]) == seed % workcell.ROOM_COUNT


def test_unknown_action_is_rejected():
    with pytest.raises(ValueError, match="'welding' has no animation"):
        workcell.render_frames("welding", 1, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(workcell.ROOM_COUNT))
def test_detector_finds_the_worker_in_a_wide_shot_and_never_the_robot(detector, seed):
    for action in workcell.ACTIONS:
        frame = workcell.render_frames(action, 3, seed)[1]
        detections = detector.detect_people(frame)
        confident_count = sum(detection.score > CONFIDENT_SCORE for detection in detections)
        vote = compute_framing_vote(detections, get_image_size(frame))
        assert confident_count == vote == int(action != IDLE), action
