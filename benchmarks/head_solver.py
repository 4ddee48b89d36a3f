"""Compute clip descriptors, and solve and score the closed-form head without a federated training run."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cefhri.config.cell import CellConfig
from cefhri.config.settings import Config
from cefhri.simulation.shared_cache import SharedFeatureCache
from cefhri.storage.cell import open_clip_store
from cefhri.storage.importing import import_videos
from cefhri.training.cross_validation import ClipDescriptors, compute_statistics, cross_validate
from cefhri.training.feature_extractor import FeatureExtractor
from edge_models.datasets import LabelledVideo
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.heads import Head, OpenSetHead
from edge_models.nn.factory import get_shared_network
from fl_coordinator.lda.calibration import fit_calibration
from fl_coordinator.lda.solver import solve_lda
from fl_coordinator.promotion_gate import ClipScore


class HeadSolver:
    """Solves the product's calibrated LDA head on descriptors from the base model (version 0)."""

    def __init__(self, config: Config, cache_directory: Path | None) -> None:
        self._config = config
        self._cache_directory = cache_directory
        self.base_model = load_or_build_base_model(config.model_spec)
        self._network = get_shared_network(self.base_model.manifest, config.cell)
        self.group_dims = self._network.group_dims

    def compute_descriptors(self, store_name: str, videos: Iterable[LabelledVideo]) -> list[ClipDescriptors]:
        """Import `videos` into a clip store, and return the descriptors of each clip in it.

        The store is created under the config's `data_dir`. Each call needs a distinct `store_name`.
        """
        manifest = self.base_model.manifest
        clip_store = open_clip_store(self._config, store_name)
        import_videos(clip_store, videos, manifest)
        cache = SharedFeatureCache(self._cache_directory, clip_store) if self._cache_directory else None
        extractor = FeatureExtractor(clip_store, manifest, CellConfig(framing="frame"), cache)
        action_ids = [action.id for action in manifest.labels]
        return [
            ClipDescriptors(
                clip_id=clip.id,
                label_index=action_ids.index(str(clip.label)),
                descriptors=extractor.compute_descriptors(self._network, clip),
            )
            for clip in clip_store.list_clips()
        ]

    def solve_head(self, clips: Sequence[ClipDescriptors]) -> OpenSetHead:
        """Solve the LDA head on `clips`, and calibrate it by cross-validation on the same clips."""
        zero_shot_tensors = self.base_model.linear_head_tensors
        statistics = compute_statistics(clips, self.group_dims, len(self._config.actions))
        invariant_groups = self._config.recipe_preset.recipe.domain_invariant_groups
        is_domain_invariant = [group in invariant_groups for group in self.group_dims]
        validation_result = cross_validate(clips, statistics, zero_shot_tensors)
        calibration = fit_calibration(validation_result, is_domain_invariant)
        return OpenSetHead(solve_lda(statistics) | zero_shot_tensors | calibration.tensors, None)


def score_clips(head: Head, clips: Sequence[ClipDescriptors]) -> list[ClipScore]:
    """Score `head` on each of `clips`, from its class scores averaged over the clip's windows."""
    clip_scores = []
    for clip in clips:
        class_scores = head.compute_scores(clip.descriptors).mean(axis=0)
        target_mask = np.arange(len(class_scores)) == clip.label_index
        clip_scores.append(ClipScore.from_scores(class_scores, target_mask))
    return clip_scores


def compute_accuracy(head: Head, clips: Sequence[ClipDescriptors]) -> float:
    """Return the fraction of `clips` that `head` classifies correctly."""
    return float(np.mean([score.is_correct for score in score_clips(head, clips)]))
