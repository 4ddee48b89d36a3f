"""Assembling a `LocalTrainer`. Shared and personalized heads differ only in the parts chosen here."""

import functools

from cefhri.config.cell import CellConfig
from cefhri.config.settings import Config
from cefhri.federation.shared_settings import build_shared_settings
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.disclosure import DisclosureControl
from cefhri.storage.holdout import HoldoutSplit
from cefhri.storage.model_store import ModelStore
from cefhri.storage.personalized_model_store import PersonalizedModelStore
from cefhri.training.compression import ErrorFeedbackCompressor
from cefhri.training.feature_extractor import FeatureCache, FeatureExtractor
from cefhri.training.gate_evaluator import GateEvaluator, RejectionRule
from cefhri.training.local_trainer import LocalTrainer
from cefhri.training.model_provider import ModelProvider, SharedHeadProvider
from cefhri.training.personalized_head import PersonalizedHeadProvider, get_forgetting_rejection_reason
from cefhri.training.phase_handlers import (
    CrossValidationHandler,
    EvaluationHandler,
    StatisticsHandler,
    TrainingHandler,
    create_adam_schedule,
    create_sgd_schedule,
    keep_deltas_dense,
)
from cefhri.training.pseudo_labels import PseudoLabeller
from cefhri.training.status_reporter import AnonymizingStatusReporter, StoreStatusReporter
from cefhri.training.training_set import (
    EligibilityRule,
    TrainingSetSelector,
    select_clips_by_label,
    select_clips_if_multiclass,
)
from edge_models.backbones.loading import Checkpoint
from edge_models.nn.factory import select_device
from fl_coordinator.protocol.messages import parse_version_number
from fl_coordinator.protocol.settings import SharedSettings
from fl_coordinator.strategies.recipe import Recipe


def create_trainer(config: Config, cell: str, feature_cache: FeatureCache | None = None) -> LocalTrainer:
    """Open the stores of `cell`, and create the trainer that `night.heads` in `config` selects.

    Frozen features are cached in `feature_cache`, or else in the clip store.

    Raises:
        DeviceError: The configured device is unavailable.
    """
    clip_store = open_clip_store(config, cell)
    model_store = open_model_store(config, cell)
    settings = build_shared_settings(config, Checkpoint(config.model_spec.backbone).vit_config.size)
    builder = _TrainerBuilder(cell, clip_store, model_store, config.cell, feature_cache, settings)
    if config.night.heads == "private":
        return builder.build_personalized_head_trainer(config.build_plan().recipe)
    return builder.build_shared_head_trainer()


def create_shared_head_trainer(
    cell: str,
    clip_store: ClipStore,
    model_store: ModelStore,
    cell_config: CellConfig,
    feature_cache: FeatureCache | None = None,
    settings: SharedSettings | None = None,
) -> LocalTrainer:
    """Create a trainer with a shared head, as `create_trainer` does, on stores that are already open."""
    return _TrainerBuilder(
        cell, clip_store, model_store, cell_config, feature_cache, settings
    ).build_shared_head_trainer()


