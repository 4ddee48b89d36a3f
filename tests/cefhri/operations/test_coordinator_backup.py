"""Backing up and restoring a coordinator whose databases are damaged."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from cefhri.federation.coordinator_service import open_authority, open_registry
from cefhri.operations.backup import restore_backup
from cefhri.operations.coordinator_backup import back_up_coordinator
from cefhri.storage.process_lock import acquire_process_lock
from edge_models.errors import StorageError
from fl_coordinator.errors import CoordinatorError
from fl_coordinator.pki.authority import CertificateAuthority
from tests.samples import create_sample_config

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "stored" / "2"
BACKUP_PATH = SAMPLE_DIRECTORY / "coordinator.zip"


def change_record(content):
    """Change the root key or a version's tensors, which leaves every page valid."""
    return content.replace(b"PRIVATE KEY", b"PRIVATE KEZ").replace(b"data_offsets", b"data_offsetz")


DAMAGES = {
    "deleted": lambda content: None,
    "empty": lambda content: b"",
    "truncated": lambda content: content[:5000],
    "page": lambda content: content[:4096] + 4096 * b"?" + content[8192:],
    "record": change_record,
}


@pytest.fixture
def config(tmp_path):
    config = create_sample_config(tmp_path)
    shutil.copytree(SAMPLE_DIRECTORY / "plant" / "coordinator", config.coordinator_directory)
    open_registry(config).close()
    return config


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["authority.db", "registry.db"])
def test_a_damaged_database_is_not_backed_up_and_only_it_is_restored(config, tmp_path, name, damage):
    with closing(open_authority(config)) as authority:
        authority.revoke_member("cell1")
    with closing(open_registry(config)) as registry:
        registry.roll_back_version(0)
    path = config.coordinator_directory / name
    content = DAMAGES[damage](path.read_bytes())
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises((StorageError, CoordinatorError), match="cefhri restore"):
        back_up_coordinator(config, tmp_path / "worse.zip")
    assert not (tmp_path / "worse.zip").exists()

    result = restore_backup(config, BACKUP_PATH)
    assert [path.read_bytes() for path in result.quarantine_paths] == ([] if content is None else [content])
    with closing(open_authority(config)) as authority, closing(open_registry(config)) as registry:
        state = list(authority.get_members()), registry.get_selection().number
    assert state == ((["cell1"], 0) if name == "authority.db" else ([], 1))
    assert not path.stat().st_mode & 0o077


def test_nothing_is_restored_under_a_running_coordinator(config):
    config.registry_path.write_bytes(b"")
    with (
        acquire_process_lock(config.registry_path, "A coordinator"),
        pytest.raises(StorageError, match="already running"),
    ):
        restore_backup(config, BACKUP_PATH)


def test_a_registry_is_not_restored_beside_another_authority(tmp_path):
    config = create_sample_config(tmp_path)
    CertificateAuthority(config.authority_path, config.plant, create=True).close()
    with pytest.raises(StorageError, match="already holds a plant"):
        restore_backup(config, BACKUP_PATH)
