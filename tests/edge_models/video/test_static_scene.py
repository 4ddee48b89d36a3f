"""Detecting a static scene."""

import numpy as np
import pytest

from cefhri.demo import workcell
from edge_models.video.resizing import resize_frame
from edge_models.video.static_scene import StaticSceneDetector


def convert_to_model_input(image):
    return resize_frame(image.clip(0, 255).astype(np.uint8), 224)


@pytest.fixture
def scene():
    return workcell.render_frames("idle", 1, seed=0)[0].astype(float)


def test_sensor_noise_is_not_movement(scene):
    detector = StaticSceneDetector()
    rng = np.random.default_rng(0)
    frames = (convert_to_model_input(scene + rng.normal(0, 4, scene.shape)) for _ in range(20))
    assert [detector.count_static_frames(frame) for frame in frames] == list(range(1, 21))


@pytest.mark.parametrize("brightness", [1, 0.06], ids=["lit", "dark"])
@pytest.mark.parametrize("seed", range(10))
def test_fingertip_anywhere_is_movement(scene, brightness, seed):
    detector = StaticSceneDetector()
    detector.count_static_frames(convert_to_model_input(scene * brightness))
    top, left = np.random.default_rng(seed).integers(0, (468, 628))
    scene[top : top + 12, left : left + 12] -= 50
    assert detector.count_static_frames(convert_to_model_input(scene * brightness)) == 1


def test_slow_drift_accumulates_to_movement(scene):
    detector = StaticSceneDetector()
    frames = (convert_to_model_input(scene + step / 2) for step in range(60))
    assert max(detector.count_static_frames(frame) for frame in frames) < 16
