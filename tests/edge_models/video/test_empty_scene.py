"""Detecting an empty or frozen scene."""

import copy

import cv2
import numpy as np
import pytest

from edge_models.video.empty_scene import RECENT_FRAME_COUNT, EmptySceneDetector, SceneState

SIZE = 112
# At this rate 60 s of learning are 48 frames. The belt and the fan repeat within one window of 16.
SAMPLE_RATE_HZ = 0.8
LEARNING_FRAME_COUNT = 48
BORDER_LEARNING_FRAME_COUNT = 240
SKIN_COLOR = (200, 150, 120)

RNG = np.random.default_rng(0)
BENCH = RNG.integers(70, 130, (14, 14, 3), np.uint8).repeat(8, axis=0).repeat(8, axis=1)
BELT_TEXTURE = cv2.resize(RNG.integers(40, 200, (5, 28), np.uint8), (SIZE, 20))[..., None]
NOISE = RNG.standard_normal((2 * SIZE, SIZE, 3), np.float32)


def add_noise(image, index, std=2):
    offset = index * 37 % SIZE
    return (image + std * NOISE[offset : offset + SIZE]).clip(0, 255).astype(np.uint8)


def classify_scene(detector, render_scene, frame_count):
    return [detector.classify_frame(add_noise(render_scene(index), index)) for index in range(frame_count)]


def draw_hand(image, x=56, y=60):
    image = cv2.line(image.copy(), (round(x), round(y)), (56, SIZE), SKIN_COLOR, 10)
    return cv2.circle(image, (round(x), round(y)), 9, SKIN_COLOR, -1)


def draw_finger(length):
    return cv2.line(draw_hand(BENCH), (56, 52), (56, 52 - length), SKIN_COLOR, 2)


def draw_lamp(index):
    return cv2.circle(BENCH.copy(), (20, 90), 3, (255, 40, 40) if index // 2 % 2 else (60, 20, 20), -1)


def draw_belt(index):
    image = BENCH.copy()
    image[10:30] = np.roll(BELT_TEXTURE, 7 * index, axis=1)
    return image


def draw_fan(index):
    image = cv2.circle(BENCH.copy(), (80, 60), 14, (160, 160, 160), -1)
    for blade_angle in (0, 120, 240):
        cv2.ellipse(image, (80, 60), (14, 14), 37.5 * index + blade_angle, 0, 60, (40, 40, 40), -1)
    return image


def compress_image(image):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 60])[1], cv2.IMREAD_COLOR)


EMPTY_SCENES = {
    "heavy_noise": lambda index: add_noise(BENCH, index + 1, std=10),
    "compression": lambda index: compress_image(add_noise(BENCH, index + 1)),
    "exposure": lambda index: BENCH * (1 + 0.3 * np.sin(2.1 * index)),
    "flicker_bands": lambda index: BENCH * (1 + 0.06 * np.sin(index + np.arange(SIZE) / 8))[:, None, None],
    "slow_lighting": lambda index: BENCH + index * np.linspace(0, 0.2, SIZE)[:, None],
    "lamp": draw_lamp,
    "belt": draw_belt,
    "fan": draw_fan,
}
HAND_SCENES = {
    "reciprocating": lambda index: draw_hand(BENCH, 56 + 20 * np.sin(index)),
    "circular": lambda index: draw_hand(BENCH, 56 + 3 * np.sin(index), 60 + 3 * np.cos(index)),
    "finger": lambda index: draw_finger(2 + 4 * (index % 2)),
    "beside_belt": lambda index: draw_hand(draw_belt(index), 56 + 10 * np.sin(index), 36),
    "resting_on_belt": lambda index: draw_hand(draw_belt(index), y=20),
}


@pytest.fixture
def detector():
    return EmptySceneDetector(SAMPLE_RATE_HZ)


@pytest.fixture(scope="module")
def trained_template():
    detector = EmptySceneDetector(SAMPLE_RATE_HZ)
    classify_scene(detector, lambda _: BENCH, LEARNING_FRAME_COUNT + RECENT_FRAME_COUNT)
    return detector


@pytest.fixture
def trained_detector(trained_template):
    return copy.deepcopy(trained_template)


