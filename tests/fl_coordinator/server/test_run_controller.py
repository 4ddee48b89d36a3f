"""How a run keeps to its window."""

import pytest

from dev_support.fake_plant import COORDINATOR_NODE, NOON
from fl_coordinator.protocol.limits import OFFLINE_TIMEOUT_S


@pytest.mark.parametrize(("head", "last_phase"), [("solved", "score"), ("trained", "train")])
def test_training_stops_in_time_for_the_gate_to_end_within_the_window(scheduled_plant, head, last_phase):
    scheduled_plant.restart_coordinator(round_count=9, head=head)
    trainer = scheduled_plant.add_client("one")
    if head == "trained":
        class_clip_counts = trainer.results["head"]["clips"]
        trainer.results["train"] |= dict.fromkeys(("head.mean", "head.square", "labelled"), class_clip_counts)
    scheduled_plant.wait_until(lambda: trainer.phases.count("train") == 2)
    trainer.stalled_phases = ("train",)
    report = scheduled_plant.run_training(2000)
    assert "stopped by the end of the window" in report.detail
    assert NOON + 900 <= report.end_time_s < NOON + 1200
    assert (trainer.phases[-1], trainer.client.active_task) == (last_phase, None)


@pytest.mark.parametrize("phase", ["head", "score"])
def test_a_run_without_a_decision_by_the_end_of_its_window_promotes_nothing(scheduled_plant, phase):
    trainer = scheduled_plant.add_client("one")
    trainer.stalled_phases = (phase,)
    report = scheduled_plant.run_training(2000)
    assert (report.outcome, scheduled_plant.coordinator.served_model) == ("failed", None)
    assert report.end_time_s == pytest.approx(NOON + 1200, abs=5)
    assert scheduled_plant.run_for(10) == []
    assert trainer.client.active_task is None


def test_a_coordinator_that_restarts_after_the_window_does_not_train(scheduled_plant):
    trainer = scheduled_plant.add_client("one")
    trainer.stalled_phases = ("train",)
    client = trainer.client
    scheduled_plant.wait_until(lambda: client.active_task and client.active_task.phase == "train")
    scheduled_plant.stop_node(COORDINATOR_NODE)
    scheduled_plant.run_for(OFFLINE_TIMEOUT_S + 5)
    trainer.stalled_phases = ()
    scheduled_plant.run_for(2000)
    scheduled_plant.restart_coordinator()
    assert scheduled_plant.run_training().outcome == "failed"
    assert "train" not in trainer.phases


def test_one_straggler_does_not_use_up_the_window(scheduled_plant):
    scheduled_plant.add_client("straggler").stalled_phases = ("head", "train", "score")
    scheduled_plant.add_client("one")
    assert scheduled_plant.run_training(2000).contributors == {"one": 10}
