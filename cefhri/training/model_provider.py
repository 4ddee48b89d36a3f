"""The interface by which a trainer turns received tensors into models, and its variant for a shared head."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from cefhri.federation.trainer_interface import InterruptCheck
from cefhri.storage.clip import Clip
from cefhri.training.model_assembly import assemble_model
from cefhri.training.training_set import TrainingSetSelector
from edge_models.errors import ModelError
from edge_models.model_artifact import Model
from edge_models.nn.factory import get_shared_network
from edge_models.nn.network import Network
from edge_models.schema import RuntimeConfig, Tensors
from fl_coordinator.protocol.messages import ModelVersion, Task
from fl_coordinator.protocol.tensor_names import POOLED_STATISTICS_PREFIX


class RoundInputs(NamedTuple):
    """The model that a round starts from, the network to run it on, and the cell's training set."""

    model: Model
    network: Network
    clips: list[Clip]


class ModelProvider(Protocol):
    """Completes the coordinator's tensors with a head: the plant's, or one that the cell solves."""

    def prepare_round(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> RoundInputs:
        """Build the model and select the training set for `task`."""

    def build_candidate(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> Model:
        """Build the candidate that the evaluation `task` compares with the served model."""

    def prepare_version(
        self, version: ModelVersion, tensors: Tensors, check_interrupt: InterruptCheck
    ) -> None:
        """Do any computation on clips that `load_version` needs, unless it has been done."""

    def is_version_prepared(self, version: ModelVersion) -> bool:
        """Return whether `load_version` works without `prepare_version`."""

    def load_version(self, version: ModelVersion, tensors: Tensors) -> Model:
        """Return the model that the cell serves as `version`, or raise ModelError."""


@dataclass(frozen=True)
class SharedHeadProvider:
    """The `ModelProvider` for a plant whose cells share one head, which comes with the received tensors."""

    base_model: Model
    selector: TrainingSetSelector
    runtime: RuntimeConfig

    def prepare_round(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> RoundInputs:
        """Assemble the task's model, and select the training set for its labels."""
        model = self._assemble_task_model(task, tensors)
        network = get_shared_network(model.manifest, self.runtime)
        clips = self.selector.select_training_set(
            network, model.manifest.labels, task.training.holdout_fraction, task.run_id, check_interrupt
        )
        return RoundInputs(model, network, clips)

    def build_candidate(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> Model:
        """Assemble the candidate from `tensors` alone."""
        return self._assemble_task_model(task, tensors)

    def prepare_version(
        self, version: ModelVersion, tensors: Tensors, check_interrupt: InterruptCheck
    ) -> None:
        """Do nothing, since a version with a shared head is complete."""

    def is_version_prepared(self, version: ModelVersion) -> bool:
        """Return True, since a version with a shared head is complete."""
        return True

    def load_version(self, version: ModelVersion, tensors: Tensors) -> Model:
        """Assemble `version` from `tensors`, or raise ModelError if they do not fit or have no head."""
        model = assemble_model(self.base_model, version.weights.labels, tensors, version.number)
        if not model.is_trained:
            raise ModelError("The received model has no head, as with `night.heads: private`.")
        return model

    def _assemble_task_model(self, task: Task, tensors: Tensors) -> Model:
        """Assemble the model in a task's `tensors`, ignoring any pooled statistics among them."""
        model_tensors = {
            name: array for name, array in tensors.items() if not name.startswith(POOLED_STATISTICS_PREFIX)
        }
        return assemble_model(self.base_model, task.weights.labels, model_tensors)
