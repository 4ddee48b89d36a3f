"""The `Trainer` of a cell that learns from its clip store."""

from collections.abc import Mapping

from cefhri.federation.trainer_interface import InterruptCheck, Inventory, TaskResult
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.model_store import ModelStore
from cefhri.training.gate_evaluator import GateEvaluator
from cefhri.training.model_provider import ModelProvider
from cefhri.training.phase_handlers import PhaseHandler
from cefhri.training.status_reporter import StatusReporter
from edge_models.errors import ConfigError
from edge_models.schema import Tensors
from fl_coordinator.errors import ProtocolError
from fl_coordinator.protocol.messages import HeadMode, ModelVersion, Phase, Task


class LocalTrainer:
    """Implements `Trainer` by delegating to its parts, which `cefhri.training.factory` selects.

    Args:
        clip_store: The cell's clips.
        model_store: The cell's model versions.
        head_mode: The only head mode whose tasks this trainer accepts.
        handlers: The handler for each phase that the cell takes part in.
        model_provider: Turns a version's tensors into the model to serve.
        gate_evaluator: Decides whether a version is worse for this cell.
        status_reporter: Supplies the installed tag and the inventory.
    """

    def __init__(
        self,
        clip_store: ClipStore,
        model_store: ModelStore,
        *,
        head_mode: HeadMode,
        handlers: Mapping[Phase, PhaseHandler],
        model_provider: ModelProvider,
        gate_evaluator: GateEvaluator,
        status_reporter: StatusReporter,
    ) -> None:
        self.clip_store = clip_store
        self.model_store = model_store
        self.state_directory = clip_store.directory
        self.compatibility_hash = model_store.base_model.manifest.compatibility_hash
        self._head_mode = head_mode
        self._handlers = handlers
        self._model_provider = model_provider
        self._gate_evaluator = gate_evaluator
        self._status_reporter = status_reporter

    def get_installed_tag(self) -> str:
        """Return the tag of the installed model version."""
        return self._status_reporter.get_installed_tag()

    def get_inventory(self) -> Inventory:
        """Return a summary of the labelled clips."""
        return self._status_reporter.get_inventory()

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Run `task` on the handler for its phase.

        Raises:
            ConfigError: The task is for another head mode.
            ProtocolError: This head mode has no such phase.
        """
        if task.training.head_mode != self._head_mode:
            raise ConfigError(
                "The cell's `night.recipe` or `night.heads` is not the coordinator's: its head is "
                f"{self._head_mode!r}, and the task's is {task.training.head_mode!r}.",
                hint="Give both the same.",
            )
        if task.phase not in self._handlers:
            raise ProtocolError(f"A cell with a {self._head_mode!r} head has no phase {task.phase!r}.")
        return self._handlers[task.phase].run_task(task, tensors, check_interrupt)

    def evaluate_version(
        self, version: ModelVersion, tensors: Tensors, check_interrupt: InterruptCheck
    ) -> str | None:
        """Prepare `version`, and return why it is clearly worse for this cell, or None."""
        self._model_provider.prepare_version(version, tensors, check_interrupt)
        candidate = self._model_provider.load_version(version, tensors)
        return self._gate_evaluator.evaluate_version(candidate, check_interrupt)

    def can_install_immediately(self, version: ModelVersion) -> bool:
        """Return whether `version` can be installed without any computation on clips."""
        return self._model_provider.is_version_prepared(version)

    def install_version(self, version: ModelVersion | None, tensors: Tensors) -> None:
        """Make `version` the model that the cell serves. None selects the base model."""
        if version is None:
            self.model_store.reset_to_base_model()
        else:
            self.model_store.install_version(version.tag, self._model_provider.load_version(version, tensors))
