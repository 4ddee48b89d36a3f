"""Upgrading the schema of a clip database."""

import sqlite3
from contextlib import closing

import pytest

from cefhri.storage import _database
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.migrations import MIGRATIONS, apply_migrations, read_schema_version
from edge_models.errors import StorageError

LATEST_VERSION = max(MIGRATIONS)
ADD_NOTE_COLUMN = ("ALTER TABLE clips ADD COLUMN note TEXT", "UPDATE clips SET note = 'migrated'")


@pytest.fixture
def store(tmp_path):
    store = ClipStore(tmp_path, capacity_mb=1)
    store.add_clip(b"video", 1, label="red")
    return store


@pytest.fixture
def connection(store):
    with closing(sqlite3.connect(store.database_path)) as connection:
        yield connection


def test_opening_a_store_applies_each_pending_migration_once(store, connection, monkeypatch):
    monkeypatch.setitem(MIGRATIONS, LATEST_VERSION + 1, ADD_NOTE_COLUMN)
    for _ in range(2):
        migrated_store = ClipStore(store.directory, 1)
    assert read_schema_version(connection) == LATEST_VERSION + 1
    assert connection.execute("SELECT label, note FROM clips").fetchall() == [("red", "migrated")]
    assert migrated_store.add_clip(b"video", 1) == 2


def test_a_new_store_gets_every_migration(tmp_path, monkeypatch):
    monkeypatch.setitem(MIGRATIONS, LATEST_VERSION + 1, ADD_NOTE_COLUMN)
    with closing(sqlite3.connect(ClipStore(tmp_path, 1).database_path)) as connection:
        assert read_schema_version(connection) == LATEST_VERSION + 1
        assert connection.execute("SELECT note FROM clips").fetchall() == []


def test_a_failing_migration_is_rolled_back_and_the_earlier_ones_remain(store, connection, monkeypatch):
    failing_migration = ("DROP TABLE caches", "UPDATE clips SET label = 'blue'", "SELECT * FROM missing")
    monkeypatch.setitem(MIGRATIONS, LATEST_VERSION + 1, ADD_NOTE_COLUMN)
    monkeypatch.setitem(MIGRATIONS, LATEST_VERSION + 2, failing_migration)
    with pytest.raises(sqlite3.OperationalError, match="no such table: missing"):
        ClipStore(store.directory, 1)
    assert read_schema_version(connection) == LATEST_VERSION + 1
    assert connection.execute("SELECT label, note FROM clips").fetchall() == [("red", "migrated")]
    assert connection.execute("SELECT * FROM caches").fetchall() == []


def test_a_migration_that_another_process_has_just_applied_is_not_repeated(store, monkeypatch):
    class RacingConnection(sqlite3.Connection):
        """Lets another connection migrate just before this one takes the write lock."""

        def execute(self, statement):
            if statement == "BEGIN IMMEDIATE":
                ClipStore(store.directory, 1)
            return super().execute(statement)

    monkeypatch.setitem(MIGRATIONS, LATEST_VERSION + 1, ADD_NOTE_COLUMN)
    with closing(sqlite3.connect(store.database_path, factory=RacingConnection)) as connection:
        apply_migrations(connection)
        assert read_schema_version(connection) == LATEST_VERSION + 1


def test_an_up_to_date_store_opens_while_another_process_writes(store, connection, monkeypatch):
    monkeypatch.setattr(_database, "LOCK_TIMEOUT_S", 0)
    connection.execute("BEGIN IMMEDIATE")
    assert len(ClipStore(store.directory, 1).list_clips()) == 1


def test_a_newer_store_is_refused(store, connection):
    connection.execute("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match="Upgrade cefhri"):
        ClipStore(store.directory, 1)
