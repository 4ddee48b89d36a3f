"""The training phase: clients train locally, and the recipe's aggregator combines their deltas."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from fl_coordinator.aggregation.aggregators import AGGREGATORS, compute_weighted_sum
from fl_coordinator.aggregation.bounds import UpdateMagnitude, UpdateWeight, compute_rms
from fl_coordinator.errors import InvalidUpdateError
from fl_coordinator.serialization.tensors import PackableTensors, Tensors
from fl_coordinator.strategies.phases.base import ClientUpdate, NextStep, ServerPhase, StrategyT


class TrainingPhase(ServerPhase[StrategyT]):
    """One round of local training and aggregation."""

    name = "train"
    auxiliary_tensor_names: ClassVar[tuple[str, ...]] = ()
    """The tensors of an update that are not parameter deltas. They bypass scaling and the aggregator."""

    def sample_clients(
        self, client_ids: Sequence[str], available_ids: Sequence[str], seed: int
    ) -> tuple[str, ...]:
        """Draw the recipe's `clients_per_round` from the available clients, or from all if none is."""
        sample_size = self.strategy.recipe.clients_per_round
        if sample_size is None:
            return tuple(client_ids)
        shuffled_ids = np.random.RandomState(seed).permutation(available_ids or client_ids)
        return tuple(sorted(shuffled_ids[:sample_size].tolist()))

    def get_broadcast_tensors(self) -> PackableTensors:
        """Return the global model, from which each client starts."""
        return self.strategy.get_global_tensors()

    def validate_update(self, clip_count: int, tensors: Tensors) -> None:
        """Raise InvalidUpdateError if the update is empty, or a shape differs from the global model's."""
        super().validate_update(clip_count, tensors)
        global_deltas = self.strategy.parameter_deltas
        for name, array in tensors.items():
            if name in global_deltas and array.shape != global_deltas[name].shape:
                raise InvalidUpdateError(
                    f"Tensor {name!r} has shape {array.shape}; expected {global_deltas[name].shape}."
                )

    def measure_update(self, tensors: Tensors) -> UpdateMagnitude:
        """Return the root mean square of the update's parameter deltas."""
        return UpdateMagnitude(delta_rms=compute_rms(self._select_deltas(tensors).values()))

    def aggregate_updates(
        self, updates: Mapping[str, ClientUpdate], weights: Mapping[str, UpdateWeight]
    ) -> NextStep:
        """Add the aggregate of the clients' deltas to the global model."""
        strategy = self.strategy
        total_weight = sum(weights[client_id].weight for client_id in updates)
        auxiliary_terms: list[tuple[Tensors, float]] = []

        def load_weighted_deltas() -> Iterator[tuple[Tensors, float]]:
            """Yield each client's deltas, and collect its auxiliary tensors so that it is loaded once."""
            for client_id, update in updates.items():
                tensors = update.load_tensors()
                fraction = weights[client_id].weight / total_weight
                auxiliary_terms.append(
                    ({name: tensors[name] for name in self.auxiliary_tensor_names}, fraction)
                )
                yield _scale_tensors(self._select_deltas(tensors), weights[client_id].scale), fraction

        aggregator = AGGREGATORS[strategy.recipe.aggregator]
        round_deltas = aggregator.aggregate_deltas(load_weighted_deltas(), strategy.optimizer_state)
        for name, delta in round_deltas.items():
            strategy.parameter_deltas[name] = strategy.parameter_deltas.get(name, 0) + delta
        self.store_auxiliary_tensors(compute_weighted_sum(auxiliary_terms))
        strategy.training_round_count += 1
        return NextStep.CONTINUE

    def store_auxiliary_tensors(self, means: Tensors) -> None:
        """Store the weighted mean of each of `auxiliary_tensor_names` in the strategy."""

    def _select_deltas(self, tensors: Tensors) -> Tensors:
        """Return an update's parameter deltas, without its auxiliary tensors."""
        return {name: array for name, array in tensors.items() if name not in self.auxiliary_tensor_names}


def _scale_tensors(tensors: Tensors, scale: float) -> Tensors:
    """Return `tensors` multiplied by `scale` in float32, without copying them if it is 1."""
    if scale == 1:
        return tensors
    return {name: array * np.float32(scale) for name, array in tensors.items()}