class _TrainerBuilder:
    """Holds the parts that every trainer needs, and has a method for each head mode."""

    def __init__(
        self,
        cell: str,
        clip_store: ClipStore,
        model_store: ModelStore,
        cell_config: CellConfig,
        feature_cache: FeatureCache | None,
        settings: SharedSettings | None,
    ) -> None:
        # This fails at startup, and not in the first round, if the device is unavailable.
        select_device(cell_config)
        self._cell = cell
        self._clip_store = clip_store
        self._model_store = model_store
        self._config = cell_config
        self._settings = settings
        self._base_model = model_store.base_model
        self._extractor = FeatureExtractor(clip_store, self._base_model.manifest, cell_config, feature_cache)

    def build_shared_head_trainer(self) -> LocalTrainer:
        """Build the trainer for the way in which the base model's family fits its head."""
        builders = {
            "solved": self._build_closed_form_head_trainer,
            "trained": self._build_trained_head_trainer,
        }
        return builders[self._base_model.family.head_fitting]()

    def build_personalized_head_trainer(self, recipe: Recipe) -> LocalTrainer:
        """Build a trainer that solves its head locally. It sends no statistics, so withholds no clips."""
        personalized_models = PersonalizedModelStore(self._clip_store.directory)
        salt = personalized_models.load_or_create_salt()
        self._discard_shared_head_version(personalized_models)
        eligibility = EligibilityRule(
            select_clips_if_multiclass, hint="Label more: at least two actions, and one of them twice."
        )
        selector = self._create_selector(eligibility)
        provider = PersonalizedHeadProvider(
            self._base_model, personalized_models, selector, self._extractor, self._config, recipe
        )
        gate_evaluator = self._create_gate_evaluator(
            functools.partial(get_forgetting_rejection_reason, self._model_store)
        )
        reporter = self._create_status_reporter(eligibility, selector)
        return LocalTrainer(
            self._clip_store,
            self._model_store,
            head_mode="private",
            handlers={
                "train": self._create_adapter_training_handler(provider),
                "score": EvaluationHandler(provider, gate_evaluator),
            },
            model_provider=provider,
            gate_evaluator=gate_evaluator,
            status_reporter=AnonymizingStatusReporter(reporter, self._base_model.manifest.labels, salt),
        )

    def _build_closed_form_head_trainer(self) -> LocalTrainer:
        """Build a trainer that contributes statistics to the plant's LDA head, under disclosure control."""
        disclosure = DisclosureControl(
            self._clip_store.directory, HoldoutSplit(self._clip_store).get_trained_clip_ids
        )
        eligibility = EligibilityRule(
            disclosure.select_disclosable_clips, get_warning=disclosure.describe_lost_record
        )
        selector = self._create_selector(eligibility)
        provider = SharedHeadProvider(self._base_model, selector, self._config)
        gate_evaluator = self._create_gate_evaluator()
        statistics_handler = StatisticsHandler(provider, self._extractor, disclosure)
        return LocalTrainer(
            self._clip_store,
            self._model_store,
            head_mode="solved",
            handlers={
                "head": statistics_handler,
                "check": CrossValidationHandler(provider, self._extractor, statistics_handler),
                "train": self._create_adapter_training_handler(provider),
                "score": EvaluationHandler(provider, gate_evaluator),
            },
            model_provider=provider,
            gate_evaluator=gate_evaluator,
            status_reporter=self._create_status_reporter(eligibility, selector),
        )

    def _build_trained_head_trainer(self) -> LocalTrainer:
        """Build a trainer that trains its head with SGD and sends dense deltas, as the paper's recipes do."""
        eligibility = EligibilityRule(select_clips_by_label)
        selector = self._create_selector(eligibility)
        provider = SharedHeadProvider(self._base_model, selector, self._config)
        gate_evaluator = self._create_gate_evaluator()
        return LocalTrainer(
            self._clip_store,
            self._model_store,
            head_mode="trained",
            handlers={
                "train": TrainingHandler(
                    self._cell, provider, self._extractor, create_sgd_schedule, keep_deltas_dense
                ),
                "score": EvaluationHandler(provider, gate_evaluator),
            },
            model_provider=provider,
            gate_evaluator=gate_evaluator,
            status_reporter=self._create_status_reporter(eligibility, selector),
        )

    def _create_selector(self, eligibility: EligibilityRule) -> TrainingSetSelector:
        """Create a training set selector, which pseudo-labels clips if `cell.auto_label` is set."""
        pseudo_labeller = None
        if self._config.auto_label:
            pseudo_labeller = PseudoLabeller(self._clip_store, self._model_store, self._extractor)
        return TrainingSetSelector(self._clip_store, self._extractor, eligibility, pseudo_labeller)

    def _create_status_reporter(
        self, eligibility: EligibilityRule, selector: TrainingSetSelector
    ) -> StoreStatusReporter:
        """Create a reporter that counts the clips which `selector` can use."""
        return StoreStatusReporter(self._clip_store, self._model_store, eligibility, selector, self._settings)

    def _create_gate_evaluator(self, *rejection_rules: RejectionRule) -> GateEvaluator:
        """Create a gate evaluator that applies `rejection_rules` before it scores a version."""
        return GateEvaluator(
            self._clip_store, self._model_store, self._extractor, self._config, rejection_rules
        )

    def _create_adapter_training_handler(self, provider: ModelProvider) -> TrainingHandler:
        """Create the handler that trains adapters with Adam, and compresses deltas with error feedback."""
        compressor = ErrorFeedbackCompressor(self._clip_store.directory)
        return TrainingHandler(
            self._cell, provider, self._extractor, create_adam_schedule, compressor.compress_update
        )

    def _discard_shared_head_version(self, personalized_models: PersonalizedModelStore) -> None:
        """Revert to the base model if the served version has a shared head, and thus the plant's actions."""
        tag = self._model_store.load_current().tag
        if parse_version_number(tag) and not personalized_models.has_model(tag):
            self._model_store.reset_to_base_model()
