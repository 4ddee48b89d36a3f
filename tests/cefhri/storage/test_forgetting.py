"""A forgotten clip leaves none of its frames in other clips."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from cefhri.labelling.annotation_service import AnnotationEdit, AnnotationService
from cefhri.operations.backup import back_up_cell, restore_backup
from cefhri.recognition.recorder import ClipRecorder
from cefhri.storage.cell import open_clip_store
from cefhri.storage.embeddings import ClipEmbedding
from cefhri.storage.forgetting import forget_clips
from cefhri.storage.holdout import HoldoutSplit
from dev_support.recorded_clips import add_indexed_frames, make_indexed_pixels, read_frame_indices
from dev_support.waiting import wait_until
from edge_models.roi import Region
from edge_models.tracking.scene import Person, PersonCrop, Scene
from edge_models.video.encoding import encode_mp4


@pytest.fixture
def store(config):
    return open_clip_store(config, "press")


@pytest.fixture
def record_clips(store, base_model):
    """Records one camera's frames 0 to 47, which become three clips for each track."""

    def record_camera(**options):
        with closing(ClipRecorder(store, base_model.manifest)) as recorder:
            add_indexed_frames(recorder, range(48), **options)
        return recorder

    return record_camera


def forget_ids(store, *clip_ids, **options):
    return forget_clips(store, store.require_clips(clip_ids), **options)


def span(start_index, stop_index):
    return list(range(start_index, stop_index))


@pytest.mark.parametrize("arrival_period_s", [0.2, 0.01, -5])
def test_the_next_clip_loses_its_context_and_other_cameras_lose_nothing(
    store, record_clips, arrival_period_s
):
    for _ in range(2):
        record_clips(arrival_period_s=arrival_period_s)
    store.set_label([3], "red")
    HoldoutSplit(store).mark_trained([3])
    store.save_features(3, "key", np.ones(9))
    store.embeddings.save_embedding(3, ClipEmbedding("hash", (2,), np.ones(2)))
    (old_clip,) = store.get_clips([3])
    expected = read_frame_indices(store) | {3: span(32, 48)}
    del expected[2]

    forget_ids(store, 2)
    assert read_frame_indices(store) == expected
    (clip,) = store.get_clips([3])
    assert (clip.label, clip.key, clip.duration_s, clip.context_duration_s) == ("red", old_clip.key, 3.2, 0)
    assert not list(store.directory.glob("cache/*"))
    assert not len(store.embeddings.load_pool("hash").clip_ids)
    assert store.count_forgotten_trained_clips() == 1


def test_clips_without_stream_positions_are_matched_by_time(store):
    for stop_index in (16, 32, 48):
        indices = range(max(0, stop_index - 24), stop_index)
        mp4 = encode_mp4(map(make_indexed_pixels, indices), 5)
        store.add_clip(mp4, 3.2, (len(indices) - 16) / 5, recorded_at=1000 + stop_index / 5)
    store.add_clip(encode_mp4(map(make_indexed_pixels, range(5)), 5), 1, recorded_at=1001)
    assert forget_ids(store, 1).uncertain_ids == [4]
    assert read_frame_indices(store) == {2: span(16, 32), 3: span(24, 48), 4: span(0, 5)}


@pytest.mark.parametrize("clip_interval_s", [0, 10, -3600])
def test_clips_without_stream_positions_are_matched_by_content_if_their_times_are_wrong(
    store, clip_interval_s
):
    for number, stop_index in enumerate((24, 124, 40, 140)):
        mp4 = encode_mp4(map(make_indexed_pixels, range(stop_index - 24, stop_index)), 5)
        store.add_clip(mp4, 3.2, 1.6, recorded_at=10_000 + number * clip_interval_s)
    forget_ids(store, 1)
    assert read_frame_indices(store) == {2: span(100, 124), 3: span(24, 40), 4: span(116, 140)}


