"""The coordinator's state machine, with fake trainers that can misbehave."""

import sqlite3
import subprocess
import sys

import numpy as np
import pytest

from dev_support.fake_plant import make_statistics, make_validation_result
from edge_models.errors import CefhriError
from fl_coordinator.errors import CoordinatorError
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.server.run_scheduler import RETRY_INTERVAL_S
from fl_coordinator.storage.registry import ModelRegistry

VALID_STATISTICS = make_statistics([0, 1] * 5)


def test_a_run_weights_each_eligible_client_once_by_its_clip_count(plant):
    plant.add_client("one", clip_count=10, delta=1)
    plant.add_client("two", clip_count=30, delta=5)
    plant.add_client("few", clip_count=9, delta=100)
    assert plant.run_for() == ["promoted"]
    assert plant.served_weight == 4
    assert "have no labelled clips: c." in plant.reports[0].detail


@pytest.mark.parametrize(
    ("phase", "result", "reason"),
    [
        ("train", {"w": np.float32([np.nan])}, "finite"),
        ("train", {"w": np.float32([9, 9])}, "name or shape"),
        ("train", {"other": np.float32([9])}, "name or shape"),
        ("head", {"clips": np.float32([10])}, "LDA statistics of 3 labels"),
        ("head", make_statistics([0, 1]), "sum to clip_count=10"),
        ("head", VALID_STATISTICS | {"x.correlation": np.float32([9])}, "correlation above 1"),
        ("head", VALID_STATISTICS | {"x.centre": np.float32([1e6, 0])}, "features are out of range"),
        (
            "check",
            make_validation_result(10, 0.5) | {"strangeness": np.float32([[[10, -1e4], [-1e4, 1]]] * 2)},
            "distances",
        ),
        ("check", {"loss": np.float32([1])}, "not a cross-validation result"),
        ("check", make_validation_result(10, -1), "losses do not match"),
        ("score", {"evidence": np.float32([10, 0, 0, 1e6, 0])}, "counts for 10 held-out clips"),
        ("train", CefhriError("Its disk\nis full."), "could not do its part: Its disk is full."),
    ],
)
def test_an_invalid_update_is_excluded_and_its_client_is_named(plant, caplog, phase, result, reason):
    plant.add_client("bad").results[phase] = result
    plant.add_client("one")
    plant.add_client("two")
    assert plant.run_for() == ["promoted"]
    assert plant.served_weight == 1
    notes = plant.reports[0].notes
    assert list(notes) == ["bad"]
    assert reason in notes["bad"]
    assert f"bad: {notes['bad']}" in caplog.messages


def test_a_round_closes_at_its_timeout_and_a_late_reply_enters_no_other(plant):
    plant.add_client("late", delta=9).stalled_phases = ("train",)
    plant.add_client("one")
    assert plant.run_for(290) == []
    assert plant.run_for() == ["promoted"]
    assert plant.served_weight == 1
    assert "did not answer in time" in plant.reports[0].notes["late"]


def test_an_offline_client_is_not_waited_for(plant):
    plant.add_client("offline").stalled_phases = ("head",)
    plant.add_client("one")
    assert plant.run_for(10) == []
    plant.stop_node("offline")
    assert plant.run_for(100) == ["promoted"]


def test_a_run_without_its_quorum_fails_and_is_retried_later(plant):
    plant.restart_coordinator(min_client_count=2)
    plant.add_client("one")
    stalled_trainer = plant.add_client("two")
    stalled_trainer.stalled_phases = ("head",)
    assert plant.run_for(1000) == ["failed"]
    stalled_trainer.stalled_phases = ()
    assert plant.run_for(RETRY_INTERVAL_S) == ["promoted"]


@pytest.mark.parametrize("kind", ["status", "want"])
def test_a_malformed_message_is_logged_once_on_one_line_and_the_run_continues(plant, caplog, kind):
    plant.add_client("one")
    plant.step()
    for _ in range(3):
        plant.bus.publish("one", Message(f"up/one/{kind}", b"\xff{"))
    assert plant.run_for() == ["promoted"]
    assert [message.count("\n") for message in caplog.messages] == [0]


def test_a_client_in_a_long_round_repeats_its_status_rarely_but_reports_a_change_at_once(plant):
    trainer = plant.add_client("one")
    trainer.stalled_phases = ("head",)
    plant.restart_coordinator(round_timeout_s=86_400)
    plant.wait_for_phase("head")
    record = plant.coordinator.client_manager.records["one"]
    status_times_s = set()
    while plant.bus.now_s <= 600:
        status_times_s.add(record.last_seen_s)
        plant.step()
    assert 20 < len(status_times_s) < 45
    trainer.client.is_busy = True
    plant.wait_until(lambda: record.status.is_busy, timeout_s=3)


def test_the_status_is_a_snapshot_of_the_clients_and_the_run(plant):
    plant.add_client("one")
    stalled_trainer = plant.add_client("two")
    stalled_trainer.stalled_phases = ("train",)
    plant.wait_for_progress(lambda progress: progress.phase == "train" and progress.pending_ids == {"two"})
    training_status = plant.status
    stalled_trainer.stalled_phases = ()
    report = plant.run_training()
    plant.stop_node("two")
    plant.run_for(100)

    progress = training_status.active_run
    assert (progress.run_id, progress.round_number, progress.max_round_count) == (report.run_id, 3, 6)
    assert progress.pending_ids == {"two"}
    assert (training_status.served_model, training_status.served_version_number) == (None, 0)
    assert list(training_status.online_clients) == ["one", "two"]

    idle_status = plant.status
    assert (idle_status.active_run, idle_status.last_report) == (None, report)
    assert (idle_status.served_version_number, idle_status.is_pinned) == (1, False)
    assert idle_status.enrolled_ids == idle_status.clients.keys() == {"one", "two"}
    assert list(idle_status.online_clients) == ["one"]
    assert idle_status.blocked_reason == "no cell that is free has new labels"


def test_a_registry_of_a_newer_format_is_refused(plant):
    sqlite3.connect(plant.registry.path).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(CoordinatorError, match="Upgrade cefhri"):
        ModelRegistry(plant.registry.path)


def test_a_coordinator_imports_no_model_library():
    code = (
        "import sys, cefhri.cli, cefhri.federation.coordinator_service, cefhri.operations.backup;"
        "print(*{'torch', 'onnxruntime', 'av', 'cv2', 'huggingface_hub', 'rclpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
