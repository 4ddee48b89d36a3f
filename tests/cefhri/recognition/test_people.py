"""What the recognizer publishes for people, for an empty cell and for a frozen camera."""

import math
from contextlib import closing
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from cefhri.config.cell import CellConfig
from cefhri.recognition.camera_pipeline import CameraPipeline
from cefhri.recognition.inference_worker import InferenceWorker
from cefhri.recognition.recognizer import CameraInput, Recognizer
from cefhri.recognition.recorder import ClipRecorder
from cefhri.storage.cell import open_clip_store, open_model_store
from dev_support.cli import invoke_cli_json
from dev_support.models import make_solved_model, randomize_model
from dev_support.people import RATE_HZ, SceneStream, compute_person_box, render_scene, render_scenes
from dev_support.prediction_listener import RecordingListener
from dev_support.synthetic import FRAME_SIZE, make_frames, write_config, write_video
from dev_support.waiting import wait_until
from edge_models.inference.scene_recognizer import WHOLE_FRAME_TRACK_ID, SceneInput
from edge_models.schema import IDLE, UNKNOWN, WINDOW_LENGTH
from edge_models.tracking.scene import Scene
from edge_models.tracking.schedule import STATIC_INTERVAL_S
from edge_models.video import empty_scene

LEFT, RIGHT = (100, 160), (380, 160)

pytestmark = pytest.mark.usefixtures("rectangle_detector")


@pytest.fixture(scope="module")
def model(base_model):
    """A model with random adapters, whose head never predicts `idle`."""
    model = randomize_model(base_model, 1)
    model.tensors["head.bias"][model.label_names.index(IDLE)] = -100
    return model


def create_recognizer(model, camera_count=1, **settings):
    cell_config = CellConfig(**{"framing": "people", "unknown_below": 0} | settings)
    return Recognizer(model, cell_config, camera_count=camera_count)


def predict_frames(recognizer, frames):
    return [recognizer.predict_frame(rgb, index / RATE_HZ) for index, rgb in enumerate(frames)]


def test_moving_machine_alone_is_idle_and_runs_no_step(model, monkeypatch):
    recognizer = create_recognizer(model, framing="auto")
    monkeypatch.setattr(recognizer.engine.runner, "step", Mock(side_effect=AssertionError))
    predictions = predict_frames(recognizer, render_scenes(3, has_machine=True))
    assert {(prediction.label, prediction.score, prediction.people) for prediction in predictions} == {
        (IDLE, 1, ())
    }
    assert recognizer.get_skipped_step_count() == len(predictions)


def test_lost_track_is_unknown_and_never_idle(model):
    frames = render_scenes(1, red=(240, 140)) + render_scenes(8, has_machine=True)
    predictions = predict_frames(create_recognizer(model), frames)
    assert predictions[RATE_HZ - 1].label in ("red", "green", "blue")
    assert IDLE not in [prediction.label for prediction in predictions]
    assert [(person.track_id, person.label) for person in predictions[-1].people] == [(1, UNKNOWN)]
    assert (predictions[-1].label, predictions[-1].score) == (UNKNOWN, 0)


@pytest.mark.parametrize("speed", [-70, 150])
def test_person_who_walks_out_leads_to_idle(model, speed):
    exit_time_s = 260 / abs(speed)
    frames = render_scenes(
        exit_time_s + STATIC_INTERVAL_S + 1, red=lambda time_s: (240 + speed * time_s, 160)
    )
    predictions = predict_frames(create_recognizer(model), frames)
    assert IDLE not in [
        prediction.label for prediction in predictions[: math.floor(240 / abs(speed) * RATE_HZ)]
    ]
    assert (predictions[-1].label, predictions[-1].people) == (IDLE, ())


def test_scene_without_recent_detections_is_unknown(model):
    scene_input = SceneInput(make_frames("red")[0], Scene(is_known=False))
    assert create_recognizer(model).predict_batch({0: CameraInput(scene_input)})[0].label == UNKNOWN


def test_person_who_is_present_is_not_idle_unless_idle_has_had_clips(base_model):
    model = randomize_model(base_model, 1)
    model.tensors["head.bias"][model.label_names.index(IDLE)] = 100
    predictions = predict_frames(create_recognizer(model), render_scenes(1, red=LEFT))
    assert {prediction.label for prediction in predictions} == {UNKNOWN}


def test_person_past_the_limit_is_unknown_and_the_label_is_the_primary_persons(model):
    prediction = predict_frames(
        create_recognizer(model, max_people=1), render_scenes(1, red=LEFT, blue=RIGHT)
    )[-1]
    primary, other = prediction.people
    assert (primary.label, primary.score) == (prediction.label, prediction.score)
    assert primary.label != other.label == UNKNOWN


