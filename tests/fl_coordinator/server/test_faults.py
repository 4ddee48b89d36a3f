"""Faults that rounds meet in the field, each on a real Mosquitto."""

import resource
import signal
import time
from contextlib import contextmanager
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from dev_support.fake_plant import COORDINATOR_NODE, make_statistics
from fl_coordinator.protocol.limits import CHUNK_BYTES
from fl_coordinator.protocol.transfer import MAX_CHUNKS_PER_REQUEST, ChunkRequest
from fl_coordinator.server.schedule import TrainingWindow
from fl_coordinator.transport import mqtt_connection

LARGE_UPDATE_CHUNK_COUNT = 40
DELIVERED_CHUNK_COUNT = 10


def enlarge_update(trainer):
    """Add a tensor that makes the trainer's update `LARGE_UPDATE_CHUNK_COUNT` chunks long, and return it."""
    value_count = LARGE_UPDATE_CHUNK_COUNT * CHUNK_BYTES // 4 - 100
    trainer.results["train"]["large"] = np.full(value_count, 0.01, np.float32)
    return trainer


def count_uploaded_chunks(plant, client_id):
    return sum(
        receiver == COORDINATOR_NODE and message.topic == f"up/{client_id}/chunk"
        for receiver, message in plant.received_messages
    )


def stall_upload(plant, client_id):
    """Deliver the first `DELIVERED_CHUNK_COUNT` chunks of a training update, and drop all later ones."""

    def should_drop(receiver, message):
        is_upload = message.topic == f"up/{client_id}/chunk"
        return is_upload and count_uploaded_chunks(plant, client_id) > DELIVERED_CHUNK_COUNT

    plant.wait_for_phase("train")
    plant.received_messages.clear()
    plant.should_drop = should_drop
    plant.wait_until(lambda: count_uploaded_chunks(plant, client_id) >= MAX_CHUNKS_PER_REQUEST)


def stop_dropping_messages(plant):
    plant.should_drop = lambda receiver, message: False


def get_requested_chunk_indices(plant, client_id):
    """Return the chunks that the coordinator requested of the client's multi-chunk updates."""
    requests = [
        ChunkRequest.decode(message.payload)
        for _, message in plant.received_messages
        if message.topic == f"down/{client_id}/want"
    ]
    return {
        index for request in requests if len(request.chunk_indices) > 1 for index in request.chunk_indices
    }


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: the kernel refuses to write beyond `max_bytes` of any file."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, previous_handler)


def test_the_connection_survives_work_that_outlasts_the_keepalive(mqtt_plant, monkeypatch):
    monkeypatch.setattr(mqtt_connection, "KEEPALIVE_S", 1)
    trainer = mqtt_plant.add_client("one")
    mqtt_plant.wait_for_phase("train")
    reconnection_times_s = []
    trainer.client.handle_connect = reconnection_times_s.append
    time.sleep(4)
    assert mqtt_plant.run_training().outcome == "promoted"
    assert reconnection_times_s == []


@pytest.mark.parametrize("restarted_process", ["broker", "coordinator", "client"])
def test_an_upload_resumes_from_its_missing_chunks_after_a_restart(mqtt_plant, restarted_process):
    trainer = enlarge_update(mqtt_plant.add_client("one"))
    stall_upload(mqtt_plant, "one")
    if restarted_process == "broker":
        mqtt_plant.broker.stop()
        connections = mqtt_plant.connections.values()
        mqtt_plant.wait_until(lambda: not any(connection.is_connected for connection in connections))
        mqtt_plant.broker.start()
    elif restarted_process == "coordinator":
        mqtt_plant.restart_coordinator()
    else:
        mqtt_plant.start_client("one")
    mqtt_plant.received_messages.clear()
    stop_dropping_messages(mqtt_plant)
    assert (mqtt_plant.run_training().outcome, mqtt_plant.served_weight) == ("promoted", 1)
    missing_indices = set(range(DELIVERED_CHUNK_COUNT, LARGE_UPDATE_CHUNK_COUNT))
    assert get_requested_chunk_indices(mqtt_plant, "one") == missing_indices
    assert trainer.phases.count("train") == 1


def test_chunks_that_are_dropped_in_either_direction_are_requested_again(mqtt_plant):
    trainer = enlarge_update(mqtt_plant.add_client("one"))
    rng = np.random.default_rng(0)
    mqtt_plant.should_drop = lambda receiver, message: rng.random() < 0.3
    assert mqtt_plant.run_training().outcome == "promoted"
    assert trainer.installed_tag == mqtt_plant.coordinator.served_model.version.tag
    assert mqtt_plant.served_tensors["large"] == pytest.approx(0.01)


