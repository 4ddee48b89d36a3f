"""Adding a strategy and a phase from outside the package."""

from dataclasses import dataclass

import pytest

from fl_coordinator.strategies import registry
from fl_coordinator.strategies.fixed_rounds import FixedRoundsStrategy, FixedRoundsTrainingPhase


class RoundRobinPhase(FixedRoundsTrainingPhase):
    def sample_clients(self, client_ids, available_ids, seed):
        client_id = client_ids[self.strategy.phase_index % len(client_ids)]
        self.strategy.sampled_order += (client_id,)
        return (client_id,)

    def get_quorum(self, min_client_count):
        return 1

    def configure_task(self, task, client_id):
        return task.model_copy(update={"turn_index": len(self.strategy.sampled_order)})


@dataclass
class RoundRobinStrategy(FixedRoundsStrategy):
    kind = "round_robin"
    phase_types = (RoundRobinPhase,)

    sampled_order: tuple[str, ...] = ()

    @classmethod
    def supports_recipe(cls, recipe):
        return recipe.training.head_mode == "private"

    @classmethod
    def create(cls, recipe, labels, served_tensors):
        return cls(recipe, labels, (RoundRobinPhase.name,) * recipe.round_count)


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    """Undo each test's registrations."""
    monkeypatch.setattr(registry, "_strategy_types", dict(registry._strategy_types))


def test_a_registered_strategy_is_selected_and_resumes_from_its_checkpoint(plant):
    registry.register_strategy(RoundRobinStrategy)
    plant.restart_coordinator(round_count=3, head="private", min_client_count=2)
    first_trainer = plant.add_client("one", delta=1)
    second_trainer = plant.add_client("two", delta=10)
    plant.wait_for_progress(lambda progress: progress.round_number == 2)
    plant.restart_coordinator()
    assert (plant.run_for(), plant.served_weight) == (["promoted"], 1 + 10 + 1)
    assert [task.turn_index for task in first_trainer.tasks] == [1, 3]
    assert [task.turn_index for task in second_trainer.tasks] == [2]


def test_a_checkpoint_of_an_unregistered_strategy_fails_its_run(plant):
    registry.register_strategy(RoundRobinStrategy)
    plant.restart_coordinator(head="private")
    plant.add_client("one")
    plant.wait_for_phase("train")
    del registry._strategy_types[RoundRobinStrategy.kind]
    plant.restart_coordinator()
    assert plant.run_for() == ["failed", "promoted"]


def test_two_strategies_cannot_share_a_kind():
    class ConflictingStrategy(RoundRobinStrategy):
        kind = "solving"

    with pytest.raises(ValueError, match="'solving' belongs to ClosedFormHeadStrategy"):
        registry.register_strategy(ConflictingStrategy)
