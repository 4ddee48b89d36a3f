"""Recording a clip for each tracked person."""

import threading
import weakref

import numpy as np
import pytest

from cefhri.recognition.recorder import CLIP_FRAME_COUNT, MAX_PENDING_CLIPS, ClipRecorder, RecordedFrame
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.holdout import HoldoutSplit
from dev_support.synthetic import FRAME_SIZE
from edge_models.inference.stream import PersonPrediction, Prediction
from edge_models.roi import Region
from edge_models.tracking.scene import Person, PersonCrop, Scene
from edge_models.video.person_clips import load_stored_clip

# The brightness of a frame or a crop is its index times this, modulo 256.
BRIGHTNESS_STEP = 5


@pytest.fixture
def store(tmp_path):
    return ClipStore(tmp_path, capacity_mb=10)


@pytest.fixture
def recorder(store, base_model):
    recorder = ClipRecorder(store, base_model.manifest)
    yield recorder
    recorder.close()


@pytest.fixture
def read_clips(recorder, store, base_model):
    """Closes the recorder, and returns each clip's track id (0 for whole frames) and frame indices."""

    def read_clip(clip):
        path = store.get_video_path(clip.id)
        frames = load_stored_clip(path, base_model.manifest.preprocessing, clip.framing)
        indices = [round(pixels.mean() / BRIGHTNESS_STEP) for pixels in frames.pixels]
        if clip.framing == "frame":
            return 0, indices
        assert (1000 * frames.windows[:, 0]).round().tolist() == indices
        (track_id,) = set((100 * frames.boxes[:, 0]).round())
        return track_id, indices

    def close_and_read_clips(labelled=None):
        recorder.close()
        return [read_clip(clip) for clip in store.list_clips(labelled=labelled)]

    return close_and_read_clips


def make_pixels(index):
    return np.full((FRAME_SIZE, FRAME_SIZE, 3), BRIGHTNESS_STEP * index % 256, np.uint8)


def make_person(track_id, index):
    """Return a person whose box encodes `track_id` and whose window `index`. A negative id is lost."""
    box = Region(abs(track_id) / 100, 0.2, 0.5, 0.8)
    crop = PersonCrop(make_pixels(index), Region(index / 1000, 0, 0.6, 1), box) if track_id > 0 else None
    return Person(abs(track_id), box, "", crop, is_lost=crop is None)


def add_frames(recorder, indices, track_ids, predictions=None):
    """Add frames at 5 Hz that show `track_ids`, or whole frames for None. `predictions` are by track id."""
    for index in indices:
        people = tuple(make_person(track_id, index) for track_id in track_ids or ())
        scene = None if track_ids is None else Scene(people)
        frame = RecordedFrame(100 + index / 5, make_pixels(index), 1, scene, arrival_time_s=100 + index / 5)
        if predictions:
            entries = tuple(
                PersonPrediction(person.track_id, person.box, "", prediction, prediction.descriptor)
                for person, prediction in zip(people, map(predictions.get, track_ids), strict=True)
            )
            frame.prediction = Prediction("primary", 0.5, {}, 1, None, entries)
        recorder.add_frame(frame)


def list_indices(start, stop):
    return list(range(start, stop))


def test_an_empty_cell_and_a_track_shorter_than_a_window_store_nothing(recorder, read_clips):
    add_frames(recorder, range(20), [])
    add_frames(recorder, range(20, 27), [1])
    add_frames(recorder, range(27, 50), [-1])
    assert read_clips() == []


def test_each_track_has_its_own_clips_from_entry_to_exit(recorder, store, read_clips):
    add_frames(recorder, range(11), [1])
    add_frames(recorder, range(11, 21), [1, 2])
    add_frames(recorder, range(21, 32), [1])
    assert read_clips() == [(1, list_indices(0, 16)), (2, list_indices(11, 21)), (1, list_indices(8, 32))]
    assert [clip.context_duration_s for clip in store.list_clips()] == [0, 0, 1.6]


