"""The interface of a strategy: the order of a training run's phases, and the state that they share."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field

from fl_coordinator.aggregation.aggregators import ServerOptimizerState
from fl_coordinator.aggregation.bounds import UpdateWeight
from fl_coordinator.promotion_gate import PairedEvaluation
from fl_coordinator.protocol.messages import Label, Phase
from fl_coordinator.serialization.tensors import MAX_BLOB_BYTES, PackableTensors, Tensors
from fl_coordinator.strategies.phases.base import ClientUpdate, NextStep, ServerPhase
from fl_coordinator.strategies.recipe import Recipe

# Enough for a strategy whose clients send only quantized adapters and LDA statistics.
MAX_ADAPTER_UPDATE_BYTES = 32 << 20


@dataclass(frozen=True)
class Candidate:
    """A complete model that a run has produced."""

    training_round_count: int
    """How many of the run's training rounds preceded it."""
    tensors: PackableTensors
    validation_loss: float | None = None
    """Its mean Brier score on the validation clips, if the strategy measures one."""


@dataclass
class Strategy(ABC):
    """The algorithm and state of one training run. It does no I/O.

    Each round runs the phase `phases[phase_index]`. A subclass is a dataclass whose fields are its whole
    state, so that a run can be checkpointed between two rounds. The fields' aliases are checkpoint keys.
    Register a subclass with `registry.register_strategy`.
    """

    kind: ClassVar[str]
    """Identifies the class in a checkpoint."""
    phase_types: ClassVar[tuple[type[ServerPhase[Any]], ...]]
    """The class that implements each name in `phases`."""
    max_update_bytes: ClassVar[int] = MAX_BLOB_BYTES
    """The largest update that is accepted, packed or unpacked."""
    has_promotion_gate: ClassVar[bool] = True
    """Whether the report gives the gate's reason. Without an evaluation phase, that is "unproven"."""
    supports_early_stopping: ClassVar[bool] = True
    """Whether a candidate from before the last training round may be published."""

    recipe: Recipe
    labels: tuple[Label, ...]
    phases: tuple[Phase, ...]
    parameter_deltas: Annotated[Tensors, Field(alias="offsets")] = field(default_factory=dict)
    """The trained tensors minus those of the base model, which only the clients have."""
    run_id: Annotated[str, Field(alias="id")] = field(default_factory=lambda: uuid.uuid4().hex)
    phase_index: Annotated[int, Field(alias="step")] = 0
    training_round_count: Annotated[int, Field(alias="rounds")] = 0
    """The number of completed training rounds."""
    evaluations: Annotated[dict[str, PairedEvaluation], Field(alias="evidence")] = field(default_factory=dict)
    """The input of the promotion gate, by client id."""
    optimizer_state: Annotated[ServerOptimizerState, Field(alias="adam")] = field(
        default_factory=ServerOptimizerState
    )

    @classmethod
    @abstractmethod
    def supports_recipe(cls, recipe: Recipe) -> bool:
        """Return whether this is the strategy that runs `recipe`."""

    @classmethod
    @abstractmethod
    def create(cls, recipe: Recipe, labels: tuple[Label, ...], served_tensors: Tensors) -> "Strategy":
        """Plan a new run. `served_tensors` is empty unless a compatible trained version is served."""

    @property
    @abstractmethod
    def trained_label_ids(self) -> set[str]:
        """The ids of the labels on whose clips the selected candidate was trained."""

    @property
    @abstractmethod
    def contributors(self) -> dict[str, int]:
        """The clip count of each client that the selected candidate was trained on."""

    @property
    @abstractmethod
    def candidate_count(self) -> int:
        """The number of complete models that the run has produced so far."""

    @property
    @abstractmethod
    def selected_candidate_index(self) -> int | None:
        """The index of the candidate that would go to the gate now. None if there is none yet."""

    @abstractmethod
    def get_latest_candidate(self) -> Candidate:
        """Return the newest complete model. `candidate_count` must be positive."""

    def get_global_tensors(self) -> PackableTensors:
        """Return the current global model, from which a training round starts."""
        return self.parameter_deltas

    def get_candidate_tensors(self) -> PackableTensors:
        """Return the selected candidate, which is evaluated and published: by default, the global model."""
        return self.get_global_tensors()

    @property
    def is_finished(self) -> bool:
        """Whether no phase remains."""
        return self.phase_index == len(self.phases)

    @property
    def current_phase(self) -> ServerPhase[Any]:
        """The phase of the open round, bound to this strategy. The run must not be finished."""
        return self._get_phase_type(self.phases[self.phase_index])(self)

    @property
    def has_evaluation_phase(self) -> bool:
        """Whether clients evaluate this run's candidate."""
        return self._find_evaluation_index() < len(self.phases)

    def get_broadcast_tensors(self) -> PackableTensors:
        """Return the tensors that clients need for the current phase; after the last, the candidate."""
        if self.is_finished:
            return self.get_candidate_tensors()
        return self.current_phase.get_broadcast_tensors()

    def complete_round(
        self, updates: Mapping[str, ClientUpdate], weights: Mapping[str, UpdateWeight]
    ) -> None:
        """Have the current phase aggregate `updates`, and move to the phase that follows."""
        next_step = self.current_phase.aggregate_updates(updates, weights)
        if next_step is NextStep.STOP_TRAINING and self.stop_early():
            return
        self.phase_index += 1

    def stop_early(self) -> bool:
        """Skip ahead to the evaluation of the selected candidate, or to the end if there is no such phase.

        Returns:
            False, with nothing changed, if there is no candidate to publish or its evaluation has begun.
        """
        if (
            not self.supports_early_stopping
            or self.selected_candidate_index is None
            or self.current_phase.is_evaluation
        ):
            return False
        self.phase_index = self._find_evaluation_index()
        return True

    def get_report_notes(self) -> list[str]:
        """Return sentences about the finished candidate, for the report that users read."""
        trained_label_ids = self.trained_label_ids
        untrained_names = [label.name for label in self.labels if label.id not in trained_label_ids]
        return [f"These have no labelled clips: {', '.join(untrained_names)}."] if untrained_names else []

    def _get_phase_type(self, name: Phase) -> type[ServerPhase[Any]]:
        """Return the class in `phase_types` that implements the phase `name`."""
        return {phase_type.name: phase_type for phase_type in self.phase_types}[name]

    def _find_evaluation_index(self) -> int:
        """Return the index of the first evaluation phase, or `len(phases)` if there is none."""
        for index, name in enumerate(self.phases):
            if self._get_phase_type(name).is_evaluation:
                return index
        return len(self.phases)
