"""Clips that are forgotten or relabelled during a run, or after one has learnt from them."""

import numpy as np
import pytest

from fl_coordinator.server.retraction import MAX_RESTART_COUNT


def forget_clip(trainer, delta=1):
    """Have `trainer` report another forgotten clip, and from now on train by `delta`."""
    trainer.inventory_fields["forgotten_count"] = trainer.inventory_fields.get("forgotten_count", 0) + 1
    trainer.label_revision += "f"
    trainer.results["train"] = {"w": np.float32([delta])}


@pytest.mark.parametrize("phase", ["head", "check", "train", "score"])
@pytest.mark.parametrize("restarts_coordinator", [False, True])
def test_a_clip_that_is_forgotten_after_a_reply_restarts_the_run(plant, phase, restarts_coordinator):
    trainer = plant.add_client("one", delta=101)
    slow_trainer = plant.add_client("slow", delta=1)
    slow_trainer.stalled_phases = (phase,)
    plant.wait_for_progress(lambda progress: (progress.phase, progress.pending_ids) == (phase, {"slow"}))
    first_run_id = plant.status.active_run.run_id
    forget_clip(trainer)
    slow_trainer.stalled_phases = ()
    if restarts_coordinator:
        plant.restart_coordinator()
    report = plant.run_training()
    assert (report.outcome, report.run_id != first_run_id, plant.served_weight) == ("promoted", True, 1)
    assert "began again, since clips of one" in report.detail
    assert plant.run_for() == []


def test_a_relabelled_clip_restarts_the_run_from_the_served_tensors(plant):
    trainer = plant.add_client("one")
    plant.run_training()
    trainer.label_revision = "2"
    plant.wait_for_phase("score")
    trainer.inventory_fields["stale_run_id"] = plant.status.active_run.run_id
    assert ("began again" in plant.run_training().detail, plant.served_weight) == (True, 2)


def test_no_run_starts_from_tensors_that_have_learnt_from_a_forgotten_clip(plant):
    trainer = plant.add_client("one", delta=100)
    plant.run_training()
    forget_clip(trainer)
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 1)
    trainer.label_revision = "2"
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 2)
    plant.registry.roll_back_version(1)
    trainer.label_revision = "3"
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 1)


@pytest.mark.parametrize(("min_client_count", "outcome"), [(1, "promoted"), (2, "failed")])
def test_a_run_ends_although_a_client_keeps_forgetting(plant, min_client_count, outcome):
    plant.restart_coordinator(min_client_count=min_client_count)
    trainer = plant.add_client("one", delta=100)
    plant.add_client("two")
    run_ids = set()

    def forget_in_each_run():
        run = plant.status.active_run
        if run and run.phase == "score" and run.run_id not in run_ids:
            run_ids.add(run.run_id)
            forget_clip(trainer, delta=100)
        return plant.coordinator.last_report

    plant.wait_until(forget_in_each_run)
    assert plant.coordinator.last_report.outcome == outcome
    assert len(run_ids) <= MAX_RESTART_COUNT + 2
    if outcome == "promoted":
        assert (plant.served_weight, "again and again" in plant.reports[0].notes["one"]) == (1, True)
