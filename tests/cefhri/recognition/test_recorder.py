import numpy as np
import pytest

from cefhri.recognition.recorder import ClipRecorder, RecordedFrame
from cefhri.storage.clip_store import ClipStore
from dev_support.synthetic import FRAME_SIZE
from dev_support.waiting import wait_until
from edge_models.errors import InvalidArgumentError, VideoError
from edge_models.video.reader import sample_frames

# A frame's brightness is its index times this.
BRIGHTNESS_STEP = 6


@pytest.fixture
def store(tmp_path):
    return ClipStore(tmp_path, capacity_mb=1)


@pytest.fixture
def recorder(store, base_model):
    recorder = ClipRecorder(store, base_model.manifest)
    yield recorder
    recorder.close()


@pytest.fixture
def read_frame_indices(store, base_model):
    def read_indices(clip):
        samples = sample_frames(store.get_video_path(clip.id), base_model.manifest.preprocessing)
        return [round(sample.pixels.mean() / BRIGHTNESS_STEP) for sample in samples]

    return read_indices


def add_frames(recorder, frame_indices, sequence_id=1):
    """Add frames at 5 Hz from the timestamp 100, whose brightness encodes their index."""
    for index in frame_indices:
        pixels = np.full((FRAME_SIZE, FRAME_SIZE, 3), BRIGHTNESS_STEP * index, np.uint8)
        recorder.add_frame(RecordedFrame(100 + index / 5, pixels, sequence_id))


def test_clips_are_consecutive_and_include_their_context_frames(recorder, store, read_frame_indices):
    add_frames(recorder, range(35))
    recorder.close()
    first, second = store.list_clips()
    assert (read_frame_indices(first), first.context_duration_s) == (list(range(16)), 0)
    assert (read_frame_indices(second), second.context_duration_s, second.duration_s) == (
        list(range(8, 32)),
        1.6,
        3.2,
    )


def test_no_clip_spans_a_gap(recorder, store, read_frame_indices):
    add_frames(recorder, range(10))
    add_frames(recorder, range(20, 30), sequence_id=2)
    with pytest.raises(InvalidArgumentError, match="camera stopped"):
        recorder.label_span("red", 101, 105)
    recorder.close()
    assert [read_frame_indices(clip) for clip in store.list_clips()] == [list(range(10)), list(range(20, 30))]


def test_a_span_and_the_latest_seconds_can_be_labelled(recorder, store, read_frame_indices):
    add_frames(recorder, range(30))
    recorder.label_span("red", 101.9, 103.1).result()
    recorder.label_latest("blue", 2.0).result()
    span, latest = store.list_clips(labelled=True)
    assert (span.label, read_frame_indices(span), span.duration_s) == ("red", list(range(2, 16)), 1.2)
    assert (latest.label, read_frame_indices(latest), latest.duration_s) == ("blue", list(range(12, 30)), 2.0)


def test_a_span_outside_the_buffer_is_refused(recorder):
    add_frames(recorder, range(10))
    with pytest.raises(InvalidArgumentError, match=r"100\.0 to 101\.8"):
        recorder.label_span("red", 50, 101)


def test_nothing_is_stored_while_paused(recorder, store, read_frame_indices):
    add_frames(recorder, range(5))
    recorder.set_recording(is_recording=False)
    add_frames(recorder, range(5, 30))
    with pytest.raises(VideoError, match="paused"):
        recorder.label_latest("red", 2)
    recorder.set_recording(is_recording=True)
    add_frames(recorder, range(30, 40))
    recorder.close()
    assert [read_frame_indices(clip) for clip in store.list_clips()] == [list(range(30, 40))]


def test_a_full_store_is_logged_once_and_recording_resumes_when_there_is_space(recorder, store, caplog):
    store.add_clip(bytes(store.capacity_bytes), 1, label="red")
    add_frames(recorder, range(32))
    assert "Labelled clips fill" in wait_until(lambda: recorder.error_message)
    store.set_label([1], None)
    add_frames(recorder, range(16), sequence_id=2)
    recorder.close()
    assert recorder.error_message is None
    assert len(caplog.messages) == 1
