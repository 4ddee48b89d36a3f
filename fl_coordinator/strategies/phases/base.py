"""The interface of a phase: one kind of round, as the server sees it."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from fl_coordinator.aggregation.bounds import UpdateMagnitude, UpdateWeight, compute_bounded_weights
from fl_coordinator.errors import InvalidUpdateError
from fl_coordinator.protocol.messages import BlobReference, Phase, Task
from fl_coordinator.serialization.tensors import PackableTensors, Tensors

if TYPE_CHECKING:
    from fl_coordinator.strategies.base import Strategy

StrategyT = TypeVar("StrategyT", bound="Strategy")


@dataclass(frozen=True)
class ClientUpdate:
    """One client's validated result of a round."""

    clip_count: int
    blob: BlobReference
    magnitude: UpdateMagnitude
    load_tensors: Callable[[], Tensors]
    """It may read from disk, because a round's updates need not fit in memory together."""


class NextStep(enum.Enum):
    """What a phase asks of its strategy after aggregating a round."""

    CONTINUE = enum.auto()
    STOP_TRAINING = enum.auto()


class ServerPhase(ABC, Generic[StrategyT]):
    """One kind of round. A strategy lists the classes that it uses in `phase_types`.

    The server calls the methods in the order of their definition: three that configure the round, then
    `validate_update` and `measure_update` as each update arrives, then `weigh_updates`, and if the quorum is
    met, `aggregate_updates`. A phase keeps all its state in `strategy`, which is checkpointed.
    """

    name: ClassVar[Phase]
    """The value of `Task.phase`, by which a client selects its handler."""
    is_evaluation: ClassVar[bool] = False
    """Whether it evaluates the finished candidate. Early stopping skips ahead to such a phase."""
    min_median_clip_count: ClassVar[int] = 0
    """A floor on the median clip count, against which the clients' weights are bounded."""

    def __init__(self, strategy: StrategyT) -> None:
        self.strategy = strategy

    def sample_clients(
        self, client_ids: Sequence[str], available_ids: Sequence[str], seed: int
    ) -> tuple[str, ...]:
        """Return the round's participants: by default, all the run's `client_ids`.

        `available_ids` are those of `client_ids` that were recently online and not busy.
        """
        return tuple(client_ids)

    @abstractmethod
    def get_broadcast_tensors(self) -> PackableTensors:
        """Return the tensors that every participant needs for this round."""

    def configure_task(self, task: Task, client_id: str) -> Task:
        """Return the round's `task` with the parameters that are specific to one client."""
        return task

    def validate_update(self, clip_count: int, tensors: Tensors) -> None:
        """Raise InvalidUpdateError unless `tensors` can be a client's result for `clip_count` clips."""
        value_count = sum(array.size for array in tensors.values())
        if not clip_count or not value_count:
            raise InvalidUpdateError(
                f"The update is empty: it has {value_count} values and clip_count={clip_count}."
            )

    def measure_update(self, tensors: Tensors) -> UpdateMagnitude:
        """Return the measurements of a validated update that `weigh_updates` compares between clients."""
        return UpdateMagnitude()

    def weigh_updates(self, updates: Mapping[str, ClientUpdate]) -> dict[str, UpdateWeight]:
        """Return each client's weight: its clip count, with outliers bounded if the recipe says so."""
        clip_counts = {client_id: update.clip_count for client_id, update in updates.items()}
        if not self.strategy.recipe.bound_updates:
            return {client_id: UpdateWeight(clip_count) for client_id, clip_count in clip_counts.items()}
        magnitudes = {client_id: update.magnitude for client_id, update in updates.items()}
        return compute_bounded_weights(clip_counts, magnitudes, self.min_median_clip_count)

    def get_quorum(self, min_client_count: int) -> int:
        """Return how many usable updates the round needs, given the plan's `min_client_count`."""
        return min_client_count

    @abstractmethod
    def aggregate_updates(
        self, updates: Mapping[str, ClientUpdate], weights: Mapping[str, UpdateWeight]
    ) -> NextStep:
        """Combine validated updates, which all have the same tensor names and shapes, into `strategy`.

        Raises:
            QuorumError: The updates do not suffice for a result.
        """
