"""A cache of frozen backbone features that simulated cells and successive runs share."""

from pathlib import Path

from cefhri.storage.clip_store import ClipStore
from edge_models.schema import Array
from edge_models.utils.array_cache import ArrayCache


class SharedFeatureCache:
    """A `FeatureCache` keyed by the hash of a clip's pixels, whichever cell holds the clip.

    Only imported clips have that hash, so `clip_store` must hold no recorded clips. The features reveal the
    workers in the clips, so `directory` is created readable by its owner only.
    """

    def __init__(self, directory: Path, clip_store: ClipStore) -> None:
        self._array_cache = ArrayCache(directory)
        self._pixel_hashes = {clip.id: clip.import_digest for clip in clip_store.list_clips()}

    def load_features(self, clip_id: int, key: str) -> Array | None:
        """Return the clip's features that were saved under `key`, or None if there are none."""
        return self._array_cache.load(self._get_shared_key(clip_id, key))

    def save_features(self, clip_id: int, key: str, features: Array) -> None:
        """Save the clip's `features` under `key`."""
        self._array_cache.save(self._get_shared_key(clip_id, key), features)

    def _get_shared_key(self, clip_id: int, key: str) -> str:
        """Combine `key` with the clip's pixel hash, which unlike `clip_id` is the same in every cell."""
        return f"{key}-{self._pixel_hashes[clip_id]}"