def test_descriptor_does_not_depend_on_other_people_or_cameras(model):
    def create_inputs(**paths):
        stream = SceneStream(crop_size=FRAME_SIZE)
        samples = map(stream.process_frame, render_scenes(2.4, **paths))
        return [CameraInput(SceneInput(sample.pixels, sample.scene)) for sample in samples]

    alone_inputs = create_inputs(red=LEFT)
    accompanied_inputs = create_inputs(red=LEFT, blue=lambda time_s: RIGHT if time_s else None)
    other_inputs = create_inputs(green=RIGHT)
    single, batched = create_recognizer(model), create_recognizer(model, camera_count=3)
    for index, alone_input in enumerate(alone_inputs):
        expected = single.predict_batch({0: alone_input})[0].people[0].descriptor
        predictions = batched.predict_batch(
            {
                0: other_inputs[index]._replace(is_restart=index == 4),
                1: accompanied_inputs[index],
                2: CameraInput(alone_input.frame._replace(scene=None)),
            }
        )
        np.testing.assert_allclose(predictions[1].people[0].descriptor, expected, atol=1e-4)
    assert np.abs(predictions[1].people[1].descriptor - expected).max() > 0.01


@pytest.mark.parametrize("framing", ["people", "frame"])
def test_frozen_video_is_unknown_but_an_image_file_is_recognized(model, tmp_path, framing):
    recognizer = create_recognizer(model, framing=framing)
    frames = render_scenes(1, red=lambda time_s: (100 + 70 * time_s, 160))
    predictions = predict_frames(recognizer, frames + [frames[-1]] * 2 * WINDOW_LENGTH)
    assert predictions[len(frames) - 1].label != predictions[-1].label == UNKNOWN
    cv2.imwrite(str(tmp_path / "image.png"), frames[-1][..., ::-1])
    assert recognizer.predict_video(tmp_path / "image.png")[-1].label in ("red", "green", "blue")


def test_learned_background_of_whole_frames_is_idle(model, monkeypatch):
    monkeypatch.setattr(empty_scene, "WINDOW_DURATION_S", 2)
    rng = np.random.default_rng(0)
    background = rng.integers(60, 200, (FRAME_SIZE, FRAME_SIZE, 3), np.uint8)
    frame_count = (empty_scene.LEARNING_WINDOW_COUNT + 2) * 2 * RATE_HZ
    frames = [background + rng.integers(0, 2, background.shape, np.uint8) for _ in range(frame_count)]
    predictions = predict_frames(create_recognizer(model, framing="frame"), [*frames, *make_frames("red", 3)])
    assert {prediction.label for prediction in predictions[:frame_count]} == {UNKNOWN, IDLE}
    assert (predictions[frame_count - 1].label, predictions[frame_count - 1].people) == (IDLE, ())
    assert predictions[-1].label not in (IDLE, UNKNOWN)
    assert [person.track_id for person in predictions[-1].people] == [WHOLE_FRAME_TRACK_ID]


def test_recognize_command_lists_the_people(model, backbone, tmp_path):
    model.save(tmp_path / "model")
    zones = {"bench": [0.5, 0, 1, 1], "aisle": [0, 0, 0.5, 1]}
    config_path = write_config(tmp_path, backbone, cell={"framing": "auto", "zones": zones})
    video_path = write_video(tmp_path / "clip.mp4", render_scenes(1, red=LEFT, blue=RIGHT))
    *_, record = invoke_cli_json(
        "recognize", video_path, "--model", tmp_path / "model", "--config", config_path
    )
    primary, other = record["people"]
    assert primary == {
        "track_id": 3 - other["track_id"],
        "box": pytest.approx(list(compute_person_box(*RIGHT)), abs=0.02),
        "label": record["label"],
        "score": record["score"],
        "zone": "bench",
    }
    assert other["zone"] == "aisle"


def test_worker_changes_the_framing_with_the_model(config, base_model, engine, rectangle_detector):
    cell_config = config.cell.model_copy(update={"framing": "auto"})
    model_store = open_model_store(config, "cell")
    model_store.install_version("v1", make_solved_model(base_model, 1, 0, engine.group_dims))
    listener = RecordingListener()
    recorder = ClipRecorder(open_clip_store(config, "cell"), base_model.manifest)
    camera = cell_config.effective_cameras[0]
    pipeline = CameraPipeline(base_model.manifest, recorder, listener, cell_config, camera)

    def predict_next_frame():
        """Return the model version and the track ids of the next frame's prediction."""
        index = len(listener.predictions)
        pipeline.submit_frame(1 + index / RATE_HZ, lambda: (render_scene(index, red=LEFT), index))
        prediction = wait_until(lambda: listener.predictions.get(index))
        return prediction.model_version, [person.track_id for person in prediction.people]

    with closing(recorder), closing(InferenceWorker(model_store, cell_config, [pipeline])):
        assert predict_next_frame() == (1, [WHOLE_FRAME_TRACK_ID])
        assert not rectangle_detector.request_times_s
        for version, crop_fraction, framing, track_id in [
            (2, 1, "people", 1),
            (3, 0, "frame", WHOLE_FRAME_TRACK_ID),
        ]:
            model_store.install_version(
                f"v{version}", make_solved_model(base_model, version, crop_fraction, engine.group_dims)
            )
            wait_until(lambda framing=framing: pipeline.framing == framing)
            assert predict_next_frame() == (version, [track_id])
