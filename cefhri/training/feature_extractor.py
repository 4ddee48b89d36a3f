"""Running a network over stored clips, with caches for the frozen features and the descriptors."""

import functools
import inspect
import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from cefhri.config.cell import CellConfig
from cefhri.federation.trainer_interface import InterruptCheck
from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.training.clip_loader import ClipLoader
from cefhri.training.cross_validation import ClipDescriptors, is_validation_clip
from cefhri.training.model_assembly import get_label_indices
from edge_models.errors import CefhriError
from edge_models.evaluation.evaluator import MAX_CACHED_ADAPTER_SETS
from edge_models.export.build_cache import compute_code_digest
from edge_models.model_artifact import Model
from edge_models.nn.network import ClipInputs, Network, drop_context_frames
from edge_models.nn.streaming import StreamingNetwork
from edge_models.schema import Array, Framing, Manifest
from edge_models.utils.files import get_file_fingerprint
from edge_models.video.person_clips import ClipFrames

# A clip's id, the size of its file, and whether its whole frames were cropped.
_DescriptorKey = tuple[int, int, bool]

log = logging.getLogger(__name__)


class FeatureCache(Protocol):
    """Persistent storage for the output of a network's frozen stages. `ClipStore` is the default one."""

    def load_features(self, clip_id: int, key: str) -> Array | None:
        """Return the clip's features cached under `key`, or None."""

    def save_features(self, clip_id: int, key: str, features: Array) -> None:
        """Cache the clip's `features` under `key`. The cache may drop them."""