def test_a_labelled_span_keeps_its_label_with_less_than_half_of_its_frames(store, base_model):
    with closing(ClipRecorder(store, base_model.manifest)) as recorder:
        add_indexed_frames(recorder, range(48))
        clip_id = recorder.label_span("red", 12 / 5, 39 / 5).result()
    forget_ids(store, 2)
    assert read_frame_indices(store)[clip_id] == span(32, 40)
    assert store.count_clips_by_label() == {"red": 1}


def test_a_terminal_is_asked_before_a_labelled_clip_that_was_not_named_is_removed(
    store, base_model, config_path
):
    with closing(ClipRecorder(store, base_model.manifest)) as recorder:
        add_indexed_frames(recorder, range(16))
        recorder.label_span("red", 4 / 5, 12 / 5)
    command = [sys.executable, "-m", "cefhri", "clips", "forget", "1", "--config", config_path]
    controller, terminal = os.openpty()
    with os.fdopen(controller, "wb", buffering=0) as keyboard, os.fdopen(terminal, "rb") as stdin:
        keyboard.write(b"n\n")
        result = subprocess.run(command, stdin=stdin, capture_output=True, text=True)
    assert (result.returncode, len(store.list_clips())) == (1, 2)
    assert "and the labelled clips 2," in result.stderr


@pytest.mark.parametrize("seed", range(6))
def test_no_labelled_span_or_trim_keeps_a_forgotten_frame(store, base_model, seed):
    rng = random.Random(seed)
    with closing(ClipRecorder(store, base_model.manifest)) as recorder:
        add_indexed_frames(recorder, range(48))
        for _ in range(3):
            start_index = rng.randrange(40)
            recorder.label_span("red", start_index / 5, min(47, start_index + rng.randrange(3, 25)) / 5)
    service = AnnotationService(store, base_model.manifest)
    service.trim_clip(3, AnnotationEdit(None, "blue"), rng.randrange(10) / 5, 3.0)
    clip = rng.choice(store.list_clips())
    old_indices = read_frame_indices(store)
    forgotten_indices = set(old_indices.pop(clip.id)[round(5 * clip.context_duration_s) :])

    forget_ids(store, clip.id)
    new_indices = read_frame_indices(store)
    for clip_id, indices in old_indices.items():
        if forgotten_indices.isdisjoint(indices):
            assert new_indices[clip_id] == indices
        else:
            assert set(new_indices.get(clip_id, ())) <= set(indices) - forgotten_indices


def test_forgetting_unlabelled_clips_keeps_a_labelled_clips_own_frames(store, base_model):
    with closing(ClipRecorder(store, base_model.manifest)) as recorder:
        add_indexed_frames(recorder, range(32))
        recorder.label_span("red", 20 / 5, 29 / 5)
    forget_ids(store, 1, 2, keep_labelled=True)
    assert read_frame_indices(store) == {3: span(20, 30)}


def test_another_persons_clip_goes_only_if_its_crop_shows_the_forgotten_person(store, record_clips):
    def make_scene(index):
        people = []
        for track_id, left in enumerate((0.1, 0.25, 0.7), start=1):
            box, window = Region(left, 0.2, left + 0.1, 0.8), Region(left - 0.1, 0, left + 0.2, 1)
            people.append(Person(track_id, box, "", PersonCrop(make_indexed_pixels(index), window, box)))
        return Scene(tuple(people))

    record_clips(make_scene=make_scene)
    result = forget_ids(store, 4)
    assert [clip.id for clip in result.removed_clips] == [5]
    indices = read_frame_indices(store)
    assert [indices[clip_id][0] for clip_id in (6, 7, 8, 9)] == [8, 32, 32, 24]


def test_a_running_recorder_does_not_store_forgotten_frames_again(store, base_model):
    with closing(ClipRecorder(store, base_model.manifest)) as recorder:
        add_indexed_frames(recorder, range(20))
        wait_until(store.list_clips)
        forget_ids(store, 1)
        add_indexed_frames(recorder, range(20, 32))
    assert read_frame_indices(store) == {2: span(16, 32)}


