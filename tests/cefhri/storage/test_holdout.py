"""Splitting a cell's clips into training and test clips."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.holdout import MIN_SEPARATION_S, HoldoutSplit


class Split(NamedTuple):
    training_clips: list[Clip]
    test_clips: list[Clip]


def make_recorded_clip(clip_id, end_s, label):
    return Clip(clip_id, end_s, 3.2, 1.6, label, None, 1, None)


def make_imported_clip(clip_id, label, duration_s=2):
    return Clip(clip_id, 0, duration_s, 0, label, None, 1, f"video{clip_id}")


def split_clips(cell_directory, clips):
    """Split `clips` as a training run does, recording the training clips in `cell_directory`."""
    holdout = HoldoutSplit(ClipStore(cell_directory, 1))
    training_clips = holdout.select_training_clips(clips, holdout_fraction=0.2, min_training_count=10)
    holdout.mark_trained(clip.id for clip in training_clips)
    return Split(training_clips, holdout.select_test_clips(clips, clips))


def list_test_clip_ids(store):
    clips = store.list_clips()
    return [clip.id for clip in HoldoutSplit(store).select_test_clips(clips, clips)]


def test_a_fifth_of_each_label_is_held_out_and_stays_so(tmp_path):
    clips = [make_imported_clip(clip_id, "ab"[clip_id % 2]) for clip_id in range(1, 41)]
    assert [clip.id for clip in split_clips(tmp_path, clips[:20]).test_clips] == [1, 2, 3, 4]
    assert [clip.id for clip in split_clips(tmp_path, clips).test_clips] == [1, 2, 3, 4, 21, 22, 23, 24]


def test_the_minimum_number_of_training_clips_is_never_held_out(tmp_path):
    clips = [make_imported_clip(clip_id, "a") for clip_id in range(1, 12)]
    assert len(split_clips(tmp_path, clips).training_clips) == 10


def test_with_a_corrupted_record_no_stored_clip_is_a_test_clip(tmp_path):
    store = ClipStore(tmp_path, 1)
    store.add_clip(b"video", 2, label="a", import_digest="video")
    (tmp_path / "learnt.json").write_text("[1")
    assert list_test_clip_ids(ClipStore(tmp_path, 1)) == []


def test_the_json_record_of_format_2_is_imported(tmp_path):
    store = ClipStore(tmp_path, 1)
    for end_s in (103, 200, 300):
        store.add_clip(b"video", 3, label="red", recorded_at=end_s)
    (tmp_path / "learnt.json").write_text('{"2": [197, 200], "8": null, "9": [97, 100]}')
    assert list_test_clip_ids(ClipStore(tmp_path, 1)) == [3]
    assert not (tmp_path / "learnt.json").exists()


def test_concurrent_writers_lose_no_trained_clip(tmp_path):
    store = ClipStore(tmp_path, 1)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda clip_id: HoldoutSplit(store).mark_trained([clip_id]), range(1, 21)))
    assert HoldoutSplit(store).get_trained_clip_ids() == set(range(1, 21))


def test_a_clip_that_is_trimmed_before_its_parent_is_recorded_counts_as_trained(tmp_path):
    store = ClipStore(tmp_path, 1)
    store.add_clip(b"video", 3, label="red", import_digest="video")
    store.add_clip(b"part", 1, label="red", import_digest="part", parent_clip_id=1)
    HoldoutSplit(store).mark_trained([1])
    assert list_test_clip_ids(store) == []


def test_the_record_of_a_deleted_clip_is_pruned_with_its_last_neighbor(tmp_path):
    store = ClipStore(tmp_path, 1)
    for end_s in (100, 103, 200):
        store.add_clip(b"video", 3, label="red", recorded_at=end_s)
    holdout = HoldoutSplit(store)
    holdout.mark_trained([1, 3])
    for removed_ids, expected_ids in (([1, 3], {1}), ([2], set())):
        store.remove_clips(removed_ids)
        holdout.prune_record()
        assert holdout.get_trained_clip_ids() == expected_ids


def test_a_session_is_never_split(tmp_path):
    long_video = [make_imported_clip(clip_id, "a", 60) for clip_id in range(1, 12)]
    demonstration = [make_recorded_clip(20 + index, 3.2 * index, "b") for index in range(15)]
    assert split_clips(tmp_path, long_video + demonstration) == (long_video + demonstration, [])


def test_the_neighbor_of_a_deleted_training_clip_is_not_a_test_clip(tmp_path):
    store = ClipStore(tmp_path, 1)
    for end_s in (100, 103, 200):
        store.add_clip(b"video", 3, label="red", recorded_at=end_s)
    HoldoutSplit(store).mark_trained([1])
    store.remove_clips([1])
    HoldoutSplit(store).prune_record()
    assert list_test_clip_ids(store) == [3]


@pytest.mark.parametrize("seed", range(10))
def test_every_test_clip_is_separate_in_time_from_the_training_clips_of_every_run(tmp_path, seed):
    rng = random.Random(seed)
    long_gap_s = 300 if seed % 2 else 0
    clips = []
    trained_clips = set()
    end_s = 0
    for clip_id in range(1, 400):
        end_s += rng.choice([0, 3.2, 3.2, 3.2, 3.2, 8, long_gap_s])
        clips.append(make_recorded_clip(clip_id, end_s, rng.choice("abc")))
        if clip_id % 80 == 0:
            training_clips, test_clips = split_clips(tmp_path, clips)
            trained_clips.update(training_clips)
            assert len(training_clips) >= 0.8 * len(clips)
            for test_clip, trained_clip in itertools.product(test_clips, trained_clips):
                assert abs(test_clip.recorded_at - trained_clip.recorded_at) >= 4.8 + MIN_SEPARATION_S - 1e-6
    assert len(test_clips) >= 20
