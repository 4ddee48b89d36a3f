"""The base of the strategies that train for a fixed number of rounds, without model selection."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field

from fl_coordinator.aggregation.bounds import UpdateWeight
from fl_coordinator.strategies.base import Candidate, Strategy
from fl_coordinator.strategies.phases.base import ClientUpdate, NextStep, ServerPhase
from fl_coordinator.strategies.phases.evaluation import EvaluationPhase
from fl_coordinator.strategies.phases.training import TrainingPhase

FixedRoundsStrategyT = TypeVar("FixedRoundsStrategyT", bound="FixedRoundsStrategy")


class FixedRoundsTrainingPhase(TrainingPhase[FixedRoundsStrategyT]):
    """A training round whose participants become contributors to the candidate."""

    def aggregate_updates(
        self, updates: Mapping[str, ClientUpdate], weights: Mapping[str, UpdateWeight]
    ) -> NextStep:
        """Record each participant's clip count, and aggregate the deltas."""
        for client_id, update in updates.items():
            self.strategy.client_clip_counts[client_id] = update.clip_count
        return super().aggregate_updates(updates, weights)


@dataclass
class FixedRoundsStrategy(Strategy):
    """All training rounds come first, and the candidate is the global model after the latest one."""

    phase_types: ClassVar[tuple[type[ServerPhase[Any]], ...]] = (FixedRoundsTrainingPhase, EvaluationPhase)

    client_clip_counts: Annotated[dict[str, int], Field(alias="trainers")] = field(default_factory=dict)
    """The latest clip count of each client that has trained in this run."""

    @property
    def trained_label_ids(self) -> set[str]:
        """Empty by default, for strategies in which the server sees no labels."""
        return set()

    @property
    def contributors(self) -> dict[str, int]:
        """The clip count of each client that has trained in this run."""
        return self.client_clip_counts

    @property
    def candidate_count(self) -> int:
        """One for each completed training round."""
        return self.training_round_count

    @property
    def selected_candidate_index(self) -> int | None:
        """The latest candidate's index, or None before the first training round is complete."""
        return self.candidate_count - 1 if self.candidate_count else None

    def get_latest_candidate(self) -> Candidate:
        """Return the current global model."""
        return Candidate(self.training_round_count, dict(self.get_global_tensors()))

    def get_report_notes(self) -> list[str]:
        """Return the report's notes, which say so if training was stopped early."""
        notes = []
        if self.training_round_count < self.recipe.round_count:
            notes.append(f"It has {self.training_round_count} of its {self.recipe.round_count} rounds.")
        return notes + super().get_report_notes()
