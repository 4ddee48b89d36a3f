"""FedAvg and the other aggregators, which combine the clients' parameter deltas into one."""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from fl_coordinator.serialization.tensors import Array, Tensors

AggregatorName = Literal["fedavg", "fedprox", "fedadam", "trimmed_mean", "median"]
"""The values of the config's `night.aggregator`, and the keys of `AGGREGATORS`."""

FEDPROX_MU = 0.1
# The fraction of the clients that the trimmed mean discards at each end.
TRIM_FRACTION = 0.2
# The most values, over all clients, that a robust aggregator holds in memory.
MAX_BLOCK_VALUES = 1 << 23
_FLOAT32_BYTES = 4


@dataclass
class ServerOptimizerState:
    """Adam's moment estimates by tensor name. They last for one training run, and only FedAdam uses them."""

    first_moments: Annotated[Tensors, Field(alias="first")] = field(default_factory=dict)
    second_moments: Annotated[Tensors, Field(alias="second")] = field(default_factory=dict)


class Aggregator(ABC):
    """A rule that turns one round's client deltas into the delta of the global model."""

    proximal_mu: ClassVar[float | None] = None
    """The proximal coefficient that clients must train with. None keeps the recipe's."""
    supports_sparse_updates: ClassVar[bool] = True
    """Whether clients may send top-k sparsified deltas."""

    @abstractmethod
    def aggregate_deltas(
        self, weighted_deltas: Iterable[tuple[Tensors, float]], optimizer_state: ServerOptimizerState
    ) -> Tensors:
        """Return the delta to add to the global parameters.

        Args:
            weighted_deltas: Each client's float32 deltas and its weight. The weights sum to 1. Iterate once,
                and to the end: the items are loaded lazily, because they may not fit in memory together.
            optimizer_state: Updated in place, and checkpointed with the run.
        """


class FedAvg(Aggregator):
    """Federated averaging (FedAvg): the weighted mean of the clients' deltas."""

    def aggregate_deltas(
        self, weighted_deltas: Iterable[tuple[Tensors, float]], optimizer_state: ServerOptimizerState
    ) -> Tensors:
        """Return the weighted mean of the deltas."""
        return compute_weighted_sum(weighted_deltas)


class FedProx(FedAvg):
    """FedProx: FedAvg on the server, with a proximal term in each client's loss."""

    proximal_mu = FEDPROX_MU


class FedAdam(Aggregator):
    """FedAdam: Adam on the server, with FedAvg's mean as the pseudo-gradient."""

    LEARNING_RATE = 0.01
    BETA_1 = 0.9
    BETA_2 = 0.99
    EPSILON = 1e-3

    def aggregate_deltas(
        self, weighted_deltas: Iterable[tuple[Tensors, float]], optimizer_state: ServerOptimizerState
    ) -> Tensors:
        """Update the moments in `optimizer_state` with the mean delta, and return Adam's step."""
        first_moments = optimizer_state.first_moments
        second_moments = optimizer_state.second_moments
        steps = {}
        for name, mean in compute_weighted_sum(weighted_deltas).items():
            first_moments[name] = self.BETA_1 * first_moments.get(name, 0) + (1 - self.BETA_1) * mean
            second_moments[name] = self.BETA_2 * second_moments.get(name, 0) + (1 - self.BETA_2) * mean**2
            denominator = np.sqrt(second_moments[name]) + self.EPSILON
            steps[name] = self.LEARNING_RATE * first_moments[name] / denominator
        return steps


class TrimmedMean(Aggregator):
    """The coordinate-wise trimmed mean. It ignores the clients' weights."""

    # In sparse deltas, nearly all the central values would be zero.
    supports_sparse_updates = False

    def get_trim_count(self, client_count: int) -> int:
        """Return how many values to discard at each end. At least one value always remains."""
        return min((client_count - 1) // 2, max(1, int(TRIM_FRACTION * client_count)))

    def aggregate_deltas(
        self, weighted_deltas: Iterable[tuple[Tensors, float]], optimizer_state: ServerOptimizerState
    ) -> Tensors:
        """Return each coordinate's mean over the clients, without its smallest and largest values."""
        client_count = 0
        shapes = {}
        # The deltas of a thousand clients would not fit in memory.
        with tempfile.TemporaryFile() as file:
            for deltas, _ in weighted_deltas:
                client_count += 1
                shapes = {name: deltas[name].shape for name in sorted(deltas)}
                for name in shapes:
                    file.write(deltas[name].tobytes())
            means = _compute_trimmed_means(file, client_count, self.get_trim_count(client_count))
        return _unflatten_tensors(means, shapes)


class Median(TrimmedMean):
    """The coordinate-wise median. It ignores the clients' weights."""

    def get_trim_count(self, client_count: int) -> int:
        """Return the count that leaves only the central one or two values."""
        return (client_count - 1) // 2


AGGREGATORS: dict[AggregatorName, Aggregator] = {
    "fedavg": FedAvg(),
    "fedprox": FedProx(),
    "fedadam": FedAdam(),
    "trimmed_mean": TrimmedMean(),
    "median": Median(),
}


def compute_weighted_sum(terms: Iterable[tuple[Tensors, float]]) -> Tensors:
    """Return the sum of `tensors * weight` over `terms`, holding one term in memory at a time."""
    total: Tensors = {}
    for tensors, weight in terms:
        for name, array in tensors.items():
            if name in total:
                total[name] += array * np.float32(weight)
            else:
                total[name] = array * np.float32(weight)
    return total


def _compute_trimmed_means(file: IO[bytes], row_count: int, trim_count: int) -> Array:
    """Return the trimmed mean of each column of the float32 matrix that was just written to `file`."""
    column_count = file.tell() // _FLOAT32_BYTES // row_count
    block_width = max(1, MAX_BLOCK_VALUES // row_count)
    block_means = []
    for first_column in range(0, column_count, block_width):
        block = np.empty((row_count, min(block_width, column_count - first_column)), np.float32)
        for row_index, row in enumerate(block):
            file.seek(_FLOAT32_BYTES * (row_index * column_count + first_column))
            row[:] = np.frombuffer(file.read(row.nbytes), np.float32)
        block_means.append(np.sort(block, axis=0)[trim_count : row_count - trim_count].mean(axis=0))
    return np.concatenate(block_means)


def _unflatten_tensors(values: Array, shapes: dict[str, tuple[int, ...]]) -> Tensors:
    """Split the vector `values` into tensors of the given `shapes`, in their order."""
    tensors = {}
    start = 0
    for name, shape in shapes.items():
        end = start + math.prod(shape)
        tensors[name] = values[start:end].reshape(shape)
        start = end
    return tensors
