import json
from dataclasses import replace

import numpy as np
import pytest

from dev_support.cli import run_cli
from dev_support.models import load_network, make_network_inputs, randomize_model
from dev_support.synthetic import make_frames, write_config, write_video
from edge_models.errors import ModelError
from edge_models.inference.engine import InferenceEngine
from edge_models.inference.stream import StreamingRecognizer
from edge_models.model_artifact import Model
from edge_models.schema import UNKNOWN, Action, RuntimeConfig
from edge_models.tensor_names import HEAD_BIAS, HEAD_WEIGHT, is_head_tensor
from edge_models.video.reader import load_clip

FP32 = RuntimeConfig(precision="fp32")


def stack_scores(predictions):
    return np.array([list(prediction.scores.values()) for prediction in predictions])


def predict_frames(stream, frames):
    return [stream.predict_step(frame) for frame in frames]


def test_the_stream_the_pytorch_network_and_the_command_agree(base_model, backbone, tmp_path):
    config_path = write_config(tmp_path, backbone, cell={"precision": "fp32"})
    model = randomize_model(base_model, 1)
    model.save(tmp_path / "model")
    video_frames = [*make_frames("red", 36, size=64), *make_frames("blue", 36, size=64)]
    video_path = write_video(tmp_path / "clip.mp4", video_frames, 15)
    frames = load_clip(video_path, model.manifest.preprocessing)

    network = load_network(model)
    expected_scores = network(*make_network_inputs(network, frames))[0].softmax(dim=1).numpy()
    predictions = predict_frames(StreamingRecognizer(InferenceEngine(base_model, FP32), model), frames)
    process = run_cli(
        "recognize", video_path, "--model", tmp_path / "model", "--config", config_path, "--json"
    )
    records = [json.loads(line) for line in process.stdout.splitlines()]

    assert np.ptp(expected_scores, axis=0).max() > 0.01
    np.testing.assert_allclose(stack_scores(predictions), expected_scores, atol=1e-4)
    printed_scores = [list(record["scores"].values()) for record in records]
    np.testing.assert_allclose(printed_scores[1:], expected_scores[1:], atol=1e-4)
    # The command reports `unknown` until something has moved.
    expected_labels = ["unknown", *(prediction.label for prediction in predictions[1:])]
    assert [record["label"] for record in records] == expected_labels
    assert [record["time_s"] for record in records] == pytest.approx(np.arange(24) / 5)


def test_no_prediction_during_a_swap_mixes_two_versions(base_model, engine):
    old_model = randomize_model(base_model, 1, seed=1)
    new_model = randomize_model(base_model, 2, seed=2)
    frames = make_frames("green", 40)
    scores_by_version = {
        model.manifest.version: stack_scores(predict_frames(StreamingRecognizer(engine, model), frames))
        for model in (old_model, new_model)
    }

    stream = StreamingRecognizer(engine, old_model)
    predictions = predict_frames(stream, frames[:10])
    stream.swap_model(new_model)
    predictions += predict_frames(stream, frames[10:])

    versions = [prediction.model_version for prediction in predictions]
    assert versions == [1] * 25 + [2] * 15
    expected_scores = [scores_by_version[version][index] for index, version in enumerate(versions)]
    np.testing.assert_allclose(stack_scores(predictions), expected_scores, atol=1e-6)


def test_a_version_with_other_labels_runs_on_the_same_engine(base_model, engine):
    tensors = {
        name: array[:2] if is_head_tensor(name) else array for name, array in base_model.tensors.items()
    }
    manifest = base_model.manifest.model_copy(update={"labels": base_model.manifest.labels[:2]})
    stream = StreamingRecognizer(engine, base_model)
    stream.swap_model(Model(manifest, tensors))
    assert list(stream.predict_step(make_frames("red")[0]).scores) == ["red", "green"]


def test_a_version_with_a_wrong_shape_is_refused_and_the_stream_continues(base_model, engine):
    stream = StreamingRecognizer(engine, base_model)
    invalid_model = randomize_model(base_model, 1)
    invalid_model.tensors["adapters.4.up"] = np.zeros((3, 3), np.float32)
    with pytest.raises(ModelError, match="does not fit"):
        stream.swap_model(invalid_model)
    assert stream.predict_step(make_frames("red")[0]).model_version == 0


