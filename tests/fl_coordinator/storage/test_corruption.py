"""Lost and corrupted databases, version numbers after a restore, and the erasure of deleted data."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from cefhri.federation.coordinator_service import open_authority, open_registry, start_coordinator_service
from cefhri.federation.credentials import initialize_plant
from cefhri.operations.model_versions import reset_registry
from cefhri.operations.status import get_machine_status
from dev_support.fake_plant import COORDINATOR_NODE
from edge_models.errors import StorageError
from fl_coordinator.storage.database import CorruptedDatabaseError, get_marker_path
from fl_coordinator.storage.registry import ModelRegistry

PAGE_BYTES = 4096
SECRET = b"feature sums "
CORRUPTIONS = {
    "empty": lambda content: b"",
    "deleted": lambda content: None,
    "halved": lambda content: content[: len(content) // 2],
    "garbage": lambda content: random.Random(0).randbytes(len(content)),
    "zeroed": lambda content: bytes(len(content)),
    "write version": lambda content: content[:18] + b"\x81" + content[19:],
    "page": lambda content: content[:PAGE_BYTES] + b"\xff" * PAGE_BYTES + content[2 * PAGE_BYTES :],
}


def corrupt_file(path, kind):
    content = CORRUPTIONS[kind](path.read_bytes())
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)


def train_next_version(plant):
    """Change the labels of the client "one", and return the number of the version that follows."""
    plant.trainers["one"].label_revision += "1"
    return plant.run_training().version.number


@pytest.fixture
def trained_plant(plant):
    plant.add_client("one")
    plant.run_training()
    return plant


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_a_corrupted_registry_is_reported_and_its_reset_reuses_no_number(trained_plant, config, kind):
    corrupt_file(config.registry_path, kind)
    with (
        pytest.raises(CorruptedDatabaseError, match=r"restore it from a backup.*cefhri models reset"),
        start_coordinator_service(config),
    ):
        pass
    assert reset_registry(config) == 2
    trained_plant.restart_coordinator()
    assert train_next_version(trained_plant) == 2


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_a_corrupted_authority_is_reported_and_not_created_again(config, kind):
    initialize_plant(config, ["one"]).close()
    corrupt_file(config.authority_path, kind)
    for operation in (open_authority, get_machine_status, lambda config: initialize_plant(config, [])):
        with pytest.raises(CorruptedDatabaseError, match=r"authority\.db is damaged.*from a backup"):
            operation(config)


@pytest.mark.parametrize("kind", ["empty", "deleted", "garbage"])
def test_a_running_coordinator_stops_when_its_registry_is_lost(trained_plant, config, kind):
    corrupt_file(config.registry_path, kind)
    with pytest.raises(CorruptedDatabaseError):
        trained_plant.wait_until(lambda: False, timeout_s=10)


def test_corrupted_tensors_are_neither_served_nor_backed_up(trained_plant, config, tmp_path):
    with closing(sqlite3.connect(config.registry_path)) as connection, connection:
        connection.execute("UPDATE versions SET tensors = zeroblob(length(tensors))")
    with pytest.raises(CorruptedDatabaseError, match="version 1 does not match its checksum"):
        trained_plant.registry.copy_to(tmp_path / "copy.db")


def test_an_intact_registry_is_not_reset(trained_plant, config):
    with pytest.raises(StorageError, match="is not damaged"):
        reset_registry(config)


@pytest.mark.parametrize("was_started", [False, True])
def test_without_markers_a_missing_registry_is_created_only_if_the_plant_never_started(config, was_started):
    initialize_plant(config, []).close()
    get_marker_path(config.authority_path).unlink()
    if was_started:
        (config.coordinator_directory / "overview.json").write_text("{}")
        with pytest.raises(CorruptedDatabaseError, match="the file is missing"):
            open_registry(config)
    else:
        assert open_registry(config).get_next_version_number() == 1


@pytest.mark.parametrize("has_marker", [True, False])
def test_an_older_backup_reuses_no_version_number(trained_plant, config, tmp_path, has_marker):
    trained_plant.registry.copy_to(tmp_path / "backup.db")
    assert train_next_version(trained_plant) == 2
    trained_plant.stop_node(COORDINATOR_NODE)
    shutil.move(tmp_path / "backup.db", config.registry_path)
    if has_marker:
        trained_plant.trainers["one"].installed_tag = "v0000-zero"
        trained_plant.start_client("one")
    else:
        get_marker_path(config.registry_path).unlink()
    trained_plant.restart_coordinator()
    assert train_next_version(trained_plant) == 3


def test_a_replaced_checkpoint_is_erased_and_no_checkpoint_is_backed_up(tmp_path):
    registry = ModelRegistry(tmp_path / "registry.db")
    registry.save_checkpoint(SECRET * 10_000)
    registry.copy_to(tmp_path / "copy.db")
    registry.save_checkpoint(b"next")
    assert SECRET not in registry.path.read_bytes() + (tmp_path / "copy.db").read_bytes()


def test_a_checkpoint_that_was_deleted_without_overwriting_is_erased_on_opening(tmp_path):
    path = tmp_path / "registry.db"
    ModelRegistry.create_file(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA secure_delete = FAST")
        connection.execute("INSERT INTO unfinished VALUES (0, ?)", (SECRET * 10_000,))
        connection.execute("DELETE FROM unfinished")
    assert SECRET in path.read_bytes()
    ModelRegistry(path).close()
    assert SECRET not in path.read_bytes()


def test_commits_flush_the_deletion_of_the_journal(plant):
    synchronous_extra = 3
    assert plant.registry._fetch_rows("PRAGMA synchronous") == [(synchronous_extra,)]


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_the_updates_of_an_abandoned_run_are_deleted_at_the_next_start(plant, config, has_checkpoint):
    plant.add_client("one")
    plant.add_client("slow").stalled_phases = ("train",)
    plant.wait_for_progress(lambda progress: (progress.phase, progress.pending_ids) == ("train", {"slow"}))
    assert list(config.coordinator_directory.glob("updates/*/one.*"))
    if not has_checkpoint:
        plant.registry.save_checkpoint(b"")
    plant.restart_coordinator(round_count=2, min_client_count=3)
    plant.run_for(10)
    assert not list(config.coordinator_directory.glob("updates/*"))
