"""A cell's part of the promotion gate: comparing a candidate with the served model on held-out clips."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cefhri.federation.trainer_interface import InterruptCheck
from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.holdout import HoldoutSplit
from cefhri.storage.model_store import ModelStore
from cefhri.training.feature_extractor import FeatureExtractor
from cefhri.training.training_set import select_clips_by_label
from edge_models.model_artifact import Model
from edge_models.nn.factory import get_shared_network
from edge_models.nn.network import Network
from edge_models.schema import RuntimeConfig
from fl_coordinator.promotion_gate import ClipScore, PairedEvaluation

RejectionRule = Callable[[Model], str | None]
"""Given a candidate, returns a reason to reject it whatever its scores, or None."""


@dataclass(frozen=True)
class GateEvaluator:
    """Evaluates candidates on the clips that neither they nor the served model were trained on."""

    clip_store: ClipStore
    model_store: ModelStore
    extractor: FeatureExtractor
    runtime: RuntimeConfig
    rejection_rules: Sequence[RejectionRule] = ()

    def evaluate_candidate(self, candidate: Model, check_interrupt: InterruptCheck) -> PairedEvaluation:
        """Score `candidate` and the served model on the test clips with one of the candidate's labels."""
        stored_clips = self.clip_store.list_clips()
        label_ids = {action.id for action in candidate.manifest.labels}
        labelled_clips = select_clips_by_label(stored_clips, label_ids)
        test_clips = HoldoutSplit(self.clip_store).select_test_clips(labelled_clips, stored_clips)
        test_clips = self.clip_store.select_intact_clips(test_clips)
        if not test_clips:
            return PairedEvaluation()
        network = get_shared_network(candidate.manifest, self.runtime)
        test_clips = self.extractor.select_readable_clips(network, test_clips, check_interrupt)
        served_model = self.model_store.load_current().model
        return PairedEvaluation.from_clip_scores(
            self._score_clips(network, candidate, test_clips, check_interrupt),
            self._score_clips(network, served_model, test_clips, check_interrupt),
        )

    def evaluate_version(self, candidate: Model, check_interrupt: InterruptCheck) -> str | None:
        """Return why the cell should keep its served model instead of `candidate`, or None."""
        for rule in self.rejection_rules:
            if reason := rule(candidate):
                return reason
        return self.evaluate_candidate(candidate, check_interrupt).get_rejection_reason()

    def _score_clips(
        self, network: Network, model: Model, clips: Sequence[Clip], check_interrupt: InterruptCheck
    ) -> list[ClipScore]:
        """Score `model` on each of `clips`. A clip whose label the model lacks counts as misclassified."""
        # A model that has learned only from whole frames is served whole frames, so it is scored on them.
        allow_cropping = bool(model.crop_fraction) or not model.is_trained
        clip_descriptors = self.extractor.compute_model_descriptors(
            network, model, clips, check_interrupt, allow_cropping=allow_cropping
        )
        label_ids = np.array([action.id for action in model.manifest.labels])
        return [
            ClipScore.from_scores(
                model.head.compute_scores(descriptors).mean(axis=0), label_ids == clip.label
            )
            for clip, descriptors in zip(clips, clip_descriptors, strict=True)
        ]
