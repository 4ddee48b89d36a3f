"""`cefhri clips list` and `cefhri clips forget`."""

import json
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest
from typer.testing import CliRunner

from cefhri.cli import app
from cefhri.storage.cell import open_clip_store
from cefhri.storage.embeddings import ClipEmbedding
from cefhri.storage.holdout import HoldoutSplit


@pytest.fixture
def store(config):
    return open_clip_store(config, "press")


def invoke_clips(config_path, *arguments, stdin=""):
    return CliRunner().invoke(app, ["clips", *arguments, "--config", str(config_path)], input=stdin)


def test_the_json_listing_has_the_released_keys(store, config_path):
    store.add_clip(b"video", 2, 1, "red", "blue", recorded_at=100)
    expected_clip = {
        "id": 1,
        "recorded_at": 100,
        "duration_s": 2,
        "lead_in_s": 1,
        "label": "red",
        "seen_as": "blue",
        "bytes": 5,
        "origin": None,
        "model_label": None,
        "skipped": False,
        "framing": "frame",
        "path": str(store.get_video_path(1)),
    }
    listing = json.loads(invoke_clips(config_path, "list", "--json").stdout)
    assert listing == {"clips": [expected_clip], "bytes": {"labelled": 5, "unlabelled": 0, "caches": 0}}


def test_the_text_listing_shows_each_annotation_state(store, config_path):
    for predicted_label in (None, None, None, "green", None):
        store.add_clip(b"video", 1, predicted_label=predicted_label)
    store.set_labels({1: "red", 2: None}, mark_skipped=True)
    store.set_pseudo_labels({3: "blue"})
    *clip_lines, summary = invoke_clips(config_path, "list").stdout.splitlines()
    labels = [line.split("  1.0 s  ")[1][:32].rstrip() for line in clip_lines]
    assert labels == ["red", "(skipped)", "blue (model-labelled)", "(seen as green)", "(seen as unknown)"]
    assert summary.startswith("5 clips.")


def test_forgetting_leaves_nothing_of_a_clip_on_the_disk(store, config_path):
    secret = np.frombuffer(b"a worker" * 200, np.float16)
    for label in ("red", None):
        clip_id = store.add_clip(
            secret.tobytes(), 1, label=label, embedding=ClipEmbedding("b", (800,), secret)
        )
        store.save_features(clip_id, "key", secret)
    (store.directory / "unsent.safetensors").write_bytes(secret.tobytes())
    HoldoutSplit(store).mark_trained([1])
    store.add_clip(b"another", 1)
    # This is the state after a crash between deleting a clip's row and deleting its files.
    with closing(sqlite3.connect(store.database_path)) as connection:
        connection.executescript("PRAGMA secure_delete = ON; DELETE FROM clips WHERE id = 2")

    assert invoke_clips(config_path, "forget", "1").exit_code == 0
    remaining_files = [path for path in store.directory.rglob("*") if path.is_file()]
    assert not [path for path in remaining_files if b"a worker" in path.read_bytes()]
    assert store.get_video_path(3).read_bytes() == b"another"


def test_forgetting_by_time_asks_before_it_deletes_labelled_clips(store, config_path):
    def invoke_forget(*options, stdin=""):
        """Return the command's exit code, and the ids of the remaining clips."""
        exit_code = invoke_clips(config_path, "forget", *options, stdin=stdin).exit_code
        return exit_code, [clip.id for clip in store.list_clips()]

    noon_s = time.mktime((2030, 5, 17, 12, 0, 0, 0, 0, -1))
    for offset_s, label in ((-5, None), (1, "red"), (30, None), (61, None), (70, None)):
        store.add_clip(b"video", 3, label=label, recorded_at=noon_s + offset_s)
    one_minute = ("--since", "2030-05-17 12:00", "--until", "2030-05-17 12:01")
    refused = (1, [1, 2, 3, 4, 5])
    assert invoke_forget() == refused
    assert invoke_forget("1", "99") == refused
    assert invoke_forget(*one_minute, stdin="n\n") == refused
    assert invoke_forget(*one_minute, "--unlabelled") == (0, [1, 2, 5])
    assert invoke_forget(*one_minute, stdin="y\n") == (0, [1, 5])
