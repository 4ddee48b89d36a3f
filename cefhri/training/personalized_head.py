"""Personalized heads: a cell with actions of its own shares the adapters, and solves its head locally.

Such a cell sends only adapter deltas and the gate's counts, and nothing that belongs to one label.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cefhri.config.settings import build_labels
from cefhri.federation.trainer_interface import InterruptCheck
from cefhri.storage.clip import Clip
from cefhri.storage.model_store import ModelStore
from cefhri.storage.personalized_model_store import PersonalizedModelStore
from cefhri.training.cross_validation import compute_statistics, cross_validate
from cefhri.training.feature_extractor import FeatureExtractor
from cefhri.training.model_assembly import assemble_model
from cefhri.training.model_provider import RoundInputs
from cefhri.training.training_set import TrainingSetSelector
from edge_models.errors import CefhriError
from edge_models.model_artifact import Model
from edge_models.nn.factory import get_shared_network
from edge_models.nn.network import Network
from edge_models.schema import RuntimeConfig, Tensors
from edge_models.tensor_names import HEAD_LEARNED_MASK
from fl_coordinator.lda.calibration import Calibration, fit_calibration
from fl_coordinator.lda.solver import solve_lda
from fl_coordinator.protocol.messages import ModelVersion, Task
from fl_coordinator.protocol.tensor_names import remove_head_tensors
from fl_coordinator.strategies.recipe import Recipe

# A cell drops the shared adapters only if they raise its validation Brier score by more than this.
# The margin is wide because one cell has few validation clips.
MAX_VALIDATION_LOSS_INCREASE = 0.1


class _SolvedModel(NamedTuple):
    """A model with a locally solved head, and the calibration of that head."""

    model: Model
    calibration: Calibration

    @property
    def validation_loss(self) -> float:
        """The Brier score on the validation clips, or 0 if there are none."""
        return self.calibration.validation_loss or 0


@dataclass(frozen=True)
class PersonalizedHeadProvider:
    """The `ModelProvider` that solves an LDA head from the cell's own clips and actions."""

    base_model: Model
    personalized_models: PersonalizedModelStore
    selector: TrainingSetSelector
    extractor: FeatureExtractor
    runtime: RuntimeConfig
    recipe: Recipe

    def prepare_round(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> RoundInputs:
        """Select the training set, and solve a head for the adapters in `tensors`."""
        clips = self._select_training_set(task.run_id, check_interrupt)
        model = self._solve_head(tensors, clips, check_interrupt).model
        return RoundInputs(model, self._get_network(), clips)

    def build_candidate(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> Model:
        """Build the model that the cell would serve if the adapters in `tensors` were promoted."""
        clips = self._select_training_set(task.run_id, check_interrupt)
        return self._build_best_model(tensors, clips, check_interrupt)

    def prepare_version(
        self, version: ModelVersion, tensors: Tensors, check_interrupt: InterruptCheck
    ) -> None:
        """Solve and store the cell's model for `version`, unless a valid one is stored."""
        while not self.is_version_prepared(version):
            clips = self._select_training_set(None, check_interrupt)
            model = self._build_best_model(tensors, clips, check_interrupt, version.number)
            # A clip that was forgotten or relabelled meanwhile must not enter the version.
            if set(clips) <= set(self._select_training_set(None, check_interrupt)):
                self.personalized_models.save_model(version.tag, model)
                return

    def is_version_prepared(self, version: ModelVersion) -> bool:
        """Return whether a valid, trained model is stored for `version`."""
        try:
            return self.personalized_models.load_model(version.tag).is_trained
        except CefhriError:
            return False

    def load_version(self, version: ModelVersion, tensors: Tensors) -> Model:
        """Load the model that `prepare_version` stored for `version`."""
        return self.personalized_models.load_model(version.tag)

    def _get_network(self) -> Network:
        """Return the process's shared network, for the cell's own labels."""
        return get_shared_network(self.base_model.manifest, self.runtime)

    def _select_training_set(self, run_id: str | None, check_interrupt: InterruptCheck) -> list[Clip]:
        """Select the training set for the cell's own labels, with the holdout fraction of its own config."""
        actions = self.base_model.manifest.labels
        holdout_fraction = self.recipe.training.holdout_fraction
        return self.selector.select_training_set(
            self._get_network(), actions, holdout_fraction, run_id, check_interrupt
        )

    def _build_best_model(
        self, tensors: Tensors, clips: list[Clip], check_interrupt: InterruptCheck, version_number: int = 0
    ) -> Model:
        """Return a model with the adapters in `tensors`, unless they clearly raise the validation loss."""
        unadapted = self._solve_head({}, clips, check_interrupt, version_number)
        if not tensors:
            return unadapted.model
        adapted = self._solve_head(tensors, clips, check_interrupt, version_number, unadapted.calibration)
        if adapted.validation_loss > unadapted.validation_loss + MAX_VALIDATION_LOSS_INCREASE:
            return unadapted.model
        return adapted.model

    def _solve_head(
        self,
        tensors: Tensors,
        clips: list[Clip],
        check_interrupt: InterruptCheck,
        version_number: int = 0,
        initial_calibration: Calibration | None = None,
    ) -> _SolvedModel:
        """Solve and calibrate a head on `clips`, as the "head" and "check" phases of a one-cell plant would.

        Args:
            tensors: The adapters' deltas from the base model.
            clips: The training set.
            check_interrupt: Called before each clip that has to be computed.
            version_number: For the model's manifest.
            initial_calibration: The calibration without adapters, as `fit_calibration` takes it.
        """
        # A version from when the plant shared its head contains that head too.
        deltas = remove_head_tensors(tensors)
        labels = build_labels(self.base_model.manifest.labels)
        network = self._get_network()
        headless_model = assemble_model(self.base_model, labels, deltas)
        descriptors = self.extractor.compute_labelled_descriptors(
            network, headless_model, clips, check_interrupt
        )

        statistics = compute_statistics(descriptors, network.group_dims, len(labels))
        results = cross_validate(descriptors, statistics, self.base_model.linear_head_tensors)
        is_domain_invariant = [group in self.recipe.domain_invariant_groups for group in statistics.groups]
        calibration = fit_calibration(results, is_domain_invariant, initial_calibration)
        model_tensors = deltas | solve_lda(statistics) | calibration.tensors
        return _SolvedModel(
            assemble_model(self.base_model, labels, model_tensors, version_number), calibration
        )


def get_forgetting_rejection_reason(model_store: ModelStore, candidate: Model) -> str | None:
    """Return a rejection reason if `candidate` lacks a configured action that the served model knows."""
    configured_ids = {action.id for action in model_store.base_model.manifest.labels}
    served_ids = _get_learned_action_ids(model_store.load_current().model)
    forgotten_ids = (configured_ids & served_ids) - _get_learned_action_ids(candidate)
    if not forgotten_ids:
        return None
    # The coordinator receives this text, so it must not name an action.
    return "It would forget an action that has lost its clips. Label that, or take it out of `actions`."


def _get_learned_action_ids(model: Model) -> set[str]:
    """Return the ids of the actions that the LDA head of `model` has clips for. The base model has none."""
    learned_mask = model.tensors.get(HEAD_LEARNED_MASK, ())
    return {
        action.id
        for action, is_learned in zip(model.manifest.labels, learned_mask, strict=False)
        if is_learned
    }
