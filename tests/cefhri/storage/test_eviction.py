"""What a full clip store deletes."""

import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from cefhri.storage.clip_store import ClipStore, StoreFullError
from cefhri.storage.eviction import DISK_RESERVE_BYTES


@pytest.fixture
def store(tmp_path):
    return ClipStore(tmp_path / "cell", capacity_mb=0.01)


def list_ids(store, labelled=None):
    return [clip.id for clip in store.list_clips(labelled=labelled)]


def test_the_oldest_unlabelled_clip_is_evicted(store):
    for label in ("a", None, None, None):
        store.add_clip(bytes(3000), 1, label=label)
    assert list_ids(store) == [1, 3, 4]


def test_pseudo_labelled_clips_are_evicted_last(tmp_path):
    store = ClipStore(tmp_path, capacity_mb=0.003)
    for _ in range(6):
        store.add_clip(bytes(1000), 1)
        store.set_pseudo_labels({1: "red"})
    assert list_ids(store) == [1, 5, 6]


def test_caches_and_unlabelled_clips_are_evicted_before_the_store_is_full(store):
    store.add_clip(bytes(4000), 1, label="a")
    store.add_clip(bytes(1000), 1)
    store.save_features(1, "key", np.ones(1000, np.uint8))
    assert store.load_features(1, "key").sum() == 1000
    assert store.load_features(1, "other key") is None
    store.add_clip(bytes(6000), 1, label="a")
    assert (list_ids(store), store.load_features(1, "key")) == ([1, 3], None)
    with pytest.raises(StoreFullError, match="buffer_mb"):
        store.add_clip(bytes(1), 1)
    assert list_ids(store) == [1, 3]


@pytest.mark.parametrize("seed", range(5))
def test_no_sequence_of_operations_exceeds_the_capacity_or_loses_a_labelled_clip(store, seed):
    rng = random.Random(seed)
    labelled_videos = {}
    for _ in range(80):
        content = rng.randbytes(rng.randint(1, 2500))
        stored_ids = list_ids(store)
        operation_draw = rng.random() if stored_ids else 0
        if operation_draw < 0.6:
            label = rng.choice([None, None, "a"])
            try:
                clip_id = store.add_clip(content, 1, label=label)
            except StoreFullError:
                assert sum(map(len, labelled_videos.values())) + len(content) > store.capacity_bytes
            else:
                if label:
                    labelled_videos[clip_id] = content
        elif operation_draw < 0.85:
            store.save_features(rng.choice(stored_ids), "key", np.frombuffer(content, np.uint8))
        else:
            clip_id = rng.choice(stored_ids)
            store.set_label([clip_id], None)
            labelled_videos.pop(clip_id, None)
        bytes_on_disk = sum(path.stat().st_size for path in store.directory.glob("*/*"))
        assert bytes_on_disk == store.get_disk_usage().total_bytes <= store.capacity_bytes
        labelled_ids = list_ids(store, labelled=True)
        stored_videos = {clip_id: store.get_video_path(clip_id).read_bytes() for clip_id in labelled_ids}
        assert stored_videos == labelled_videos


def test_a_disk_smaller_than_the_capacity_evicts_in_the_same_way(tmp_path, monkeypatch):
    def get_small_disk_usage(directory):
        """Report a disk with room for 5,000 bytes of clips."""
        used_bytes = sum(path.stat().st_size for path in directory.glob("clips/*"))
        return SimpleNamespace(free=DISK_RESERVE_BYTES + 5000 - used_bytes)

    store = ClipStore(tmp_path, capacity_mb=1000)
    monkeypatch.setattr(shutil, "disk_usage", get_small_disk_usage)
    for label in (None, "a", "a"):
        store.add_clip(bytes(2000), 1, label=label)
    with pytest.raises(StoreFullError, match="nearly full"):
        store.add_clip(bytes(2000), 1)
    assert list_ids(store) == [2, 3]
