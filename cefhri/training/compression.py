"""Update compression: top-k sparsification and quantization, with error feedback.

Error feedback adds what compression drops from one round's update, the residual, to the next round's update.
"""

import logging
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from cefhri.storage import paths
from edge_models.utils.files import atomic_write
from fl_coordinator.protocol.messages import Task
from fl_coordinator.serialization.tensors import MAX_QUANTIZED_LEVEL, Array, QuantizedTensor, Tensors

# The fraction of each tensor's elements that is sent. The packed update takes about 1.5 bits per element.
TOP_K_FRACTION = 0.25

# The residual file holds the residuals from before and after its task, and names that task in its metadata.
_BEFORE_PREFIX = "before/"
_AFTER_PREFIX = "after/"
_RUN_ID_KEY = "night"
_TASK_ID_KEY = "task"

log = logging.getLogger(__name__)


class ErrorFeedbackCompressor:
    """Compresses a run's updates. The residuals are on disk, so a cell may restart at any time."""

    def __init__(self, cell_directory: Path) -> None:
        self._residual_path = cell_directory / paths.RESIDUAL_FILE

    def compress_update(self, deltas: Tensors, task: Task) -> dict[str, QuantizedTensor]:
        """Add the residuals to the `deltas` of `task`, compress the sums, and save the new residuals."""
        residuals = self._load_residuals(task)
        corrected_deltas = {name: delta + residuals.get(name, 0) for name, delta in deltas.items()}
        compress = sparsify_top_k if task.training.sparsify_updates else QuantizedTensor.from_array
        compressed = {name: compress(delta) for name, delta in corrected_deltas.items()}
        next_residuals = {name: delta - compressed[name].values for name, delta in corrected_deltas.items()}
        self._save_residuals(task, residuals, next_residuals)
        return compressed

    def _load_residuals(self, task: Task) -> Tensors:
        """Return the residuals that `task` starts with. A missing or corrupted file gives none."""
        if not self._residual_path.exists():
            return {}
        try:
            with safetensors.safe_open(self._residual_path, "numpy") as file:
                metadata = file.metadata()
                # Another run trains from other weights, so its residuals do not apply.
                if metadata[_RUN_ID_KEY] != task.run_id:
                    return {}
                # A repeated task starts from the same residuals as its first attempt.
                prefix = _BEFORE_PREFIX if metadata[_TASK_ID_KEY] == task.id else _AFTER_PREFIX
                keys = file.keys()
                return {
                    key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)
                }
        except SafetensorError:
            log.warning("%s is corrupted, so this round continues without residuals.", self._residual_path)
            return {}

    def _save_residuals(self, task: Task, residuals_before: Tensors, residuals_after: Tensors) -> None:
        """Replace the residual file with the residuals from before and after `task`."""
        tensors = {_BEFORE_PREFIX + name: residual for name, residual in residuals_before.items()}
        tensors |= {_AFTER_PREFIX + name: residual for name, residual in residuals_after.items()}
        metadata = {_RUN_ID_KEY: task.run_id, _TASK_ID_KEY: task.id}
        with atomic_write(self._residual_path) as temporary_path:
            temporary_path.write_bytes(safetensors.numpy.save(tensors, metadata))


def sparsify_top_k(delta: Array) -> QuantizedTensor:
    """Keep the `TOP_K_FRACTION` of `delta` with the largest magnitude, and zero the rest.

    The kept elements are quantized with their mean magnitude as the scale.
    """
    magnitudes = np.abs(delta)
    mask = (magnitudes >= np.quantile(magnitudes, 1 - TOP_K_FRACTION)) & (magnitudes > 0)
    scale = float(np.float32(magnitudes[mask].mean())) if mask.any() else 1.0
    magnitude_levels = np.rint(magnitudes / scale).clip(1, MAX_QUANTIZED_LEVEL)
    levels = np.where(mask, np.sign(delta) * magnitude_levels, 0)
    return QuantizedTensor(levels.astype(np.int8), scale)