@pytest.mark.parametrize("is_damaged_first", [False, True])
def test_a_restore_of_a_neighbor_brings_no_forgotten_frame_back(
    config, store, record_clips, tmp_path, is_damaged_first
):
    record_clips()
    store.set_label([2, 3], "red")
    back_up_cell(config, "press", tmp_path / "cell.zip")
    with zipfile.ZipFile(tmp_path / "cell.zip") as archive:
        truncated_mp4 = archive.read("clips/3.mp4")[:-50]
    if is_damaged_first:
        store.get_video_path(3).write_bytes(truncated_mp4)
    forget_ids(store, 2)
    assert store.get_video_path(3).exists() != is_damaged_first
    store.get_video_path(3).unlink(missing_ok=True)
    restore_backup(config, tmp_path / "cell.zip")
    assert read_frame_indices(store) == {1: span(0, 16), 3: span(32, 48)}


def test_a_shortened_clip_gets_its_label_back_after_the_database_is_lost(
    config, store, record_clips, tmp_path
):
    record_clips()
    store.set_label([2, 3], "red")
    back_up_cell(config, "press", tmp_path / "cell.zip")
    forget_ids(store, 2)
    store.database_path.unlink()
    restore_backup(config, tmp_path / "cell.zip")
    assert read_frame_indices(store) == {1: span(0, 16), 3: span(32, 48)}
    assert [clip.label for clip in store.list_clips()] == [None, "red"]


def forget_on_full_disk(cell_directory, clip_id, config_path, tmp_path):
    """Run `cefhri clips forget` with `cell_directory` on a tmpfs that has no free space."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("This user cannot mount a tmpfs in a mount namespace.")
    script = """
        cp -a "$CELL" "$COPY" && mount -t tmpfs -o size=1m none "$CELL" && cp -a "$COPY/." "$CELL" || exit
        ! cat /dev/zero > "$CELL/filler" 2> /dev/null || exit
        "$PYTHON" -m cefhri clips forget "$CLIP" --config "$CONFIG" || exit
        rm -r "$COPY" "$CELL/filler" && cp -a "$CELL" "$COPY" && umount "$CELL" && rm -r "$CELL"
        mv "$COPY" "$CELL"
    """
    variables = {"CELL": cell_directory, "COPY": tmp_path / "copy", "PYTHON": sys.executable}
    variables |= {"CLIP": str(clip_id), "CONFIG": config_path}
    subprocess.run([*unshare, "sh", "-c", script], env=os.environ | variables, check=True)


def test_forgetting_works_on_a_full_disk(config, config_path, store, record_clips, tmp_path):
    record_clips()
    store.set_label([2, 3], "red")
    back_up_cell(config, "press", tmp_path / "cell.zip")
    forget_on_full_disk(store.directory, 2, config_path, tmp_path)
    assert restore_backup(config, tmp_path / "cell.zip").deleted_count == 1
    assert read_frame_indices(store) == {1: span(0, 16), 3: span(32, 48)}


def test_forgetting_migrates_a_store_of_format_1_on_a_full_disk(config, config_path, tmp_path):
    cell_directory = config.get_cell_directory("press")
    shutil.copytree(Path(__file__).parents[2] / "stored/1/plant/cells/cell1", cell_directory)
    with closing(sqlite3.connect(cell_directory / "clips.db")) as connection:
        expected = connection.execute("SELECT id, label FROM clips WHERE id != 2 ORDER BY id").fetchall()
    forget_on_full_disk(cell_directory, 2, config_path, tmp_path)
    store = open_clip_store(config, "press")
    store.check_database()
    assert [(clip.id, clip.label) for clip in store.list_clips()] == expected
    assert not store.get_video_path(2).exists()
