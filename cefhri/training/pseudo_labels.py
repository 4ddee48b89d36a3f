"""Pseudo-labels: the labels that a cell with `cell.auto_label` assigns to its own clips."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cefhri.active_learning.label_codes import UNANNOTATED
from cefhri.active_learning.pseudo_labelling import assign_pseudo_labels
from cefhri.federation.trainer_interface import InterruptCheck
from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.embeddings import ClipEmbedding
from cefhri.storage.holdout import exclude_neighbors
from cefhri.storage.model_store import ModelStore
from cefhri.training.feature_extractor import FeatureExtractor
from edge_models.nn.network import Network

log = logging.getLogger(__name__)


class PseudoLabeller:
    """Propagates people's labels to similar clips. Held-out clips and their neighbours take no part."""

    def __init__(self, clip_store: ClipStore, model_store: ModelStore, extractor: FeatureExtractor) -> None:
        self._clip_store = clip_store
        self._model_store = model_store
        self._extractor = extractor
        self._compatibility_hash = model_store.base_model.manifest.compatibility_hash

    def embed_missing_clips(
        self, network: Network, clips: Sequence[Clip], check_interrupt: InterruptCheck
    ) -> None:
        """Store the served model's embedding for each of `clips` that lacks one, as imported clips do."""
        unembedded_ids = set(self._clip_store.embeddings.list_unembedded_clip_ids(self._compatibility_hash))
        unembedded_clips = [clip for clip in clips if clip.id in unembedded_ids]
        served_model = self._model_store.load_current().model
        clip_descriptors = self._extractor.compute_model_descriptors(
            network, served_model, unembedded_clips, check_interrupt
        )
        group_dims = tuple(network.group_dims.values())
        for clip, descriptors in zip(unembedded_clips, clip_descriptors, strict=True):
            embedding = ClipEmbedding(self._compatibility_hash, group_dims, descriptors.mean(axis=0))
            self._clip_store.embeddings.save_embedding(clip.id, embedding)

    def refresh_pseudo_labels(self, label_ids: Sequence[str], holdout_ids: set[int]) -> None:
        """Replace all stored pseudo-labels with new ones, derived from people's annotations alone."""
        pool = self._clip_store.embeddings.load_pool(self._compatibility_hash)
        annotations = self._clip_store.embeddings.load_label_indices(pool.clip_ids, label_ids)
        candidates = self._exclude_holdout_neighbors(self._clip_store.list_clips(labelled=False), holdout_ids)
        is_candidate = np.isin(pool.clip_ids, [clip.id for clip in candidates])
        is_held_out = np.isin(pool.clip_ids, list(holdout_ids))
        mask = np.where(annotations == UNANNOTATED, is_candidate, ~is_held_out)

        label_by_row = assign_pseudo_labels(pool.vectors[mask], pool.group_dims, annotations[mask])
        clip_ids = pool.clip_ids[mask]
        self._clip_store.set_pseudo_labels(
            {int(clip_ids[row]): label_ids[label_index] for row, label_index in label_by_row.items()}
        )
        log.info("%d clips are model-labelled.", len(label_by_row))

    def list_training_clips(self, holdout_ids: set[int]) -> list[Clip]:
        """Return the pseudo-labelled clips that may be trained on, each with its pseudo-label as `label`."""
        clips = self._exclude_holdout_neighbors(self._clip_store.list_pseudo_labelled_clips(), holdout_ids)
        return [replace(clip, label=clip.pseudo_label) for clip in clips]

    def _exclude_holdout_neighbors(self, clips: Sequence[Clip], holdout_ids: set[int]) -> list[Clip]:
        """Return those of `clips` that are neither held out nor a neighbour of a held-out clip."""
        return exclude_neighbors(clips, self._clip_store.list_clips(), holdout_ids)
