"""The default strategy: an LDA head solved from pooled statistics, and adapter rounds with early stopping."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from fl_coordinator.lda.calibration import Calibration
from fl_coordinator.lda.statistics import SufficientStatistics
from fl_coordinator.protocol.messages import Label, Phase
from fl_coordinator.protocol.tensor_names import HEAD_LEARNED_MASK, remove_head_tensors
from fl_coordinator.serialization.tensors import (
    Array,
    PackableTensors,
    QuantizedTensor,
    Tensors,
    dequantize_tensors,
)
from fl_coordinator.strategies.base import MAX_ADAPTER_UPDATE_BYTES, Candidate, Strategy
from fl_coordinator.strategies.model_selection import ValidatedModel, select_model
from fl_coordinator.strategies.phases.base import NextStep
from fl_coordinator.strategies.phases.cross_validation import CrossValidationPhase
from fl_coordinator.strategies.phases.evaluation import EvaluationPhase
from fl_coordinator.strategies.phases.lda_statistics import LdaStatisticsPhase
from fl_coordinator.strategies.phases.training import TrainingPhase
from fl_coordinator.strategies.recipe import Recipe


@dataclass
class ClosedFormHeadStrategy(Strategy):
    """Alternates between fitting the head and training the adapters, and publishes the best model."""

    kind = "solving"
    phase_types = (LdaStatisticsPhase, CrossValidationPhase, TrainingPhase, EvaluationPhase)
    max_update_bytes = MAX_ADAPTER_UPDATE_BYTES

    validated_models: Annotated[list[ValidatedModel], Field(alias="checks")] = field(default_factory=list)
    selected_index: Annotated[int | None, Field(alias="kept")] = None
    """The index of the best of `validated_models`."""
    head_tensors: Annotated[Tensors, Field(alias="head")] = field(default_factory=dict)
    pooled_statistics: Annotated[SufficientStatistics | None, Field(alias="pooled")] = None
    head_clip_counts: Annotated[dict[str, int], Field(alias="summed")] = field(default_factory=dict)
    """The clip count of each client in `pooled_statistics`."""
    statistics_weights: Annotated[dict[str, float], Field(alias="shares")] = field(default_factory=dict)
    """The factor with which each client's statistics were pooled."""

    @classmethod
    def supports_recipe(cls, recipe: Recipe) -> bool:
        """Return whether the recipe's head is shared and solved in closed form."""
        return recipe.training.head_mode == "solved"

    @classmethod
    def create(
        cls, recipe: Recipe, labels: tuple[Label, ...], served_tensors: Tensors
    ) -> "ClosedFormHeadStrategy":
        """Plan a run that fits a head without adapters, then with the served ones, and then trains them.

        Only untrained features can reveal a domain shortcut: adapters that were trained in a room recognise
        it, whichever clips are held out.
        """
        served_adapters = remove_head_tensors(served_tensors)
        head_phases: list[Phase] = [LdaStatisticsPhase.name, CrossValidationPhase.name]
        phases = list(head_phases)
        if served_adapters:
            phases += head_phases
        for round_number in range(1, recipe.round_count + 1):
            phases.append(TrainingPhase.name)
            # Training changes the features, so the head is solved again after it.
            if round_number % recipe.validation_interval == 0 or round_number == recipe.round_count:
                phases += head_phases
        phases.append(EvaluationPhase.name)
        return cls(recipe, labels, tuple(phases), parameter_deltas=served_adapters)

    @property
    def selected_model(self) -> ValidatedModel | None:
        """The best of `validated_models`, if one has been selected."""
        return None if self.selected_index is None else self.validated_models[self.selected_index]

    @property
    def trained_label_ids(self) -> set[str]:
        """The ids of the labels that have clips in the selected model's head."""
        return self.selected_model.trained_label_ids if self.selected_model else set()

    @property
    def contributors(self) -> dict[str, int]:
        """The clip count of each client in the selected model's head."""
        return self.selected_model.contributors if self.selected_model else {}

    @property
    def candidate_count(self) -> int:
        """One for each completed cross-validation."""
        return len(self.validated_models)

    @property
    def selected_candidate_index(self) -> int | None:
        """The index of the best validated model."""
        return self.selected_index

    def get_latest_candidate(self) -> Candidate:
        """Return the most recently validated model."""
        model = self.validated_models[-1]
        return Candidate(model.training_round_count, model.tensors, model.calibration.validation_loss)

    def get_adapter_tensors(self) -> dict[str, QuantizedTensor | Array]:
        """Return the adapters' deltas in int8, or nothing until the untrained model has been validated.

        Clients train, compute descriptors and serve with these. The exact deltas stay on the server.
        """
        if not self.validated_models:
            return {}
        return {name: QuantizedTensor.from_array(array) for name, array in self.parameter_deltas.items()}

    def get_global_tensors(self) -> dict[str, QuantizedTensor | Array]:
        """Return the current adapters and head."""
        return self.get_adapter_tensors() | self.head_tensors

    def get_candidate_tensors(self) -> PackableTensors:
        """Return the selected model, or the global model until one is selected."""
        return self.selected_model.tensors if self.selected_model else self.get_global_tensors()

    def add_validated_model(self, calibration: Calibration, validator_ids: tuple[str, ...]) -> NextStep:
        """Complete the head with `calibration`, record the model, and apply model selection to it."""
        self.head_tensors |= calibration.tensors
        has_clips = self.head_tensors[HEAD_LEARNED_MASK]
        model = ValidatedModel(
            training_round_count=self.training_round_count,
            tensors=self.get_global_tensors(),
            trained_label_ids={label.id for index, label in enumerate(self.labels) if has_clips[index]},
            calibration=calibration,
            contributors=self.head_clip_counts,
            validator_ids=validator_ids,
        )
        self.validated_models.append(model)

        selection = select_model(
            self.validated_models, self.selected_index, has_served_adapters=bool(self.parameter_deltas)
        )
        self.selected_index = selection.selected_index
        if selection.should_discard_adapters:
            self.parameter_deltas = {}
            self.head_tensors = dequantize_tensors(self.validated_models[0].tensors)
        return NextStep.CONTINUE if selection.should_continue else NextStep.STOP_TRAINING

    def get_report_notes(self) -> list[str]:
        """Return the report's notes, which name a domain shortcut or the training rounds that were kept."""
        notes = []
        if self.validated_models[0].calibration.has_domain_shortcut:
            notes.append(
                "The cells' rooms give their labels away, so it relies on what carries over between cells. "
                "Label each action in more cells."
            )
        elif self.selected_model and self.validated_models[-1].training_round_count:
            notes.append(_format_training_note(self.selected_model.training_round_count))
        return notes + super().get_report_notes()


def _format_training_note(round_count: int) -> str:
    """Return the sentence that says how many training rounds the selected model includes."""
    if round_count == 0:
        return "More training did not help it."
    noun = "round" if round_count == 1 else "rounds"
    return f"It keeps {round_count} {noun} of training."
