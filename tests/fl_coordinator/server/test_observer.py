import pytest

from fl_coordinator.serialization.state import dump_state
from fl_coordinator.serialization.tensors import dequantize_tensors
from fl_coordinator.server.observer import RunObserver


class RecordingObserver(RunObserver):
    def __init__(self):
        self.events = []
        self.training_inputs = []
        self.candidates = []
        self.state_dumps = []
        self.state = None

    def on_run_started(self, state):
        self.events.append("run started")
        self.state = state

    def on_round_started(self, state, task):
        self.events.append(f"{task.phase} started")

    def on_round_completed(self, state, result):
        self.events.append(f"{result.task.phase} completed")
        self.state_dumps.append(dump_state(state))
        if state.strategy.candidate_count > len(self.candidates):
            self.candidates.append(state.strategy.get_latest_candidate())
        if result.task.phase == "train":
            for client_id, update in result.updates.items():
                delta = update.load_tensors()["w"].item()
                self.training_inputs.append((client_id, delta, result.weights[client_id].weight))

    def on_run_completed(self, report):
        self.events.append(f"run {report.outcome}")


def observe_run(plant):
    """Complete one run, and return the observer that recorded it."""
    observer = RecordingObserver()
    plant.coordinator.add_observer(observer)
    plant.run_training()
    plant.coordinator.remove_observer(observer)
    return observer


def test_an_observer_receives_each_event_in_order_until_it_is_removed(plant):
    trainer = plant.add_client("one", clip_count=10, delta=1)
    plant.add_client("two", clip_count=30, delta=5)
    observer = observe_run(plant)
    trainer.label_revision = "2"
    plant.run_training()
    phases = ["head", "check", "train", "head", "check", "score"]
    round_events = [f"{phase} {event}" for phase in phases for event in ("started", "completed")]
    assert observer.events == ["run started", *round_events, "run promoted"]
    assert observer.training_inputs == [("one", 1, 10), ("two", 5, 30)]


@pytest.mark.parametrize(
    ("head", "round_counts", "losses", "selected_index"),
    [("solved", [0, 3, 4], [0.5, 0.4, 0.45], 1), ("private", [1, 2, 3, 4], [None] * 4, 3)],
)
def test_every_strategy_exposes_its_candidates(plant, head, round_counts, losses, selected_index):
    plant.restart_coordinator(round_count=4, head=head)
    plant.add_client("one").validation_losses = losses
    observer = observe_run(plant)
    candidates = observer.candidates
    assert [candidate.training_round_count for candidate in candidates] == round_counts
    assert [candidate.validation_loss for candidate in candidates] == pytest.approx(losses)
    assert observer.state.strategy.selected_candidate_index == selected_index
    assert dequantize_tensors(candidates[selected_index].tensors)["w"] == plant.served_tensors["w"]


def test_a_run_resumes_from_an_observers_dump_with_the_same_client_samples(plant):
    plant.restart_coordinator(round_count=5, head="private", clients_per_round=1)
    for index in range(4):
        plant.add_client(f"cell{index}", delta=index)
    observer = observe_run(plant)
    plant.registry.roll_back_version()
    plant.registry.save_checkpoint(observer.state_dumps[0])
    plant.restart_coordinator()
    assert plant.run_training().rounds == plant.reports[0].rounds
