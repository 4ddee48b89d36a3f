"""The strategies that federate aimNet's shared modules. Importing this module registers them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from fl_coordinator.aggregation.bounds import UpdateWeight
from fl_coordinator.protocol.messages import Label, Phase, Task
from fl_coordinator.serialization.tensors import Tensors
from fl_coordinator.strategies.fixed_rounds import FixedRoundsStrategy, FixedRoundsTrainingPhase
from fl_coordinator.strategies.phases.base import ClientUpdate
from fl_coordinator.strategies.recipe import Recipe
from fl_coordinator.strategies.registry import register_strategy

_TRAINING_PHASE: tuple[Phase] = ("train",)


@dataclass
class _GroundingStrategy(FixedRoundsStrategy):
    """Trains from scratch for clients with different tasks, so there is no baseline version and no gate."""

    has_promotion_gate = False
    # Without a gate, a partly trained model would be served as if it were complete.
    supports_early_stopping = False


@register_strategy
@dataclass
class SharedModulesFedAvgStrategy(_GroundingStrategy):
    """FedAvg of the shared modules. Each client keeps its own decoder."""

    kind = "decoders"

    @classmethod
    def supports_recipe(cls, recipe: Recipe) -> bool:
        """Return whether `recipe` has private decoders and no turns."""
        return recipe.training.head_mode == "decoder" and not recipe.training.batches_per_turn

    @classmethod
    def create(
        cls, recipe: Recipe, labels: tuple[Label, ...], served_tensors: Tensors
    ) -> "SharedModulesFedAvgStrategy":
        """Create a run with one training phase for each round. `served_tensors` is ignored."""
        return cls(recipe, labels, _TRAINING_PHASE * recipe.round_count)


class SequentialTrainingPhase(FixedRoundsTrainingPhase["SequentialTrainingStrategy"]):
    """A turn: one client trains the shared modules on its next `batches_per_turn` batches."""

    def sample_clients(
        self, client_ids: Sequence[str], available_ids: Sequence[str], seed: int
    ) -> tuple[str, ...]:
        """Select the client that is least far through its turns of this round.

        This interleaves the turns evenly, so that a round does not end on the largest client alone. It also
        limits the strategy's `turn_counts` to `client_ids`.
        """
        strategy = self.strategy
        strategy.turn_counts = {client_id: strategy.turn_counts.get(client_id, 0) for client_id in client_ids}
        return tuple(sorted(client_ids, key=self._compute_round_progress)[:1])

    def get_quorum(self, min_client_count: int) -> int:
        """Return 1, since one client trains at a time."""
        return 1

    def configure_task(self, task: Task, client_id: str) -> Task:
        """Return `task` with the index of the client's next turn in this round."""
        return task.model_copy(update={"turn_index": self.strategy.turn_counts[client_id]})

    def _compute_round_progress(self, client_id: str) -> float:
        """Return a client's progress in the round at the middle of its next turn; 0 before any update."""
        if client_id not in self.strategy.client_clip_counts:
            return 0
        return (self.strategy.turn_counts[client_id] + 0.5) / self.strategy.count_turns_per_round(client_id)


@register_strategy
@dataclass
class SequentialTrainingStrategy(_GroundingStrategy):
    """Clients update the shared modules one at a time. A round ends when each has made a pass over its data.

    Attributes:
        turn_counts: The number of turns that each client has completed in the current round.
    """

    kind = "turns"
    phase_types = (SequentialTrainingPhase,)

    turn_counts: Annotated[dict[str, int], Field(alias="taken")] = field(default_factory=dict)

    @classmethod
    def supports_recipe(cls, recipe: Recipe) -> bool:
        """Return whether `recipe` has private decoders and sets `batches_per_turn`."""
        return recipe.training.head_mode == "decoder" and bool(recipe.training.batches_per_turn)

    @classmethod
    def create(
        cls, recipe: Recipe, labels: tuple[Label, ...], served_tensors: Tensors
    ) -> "SequentialTrainingStrategy":
        """Create a run of one turn, to which `complete_round` adds more. `served_tensors` is ignored."""
        return cls(recipe, labels, _TRAINING_PHASE)

    def complete_round(
        self, updates: Mapping[str, ClientUpdate], weights: Mapping[str, UpdateWeight]
    ) -> None:
        """Apply one turn's update, and recompute the number of turns that remain.

        The base class counts every turn as a training round. Here only a round's last turn counts.
        """
        completed_round_count = self.training_round_count
        super().complete_round(updates, weights)
        for client_id in updates:
            self.turn_counts[client_id] += 1
        turns_per_round = sum(self.count_turns_per_round(client_id) for client_id in self.turn_counts)
        completed_turn_count = sum(self.turn_counts.values())
        remaining_round_count = self.recipe.round_count - completed_round_count
        remaining_turn_count = remaining_round_count * turns_per_round - completed_turn_count
        self.phases = _TRAINING_PHASE * (self.phase_index + remaining_turn_count)
        if completed_turn_count < turns_per_round:
            self.training_round_count = completed_round_count
        else:
            self.turn_counts = dict.fromkeys(self.turn_counts, 0)

    def count_turns_per_round(self, client_id: str) -> int:
        """Return the turns that a client needs for a pass over its data; 1 until its first update arrives."""
        training = self.recipe.training
        samples_per_turn = training.batch_size * (training.batches_per_turn or 1)
        return math.ceil(self.client_clip_counts.get(client_id, 1) / samples_per_turn)
