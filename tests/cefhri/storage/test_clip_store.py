"""Storing clips and cached features, and the named queries on them."""

import sqlite3

import numpy as np
import pytest

from cefhri.storage.clip import ClipState
from cefhri.storage.clip_store import ClipStore
from edge_models.errors import StorageError
from edge_models.utils.files import atomic_write


@pytest.fixture
def store(tmp_path):
    return ClipStore(tmp_path / "cell", capacity_mb=0.01)


@pytest.fixture
def annotated_store(store):
    """Clips 1 and 2 are labelled, 3 is skipped, 4 and 5 are pseudo-labelled, and 6 has nothing."""
    for _ in range(6):
        store.add_clip(b"video", 1)
    store.set_labels({1: "red", 2: "blue", 3: None}, mark_skipped=True)
    store.set_pseudo_labels({4: "red", 5: "blue"})
    return store


def get_ids(clips):
    return [clip.id for clip in clips]


def test_labelling_a_missing_clip_labels_none(store):
    store.add_clip(b"x", 1)
    with pytest.raises(StorageError, match="no clip 7"):
        store.set_label([1, 7], "a")
    assert store.list_clips(labelled=True) == []


def test_a_corrupted_feature_cache_is_a_miss(store):
    store.save_features(store.add_clip(b"x", 1), "key", np.ones(9))
    next(store.directory.glob("cache/*")).write_bytes(b"junk")
    assert store.load_features(1, "key") is None


def test_videos_whose_database_is_lost_are_not_overwritten(store):
    store.add_clip(b"x", 1, label="a")
    store.database_path.unlink()
    with pytest.raises(StorageError, match="is gone"):
        ClipStore(store.directory, 1)


def test_an_existing_directory_is_closed_to_other_users(tmp_path):
    tmp_path.chmod(0o755)
    assert ClipStore(tmp_path, 1).directory.stat().st_mode & 0o077 == 0


def test_a_pseudo_label_never_overwrites_or_outlasts_an_annotation(store):
    for _ in range(4):
        store.add_clip(b"video", 1)
    store.set_labels({1: "red", 2: None}, mark_skipped=True)
    store.set_pseudo_labels(dict.fromkeys(range(1, 5), "blue"))
    store.set_label([3], "green")
    labels = [(clip.label, clip.pseudo_label) for clip in store.list_clips()]
    assert labels == [("red", None), (None, None), ("green", None), (None, "blue")]


def test_a_repeated_import_keeps_a_correction_unless_the_imported_label_has_changed(store):
    store.set_label([store.add_clip(b"video", 1, label="red", import_digest="file")], "green")
    for imported_label, expected in (("red", "green"), ("blue", "blue")):
        store.add_clip(b"video", 1, label=imported_label, import_digest="file")
        assert [clip.label for clip in store.list_clips()] == [expected]


@pytest.mark.parametrize(
    ("state", "filters", "expected_ids"),
    [
        (ClipState.LABELLED, {}, [2, 1]),
        (ClipState.SKIPPED, {}, [3]),
        (ClipState.PSEUDO_LABELLED, {}, [5, 4]),
        (ClipState.UNANNOTATED, {}, [6, 5]),
        (ClipState.UNANNOTATED, {"before_id": 5}, [4]),
        (ClipState.LABELLED, {"action_id": "red"}, [1]),
        (ClipState.PSEUDO_LABELLED, {"action_id": "red"}, [4]),
    ],
)
def test_a_page_has_the_newest_matching_clips(annotated_store, state, filters, expected_ids):
    assert get_ids(annotated_store.list_clips_page(state, limit=2, **filters)) == expected_ids


def test_pseudo_labelled_clips_are_listed_oldest_first(annotated_store):
    assert get_ids(annotated_store.list_pseudo_labelled_clips()) == [4, 5]


def test_compare_and_set_changes_only_the_clips_with_the_expected_annotation(annotated_store):
    changes = {1: ("red", ""), 2: ("red", "green"), 3: ("", None), 4: (None, "green")}
    assert annotated_store.compare_and_set_annotations(changes) == [1, 3, 4]
    annotations = [clip.annotation for clip in annotated_store.get_clips(changes)]
    assert annotations == ["", "blue", None, "green"]


def test_a_commit_syncs_the_directory_after_it_unlinks_the_journal(store):
    with store._database.open_connection() as connection:
        settings = connection.execute("SELECT * FROM pragma_journal_mode, pragma_synchronous").fetchone()
    assert settings == ("delete", 3)


def test_cached_features_are_written_without_the_write_lock(store, monkeypatch):
    def label_and_write(path):
        store.set_label([1], "red")
        return atomic_write(path)

    store.add_clip(b"video", 1)
    monkeypatch.setattr("cefhri.storage._database.LOCK_TIMEOUT_S", 0)
    monkeypatch.setattr("cefhri.storage.clip_store.atomic_write", label_and_write)
    store.save_features(1, "key", np.ones(9))
    assert (store.count_clips_by_label(), store.load_features(1, "key").sum()) == ({"red": 1}, 9)


def test_the_cost_of_an_insert_does_not_depend_on_the_number_of_clips(tmp_path, monkeypatch):
    def connect_and_count_steps(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(None), 1)
        return connection

    connect, steps, step_counts = sqlite3.connect, [], []
    monkeypatch.setattr(sqlite3, "connect", connect_and_count_steps)
    store = ClipStore(tmp_path, capacity_mb=1)
    for _ in range(30):
        steps.clear()
        store.add_clip(b"video", 1)
        step_counts.append(len(steps))
    assert step_counts[-1] == step_counts[2]


def test_importing_a_video_again_replaces_its_damaged_file(store):
    path = store.get_video_path(store.add_clip(b"video", 1, label="red", import_digest="file"))
    path.write_bytes(b"vid")
    store.add_clip(b"video", 1, label="red", import_digest="file")
    assert path.read_bytes() == b"video"
