"""The keys of the build cache, and its eviction."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from edge_models.errors import ModelError
from edge_models.export import build_cache, cache_eviction
from edge_models.export.build_cache import BUILD_SOURCES, PACKAGE_DIRECTORY, list_source_files
from edge_models.export.build_cache import _run_build_worker as run_build_worker
from edge_models.export.cache_eviction import lock_entry

PRINT_WORKER_MODULES = """
import sys
import edge_models.export.build_worker, edge_models.export.onnx_export
import edge_models.export.detector_export, edge_models.nn.factory
from edge_models.families import FAMILIES
for family in FAMILIES:
    family.import_network_class(), family.import_head_class()
for name, module in sys.modules.items():
    if name.startswith("edge_models."):
        print(module.__file__)
"""


def test_sources_cover_every_module_that_the_worker_imports():
    output = subprocess.check_output([sys.executable, "-c", PRINT_WORKER_MODULES], text=True)
    imported_files = {Path(line).resolve() for line in output.splitlines()}
    hashed_files = {path.resolve() for path in list_source_files(PACKAGE_DIRECTORY, BUILD_SOURCES)}
    assert {path.name for path in imported_files - hashed_files} == {"errors.py"}


@pytest.mark.parametrize("source", ["missing.py", "missing", "empty"])
def test_source_without_python_files_is_an_error(source, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(RuntimeError, match="matches no Python file"):
        list_source_files(tmp_path, [source])


@pytest.mark.parametrize(
    ("relative_path", "changes_key"),
    [
        ("schema.py", True),
        ("video/motion.py", True),
        ("nn/layers/new.py", True),
        ("evaluation/clips.py", False),
    ],
)
def test_cache_key_changes_with_the_build_sources_only(relative_path, changes_key, tmp_path, monkeypatch):
    package_copy = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "edge_models")
    monkeypatch.setattr(build_cache, "PACKAGE_DIRECTORY", package_copy)
    original_entry = build_cache._get_entry_directory("int8")
    (package_copy / relative_path).parent.mkdir(exist_ok=True)
    (package_copy / relative_path).write_text("CHANGED = True\n")
    assert (build_cache._get_entry_directory("int8") != original_entry) == changes_key


def test_cache_key_changes_with_the_version_of_a_library(tmp_path, monkeypatch):
    original_entry = build_cache._get_entry_directory("int8")
    (tmp_path / "onnxruntime-99.dist-info").mkdir()
    (tmp_path / "onnxruntime-99.dist-info" / "METADATA").write_text("Name: onnxruntime\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert build_cache._get_entry_directory("int8") != original_entry


def test_using_the_cache_deletes_only_its_own_unused_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("CEFHRI_CACHE", str(tmp_path))
    monkeypatch.setattr(cache_eviction, "MAX_ENTRIES_PER_KIND", 2)
    requested_entry = build_cache._get_entry_directory("int8", "requested")
    locked_name = f"fp16-{'3' * 16}-00000000"
    kept_ages_days = {
        requested_entry.name: 1000,
        build_cache._get_entry_directory("int8", "recent").name: 400,
        build_cache._get_entry_directory("fp32", "other kind").name: 1000,
        f"int8-{'0' * 16}-00000000": 0.5,
        locked_name: 2,
        "holiday-photos": 1000,
    }
    deleted_ages_days = {
        build_cache._get_entry_directory("int8", "unused").name: 401,
        f"detector-{'1' * 16}-00000000": 2,
        f"model-{'2' * 16}": 2,
    }
    for name, age_days in (kept_ages_days | deleted_ages_days).items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "graph.onnx").touch()
        os.utime(tmp_path / name, (0, time.time() - age_days * 86_400))

    with lock_entry(tmp_path / locked_name), build_cache._use_entry(requested_entry):
        pass
    assert {path.name.removesuffix(".lock") for path in tmp_path.iterdir()} == set(kept_ages_days)
    assert time.time() - requested_entry.stat().st_mtime < 86_400


def test_a_failed_build_is_no_error_if_another_worker_has_finished_the_entry(tmp_path):
    with pytest.raises(ModelError, match="failed"):
        run_build_worker(build_cache.BASE_MODEL_KIND, tmp_path / "missing", "invalid input")
    run_build_worker(build_cache.BASE_MODEL_KIND, tmp_path, "invalid input")