class FeatureExtractor:
    """Computes features of the clips in a store, for networks with the compatibility hash of `manifest`."""

    def __init__(
        self,
        clip_store: ClipStore,
        manifest: Manifest,
        cell_config: CellConfig,
        cache: FeatureCache | None = None,
    ) -> None:
        self._clip_store = clip_store
        self._loader = ClipLoader(clip_store, manifest, cell_config)
        self._code_digest = compute_code_digest(Path(__file__), Path(inspect.getfile(ClipLoader)))
        self._cropping_key = f"cropped{zlib.crc32(cell_config.detector.encode())}"
        self._cache = cache or clip_store
        self._manifest = manifest
        # The fingerprint that each clip's file had when it was last found readable.
        self._readable_files: dict[int, object] = {}
        # The descriptors of the last few sets of adapters, by their digest. The most recently used is last.
        self._descriptor_caches: dict[str, dict[_DescriptorKey, Array]] = {}

    def count_context_frames(self, clip: Clip) -> int:
        """Return how many of the clip's first frames only fill the model's state."""
        return round(clip.context_duration_s * self._manifest.preprocessing.sample_rate_hz)

    def load_frames(self, clip: Clip) -> Array:
        """Decode the clip's frames after its context frames, as uint8 [time, size, size, 3]."""
        return drop_context_frames(self._load_clip(clip).pixels, self.count_context_frames(clip))

    def compute_frozen_features(
        self, network: Network, clip: Clip, *, allow_cropping: bool = True
    ) -> ClipInputs:
        """Return the input of the network's first trainable stage for every frame of `clip`.

        The output of the frozen stages is cached. Without such stages, the input is the frames. With
        `allow_cropping`, whole frames of a wide shot are cropped to their person.
        """
        is_cropped = allow_cropping and self._loader.should_crop(clip)
        load_clip = functools.partial(self._load_clip, clip, allow_cropping=is_cropped)
        if network.frozen_stage_count == 0:
            return network.compute_clip_inputs(load_clip())
        # An imported clip has the same digest in both framings, and its crops depend on the zones.
        variant = f"{self._cropping_key if is_cropped else clip.framing}-{clip.size_bytes}"
        stage = f"stage{network.frozen_stage_count}"
        key = f"{self._manifest.compatibility_hash}-{self._code_digest}-{stage}-{variant}"
        records = self._cache.load_features(clip.id, key)
        if records is not None:
            return ClipInputs(*(records[name] for name in ClipInputs._fields))
        inputs = network.compute_clip_inputs(load_clip())
        self._cache.save_features(clip.id, key, _convert_to_records(inputs))
        return inputs

    def compute_frame_features(self, network: StreamingNetwork, clip: Clip) -> Array:
        """Return the backbone's feature for each frame after the context frames, shape [time, features]."""
        inputs = self.compute_frozen_features(network, clip)
        return network.compute_clip_features(inputs, self.count_context_frames(clip))

    def compute_descriptors(self, network: Network, clip: Clip, *, allow_cropping: bool = True) -> Array:
        """Return the clip's descriptors under the network's current weights, shape [windows, features].

        The clip's frozen features are cached, and in a full clip store that can evict unlabelled clips.
        """
        inputs = self.compute_frozen_features(network, clip, allow_cropping=allow_cropping)
        framing = self.get_framing(clip) if allow_cropping else clip.framing
        return network.compute_clip_descriptors(inputs, self.count_context_frames(clip), framing)

    def compute_model_descriptors(
        self,
        network: Network,
        model: Model,
        clips: Sequence[Clip],
        check_interrupt: InterruptCheck,
        *,
        allow_cropping: bool = True,
    ) -> list[Array]:
        """Return the descriptors of each of `clips` with the adapters of `model`, from memory if possible."""
        cache = self._get_descriptor_cache(model.adapter_sha256)
        keys = [
            (clip.id, clip.size_bytes, allow_cropping and self._loader.should_crop(clip)) for clip in clips
        ]
        with network.override_parameters(model.adapter_tensors):
            for clip, key in zip(clips, keys, strict=True):
                if key not in cache:
                    check_interrupt()
                    cache[key] = self.compute_descriptors(network, clip, allow_cropping=allow_cropping)
        return [cache[key] for key in keys]

    def get_framing(self, clip: Clip) -> Framing:
        """Return whether a model learns from `clip` as crops or as whole frames."""
        return self._loader.get_framing(clip)

    def compute_labelled_descriptors(
        self, network: Network, model: Model, clips: Sequence[Clip], check_interrupt: InterruptCheck
    ) -> list[ClipDescriptors]:
        """Return the descriptors of the labelled `clips` under `model`, each with its label's index."""
        label_indices = get_label_indices(model, clips)
        clip_descriptors = self.compute_model_descriptors(network, model, clips, check_interrupt)
        return [
            ClipDescriptors(
                clip.id,
                label_index,
                descriptors,
                bool(clip.pseudo_label),
                self.get_framing(clip) == "people",
                is_validation_clip(clip.original_id),
            )
            for clip, label_index, descriptors in zip(clips, label_indices, clip_descriptors, strict=True)
        ]

    def select_readable_clips(
        self, network: Network, clips: Sequence[Clip], check_interrupt: InterruptCheck
    ) -> list[Clip]:
        """Return those of `clips` whose frozen features can be computed, and warn of each other one.

        One corrupted file thus does not exclude the cell from every training run.
        """
        self._loader.select_surveyed_clips()
        self._discard_deleted_clips()
        for clip in clips:
            fingerprint = get_file_fingerprint(self._clip_store.get_video_path(clip.id))
            if fingerprint and self._readable_files.get(clip.id) == fingerprint:
                continue
            check_interrupt()
            try:
                self.compute_frozen_features(network, clip)
                self.get_framing(clip)
            except CefhriError as error:
                log.warning("Clip %d is left out. %s", clip.id, error)
                self._readable_files.pop(clip.id, None)
            else:
                self._readable_files[clip.id] = fingerprint
        return [clip for clip in clips if clip.id in self._readable_files]

    def _load_clip(self, clip: Clip, *, allow_cropping: bool = True) -> ClipFrames:
        """Decode `clip`. After a failure, `select_readable_clips` checks it again."""
        try:
            return self._loader.load_clip(clip, allow_cropping=allow_cropping)
        except CefhriError:
            self._readable_files.pop(clip.id, None)
            raise

    def _get_descriptor_cache(self, adapter_sha256: str) -> dict[_DescriptorKey, Array]:
        """Return the descriptors of one set of adapters, evicting the least recently used set if needed."""
        caches = self._descriptor_caches
        caches[adapter_sha256] = caches.pop(adapter_sha256, {})
        if len(caches) > MAX_CACHED_ADAPTER_SETS:
            del caches[next(iter(caches))]
        return caches[adapter_sha256]

    def _discard_deleted_clips(self) -> None:
        """Remove from memory everything about the clips that are no longer in the store."""
        known_ids = {key[0] for cache in self._descriptor_caches.values() for key in cache}
        known_ids.update(self._readable_files)
        deleted_ids = known_ids - {clip.id for clip in self._clip_store.get_clips(known_ids)}
        for clip_id in deleted_ids:
            self._readable_files.pop(clip_id, None)
        for cache in self._descriptor_caches.values():
            for key in [key for key in cache if key[0] in deleted_ids]:
                del cache[key]


def _convert_to_records(inputs: ClipInputs) -> Array:
    """Pack `inputs` into one structured array, with a record for each frame."""
    dtype = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in inputs._asdict().items()])
    return np.array(list(zip(*inputs, strict=True)), dtype)
