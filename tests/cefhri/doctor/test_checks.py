"""Each check detects its fault, and gives a hint. The camera checks are tested in tests/cefhri_ros."""

import os
import time
from functools import partial

import onnxruntime
import pytest
import torch

from cefhri.doctor.camera import build_ros_arguments
from cefhri.doctor.checks import run_check
from cefhri.doctor.connectivity import check_broker_access, check_cell_certificate, check_coordinator
from cefhri.doctor.devices import check_gpu
from cefhri.doctor.findings import Finding
from cefhri.doctor.machine import check_cell_disk, check_clip_database, check_clock, check_coordinator_disk
from cefhri.federation.coordinator_service import start_coordinator_service
from cefhri.federation.credentials import get_credentials_path, initialize_plant
from cefhri.storage.cell import open_clip_store
from dev_support.waiting import wait_until
from edge_models.errors import ModelError
from edge_models.inference.onnx_backend import CPU_PROVIDER, CUDA_PROVIDER
from edge_models.utils import gpu


def summarize_check(check, *arguments):
    """Run a check, assert that each warning and failure has a hint, and return the findings as text."""
    findings = run_check(partial(check, *arguments))
    assert all(finding.hint for finding in findings if finding.level != "ok")
    return " | ".join(f"{finding.level}: {finding.message} {finding.hint}" for finding in findings)


def test_error_becomes_a_failure_with_its_complete_message_and_its_hint():
    def raise_error():
        raise ModelError("St. Anne/model is damaged. It is empty.", hint="Copy it again.")

    assert run_check(raise_error) == [
        Finding("fail", "St. Anne/model is damaged. It is empty.", "Copy it again.")
    ]


@pytest.mark.parametrize(
    ("cell", "image_topic", "is_cell_named", "expected"),
    [
        ("cell", None, False, []),
        ("cell", None, True, ["-r", "__ns:=/cell"]),
        ("press-2", "/rgb", False, ["-r", "__ns:=/press_2", "-r", "image:=/rgb"]),
    ],
)
def test_camera_check_remaps_topics_like_the_launch_file(cell, image_topic, is_cell_named, expected):
    assert build_ros_arguments(cell, image_topic, is_cell_named=is_cell_named) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA does not load")
def test_gpu_that_the_libraries_cannot_use_fails(config, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU_PROVIDER])
    monkeypatch.setattr(gpu, "is_gpu_present", lambda: True)
    summary = summarize_check(check_gpu, config)
    assert "fail: This ONNX Runtime has no CUDA" in summary
    assert "fail: PyTorch cannot train" in summary
    assert summarize_check(check_gpu, config.with_overrides(cell={"device": "cpu"})).startswith("ok")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    assert "fail: CUDAExecutionProvider did not start" in summarize_check(check_gpu, config)


def test_missing_exposed_or_expired_certificate_fails(config, monkeypatch):
    assert "`cefhri enroll press`" in summarize_check(check_cell_certificate, config, "press")
    initialize_plant(config, ["press"])
    assert summarize_check(check_cell_certificate, config, "press").startswith(
        "ok: press is enrolled for 364"
    )
    get_credentials_path(config, "press").chmod(0o644)
    after_expiry_s = time.time() + 400 * 86_400
    monkeypatch.setattr(time, "time", lambda: after_expiry_s)
    summary = summarize_check(check_cell_certificate, config, "press")
    assert "chmod 600" in summary
    assert "has expired" in summary


def test_corrupted_or_deleted_clip_database_fails(config):
    assert summarize_check(check_clip_database, config, "press").startswith("ok: There are no clips")
    assert not config.get_cell_directory("press").exists()
    database_path = open_clip_store(config, "press").database_path
    assert "is intact" in summarize_check(check_clip_database, config, "press")
    database_path.write_bytes(database_path.read_bytes()[:-4096] + bytes(4096))
    assert summarize_check(check_clip_database, config, "press").startswith(f"fail: {database_path} is corr")
    database_path.unlink()
    assert "cefhri clips repair --cell press" in summarize_check(check_clip_database, config, "press")


def test_broker_must_be_reachable_and_admit_the_cell(config):
    authority = initialize_plant(config, ["press", "gone"])
    authority.revoke_member("gone")
    assert "cannot be reached" in summarize_check(check_broker_access, config, "press")
    assert "not running" in summarize_check(check_coordinator, config)
    with start_coordinator_service(config) as service:
        wait_until(lambda: service.connection.is_connected)
        assert summarize_check(check_broker_access, config, "press").startswith("ok")
        assert summarize_check(check_coordinator, config).startswith("ok")
        assert "is revoked" in summarize_check(check_broker_access, config, "gone")


def test_clock_that_is_behind_the_stored_data_fails(config):
    initialize_plant(config, [])
    assert not summarize_check(check_clock, config).startswith("fail")
    future_s = time.time() + 3600
    os.utime(config.authority_path, (future_s, future_s))
    assert summarize_check(check_clock, config).startswith("fail")


def test_disk_that_is_too_small_or_not_writable_fails(config):
    small_buffer_config = config.with_overrides(cell={"buffer_mb": 1})
    assert summarize_check(check_cell_disk, small_buffer_config, "press").startswith("ok")
    huge_buffer_config = config.with_overrides(cell={"buffer_mb": 1e9})
    assert "lower `cell.buffer_mb`" in summarize_check(check_cell_disk, huge_buffer_config, "press")
    config.data_dir.touch()
    assert "not a writable directory" in summarize_check(check_coordinator_disk, config)


def test_a_running_coordinators_error_is_reported_with_its_hint(config):
    initialize_plant(config, [])
    # Nothing listens on the port of this external broker.
    config = config.with_overrides(broker={"external": True})
    with start_coordinator_service(config) as service:
        deadline_s = time.monotonic() + 60
        service.run_until(lambda: service.overview.error_message or time.monotonic() > deadline_s)
        (finding,) = check_coordinator(config)
    assert finding.level == "fail"
    assert finding.message.endswith("cannot be reached.")
    assert finding.hint == "Start it, or check `broker` in the config."
