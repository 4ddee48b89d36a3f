"""The overview and the metrics that are derived from a coordinator's status."""

from fl_coordinator.errors import NetworkError
from fl_coordinator.monitoring.metrics import MetricsCollector
from fl_coordinator.monitoring.overview import ActionOverview, PlantOverview
from fl_coordinator.protocol.limits import OFFLINE_TIMEOUT_S


def get_overview(plant, connection_error=None):
    """Return the overview of the plant's coordinator at the plant's current time."""
    return PlantOverview.from_status(plant.status, plant.coordinator.plan.labels, connection_error)


def get_states(plant):
    """Return the state of each enrolled client."""
    return {client_id: client.state for client_id, client in get_overview(plant).clients.items()}


def test_overview_shows_the_active_run_and_each_clients_state(plant):
    plant.add_client("press").stalled_phases = ("head",)
    plant.add_client("lathe", clip_count=3)
    plant.add_client("mill").client.is_busy = True
    plant.wait_for_phase("head")
    overview = get_overview(plant)
    assert get_states(plant) == {"lathe": "few labels", "mill": "busy", "press": "working"}
    assert overview.actions == {"a": ActionOverview(clip_count=23, client_count=3)}
    assert (overview.active_run.round_number, overview.active_run.phase) == (1, "head")
    assert "press" in overview.active_run.pending_clients


def test_overview_shows_incompatible_and_offline_clients(plant):
    plant.add_client("press")
    plant.add_client("lathe")
    plant.run_training()
    plant.add_client("mill", clip_count=1).compatibility_hash = "other"
    plant.stop_node("lathe")
    plant.run_for(OFFLINE_TIMEOUT_S + 5)
    assert get_states(plant) == {"lathe": "absent", "mill": "other model", "press": "ready"}
    assert get_overview(plant).clients["press"].version == 1


def test_connection_error_marks_the_broker_as_disconnected(plant):
    assert get_overview(plant).is_broker_connected
    overview = get_overview(plant, NetworkError("No broker.", hint="Start it."))
    assert not overview.is_broker_connected
    assert (overview.error_message, overview.error_hint) == ("No broker. Start it.", "Start it.")


def test_metrics_describe_the_last_run_and_each_client(plant):
    plant.add_client("press")
    plant.run_training()
    collector = MetricsCollector()
    collector.update_snapshot(plant.status, get_overview(plant), plant.registry.count_runs_by_outcome())
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in collector.collect()
        for sample in family.samples
    }
    expected_samples = {
        ("cefhri_nights_total", "promoted"): 1,
        ("cefhri_nights_total", "failed"): 0,
        ("cefhri_model_version",): 1,
        ("cefhri_gate_clips",): 10,
        ("cefhri_gate_candidate_correct",): 10,
        ("cefhri_gate_served_correct",): 5,
        ("cefhri_cells", "ready"): 1,
        ("cefhri_cell_present", "press"): 1,
        ("cefhri_cell_model_version", "press"): 1,
    }
    assert expected_samples.items() <= samples.items()