def test_a_round_closes_without_a_client_that_dies_mid_upload_and_its_late_update_enters_no_other(mqtt_plant):
    mqtt_plant.restart_coordinator(round_count=2, round_timeout_s=20)
    late_trainer = enlarge_update(mqtt_plant.add_client("late", delta=9))
    enlarge_update(mqtt_plant.add_client("one"))
    stall_upload(mqtt_plant, "late")
    mqtt_plant.stop_node("late")
    stalled_round_number = mqtt_plant.status.active_run.round_number
    mqtt_plant.wait_for_progress(lambda progress: progress.round_number == stalled_round_number + 1)
    late_trainer.results["train"]["w"] = np.float32([3])
    stop_dropping_messages(mqtt_plant)
    mqtt_plant.start_client("late")
    report = mqtt_plant.run_training()
    training_participants = [list(record.updates) for record in report.rounds if record.phase == "train"]
    assert training_participants == [["one"], ["late", "one"]]
    assert mqtt_plant.served_weight == 1 + 2


def test_a_coordinator_that_is_restarted_twice_in_every_round_counts_each_update_once(mqtt_plant):
    def wait_for_round_end(round_number):
        def has_round_ended():
            progress = mqtt_plant.status.active_run
            return mqtt_plant.reports or (progress and progress.round_number != round_number)

        mqtt_plant.wait_until(has_round_ended)

    mqtt_plant.restart_coordinator(round_count=2)
    fast_trainer = mqtt_plant.add_client("one", clip_count=10, delta=1)
    slow_trainer = mqtt_plant.add_client("two", clip_count=30, delta=5)
    mqtt_plant.wait_for_phase("head")
    while not mqtt_plant.reports:
        open_round = mqtt_plant.status.active_run
        slow_trainer.stalled_phases = (open_round.phase,)
        mqtt_plant.restart_coordinator()
        mqtt_plant.wait_for_progress(lambda progress: progress.pending_ids == {"two"})
        mqtt_plant.restart_coordinator()
        slow_trainer.stalled_phases = ()
        wait_for_round_end(open_round.round_number)
    assert [report.outcome for report in mqtt_plant.reports] == ["promoted"]
    assert mqtt_plant.served_weight == 2 * 4
    expected_phases = ["head", "check", "train", "train", "head", "check", "score"]
    assert fast_trainer.phases == slow_trainer.phases == expected_phases


def test_a_restarted_client_ignores_a_task_that_was_sent_to_its_previous_instance(mqtt_plant):
    trainer = mqtt_plant.add_client("one")
    mqtt_plant.wait_until(lambda: trainer.client.active_task)
    server_messages = [
        message for _, message in mqtt_plant.received_messages if message.topic == "down/one/notice"
    ]
    stale_message = server_messages[-1]
    mqtt_plant.run_training()
    mqtt_plant.restart_coordinator()
    connection = mqtt_plant.connections[COORDINATOR_NODE]
    mqtt_plant.wait_until(lambda: connection.is_connected)
    publish = connection._client.publish
    publish(f"cefhri/plant/{stale_message.topic}", stale_message.payload, retain=True)
    trainer.tasks.clear()
    mqtt_plant.start_client("one")
    for _ in range(10):
        publish(f"cefhri/plant/{stale_message.topic}", stale_message.payload)
        mqtt_plant.run_for(1)
        assert trainer.client.active_task is None
    assert trainer.tasks == []
    assert mqtt_plant.received_messages.count(("one", stale_message)) > 5


def test_two_clients_with_one_identity_both_report_it_and_are_excluded(mqtt_plant):
    original_trainer = mqtt_plant.add_client("press", delta=9)
    cloned_trainer = mqtt_plant.clone_client("press", "copy", delta=7)
    mqtt_plant.add_client("one")
    assert (mqtt_plant.run_training().contributors, mqtt_plant.served_weight) == ({"one": 10}, 1)
    for trainer in (original_trainer, cloned_trainer):
        assert "Another cell is press too" in trainer.client.error_message
    mqtt_plant.stop_node("copy")
    assert mqtt_plant.run_training().contributors == {"one": 10, "press": 10}
    assert original_trainer.client.error_message is None


def test_a_requested_run_in_which_no_client_has_labels_is_skipped_with_that_reason(mqtt_plant):
    mqtt_plant.add_client("one", clip_count=3)
    mqtt_plant.registry.request_run(deadline_s=mqtt_plant.epoch + 10)
    report = mqtt_plant.run_training()
    assert report.outcome == "skipped"
    assert "no cell has 10 usable labelled clips" in report.detail


