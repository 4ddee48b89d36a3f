"""A disk cache of the patch features of image files."""

import hashlib
import inspect
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cefhri.grounding.nn.image_encoder import ImageEncoder
from edge_models.errors import CefhriError, StorageError
from edge_models.export.build_cache import compute_code_digest
from edge_models.schema import Array
from edge_models.utils.array_cache import ArrayCache
from edge_models.utils.files import get_file_fingerprint
from edge_models.utils.progress import ProgressTracker, track_silently
from edge_models.video.image_files import read_image

ENCODING_BATCH_SIZE = 32


class ImageFeatureCache:
    """Encodes each image file once, and keeps its features under `directory` for this and later runs."""

    def __init__(self, encoder: ImageEncoder, directory: Path) -> None:
        self.encoder = encoder
        code_digest = compute_code_digest(Path(inspect.getfile(ImageEncoder)))
        self._arrays = ArrayCache(directory / f"{encoder.manifest.compatibility_hash}-{code_digest}")
        self._keys: dict[Path, str] = {}

    def add_images(
        self, paths: Sequence[Path], track_progress: ProgressTracker = track_silently
    ) -> dict[Path, str]:
        """Encode the images that are not cached yet, and return the error message of each unreadable one."""
        for path in paths:
            self._keys[path] = hashlib.sha256(repr(get_file_fingerprint(path)).encode()).hexdigest()[:24]
        uncached = [path for path in dict.fromkeys(paths) if self._arrays.load(self._keys[path]) is None]
        if not uncached:
            return {}
        batch_starts = range(0, len(uncached), ENCODING_BATCH_SIZE)
        batches = [uncached[start : start + ENCODING_BATCH_SIZE] for start in batch_starts]
        error_messages: dict[Path, str] = {}
        with ThreadPoolExecutor() as executor:
            for batch in track_progress(batches, "Encoding the images"):
                error_messages |= self._encode_batch(batch, executor)
        return error_messages

    def load_features(self, paths: Sequence[Path]) -> Array:
        """Return the features [images, FEATURE_COUNT, patch width] of images that `add_images` has added.

        Raises:
            StorageError: A cache file has since been deleted or corrupted.
        """
        features = []
        for path in paths:
            array = self._arrays.load(self._keys[path])
            if array is None:
                raise StorageError(
                    f"The features of {path} in {self._arrays.directory} are missing or corrupted.",
                    hint="Run the command again.",
                )
            features.append(array)
        return np.stack(features)

    def _encode_batch(self, paths: Sequence[Path], executor: Executor) -> dict[Path, str]:
        """Cache the features of `paths`, with the file I/O on `executor`; return the read errors by path."""
        pending_reads = {path: executor.submit(self._read_pixels, path) for path in paths}
        images = {}
        error_messages = {}
        for path, pending_read in pending_reads.items():
            try:
                images[path] = pending_read.result()
            except CefhriError as error:
                error_messages[path] = str(error)
        if images:
            features = self.encoder.encode_images(list(images.values()))
            # Consuming the results waits for the writes and raises their errors.
            list(executor.map(self._arrays.save, [self._keys[path] for path in images], features))
        return error_messages

    def _read_pixels(self, path: Path) -> Array:
        """Read an image file and resize it for the backbone."""
        return self.encoder.preprocessor.transform_image(read_image(path))
