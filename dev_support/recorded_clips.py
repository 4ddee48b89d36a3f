"""Consecutive clips from a real recorder, whose stripes encode each frame's index."""

import numpy as np

from cefhri.recognition.recorder import RecordedFrame
from cefhri.storage.video_files import decode_video
from dev_support.synthetic import FRAME_SIZE

_BIT_COUNT = 8
_STRIPE_HEIGHT = FRAME_SIZE // _BIT_COUNT
_FIRST_ARRIVAL_TIME_S = 1_800_000_000


def make_indexed_pixels(index):
    """Return a frame with a black or white stripe for each bit of `index`."""
    rows = 255 * np.unpackbits(np.uint8([index])).repeat(_STRIPE_HEIGHT)
    return np.tile(rows[:, None, None], (1, FRAME_SIZE, 3))


def add_indexed_frames(recorder, indices, make_scene=lambda index: None, arrival_period_s=0.2):
    """Give `recorder` the frames with `indices`, stamped at 5 Hz."""
    for index in indices:
        arrival_time_s = _FIRST_ARRIVAL_TIME_S + index * arrival_period_s
        pixels = make_indexed_pixels(index)
        recorder.add_frame(RecordedFrame(index / 5, pixels, 1, make_scene(index), None, arrival_time_s))


def read_frame_indices(store):
    """Return the indices of each clip's frames by clip id, and assert that its row matches its file."""
    indices_by_id = {}
    assert store.find_damaged_clips(store.list_clips()) == {}
    for clip in store.list_clips():
        frames, rate_hz = decode_video(store.get_video_path(clip.id).read_bytes())
        assert len(frames.pixels) == round(clip.video_duration_s * rate_hz)
        bits = frames.pixels.reshape(len(frames.pixels), _BIT_COUNT, -1).mean(axis=2) > 127
        indices_by_id[clip.id] = np.packbits(bits, axis=1).ravel().tolist()
    return indices_by_id
