import subprocess
import sys
from contextlib import closing

import pytest

from cefhri.recognition.camera_pipeline import MAX_QUEUE_LENGTH, CameraPipeline
from cefhri.recognition.inference_worker import InferenceWorker
from cefhri.recognition.recorder import ClipRecorder
from cefhri.storage.cell import open_clip_store, open_model_store
from dev_support.models import make_solved_model, randomize_model
from dev_support.prediction_listener import RecordingListener
from dev_support.synthetic import make_frames
from dev_support.waiting import wait_until
from edge_models.errors import VideoError


@pytest.fixture
def listener():
    return RecordingListener()


@pytest.fixture
def pipeline(config, listener, base_model):
    recorder = ClipRecorder(open_clip_store(config, "cell"), base_model.manifest)
    yield CameraPipeline(
        base_model.manifest, recorder, listener, config.cell, config.cell.effective_cameras[0]
    )
    recorder.close()


@pytest.fixture(autouse=True)
def worker(config, pipeline, listener):
    cell_config = config.cell.model_copy(update={"unknown_below": 0})
    worker = InferenceWorker(open_model_store(config, "cell"), cell_config, [pipeline])
    yield worker
    listener.may_continue.set()
    worker.close()


def submit_frame(pipeline, frame, time_s, context):
    # A timestamp of 0 would be replaced with the arrival time.
    pipeline.submit_frame(1 + time_s, lambda: (frame, context))


def predict_frames(pipeline, listener, frames, start_s):
    """Submit `frames` at 5 Hz, each after the previous prediction, and return their predictions."""
    predictions = []
    for index, frame in enumerate(frames):
        time_s = start_s + index / 5
        submit_frame(pipeline, frame, time_s, context=time_s)
        predictions.append(wait_until(lambda time_s=time_s: listener.predictions.get(time_s)))
    return predictions


def submit_while_blocked(pipeline, listener, last_index):
    """Block the worker at frame 0 while frames 1 to `last_index` arrive, then wait until it catches up."""
    frame = make_frames("red")[0]
    listener.may_continue.clear()
    predict_frames(pipeline, listener, [frame], start_s=0)
    for index in range(1, last_index + 1):
        submit_frame(pipeline, frame, index / 5, context=index)
    listener.may_continue.set()
    wait_until(lambda: last_index in listener.predictions)


def test_no_window_spans_a_gap(pipeline, listener):
    expected = predict_frames(pipeline, listener, make_frames("red", 5), start_s=0)
    predict_frames(pipeline, listener, make_frames("blue", 5), start_s=1)
    assert predict_frames(pipeline, listener, make_frames("red", 5), start_s=100) == expected


def test_a_slow_model_drops_the_oldest_frames(pipeline, listener):
    submit_while_blocked(pipeline, listener, last_index=19)
    assert list(listener.predictions) == [0, *range(20 - MAX_QUEUE_LENGTH, 20)]
    assert pipeline.dropped_frame_count == 19 - MAX_QUEUE_LENGTH


def test_a_stale_camera_ends_its_segment_and_has_no_recent_video_to_label(pipeline, listener):
    predict_frames(pipeline, listener, make_frames("red", 8), start_s=0)
    wait_until(lambda: len(listener.segments) == 2)
    assert [segment.ended for segment in listener.segments] == [False, True]
    assert len(listener.predictions) == 8
    with pytest.raises(VideoError, match="silent"):
        pipeline.save_labelled_clip("red", None, 2.0)


def test_a_slow_model_drops_no_frame_during_a_swap(worker, pipeline, listener, config, base_model):
    open_model_store(config, "cell").install_version("v1", randomize_model(base_model, 1))
    wait_until(lambda: worker.recognizer.get_model_version() == 1)
    submit_while_blocked(pipeline, listener, last_index=15)
    assert list(listener.predictions) == list(range(16))


def test_a_corrupted_clip_database_does_not_prevent_loading_a_model(config, pipeline, base_model, engine):
    clip_store = open_clip_store(config, "press")
    clip_store.database_path.write_bytes(b"")
    model_store = open_model_store(config, "press")
    # Only a model with both framings makes the worker read the labelled clips.
    model_store.install_version("v1", make_solved_model(base_model, 1, 0.5, engine.group_dims))
    with closing(InferenceWorker(model_store, config.cell, [pipeline], clip_store)) as worker:
        assert worker.recognizer.get_model_version() == 1


def test_live_recognition_does_not_import_torch():
    modules = "cefhri.recognition.inference_worker, edge_models.inference.onnx_backend"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
