"""The paper's strategy: a fixed number of rounds, in which the head is trained and averaged with the rest.

The recipe's aggregator combines the updates. It is `aggregation.aggregators.FedAvg` by default.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from fl_coordinator.aggregation.bounds import FeatureSummary, UpdateMagnitude
from fl_coordinator.errors import InvalidUpdateError
from fl_coordinator.protocol.messages import Label, Phase
from fl_coordinator.protocol.tensor_names import CLASS_PRESENCE, HEAD_MOMENTS
from fl_coordinator.serialization.tensors import PackableTensors, Tensors
from fl_coordinator.strategies.fixed_rounds import FixedRoundsStrategy, FixedRoundsTrainingPhase
from fl_coordinator.strategies.phases.evaluation import EvaluationPhase
from fl_coordinator.strategies.recipe import Recipe


class TrainedHeadPhase(FixedRoundsTrainingPhase["TrainedHeadStrategy"]):
    """A training round whose updates also hold the client's classes and the head's BatchNorm moments."""

    auxiliary_tensor_names = (CLASS_PRESENCE, *HEAD_MOMENTS)

    def validate_update(self, clip_count: int, tensors: Tensors) -> None:
        """Raise InvalidUpdateError unless the update holds both deltas and consistent auxiliary tensors."""
        super().validate_update(clip_count, tensors)
        class_count = len(self.strategy.labels)
        if (
            not tensors.keys() > set(self.auxiliary_tensor_names)
            or tensors[CLASS_PRESENCE].shape != (class_count,)
            or len({tensors[name].shape for name in HEAD_MOMENTS}) > 1
        ):
            raise InvalidUpdateError(f"The update does not hold a head of {class_count} labels.")

    def measure_update(self, tensors: Tensors) -> UpdateMagnitude:
        """Return the deltas' root mean square, and the mean and variance of the head's input."""
        mean, mean_square = (tensors[name].ravel().astype(np.float64) for name in HEAD_MOMENTS)
        summary = FeatureSummary(mean, float(np.abs(mean_square - mean**2).sum()))
        return replace(super().measure_update(tensors), feature_summaries={"head": summary})

    def store_auxiliary_tensors(self, means: Tensors) -> None:
        """Record the labels that any client has clips of, and the pooled BatchNorm moments."""
        strategy = self.strategy
        for label, is_present in zip(strategy.labels, means[CLASS_PRESENCE], strict=True):
            if is_present:
                strategy.seen_label_ids.add(label.id)
        strategy.batch_norm_moments = {name: means[name] for name in HEAD_MOMENTS}


@dataclass
class TrainedHeadStrategy(FixedRoundsStrategy):
    """Trains a shared head by gradient descent, together with the other trainable tensors."""

    kind = "averaging"
    phase_types = (TrainedHeadPhase, EvaluationPhase)

    batch_norm_moments: Annotated[Tensors, Field(alias="statistics")] = field(default_factory=dict)
    """Pooled over the clips of the latest round."""
    seen_label_ids: Annotated[set[str], Field(alias="seen")] = field(default_factory=set)

    @classmethod
    def supports_recipe(cls, recipe: Recipe) -> bool:
        """Return whether the recipe's head is trained and shared."""
        return recipe.training.head_mode == "trained"

    @classmethod
    def create(
        cls, recipe: Recipe, labels: tuple[Label, ...], served_tensors: Tensors
    ) -> "TrainedHeadStrategy":
        """Plan a run that trains from the base model, because its learning rate decays to zero.

        A served version is only the gate's baseline. Without one, there is no evaluation phase.
        """
        phases: list[Phase] = [TrainedHeadPhase.name] * recipe.round_count
        if served_tensors:
            phases.append(EvaluationPhase.name)
        return cls(recipe, labels, tuple(phases))

    @property
    def trained_label_ids(self) -> set[str]:
        """The ids of the labels that had clips in any round."""
        return self.seen_label_ids

    def get_global_tensors(self) -> PackableTensors:
        """Return the float32 parameter deltas and the BatchNorm moments."""
        return self.parameter_deltas | self.batch_norm_moments
