"""Schema migrations and transactions, on the registry with a second migration that the tests supply."""

import sqlite3
from contextlib import closing

import pytest

from fl_coordinator.errors import RegistryError
from fl_coordinator.storage.members import MemberStore
from fl_coordinator.storage.registry import ModelRegistry

ADD_COMMENTS = (
    "CREATE TABLE comments (text TEXT NOT NULL)",
    "INSERT INTO comments SELECT key FROM settings WHERE key = 'request'",
)


def open_with_migrations(path, extra_migrations):
    """Open a registry as a later release would that has `extra_migrations`."""

    class LaterRegistry(ModelRegistry):
        migrations = {**ModelRegistry.migrations, **extra_migrations}  # noqa: RUF012

    return LaterRegistry(path)


def run_query(path, query):
    """Return the first column of the result of `query`, read through a separate connection."""
    with closing(sqlite3.connect(path)) as connection:
        return [row[0] for row in connection.execute(query)]


@pytest.fixture
def registry_path(tmp_path):
    """A registry of format 1 that holds a request."""
    path = tmp_path / "registry.db"
    with closing(ModelRegistry(path)) as registry:
        registry.request_run(deadline_s=5)
    return path


@pytest.mark.parametrize("database_type", [ModelRegistry, MemberStore])
def test_new_database_has_format_1_and_is_private(database_type, tmp_path):
    path = tmp_path / "coordinator" / "new.db"
    database_type(path).close()
    assert run_query(path, "PRAGMA user_version") == [1]
    assert path.stat().st_mode & 0o777 == 0o600
    assert path.parent.stat().st_mode & 0o777 == 0o700


def test_migration_is_applied_once_and_keeps_the_data(registry_path):
    for _ in range(2):
        with closing(open_with_migrations(registry_path, {2: ADD_COMMENTS})) as registry:
            assert registry.get_run_request_deadline_s() == 5
    assert run_query(registry_path, "PRAGMA user_version") == [2]
    assert run_query(registry_path, "SELECT text FROM comments") == ["request"]


def test_new_database_gets_all_migrations_in_order(tmp_path):
    path = tmp_path / "new.db"
    open_with_migrations(path, {3: ["INSERT INTO comments VALUES ('third')"], 2: ADD_COMMENTS}).close()
    assert run_query(path, "PRAGMA user_version") == [3]
    assert run_query(path, "SELECT text FROM comments") == ["third"]


def test_failing_migration_is_rolled_back_completely(registry_path):
    failing_migration = [*ADD_COMMENTS, "DELETE FROM settings", "INSERT INTO comments VALUES (NULL)"]
    with pytest.raises(RegistryError, match=r"cannot be migrated to format 2 .*NOT NULL"):
        open_with_migrations(registry_path, {2: failing_migration})
    assert run_query(registry_path, "PRAGMA user_version") == [1]
    assert "comments" not in run_query(registry_path, "SELECT name FROM sqlite_master")
    with closing(ModelRegistry(registry_path)) as registry:
        assert registry.get_run_request_deadline_s() == 5


def test_failing_migration_keeps_the_earlier_ones(registry_path):
    with pytest.raises(RegistryError, match="format 3"):
        open_with_migrations(registry_path, {2: ADD_COMMENTS, 3: ["DROP TABLE comments", "NOT SQL"]})
    assert run_query(registry_path, "PRAGMA user_version") == [2]
    assert run_query(registry_path, "SELECT text FROM comments") == ["request"]


def test_newer_format_is_rejected_and_left_unchanged(registry_path):
    open_with_migrations(registry_path, {2: ADD_COMMENTS}).close()
    content = registry_path.read_bytes()
    with pytest.raises(RegistryError, match=r"has format 2, but this cefhri reads 1\. Upgrade"):
        ModelRegistry(registry_path)
    assert registry_path.read_bytes() == content


def test_corrupted_file_is_reported_with_a_hint(registry_path):
    registry_path.write_bytes(b"not a database" * 100)
    with pytest.raises(RegistryError, match=r"is damaged .* backup"):
        ModelRegistry(registry_path)


def test_exception_rolls_back_the_writes_of_nested_transactions(registry_path):
    with closing(ModelRegistry(registry_path)) as registry:
        with pytest.raises(RegistryError, match="no model version 7"), registry.begin_transaction():
            registry.request_run(deadline_s=9)
            registry.pin_version(7)
        assert registry.get_run_request_deadline_s() == 5


def test_only_writes_of_other_connections_count_as_external_changes(registry_path):
    with (
        closing(ModelRegistry(registry_path)) as registry,
        closing(ModelRegistry(registry_path)) as other_registry,
    ):
        assert registry.poll_external_changes()
        registry.request_run(deadline_s=6)
        assert not registry.poll_external_changes()
        other_registry.request_run(deadline_s=7)
        assert registry.poll_external_changes()
