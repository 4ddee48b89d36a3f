"""A process whose database calls are isolated never holds a lock."""

import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage import database_process
from cefhri.storage.cell import open_clip_store
from cefhri.storage.database_process import isolate_database_calls
from cefhri.storage.embeddings import ClipEmbedding
from cefhri.storage.holdout import HoldoutSplit
from dev_support.synthetic import COLORS, make_frames
from dev_support.waiting import wait_until
from edge_models.errors import StorageError
from edge_models.video.encoding import encode_mp4


@pytest.fixture
def forbid_connections(monkeypatch):
    """Returns a function after which this process cannot open a clip database."""
    connect = sqlite3.connect

    def connect_unless_clip_database(database, *arguments, **options):
        assert "clips.db" not in str(database)
        return connect(database, *arguments, **options)

    return lambda: monkeypatch.setattr(sqlite3, "connect", connect_unless_clip_database)


def test_results_and_errors_cross_the_process_boundary_and_a_dead_child_is_restarted(
    config, forbid_connections
):
    open_clip_store(config, "press").add_clip(b"video", 1)
    forbid_connections()
    with isolate_database_calls():
        store = open_clip_store(config, "press")
        store.save_features(1, "key", np.ones(3))
        store.set_pseudo_labels({1: "red"})
        store.embeddings.save_embedding(1, ClipEmbedding("hash", (2,), np.ones(2)))
        HoldoutSplit(store).mark_trained([1])

        child = database_process._active_process._process
        os.kill(child.pid, signal.SIGKILL)
        wait_until(lambda: child.poll() is not None)
        assert store.load_features(1, "key").sum() == 3
        store.database_path.unlink()
        with pytest.raises(StorageError, match=r"is gone.*cefhri restore"):
            store.list_clips()


def test_a_restarted_child_does_not_inherit_the_priority_of_a_background_thread(config):
    with isolate_database_calls(), ThreadPoolExecutor(1, initializer=os.nice, initargs=(1,)) as executor:
        store = open_clip_store(config, "press")
        database_process._active_process.close()
        executor.submit(store.list_clips).result()
        assert os.getpriority(os.PRIO_PROCESS, database_process._active_process._process.pid) == os.nice(0)


@pytest.mark.slow
def test_a_trainer_opens_no_connection_during_a_whole_training_run(config, forbid_connections):
    config = config.with_overrides(cell={"auto_label": True})
    store = open_clip_store(config, "press")
    for seed, color in enumerate(6 * list(COLORS)):
        mp4 = encode_mp4(make_frames(color, seed=seed), 5)
        store.add_clip(mp4, 2, label=color if seed < 15 else None, import_digest=str(seed))
    forbid_connections()
    with isolate_database_calls():
        assert SimulatedPlant(config, config.build_plan(), ["press"]).run_training().version