def test_a_lost_track_or_a_change_of_framing_ends_a_clip(recorder, read_clips):
    add_frames(recorder, range(10), [1])
    add_frames(recorder, range(10, 12), [-1])
    add_frames(recorder, range(12, 22), [1])
    add_frames(recorder, range(22, 32), None)
    add_frames(recorder, range(32, 42), [2])
    assert read_clips() == [
        (1, list_indices(0, 10)),
        (1, list_indices(12, 22)),
        (0, list_indices(14, 32)),
        (2, list_indices(32, 42)),
    ]


def test_each_person_has_a_label_an_embedding_and_a_filter_decision(recorder, store, base_model):
    recorder.group_dims = (2,)
    predictions = {
        1: Prediction("red", 0.6, {}, 1, np.array([1.0, 0])),
        2: Prediction("blue", 0.6, {}, 1, np.array([0, 1.0])),
        3: Prediction("unknown", 0, {}, 1, np.array([1.0, 1])),
    }
    add_frames(recorder, range(2 * CLIP_FRAME_COUNT), [1, 2, 3], predictions)
    recorder.close()
    assert [clip.predicted_label for clip in store.list_clips()] == ["red", "blue", "unknown"]
    assert store.embeddings.load_pool(base_model.manifest.compatibility_hash).vectors.tolist() == [
        [1, 0],
        [0, 1],
        [1, 1],
    ]


def test_simultaneous_clips_have_distinct_times_and_are_neighbors_in_the_holdout(recorder, store):
    add_frames(recorder, range(CLIP_FRAME_COUNT), range(1, MAX_PENDING_CLIPS + 3))
    recorder.close()
    clips = store.list_clips()
    assert len({clip.recorded_at for clip in clips}) == MAX_PENDING_CLIPS + 2
    HoldoutSplit(store).mark_trained([1])
    assert HoldoutSplit(store).select_test_clips(clips, clips) == []


def test_a_stalled_disk_drops_clips_and_the_buffer_releases_secondary_crops(recorder, store, monkeypatch):
    is_disk_ready = threading.Event()
    monkeypatch.setattr(store, "get_disk_usage", lambda: is_disk_ready.wait(10))
    add_frames(recorder, range(CLIP_FRAME_COUNT * (MAX_PENDING_CLIPS + 2)), [1, 2])
    people = make_person(3, 0), make_person(4, 0)
    references = [weakref.ref(person.crop.pixels) for person in people]
    recorder.add_frame(RecordedFrame(132, make_pixels(0), 1, Scene(people)))
    del people
    add_frames(recorder, range(161, 185), [])
    is_disk_ready.set()
    recorder.close()
    assert [reference() is not None for reference in references] == [True, False]
    assert len(store.list_clips()) == 2 * MAX_PENDING_CLIPS


@pytest.mark.parametrize(
    ("track_ids_by_frame", "expected_clip"),
    [
        ([[1, 2]] * 3 + [[2, 1]] * 7, (2, list_indices(0, 10))),
        ([[]] * 3 + [[1]] * 7, (1, list_indices(3, 10))),
        ([[1]] * 4 + [[-1]] * 2 + [[1]] * 4, (1, [0, 1, 2, 3, 3, 3, 6, 7, 8, 9])),
        ([[1]] * 2 + [[-1]] * 5 + [[1]] * 3, (1, [7, 8, 9])),
        ([[1]] * 4 + [[]] * 6, (0, list_indices(0, 10))),
        ([None] * 6 + [[1]] * 4, (0, list_indices(0, 10))),
    ],
    ids=["new primary", "entry", "short occlusion", "long occlusion", "untracked", "whole frames"],
)
def test_a_labelled_span_has_the_primary_person_or_whole_frames(
    recorder, read_clips, track_ids_by_frame, expected_clip
):
    for index, track_ids in enumerate(track_ids_by_frame):
        add_frames(recorder, [index], track_ids)
    recorder.label_latest("red", 2).result()
    assert read_clips(labelled=True) == [expected_clip]


def test_an_old_span_keeps_the_primary_crops_and_their_context(recorder, read_clips):
    add_frames(recorder, range(50), [1, 2])
    recorder.label_span("red", 101.9, 103.1).result()
    assert read_clips(labelled=True) == [(1, list_indices(2, 16))]