def test_bad_updates_are_rejected_or_bounded_their_clients_are_named_and_the_run_continues(
    mqtt_plant, caplog
):
    mqtt_plant.restart_coordinator(bound_updates=True)
    for name, values in {"nan": [np.nan], "shape": [0, 0], "huge": [1e30], "large": [0.9]}.items():
        mqtt_plant.add_client(name).results["train"] = {"w": np.float32(values)}
    two_class_statistics = make_statistics([0, 1] * 5) | {"clips": np.float32([5, 5])}
    mqtt_plant.add_client("labels", delta=0.01).results["head"] = two_class_statistics
    mqtt_plant.add_client("backbone", delta=0.01).compatibility_hash = "other"
    mqtt_plant.add_client("count", delta=0.01, clip_count=100_000)
    for index in range(4):
        mqtt_plant.add_client(f"good{index}", delta=0.01)

    report = mqtt_plant.run_training()
    assert (report.outcome, mqtt_plant.served_weight) == ("promoted", 0.01)
    expected_reasons = {
        "nan": "finite",
        "shape": "shape",
        "labels": "3 labels",
        "huge": "far larger",
        "large": "90 times the usual",
        "count": "count as 50",
        "backbone": "`model` settings",
    }
    assert report.notes.keys() == expected_reasons.keys()
    for client_id, reason in expected_reasons.items():
        assert reason in report.notes[client_id]
    assert "backbone is left out" in caplog.text


def test_batch_norm_statistics_are_those_of_the_pooled_clips_and_its_counter_is_rejected(mqtt_plant):
    mqtt_plant.restart_coordinator(head="trained")
    features = np.random.default_rng(0).normal([1] * 10 + [5] * 30)
    for name, client_features in (("one", features[:10]), ("two", features[10:])):
        mqtt_plant.add_client(name, clip_count=len(client_features)).results["train"] |= {
            "head.mean": np.float32([client_features.mean()]),
            "head.square": np.float32([np.mean(client_features**2)]),
            "labelled": np.float32([1, 1, 0]),
        }
    update_with_counter = mqtt_plant.trainers["one"].results["train"] | {"batches": np.int64([7])}
    mqtt_plant.add_client("counter").results["train"] = update_with_counter
    assert "'batches' has dtype int64; expected float32" in mqtt_plant.run_training().notes["counter"]
    tensors = mqtt_plant.served_tensors
    assert tensors["head.square"] - tensors["head.mean"] ** 2 == pytest.approx(features.var(), rel=1e-5)


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_resumes_once_there_is_space(mqtt_plant, capfd):
    trainer = mqtt_plant.add_client("one")
    mqtt_plant.run_training()
    enlarge_update(trainer)
    trainer.label_revision = "2"
    mqtt_plant.wait_for_phase("train")
    with capfd.disabled(), limit_file_size(1_000_000):
        mqtt_plant.wait_until(lambda: mqtt_plant.coordinator.disk_error)
        assert "Free some space" in mqtt_plant.coordinator.disk_error.hint
        assert (mqtt_plant.run_for(40), mqtt_plant.served_weight) == ([], 1)
    assert (mqtt_plant.run_training().outcome, mqtt_plant.served_weight) == ("promoted", 2)
    assert mqtt_plant.coordinator.disk_error is None
    assert len({task.id for task in trainer.tasks if task.phase == "train"}) == 2


def test_files_that_a_power_cut_has_corrupted_are_downloaded_or_computed_again(mqtt_plant):
    trainer = enlarge_update(mqtt_plant.add_client("one"))
    stall_upload(mqtt_plant, "one")
    (partial_download_path,) = mqtt_plant.config.coordinator_directory.glob("updates/*/one.*")
    for path in (partial_download_path, trainer.state_directory / "transfers" / "out"):
        with path.open("r+b") as file:
            file.seek(5000)
            file.write(bytes(4096))
    stop_dropping_messages(mqtt_plant)
    mqtt_plant.restart_coordinator()
    mqtt_plant.start_client("one")
    assert mqtt_plant.run_training().notes == {}
    assert mqtt_plant.served_tensors["large"] == pytest.approx(0.01)


def test_timeouts_hold_and_a_window_has_one_run_when_clocks_are_skewed_or_set_back(mqtt_plant):
    zone = ZoneInfo("Europe/Berlin")
    # Ten minutes before daylight saving time ends, when 03:00 becomes 02:00.
    mqtt_plant.epoch = datetime(2030, 10, 27, 2, 50, tzinfo=zone).timestamp()
    mqtt_plant.clock_skew_s["one"] = -5 * 3600
    mqtt_plant.restart_coordinator(window=TrainingWindow.parse("02:30-04:00", zone), round_timeout_s=10)
    trainer = mqtt_plant.add_client("one")
    mqtt_plant.add_client("stalled").stalled_phases = ("train",)
    mqtt_plant.wait_for_phase("train")
    mqtt_plant.epoch += 900
    assert "did not answer in time" in mqtt_plant.run_training(60).notes["stalled"]
    trainer.label_revision = "2"
    mqtt_plant.epoch += 1800
    mqtt_plant.restart_coordinator()
    assert mqtt_plant.run_for(20) == []
    mqtt_plant.epoch += 86_400
    assert mqtt_plant.run_training(60).window_name == "2030-10-28"
