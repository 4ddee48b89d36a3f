"""Which clips may enter the per-label sums."""

import random
from pathlib import Path

import pytest

from cefhri.storage.clip import Clip
from cefhri.storage.disclosure import DisclosureControl


def disclose_clips(cell_directory, labels):
    """Select and record the disclosable clips among one clip for each of `labels`, and return them."""
    clips = [Clip(clip_id, 0, 1, 0, label, None, 1, None) for clip_id, label in enumerate(labels)]
    disclosure = DisclosureControl(cell_directory)
    disclosed_clips = disclosure.select_disclosable_clips(clips, set("abc"))
    disclosure.record_disclosure(disclosed_clips)
    return disclosed_clips


def test_a_new_clip_waits_for_a_second_of_its_label(tmp_path):
    clip_counts = [len(disclose_clips(tmp_path, labels)) for labels in ("aab", "aaba", "aabaa", "aabaab")]
    assert clip_counts == [2, 2, 4, 6]


@pytest.mark.parametrize("seed", range(10))
def test_no_sum_contains_one_clip_or_differs_by_one_from_the_previous_sum(tmp_path, seed):
    rng = random.Random(seed)
    labels = [None] * 15
    previous_ids = {label: set() for label in "abc"}
    for _ in range(60):
        labels[rng.randrange(15)] = rng.choice([None, *"abc"])
        disclosed_clips = disclose_clips(tmp_path, labels)
        assert disclosed_clips == disclose_clips(tmp_path, labels)
        assert len(disclosed_clips) >= sum(map(bool, labels)) - 6
        for label in {clip.label for clip in disclosed_clips}:
            clip_ids = {clip.id for clip in disclosed_clips if clip.label == label}
            assert 1 not in (len(clip_ids), len(clip_ids ^ previous_ids[label]))
            previous_ids[label] = clip_ids


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:5])])
def test_the_copy_replaces_a_lost_record(tmp_path, corrupt):
    disclose_clips(tmp_path, "aaa")
    corrupt(tmp_path / "summed.json")
    assert len(disclose_clips(tmp_path, "aaaa")) == 3


@pytest.mark.parametrize("seed", range(5))
def test_no_sum_differs_by_one_clip_even_if_the_record_and_its_copy_are_corrupted(tmp_path, seed):
    rng = random.Random(seed)
    clips = []
    trained_ids = set()
    previous_ids = set()
    disclosure = DisclosureControl(tmp_path, trained_ids.copy)
    for clip_id in range(30):
        if clips and rng.random() < 0.25:
            clips.remove(rng.choice(clips))
        else:
            clips.append(Clip(clip_id, 0, 1, 0, "a", None, 1, None))
        if clip_id % 10 == 4:
            for path in tmp_path.glob("summed*"):
                path.write_bytes(b'{"a": [')
        if disclosed_clips := disclosure.select_disclosable_clips(clips, {"a"}):
            clip_ids = {clip.id for clip in disclosed_clips}
            trained_ids |= clip_ids
            disclosure.record_disclosure(disclosed_clips)
            assert 1 not in (len(clip_ids), len(clip_ids ^ previous_ids))
            previous_ids = clip_ids
    assert max(previous_ids) > 24
