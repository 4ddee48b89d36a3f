"""The strategy for clients whose actions differ: each keeps its own head, and the server sees no label."""

from dataclasses import dataclass

from fl_coordinator.protocol.messages import Label
from fl_coordinator.protocol.tensor_names import remove_head_tensors
from fl_coordinator.serialization.tensors import PackableTensors, QuantizedTensor, Tensors
from fl_coordinator.strategies.base import MAX_ADAPTER_UPDATE_BYTES
from fl_coordinator.strategies.fixed_rounds import FixedRoundsStrategy
from fl_coordinator.strategies.phases.evaluation import EvaluationPhase
from fl_coordinator.strategies.phases.training import TrainingPhase
from fl_coordinator.strategies.recipe import Recipe


@dataclass
class PersonalizedHeadStrategy(FixedRoundsStrategy):
    """Trains only the shared adapters."""

    kind = "private"
    max_update_bytes = MAX_ADAPTER_UPDATE_BYTES

    @classmethod
    def supports_recipe(cls, recipe: Recipe) -> bool:
        """Return whether each client solves a private head."""
        return recipe.training.head_mode == "private"

    @classmethod
    def create(
        cls, recipe: Recipe, labels: tuple[Label, ...], served_tensors: Tensors
    ) -> "PersonalizedHeadStrategy":
        """Plan training rounds that continue from the served adapters, followed by an evaluation."""
        phases = [TrainingPhase.name] * recipe.round_count + [EvaluationPhase.name]
        return cls(recipe, labels, tuple(phases), parameter_deltas=remove_head_tensors(served_tensors))

    def get_global_tensors(self) -> PackableTensors:
        """Return the adapters' deltas, quantized to int8."""
        return {name: QuantizedTensor.from_array(array) for name, array in self.parameter_deltas.items()}
