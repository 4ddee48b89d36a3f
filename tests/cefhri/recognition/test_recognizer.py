import itertools
import re
from dataclasses import asdict, replace

import cv2
import numpy as np
import pytest

from cefhri import (
    ConfigError,
    DeviceError,
    InvalidArgumentError,
    ModelError,
    Recognizer,
    VideoError,
    load_config,
)
from cefhri.recognition.recognizer import CameraInput
from dev_support.cli import invoke_cli_json
from dev_support.models import make_base_model, randomize_model
from dev_support.synthetic import make_frames, write_config, write_video
from dev_support.video_files import make_raw_image_fields, write_bag, write_timestamped_video
from edge_models.inference.scene_recognizer import SceneInput
from edge_models.roi import Region
from edge_models.video.reader import read_frames
from edge_models.video.source import VideoSource

FRAME = make_frames("red")[0]

# With the default settings, it classifies the synthetic videos as close-ups.
pytestmark = pytest.mark.usefixtures("rectangle_detector")


@pytest.fixture(scope="module")
def model(base_model):
    return randomize_model(base_model, 1)


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("recognizer") / "model"
    model.save(directory)
    return directory


@pytest.fixture
def recognizer(model_directory):
    return Recognizer.from_pretrained(model_directory)


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    frames = [*make_frames("red", 30, size=64), *make_frames("blue", 30, size=64)]
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4", frames, 15)


def predict_frames(recognizer, frames, start_s=0.0, rate_hz=5):
    return [recognizer.predict_frame(rgb, start_s + index / rate_hz) for index, rgb in enumerate(frames)]


def predict_decoded_frames(recognizer, path):
    return [recognizer.predict_frame(frame.read(), frame.time_s) for frame in read_frames(VideoSource(path))]


def index_by_time(predictions):
    """Return the last prediction at each time, since a slow video has several for one frame."""
    return {prediction.time_s: prediction for prediction in predictions}


def get_scores(predictions):
    return [prediction.scores for prediction in predictions]


def format_as_records(predictions):
    """Convert `predictions` to the JSON lines of `cefhri recognize`."""
    return [
        {
            "time_s": round(prediction.time_s, 3),
            "label": prediction.label,
            "score": prediction.score,
            "scores": prediction.scores,
            "people": [asdict(person) | {"box": list(person.box)} for person in prediction.people],
        }
        for prediction in predictions
    ]


def test_predict_video_equals_the_command(recognizer, model_directory, video_path):
    predictions = recognizer.predict_video(str(video_path))
    assert format_as_records(predictions) == invoke_cli_json(
        "recognize", video_path, "--model", model_directory
    )
    assert [prediction.model_version for prediction in predictions] == [1] * 20
    assert list(predictions[0].scores) == recognizer.labels == ["red", "green", "blue", "idle"]


def test_from_labels_equals_the_command(config_path, video_path):
    recognizer = Recognizer.from_labels(["red", "blue", "Red"], str(config_path))
    records = invoke_cli_json("recognize", video_path, "--labels", "red,blue", "--config", config_path)
    assert recognizer.labels == ["red", "blue"]
    assert format_as_records(recognizer.predict_video(video_path)) == records
    assert Recognizer.from_labels(config=config_path).labels == ["red", "green", "blue", "idle"]


def test_predict_video_reads_bags_and_frame_directories(recognizer, tmp_path):
    frames = make_frames("green", 6)
    images = [
        (1 + index / 5, 1 + index / 5, make_raw_image_fields(rgb, "rgb8")) for index, rgb in enumerate(frames)
    ]
    bag_path = write_bag(tmp_path / "bag", {"/left": images[:1], "/right": images})
    (tmp_path / "frames").mkdir()
    for index, rgb in enumerate(frames):
        cv2.imwrite(str(tmp_path / "frames" / f"{index}.png"), rgb[..., ::-1])
    expected = get_scores(predict_frames(recognizer, frames))
    assert get_scores(recognizer.predict_video(bag_path, topic="/right")) == expected
    assert get_scores(recognizer.predict_video(tmp_path / "frames", frame_rate=5)) == expected


