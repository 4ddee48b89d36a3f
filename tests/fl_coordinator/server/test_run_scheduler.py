"""When runs start, and with which clients."""

import numpy as np
import pytest

from dev_support.fake_plant import NOON
from fl_coordinator.server.run_scheduler import RETRY_INTERVAL_S

DAY_S = 86_400


def test_only_new_labels_start_another_run_even_after_a_restart(plant):
    trainer = plant.add_client("one")
    assert plant.run_for() == ["promoted"]
    plant.restart_coordinator()
    assert plant.run_for(2 * RETRY_INTERVAL_S) == []
    trainer.label_revision = "2"
    assert plant.run_for() == ["promoted"]
    assert plant.coordinator.served_model.version.number == 2


def test_a_run_waits_for_enough_idle_clients_and_for_the_debounce_time(plant):
    plant.restart_coordinator(min_client_count=2, debounce_s=100)
    plant.add_client("one")
    busy_trainer = plant.add_client("two")
    busy_trainer.client.is_busy = True
    assert plant.run_for(200) == []
    busy_trainer.client.is_busy = False
    busy_trainer.label_revision = "2"
    assert plant.run_for(90) == []
    assert plant.run_for() == ["promoted"]


def test_a_client_with_another_compatibility_hash_is_excluded(plant, caplog):
    plant.add_client("odd", delta=9).compatibility_hash = "other"
    plant.add_client("one")
    plant.add_client("two")
    assert plant.run_for() == ["promoted"]
    assert plant.served_weight == 1
    assert "odd is left out" in caplog.text


def test_a_client_that_comes_back_online_triggers_a_run(plant):
    remaining_trainer = plant.add_client("one", delta=1)
    plant.add_client("two", delta=3)
    plant.run_for()
    plant.stop_node("two")
    plant.run_for(100)
    remaining_trainer.label_revision = "2"
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 2 + 1)
    plant.start_client("two")
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 2 + 1 + 2)


def test_a_busy_client_delays_no_round_and_triggers_a_run_once_it_is_idle(plant):
    busy_trainer = plant.add_client("busy", delta=3)
    busy_trainer.client.is_busy = True
    plant.add_client("one", delta=1)
    assert plant.run_for() == ["promoted"]
    assert plant.run_for(2 * RETRY_INTERVAL_S) == []
    busy_trainer.client.is_busy = False
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 1 + 2)


def test_a_client_whose_disk_fails_reports_it_at_once_and_triggers_another_run(plant):
    # A file in place of its transfer directory makes every write fail.
    blocking_file = plant.add_client("full", delta=3).state_directory / "transfers"
    blocking_file.touch()
    plant.add_client("one")
    assert plant.run_for(30) == ["promoted"]
    assert "free space" in plant.reports[0].notes["full"]
    blocking_file.unlink()
    assert (plant.run_for(RETRY_INTERVAL_S + 60), plant.served_weight) == (["promoted"], 1 + 2)


def test_a_client_whose_updates_are_invalid_does_not_trigger_repeated_runs(plant):
    plant.add_client("bad").results["train"] = {"w": np.float32([np.nan])}
    plant.add_client("one")
    assert plant.run_for(2 * RETRY_INTERVAL_S) == ["promoted"]


def test_a_run_waits_for_its_window_and_takes_place_once_in_it(scheduled_plant):
    trainer = scheduled_plant.add_client("one")
    assert scheduled_plant.run_for(50) == []
    assert scheduled_plant.run_for(50) == ["promoted"]
    trainer.label_revision = "2"
    assert scheduled_plant.run_for(1500) == []
    scheduled_plant.epoch += DAY_S - 1600
    assert scheduled_plant.run_for(100) == ["promoted"]


def add_no_client(plant):
    pass


def add_client_with_few_clips(plant):
    plant.add_client("one", clip_count=9)


def add_busy_client(plant):
    plant.add_client("one").client.is_busy = True


@pytest.mark.parametrize(
    ("prepare_plant", "reason"),
    [
        (add_no_client, "no cell is connected"),
        (add_client_with_few_clips, "no cell has 10 usable labelled clips"),
        (add_busy_client, "0 of those are not busy"),
    ],
)
def test_a_window_without_a_run_is_recorded_once_with_the_reason(scheduled_plant, prepare_plant, reason):
    prepare_plant(scheduled_plant)
    assert scheduled_plant.run_for(2000) == ["skipped"]
    assert reason in scheduled_plant.reports[0].detail


def test_a_request_starts_a_run_outside_the_window_and_without_new_labels(scheduled_plant):
    scheduled_plant.epoch -= 3600
    scheduled_plant.add_client("one")
    for expected_number in (1, 2):
        scheduled_plant.registry.request_run(deadline_s=NOON)
        assert scheduled_plant.run_training().version.number == expected_number
    assert scheduled_plant.run_for() == []


def test_a_window_that_passed_during_downtime_is_recorded_once(scheduled_plant):
    scheduled_plant.add_client("one")
    scheduled_plant.run_training()
    scheduled_plant.epoch += DAY_S + 7200
    for expected_outcomes in (["skipped"], []):
        scheduled_plant.restart_coordinator()
        assert scheduled_plant.run_for(10) == expected_outcomes
    assert "was not running" in scheduled_plant.reports[-1].detail


def test_an_expired_run_does_not_consume_a_request(scheduled_plant):
    scheduled_plant.add_client("one")
    scheduled_plant.wait_for_phase("check")
    scheduled_plant.epoch += 7200
    scheduled_plant.restart_coordinator()
    scheduled_plant.registry.request_run(deadline_s=NOON + DAY_S)
    assert scheduled_plant.run_for() == ["failed", "promoted"]


def test_continuous_labelling_delays_a_run_only_briefly(scheduled_plant):
    scheduled_plant.restart_coordinator(debounce_s=60)
    trainer = scheduled_plant.add_client("one")
    while not scheduled_plant.run_for(50):
        trainer.label_revision += "x"
    report = scheduled_plant.reports[0]
    assert report.outcome == "promoted"
    assert report.start_time_s == pytest.approx(NOON + 300, abs=5)


@pytest.mark.parametrize("jump_days", [1, 8])
def test_a_run_while_the_clock_was_ahead_does_not_use_up_the_real_window(scheduled_plant, jump_days):
    trainer = scheduled_plant.add_client("one")
    scheduled_plant.epoch += jump_days * DAY_S
    assert scheduled_plant.run_for(100) == ["promoted"]
    scheduled_plant.epoch -= jump_days * DAY_S - 7200
    trainer.label_revision = "2"
    scheduled_plant.run_for(10)
    scheduled_plant.epoch += jump_days * DAY_S - 7200
    assert scheduled_plant.run_for(100) == ["promoted"]
