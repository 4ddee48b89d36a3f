"""The model versions that a cell keeps and serves."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from filelock import FileLock

from cefhri.storage.model_store import ModelStore
from dev_support.models import randomize_model
from edge_models.model_artifact import Model


@pytest.fixture
def model_store(tmp_path, base_model):
    return ModelStore(tmp_path, base_model)


def install_versions(model_store, *version_numbers):
    for number in version_numbers:
        model_store.install_version(f"v{number}", randomize_model(model_store.base_model, number))


def test_a_new_cell_serves_the_base_model(model_store):
    assert model_store.load_current().model is model_store.base_model
    assert Model.load(model_store.current_link).manifest.version == 0


def test_the_last_installed_version_is_served_and_three_are_kept(model_store, tmp_path, base_model):
    install_versions(model_store, 5, 6, 7, 1)
    assert ModelStore(tmp_path, base_model).load_current().tag == "v1"
    assert {path.name for path in tmp_path.glob("models/v*")} == {"v6", "v7", "v1"}


def test_a_corrupted_version_falls_back_to_the_previous_one_until_it_is_reinstalled(model_store, caplog):
    install_versions(model_store, 1, 2)
    (model_store.current_link / "weights.safetensors").write_bytes(b"junk")
    assert model_store.load_current().model.manifest.version == 1
    assert "damaged" in caplog.text
    install_versions(model_store, 2)
    assert model_store.load_current().model.manifest.version == 2


def test_a_change_of_model_settings_can_be_undone(model_store, tmp_path, base_model):
    install_versions(model_store, 1)
    preprocessing = base_model.manifest.preprocessing.model_copy(update={"sample_rate_hz": 10})
    manifest = base_model.manifest.model_copy(update={"preprocessing": preprocessing})
    incompatible_model = replace(base_model, manifest=manifest)
    assert ModelStore(tmp_path, incompatible_model).load_current().model is incompatible_model
    assert model_store.load_current().tag == "v1"


def test_a_valid_model_is_loaded_while_another_process_holds_the_lock(model_store, tmp_path):
    install_versions(model_store, 1)
    with ThreadPoolExecutor(1) as executor, FileLock(tmp_path / "models" / ".lock"):
        assert executor.submit(model_store.load_current).result(timeout=30).tag == "v1"


def test_a_model_is_served_while_a_stopped_process_is_installing_another(model_store, tmp_path, monkeypatch):
    monkeypatch.setattr("cefhri.storage.model_store.REPAIR_LOCK_TIMEOUT_S", 0)
    base_tag = model_store.load_current().tag
    (tmp_path / "models" / "v1").mkdir()
    with ThreadPoolExecutor(1) as executor, FileLock(tmp_path / "models" / ".lock"):
        assert executor.submit(model_store.load_current).result(timeout=30).tag == base_tag


def test_the_files_of_the_base_model_are_written_again(model_store):
    model_store.load_current()
    shutil.rmtree(model_store.current_link.resolve())
    model_store.load_current()
    assert Model.load(model_store.current_link).manifest.version == 0


def test_a_flipped_bit_in_the_weights_is_detected(model_store):
    install_versions(model_store, 1, 2)
    weights_path = model_store.current_link / "weights.safetensors"
    content = bytearray(weights_path.read_bytes())
    content[-4] ^= 1
    weights_path.write_bytes(content)
    assert model_store.verify_current_tag() == "v1"