@pytest.mark.parametrize("seed", range(12))
def test_predict_frame_equals_predict_video_at_any_rate_and_size(model_directory, config, tmp_path, seed):
    recognizer = Recognizer.from_pretrained(model_directory, config)
    rng = np.random.default_rng(seed)
    rate_hz = [1, 2, 3, 5, 7.5, 12, 25, 30][seed % 8]
    height, width = 2 * rng.integers(8, 100, 2)
    frames = [cv2.resize(rgb, (int(width), int(height))) for rgb in make_frames("red", 40, seed)]
    intervals_s = rng.uniform(0.9, 1.1, len(frames)) / rate_hz
    if seed % 2:
        intervals_s[rng.integers(5, 35)] = 3
    video_path = write_timestamped_video(tmp_path / "clip.mkv", frames, np.cumsum(intervals_s), bf="0")

    expected = index_by_time(recognizer.predict_video(video_path))
    assert len(expected) > 5
    assert index_by_time(predict_decoded_frames(recognizer, video_path)) == expected


@pytest.mark.slow
def test_predict_frame_equals_predict_video_for_a_windowed_model(videomae, tmp_path):
    base_model = make_base_model(videomae)
    recognizer = Recognizer(randomize_model(base_model, 1))
    video_path = write_video(tmp_path / "clip.mp4", make_frames("red", 8), rate_hz=4)
    expected = index_by_time(recognizer.predict_video(video_path))
    assert index_by_time(predict_decoded_frames(recognizer, video_path)) == expected


def test_video_calls_and_the_live_stream_are_independent(recognizer, video_path):
    frames = make_frames("green", 20)
    expected_video = recognizer.predict_video(video_path)
    expected_live = predict_frames(recognizer, frames)
    recognizer.reset()
    first_iterator = recognizer.iter_video(video_path)
    second_iterator = recognizer.iter_video(video_path)
    for index, rgb in enumerate(frames):
        assert next(first_iterator) == expected_video[index]
        assert recognizer.predict_frame(rgb, index / 5) == expected_live[index]
        assert next(second_iterator) == expected_video[index]


def test_iter_video_is_lazy(model_directory, config, video_path, monkeypatch):
    recognizer = Recognizer.from_pretrained(model_directory, config)
    steps = []
    run_step = recognizer.engine.runner.step
    monkeypatch.setattr(recognizer.engine.runner, "step", lambda *args: steps.append(args) or run_step(*args))
    assert len(list(itertools.islice(recognizer.iter_video(video_path), 3))) == len(steps) == 3


def test_a_frame_that_is_not_sampled_returns_the_latest_prediction(recognizer):
    predictions = predict_frames(recognizer, make_frames("red", 7), start_s=10, rate_hz=15)
    assert [prediction.time_s for prediction in predictions] == pytest.approx([10] * 3 + [10.2] * 3 + [10.4])
    assert predictions[3] == predictions[5]


@pytest.mark.parametrize("start_s", [100, 0, -5], ids=["gap", "jump back", "negative time"])
def test_a_discontinuity_resets_the_stream(recognizer, start_s):
    expected = get_scores(predict_frames(recognizer, make_frames("red", 5)))
    assert get_scores(predict_frames(recognizer, make_frames("red", 5), start_s)) == expected


def test_reset_starts_a_new_stream(recognizer):
    expected = get_scores(predict_frames(recognizer, make_frames("red", 5)))
    recognizer.reset()
    assert get_scores(predict_frames(recognizer, make_frames("red", 5), start_s=0.81)) == expected


def test_frames_may_change_size(recognizer):
    frames = make_frames("red", 6)
    expected = predict_frames(recognizer, frames)
    scaled_frames = [
        rgb.repeat(2 ** (index % 3), axis=0).repeat(2, axis=1) for index, rgb in enumerate(frames)
    ]
    assert predict_frames(recognizer, scaled_frames) == expected
    for index, shape in enumerate([(1, 1, 3), (1, 999, 3), (1081, 3, 3)]):
        assert recognizer.predict_frame(np.zeros(shape, np.uint8), 2 + index).time_s == 2 + index


