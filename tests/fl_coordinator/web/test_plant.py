"""Every branch of the plant page's templates is rendered, since no tool checks their attribute names."""

import re
from dataclasses import replace
from datetime import timezone

import pytest

from fl_coordinator.monitoring.overview import ActionOverview, ClientOverview, PlantOverview, RunOverview
from fl_coordinator.protocol.messages import Label
from fl_coordinator.server.schedule import TrainingWindow
from fl_coordinator.storage.reports import RoundRecord, RunReport
from fl_coordinator.web.plant import PlantPage


def render_text(plant, overview=None, **plan_changes):
    """Render the plant's page, and return its text without tags and with single spaces."""
    plan = replace(plant.coordinator.plan, **plan_changes)
    page = PlantPage("plant", plan, plant.registry.path, lambda: overview or PlantOverview(), timezone.utc)
    return " ".join(re.sub(r"<[^>]*>", " ", page.render_page().body.decode()).split())


def test_new_plant_shows_placeholders(plant):
    text = render_text(plant)
    for expected in (
        "No night has run yet.",
        "A night starts whenever labels have changed.",
        "No cell is enrolled.",
        "No night has had held-out clips yet.",
        "0 The action names alone served",
    ):
        assert expected in text


def test_recorded_runs_appear_in_the_charts_and_the_version_table(plant):
    plant.add_client("press")
    plant.run_training()
    plant.registry.pin_version()
    text = render_text(plant)
    assert "It learnt from 10 clips of 1 cells." in text
    assert "50% of 10 clips; promoted 100% of 10 clips; promoted" in text
    assert "version 1 , which is pinned" in text
    assert "pinned 0 The action names alone Roll back" in text
    assert "None yet." not in text


def test_failed_run_shows_its_times_and_notes(plant):
    round_record = RoundRecord(task_id="run-0", phase="head", updates={}, notes={"lathe": "It timed out."})
    plant.registry.record_run(
        RunReport(outcome="failed", detail="No quorum.", end_time_s=60, rounds=(round_record,))
    )
    assert "failed 1970-01-01 00:00 to 1970-01-01 00:01 No quorum. lathe: It timed out." in render_text(plant)


@pytest.mark.parametrize(
    ("pending_count", "expected"), [(2, "cell0, cell1."), (9, "9 cells."), (0, "0 cells.")]
)
def test_active_run_names_or_counts_its_pending_cells(plant, pending_count, expected):
    pending_clients = tuple(f"cell{index}" for index in range(pending_count))
    run = RunOverview(
        start_time_s=0, phase="train", round_number=3, max_rounds=9, pending_clients=pending_clients
    )
    text = render_text(plant, PlantOverview(active_run=run))
    assert f"Round 3 of at most 9 (train), since 1970-01-01 00:00. Waiting for {expected}" in text


def test_idle_plant_shows_its_blocking_reason_or_else_its_window(plant):
    window = TrainingWindow.parse("22:00-06:00", timezone.utc)
    assert re.search(r"The window is \S+ 22:00 to \S+ 06:00", render_text(plant, window=window))
    overview = PlantOverview(blocking_reason="no cell is connected")
    assert "No night has started: no cell is connected." in render_text(plant, overview, window=window)


def test_errors_cells_and_label_warnings_are_shown(plant):
    overview = PlantOverview(
        error_message="The disk is full.",
        clients={
            "lathe": ClientOverview(),
            "press": ClientOverview(state="busy", clip_count=24, version=2, error_message="It is slow."),
        },
        actions={
            "pick": ActionOverview(clip_count=4, client_count=1),
            "place": ActionOverview(clip_count=20, client_count=1),
        },
    )
    labels = tuple(Label(id=name, name=name) for name in ("idle", "pick", "place", "wave"))
    text = render_text(plant, overview, labels=labels)
    assert "The disk is full." in text
    assert "lathe absent press busy 24 2 It is slow." in text
    assert "idle 0 0 needs none pick 4 1 few labels place 20 1 in one cell only wave 0 0 no labels" in text
    assert "Heads are private" in render_text(plant, overview, labels=())
