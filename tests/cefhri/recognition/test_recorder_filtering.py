"""Which recorded clips enter the clip store, and which of them it evicts first."""

import numpy as np
import pytest

from cefhri.recognition.clip_filter import KEEP_INTERVAL_S
from cefhri.recognition.recorder import CLIP_FRAME_COUNT, ClipRecorder, RecordedFrame
from cefhri.storage.clip_store import ClipStore
from dev_support.synthetic import make_frames
from edge_models.inference.stream import Prediction

MOVING_FRAMES = make_frames("red", CLIP_FRAME_COUNT)
STATIC_FRAMES = make_frames("red", 1).repeat(CLIP_FRAME_COUNT, axis=0)


@pytest.fixture
def store(tmp_path):
    return ClipStore(tmp_path, capacity_mb=1)


def record_clips(store, model, clips):
    """Record each (time_s, frames, prediction) of `clips`, and return the times of those that were stored."""
    recorder = ClipRecorder(store, model.manifest)
    recorder.group_dims = (2, 1)
    for sequence_id, (time_s, frames, prediction) in enumerate(clips):
        for index, pixels in enumerate(frames):
            frame = RecordedFrame(time_s + index / 5, pixels, sequence_id, None, prediction, time_s)
            recorder.add_frame(frame)
    recorder.close()
    return [clip.recorded_at for clip in store.list_clips()]


def make_prediction(descriptor, label="red", score=0.6, model_version=1):
    return Prediction(
        label, score, {}, model_version, np.array(descriptor, np.float32), is_idle=label == "waiting"
    )


def test_only_a_sample_of_idle_video_is_stored(store, base_model):
    clips = [
        (10, STATIC_FRAMES, None),
        (20, STATIC_FRAMES, make_prediction([1, 0, 1])),
        (30, MOVING_FRAMES, make_prediction([0, 1, 1], "waiting")),
        (40, MOVING_FRAMES, make_prediction([1, 1, 5], "waiting", model_version=0)),
        (10 + KEEP_INTERVAL_S, STATIC_FRAMES, None),
    ]
    assert record_clips(store, base_model, clips) == [10, 40, 10 + KEEP_INTERVAL_S]


@pytest.mark.parametrize(("label", "score"), [("idle", 1), ("unknown", 0)])
def test_an_empty_or_frozen_scene_is_idle_despite_moving_pixels(store, base_model, label, score):
    prediction = Prediction(label, score, {}, model_version=0, descriptor=None)
    clips = [(time_s, MOVING_FRAMES, prediction) for time_s in (10, 20, 10 + KEEP_INTERVAL_S)]
    assert record_clips(store, base_model, clips) == [10, 10 + KEEP_INTERVAL_S]


def test_a_near_duplicate_is_dropped_unless_one_feature_group_differs_or_time_has_passed(store, base_model):
    descriptors = {10: [100, 0, 1], 20: [100, 1, 1.01], 30: [100, 0, 2], 10 + KEEP_INTERVAL_S: [100, 0, 1]}
    clips = [(time_s, MOVING_FRAMES, make_prediction(vector)) for time_s, vector in descriptors.items()]
    assert record_clips(store, base_model, clips) == [10, 30, 10 + KEEP_INTERVAL_S]


def test_a_full_store_first_evicts_a_clip_with_confident_predictions(store, base_model):
    clips = [
        (time_s, MOVING_FRAMES, make_prediction([time_s, 1, 4**time_s], score=score))
        for time_s, score in ((1, 0.6), (2, 0.99), (3, 0.6))
    ]
    record_clips(store, base_model, clips)
    store.add_clip(bytes(store.capacity_bytes - store.get_disk_usage().total_bytes + 1), 1)
    assert [clip.id for clip in store.list_clips()] == [1, 3, 4]