@pytest.mark.parametrize(("bias", "expected"), [([0, 9], ("waiting", True)), ([9, 0], ("red", False))])
def test_the_idle_action_is_identified_by_its_id_under_any_name(base_model, engine, bias, expected):
    head_tensors = {HEAD_WEIGHT: 0 * base_model.tensors[HEAD_WEIGHT][:2], HEAD_BIAS: np.float32(bias)}
    labels = (Action.from_name("red"), Action(id="idle", name="waiting"))
    model = Model(
        base_model.manifest.model_copy(update={"labels": labels}), base_model.tensors | head_tensors
    )
    prediction = StreamingRecognizer(engine, model).predict_step(make_frames("red")[0])
    assert (prediction.label, prediction.is_idle) == expected


def test_a_low_score_is_unknown(base_model, engine):
    zero_tensors = {name: np.zeros_like(array) for name, array in base_model.tensors.items()}
    uniform_model = replace(base_model, tensors=zero_tensors)
    frame = make_frames("red")[0]
    prediction = StreamingRecognizer(engine, uniform_model).predict_step(frame)
    assert (prediction.label, prediction.score) == (UNKNOWN, 0.25)
    assert StreamingRecognizer(engine, uniform_model, unknown_below=0.2).predict_step(frame).label == "red"


def test_a_model_with_two_labels_can_predict_unknown(base_model, engine):
    head_tensors = {HEAD_WEIGHT: 0 * base_model.tensors[HEAD_WEIGHT][:2], HEAD_BIAS: np.float32([0.4, 0])}
    manifest = base_model.manifest.model_copy(update={"labels": base_model.manifest.labels[:2]})
    stream = StreamingRecognizer(engine, Model(manifest, base_model.tensors | head_tensors))
    prediction = stream.predict_step(make_frames("red")[0])
    assert (prediction.label, round(prediction.score, 1)) == (UNKNOWN, 0.6)


def test_batched_cameras_get_the_predictions_of_separate_streams(base_model):
    """Any subset of the cameras has a frame in a step, and resets and a swap come at any time."""
    old_model = randomize_model(base_model, 1, seed=1)
    new_model = randomize_model(base_model, 2, seed=2)
    batched_stream = StreamingRecognizer(InferenceEngine(base_model, FP32, stream_count=3), old_model)
    single_stream_engine = InferenceEngine(base_model, FP32)
    separate_streams = [StreamingRecognizer(single_stream_engine, old_model) for _ in range(3)]
    rng = np.random.default_rng(0)
    versions = set()
    for step_index in range(70):
        if step_index == 20:
            for stream in (batched_stream, *separate_streams):
                stream.swap_model(new_model)
        if rng.random() < 0.05:
            reset_index = int(rng.integers(3))
            batched_stream.reset(reset_index)
            separate_streams[reset_index].reset()
        camera_indices = rng.permutation(3)[: rng.integers(1, 4)].tolist()
        frames = make_frames("green", len(camera_indices), seed=step_index)
        batch = dict(zip(camera_indices, frames, strict=True))
        predictions = batched_stream.predict_batch(batch)
        for camera_index, frame in batch.items():
            expected = separate_streams[camera_index].predict_step(frame)
            assert predictions[camera_index].model_version == expected.model_version
            assert predictions[camera_index].scores == pytest.approx(expected.scores, abs=1e-3)
            versions.add(expected.model_version)
    assert versions == {1, 2}


def test_an_int8_prediction_is_independent_of_the_other_cameras_in_its_batch(base_model):
    engine = InferenceEngine(base_model, stream_count=2)
    frame = make_frames("red")[0]
    first, second = (
        StreamingRecognizer(engine, base_model).predict_batch({0: frame, 1: other_frame})[0]
        for other_frame in (np.zeros_like(frame), make_frames("blue")[0])
    )
    assert first == second


def test_skipping_a_static_scene_changes_no_prediction(base_model, engine):
    model = randomize_model(base_model, 1)
    static_frames = [make_frames("blue")[0]] * 30
    frames = [*make_frames("red", 5), *static_frames, *make_frames("green", 20)]
    skipping_stream = StreamingRecognizer(engine, model)
    reference_stream = StreamingRecognizer(engine, model, skip_still=False)
    assert predict_frames(skipping_stream, frames) == predict_frames(reference_stream, frames)
    assert (skipping_stream.skipped_step_counts, reference_stream.skipped_step_counts) == ([14], [0])


def test_a_swap_completes_during_a_static_scene(base_model, engine):
    stream = StreamingRecognizer(engine, randomize_model(base_model, 1))
    new_model = randomize_model(base_model, 2, seed=2)
    frame = make_frames("red")[0]
    predict_frames(stream, [frame] * 20)
    stream.swap_model(new_model)
    last_prediction = predict_frames(stream, [frame] * 20)[-1]
    expected = StreamingRecognizer(engine, new_model).predict_step(frame)
    assert last_prediction.scores == pytest.approx(expected.scores)