@pytest.mark.parametrize(
    "change_layout",
    [
        np.asfortranarray,
        lambda rgb: rgb[..., ::-1].copy()[..., ::-1],
        lambda rgb: np.dstack([rgb, rgb])[..., :3],
        lambda rgb: np.frombuffer(rgb.tobytes(), np.uint8).reshape(rgb.shape),
    ],
    ids=["column-major", "negative stride", "channel slice", "read-only"],
)
def test_the_memory_layout_does_not_matter(recognizer, change_layout):
    frames = make_frames("red", 5)
    expected = predict_frames(recognizer, frames)
    assert predict_frames(recognizer, map(change_layout, frames)) == expected


@pytest.mark.parametrize("family", ["causal", "windowed"])
def test_the_caller_may_reuse_its_buffer(model, videomae, family):
    recognizer = Recognizer(model if family == "causal" else randomize_model(make_base_model(videomae), 1))
    frames = make_frames("red", 6)
    expected = predict_frames(recognizer, frames)
    buffer = np.empty_like(frames[0])
    for index, rgb in enumerate(frames):
        buffer[:] = rgb
        assert recognizer.predict_frame(buffer, index / 5) == expected[index]


@pytest.mark.parametrize(
    ("rgb", "time_s", "expected_message"),
    [
        (FRAME.astype(np.float32), 50, "rgb has the dtype float32"),
        (FRAME[..., 0], 50, "rgb has the shape (32, 32)"),
        (FRAME.transpose(2, 0, 1), 50, "rgb has the shape (3, 32, 32)"),
        (FRAME[None], 50, "rgb has the shape (1, 32, 32, 3)"),
        (FRAME[:0], 50, "rgb is empty: it has the shape (0, 32, 3)"),
        (None, 50, "rgb has the type NoneType"),
        (FRAME.astype(np.int64), 0.41, "rgb has the dtype int64"),
        (FRAME, float("nan"), "time_s=nan"),
        (FRAME, float("inf"), "time_s=inf"),
        (FRAME, 10**400, "time_s=1000"),
        (FRAME, "1", "time_s='1'"),
        (FRAME, None, "time_s=None"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_frame_raises_and_leaves_the_state_unchanged(recognizer, rgb, time_s, expected_message):
    frames = make_frames("red", 6)
    expected = predict_frames(recognizer, frames)
    predict_frames(recognizer, frames[:3])
    with pytest.raises(InvalidArgumentError, match=re.escape(expected_message)):
        recognizer.predict_frame(rgb, time_s)
    assert get_scores(predict_frames(recognizer, frames[3:], start_s=0.6)) == get_scores(expected[3:])


def test_a_numpy_time_is_returned_as_a_float(recognizer):
    assert type(recognizer.predict_frame(FRAME, np.float32(2)).time_s) is float
    assert type(recognizer.predict_frame(FRAME, np.int64(9)).time_s) is float


def test_the_region_is_the_keyword_or_else_the_configs_or_else_the_models(
    recognizer, model, backbone, video_path, tmp_path
):
    manifest = model.manifest.model_copy(update={"region": Region(0.5, 0, 1, 1)})
    replace(model, manifest=manifest).save(tmp_path / "model")
    config_path = write_config(tmp_path, backbone, cell={"region": [0, 0, 0.5, 1]})
    left_half = make_frames("red", 3)
    right_half = make_frames("blue", 3)
    frames = np.concatenate([left_half, right_half], axis=2)
    for options, expected_input in [
        ({}, right_half),
        ({"config": config_path}, left_half),
        ({"config": config_path, "region": (0.5, 0, 1, 1)}, right_half),
        ({"region": "whole"}, frames),
    ]:
        recognizer.reset()
        cropping_recognizer = Recognizer.from_pretrained(tmp_path / "model", **options)
        expected_scores = get_scores(predict_frames(recognizer, expected_input))
        assert any(expected_scores[-1].values())
        assert get_scores(predict_frames(cropping_recognizer, frames)) == expected_scores

    default_recognizer = Recognizer.from_pretrained(tmp_path / "model")
    expected = default_recognizer.predict_video(video_path)
    assert get_scores(expected) != get_scores(recognizer.predict_video(video_path))
    assert index_by_time(predict_decoded_frames(default_recognizer, video_path)) == index_by_time(expected)


def test_keywords_override_the_config(model_directory, backbone, tmp_path):
    config = load_config(write_config(tmp_path, backbone, cell={"precision": "fp32", "unknown_below": 1}))
    configured = Recognizer.from_pretrained(model_directory, config)
    frames = make_frames("red", 3)
    assert (configured.engine.precision, predict_frames(configured, frames)[-1].label) == ("fp32", "unknown")
    overridden = Recognizer.from_pretrained(
        model_directory, config, device="cpu", precision="int8", threads=1, unknown_below=0, skip_still=False
    )
    assert overridden.engine.precision == "int8"
    assert predict_frames(overridden, frames)[-1].label in overridden.labels
    predict_frames(overridden, [FRAME] * 20)
    assert overridden.get_skipped_step_count() == 0


@pytest.mark.parametrize(
    ("options", "error_type", "expected_message"),
    [
        ({"path": "missing"}, ModelError, "missing is not a model"),
        ({"path": None}, InvalidArgumentError, "path=None"),
        ({"path": "a\0b"}, InvalidArgumentError, "is not a path"),
        ({"config": "missing.yaml"}, ConfigError, "missing.yaml"),
        ({"config": {"cell": {}}}, InvalidArgumentError, "config="),
        ({"device": "tpu"}, InvalidArgumentError, "device='tpu'"),
        ({"precision": "int4"}, InvalidArgumentError, "precision='int4'"),
        ({"threads": -1}, InvalidArgumentError, "threads=-1"),
        ({"unknown_below": 2}, InvalidArgumentError, "unknown_below=2"),
        ({"region": (0, 0, 2, 1)}, InvalidArgumentError, "region"),
        ({"device": "cpu", "precision": "fp16"}, DeviceError, "fp16"),
    ],
)
def test_from_pretrained_raises_documented_errors(model_directory, options, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        Recognizer.from_pretrained(**{"path": model_directory} | options)


@pytest.mark.parametrize(
    "labels", ["red,blue", ["red"], ["red", "RED"], [], ["red", 1], 3, ["red", "x" * 200]]
)
def test_from_labels_refuses_invalid_labels(config, labels):
    with pytest.raises(InvalidArgumentError):
        Recognizer.from_labels(labels, config)


def test_an_untrained_model_without_a_zero_shot_head_is_refused(videomae, tmp_path):
    make_base_model(videomae).save(tmp_path / "model")
    with pytest.raises(ModelError, match="untrained"):
        Recognizer.from_pretrained(tmp_path / "model")


def test_predict_video_raises_documented_errors(recognizer, tmp_path):
    (tmp_path / "text.mp4").write_text("not a video")
    for path in (tmp_path / "missing.mp4", tmp_path / "text.mp4", tmp_path):
        with pytest.raises(VideoError, match=re.escape(str(path))):
            recognizer.predict_video(path)
    with pytest.raises(InvalidArgumentError, match="path=0"):
        recognizer.iter_video(0)
    with pytest.raises(InvalidArgumentError, match=r"frame.rate"):
        recognizer.iter_video(tmp_path, frame_rate=0)


def test_predict_batch_runs_each_cameras_steps_and_restarts(model, recognizer):
    batched = Recognizer(model, camera_count=2)
    frames = make_frames("red", 2)
    batched.predict_batch({0: CameraInput(SceneInput(frames[0])), 1: CameraInput(SceneInput(frames[0]))})
    predictions = batched.predict_batch(
        {
            0: CameraInput(SceneInput(frames[1]), step_count=3),
            1: CameraInput(SceneInput(frames[1]), is_restart=True),
        }
    )
    slow_camera_prediction = predict_frames(recognizer, frames, rate_hz=5 / 3)[-1]
    assert predictions[0].scores == pytest.approx(slow_camera_prediction.scores, abs=1e-3)
    assert predictions[1].scores == pytest.approx(recognizer.predict_frame(frames[1], 50).scores, abs=1e-3)
    assert batched.step_ms > 0


def test_a_swapped_model_serves_videos_at_once_and_the_live_stream_after_warm_up(
    recognizer, base_model, video_path
):
    predict_frames(recognizer, make_frames("red", 5))
    recognizer.swap_model(randomize_model(base_model, 2, seed=2))
    assert recognizer.predict_video(video_path)[0].model_version == 2
    assert recognizer.get_model_version() == 1
    assert predict_frames(recognizer, make_frames("red", 16), start_s=1)[-1].model_version == 2