@pytest.mark.parametrize(("sample_rate_hz", "size"), [(0.8, 224), (1.5, 32)])
def test_static_scene_is_frozen_for_60_s_and_then_empty(sample_rate_hz, size):
    detector = EmptySceneDetector(sample_rate_hz)
    frozen_count = round(60 * sample_rate_hz) + RECENT_FRAME_COUNT - 1
    frames = (cv2.resize(add_noise(BENCH, index), (size, size)) for index in range(frozen_count + 1))
    states = [detector.classify_frame(frame) for frame in frames]
    assert states == [SceneState.FROZEN] * frozen_count + [SceneState.EMPTY]


@pytest.mark.parametrize("name", EMPTY_SCENES)
def test_background_variation_is_learned(detector, name):
    states = classify_scene(detector, EMPTY_SCENES[name], LEARNING_FRAME_COUNT + 10)
    assert set(states[-3:]) == {SceneState.EMPTY}


@pytest.mark.parametrize("name", HAND_SCENES)
def test_hand_present_from_first_frame_stays_active(detector, name):
    states = classify_scene(detector, HAND_SCENES[name], LEARNING_FRAME_COUNT + 10)
    assert set(states[1:]) == {SceneState.ACTIVE}


def test_resting_arm_is_frozen_until_border_learning_ends(trained_detector):
    states = classify_scene(trained_detector, lambda _: draw_hand(BENCH), BORDER_LEARNING_FRAME_COUNT + 20)
    assert set(states[: RECENT_FRAME_COUNT - 1]) == {SceneState.ACTIVE}
    assert set(states[RECENT_FRAME_COUNT - 1 : BORDER_LEARNING_FRAME_COUNT]) == {SceneState.FROZEN}
    assert states[-1] is SceneState.EMPTY


def test_part_left_on_bench_becomes_background(trained_detector):
    image = cv2.rectangle(BENCH.copy(), (40, 40), (60, 50), (20, 20, 220), -1)
    states = classify_scene(trained_detector, lambda _: image, LEARNING_FRAME_COUNT + 20)
    assert states[LEARNING_FRAME_COUNT] is SceneState.FROZEN
    assert states[-1] is SceneState.EMPTY


def test_fingertip_ends_empty_for_the_recent_frames(trained_detector):
    image = cv2.rectangle(BENCH.copy(), (50, SIZE - 2), (52, SIZE), SKIN_COLOR, -1)
    states = classify_scene(trained_detector, lambda index: BENCH if index else image, RECENT_FRAME_COUNT + 1)
    assert states == [SceneState.ACTIVE] * RECENT_FRAME_COUNT + [SceneState.EMPTY]


def test_hand_over_learned_belt_is_not_empty(detector):
    assert classify_scene(detector, draw_belt, LEARNING_FRAME_COUNT + 8)[-1] is SceneState.EMPTY
    states = classify_scene(
        detector, lambda index: cv2.circle(draw_belt(index), (9, 20), 7, SKIN_COLOR, -1), 9
    )
    assert SceneState.EMPTY not in states


@pytest.mark.parametrize("image", [BENCH, draw_hand(BENCH)], ids=["bench", "hand"])
def test_stalled_camera_is_frozen(trained_detector, image):
    states = [trained_detector.classify_frame(image) for _ in range(2 * BORDER_LEARNING_FRAME_COUNT)]
    assert set(states[RECENT_FRAME_COUNT:]) == {SceneState.FROZEN}


@pytest.mark.parametrize("level", [0, 120], ids=["black", "covered"])
def test_featureless_image_is_frozen(detector, trained_detector, level):
    image = np.ones_like(BENCH) * np.linspace(level / 2, level, SIZE)[:, None]
    assert set(classify_scene(detector, lambda _: image, LEARNING_FRAME_COUNT + 12)) == {SceneState.FROZEN}
    assert SceneState.EMPTY not in classify_scene(trained_detector, lambda _: image, 12)


def test_restart_keeps_background_and_discards_recent_frames(trained_detector):
    trained_detector.classify_frame(draw_hand(BENCH))
    trained_detector.restart()
    states = classify_scene(trained_detector, lambda _: BENCH, RECENT_FRAME_COUNT)
    assert states == [SceneState.FROZEN] * (RECENT_FRAME_COUNT - 1) + [SceneState.EMPTY]
