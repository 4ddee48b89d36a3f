"""The interface between a federated client and its local computation.

It does not depend on video, so that grounding, tests and benchmarks can supply trainers of their own.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from fl_coordinator.protocol.messages import ModelVersion, Task
from fl_coordinator.protocol.settings import SharedSettings
from fl_coordinator.serialization.tensors import PackableTensors, Tensors

InterruptCheck = Callable[[], None]
"""Called between units of work. It blocks while the client is paused, and raises to cancel the work."""


class TaskResult(NamedTuple):
    """The tensors that a task produced, and the number of clips that they were computed from."""

    clip_count: int
    tensors: PackableTensors


class Inventory(NamedTuple):
    """What a client reports about its training data.

    Attributes:
        clip_count: The number of labelled clips that are eligible for training.
        labels_digest: A digest that changes whenever a label does.
        label_counts: The number of labelled clips for each action id.
        withheld_counts: The part of each of `label_counts` that is not in `clip_count`, where that is not 0.
        forgotten_count: How many of the clips that were ever trained on have been forgotten.
        stale_run_id: The latest run, if a label that it was trained on has changed since.
        settings: The settings for the coordinator to compare with its own.
        fault: Why the client cannot train now.
        warning: Why some of its labelled clips cannot be used.
    """

    clip_count: int
    labels_digest: str
    label_counts: dict[str, int]
    withheld_counts: Mapping[str, int] = {}
    forgotten_count: int = 0
    stale_run_id: str | None = None
    settings: SharedSettings | None = None
    fault: str | None = None
    warning: str | None = None


class Trainer(Protocol):
    """The local computation of a federated client.

    The methods that take `check_interrupt` run on the client's executor, and the others on its event loop.

    Attributes:
        compatibility_hash: Tasks and versions with another hash do not fit this trainer's model.
        state_directory: Where the client keeps its downloads and its last reply.
    """

    compatibility_hash: str
    state_directory: Path

    def get_installed_tag(self) -> str:
        """Return the tag of the installed model version. It is called for every status."""

    def get_inventory(self) -> Inventory:
        """Return a summary of the training data, for the client's status."""

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Compute the result of `task` from the `tensors` that the coordinator broadcast."""

    def evaluate_version(
        self, version: ModelVersion, tensors: Tensors, check_interrupt: InterruptCheck
    ) -> str | None:
        """Return why `version` is clearly worse for this client than the installed one, or None."""

    def can_install_immediately(self, version: ModelVersion) -> bool:
        """Return whether `version` can be installed without calling `evaluate_version` first."""

    def install_version(self, version: ModelVersion | None, tensors: Tensors) -> None:
        """Install `version`, whose weights are `tensors`. None installs the base model."""


class TrainerWrapper:
    """A `Trainer` that forwards every call to `wrapped`. Subclass it to intercept some of them."""

    def __init__(self, wrapped: Trainer) -> None:
        self.wrapped = wrapped
        self.compatibility_hash = wrapped.compatibility_hash
        self.state_directory = wrapped.state_directory

    def get_installed_tag(self) -> str:
        """Return the wrapped trainer's installed tag."""
        return self.wrapped.get_installed_tag()

    def get_inventory(self) -> Inventory:
        """Return the wrapped trainer's inventory."""
        return self.wrapped.get_inventory()

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Run `task` on the wrapped trainer."""
        return self.wrapped.run_task(task, tensors, check_interrupt)

    def evaluate_version(
        self, version: ModelVersion, tensors: Tensors, check_interrupt: InterruptCheck
    ) -> str | None:
        """Return the wrapped trainer's reason to reject `version`, or None."""
        return self.wrapped.evaluate_version(version, tensors, check_interrupt)

    def can_install_immediately(self, version: ModelVersion) -> bool:
        """Return whether the wrapped trainer can install `version` without evaluating it."""
        return self.wrapped.can_install_immediately(version)

    def install_version(self, version: ModelVersion | None, tensors: Tensors) -> None:
        """Install `version` on the wrapped trainer."""
        self.wrapped.install_version(version, tensors)
