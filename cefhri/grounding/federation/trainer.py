"""The client side of federated aimNet training, for one dataset."""

import collections
import hashlib
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cefhri.federation.trainer_interface import Inventory, TaskResult
from cefhri.grounding.data.samples import ImageSample
from cefhri.grounding.federation.plan import SHARED_TENSOR_PATTERN
from cefhri.grounding.model_artifact import save_network
from cefhri.grounding.nn.feature_cache import ImageFeatureCache
from cefhri.grounding.nn.network import PATCH_MEAN_TENSOR, GroundingNetwork
from cefhri.grounding.schema import AimNetConfig, GroundingTask
from edge_models.errors import ConfigError, ModelError, StorageError
from edge_models.nn.factory import get_fastest_dtype
from edge_models.schema import Array, Tensors, filter_names
from edge_models.training.loop import OptimizerState, TrainingHyperparameters, train_network
from edge_models.training.objectives import InterruptCheck
from edge_models.utils.files import atomic_write, get_file_fingerprint
from fl_coordinator.protocol.messages import ModelVersion, Task

# The mean patch feature is estimated from at most this many images.
MAX_MEAN_SAMPLE_COUNT = 500
# A smaller dataset is repeated within a round, or it would get too few optimizer steps.
MIN_SAMPLES_PER_ROUND = 400

# Its repr is part of the data hash, which names the checkpoints, so its names must not change.
_HashedAnnotation = collections.namedtuple("Note", ["text", "answers"])  # type: ignore[name-match]


class GroundingTrainer:
    """A `Trainer` that trains one client's network, and uploads only the deltas of its shared modules.

    Its private tensors and optimizer state are checkpointed after each task, so it may stop at any point.

    Args:
        task: Whether `samples` have captions or questions.
        samples: The training set.
        feature_cache: It must already hold the features of `samples`.
        aimnet_config: It must be equal on all clients.
        state_directory: Where the checkpoints are kept.
        model_directory: Where the finished model is written.

    Attributes:
        data_hash: Changes with the samples, `aimnet_config` or the backbone.
        on_progress: Called after each batch with the completed fraction of the run.
    """

    def __init__(
        self,
        task: GroundingTask,
        samples: Sequence[ImageSample],
        feature_cache: ImageFeatureCache,
        aimnet_config: AimNetConfig,
        state_directory: Path,
        model_directory: Path,
    ) -> None:
        encoder = feature_cache.encoder
        patch_mean = _estimate_patch_mean(samples, feature_cache)
        network = GroundingNetwork.from_samples(task, samples, aimnet_config, encoder.manifest, patch_mean)
        self.network = network.to(encoder.device)
        self.samples = samples
        self.feature_cache = feature_cache
        self.state_directory = state_directory
        self.model_directory = model_directory
        self.compatibility_hash = network.card.compatibility_hash
        self.data_hash = _compute_data_hash(self.compatibility_hash, samples)
        self.installed_version: ModelVersion | None = None
        self.on_progress: Callable[[float], None] = lambda _: None
        self._round_samples = list(samples) * math.ceil(MIN_SAMPLES_PER_ROUND / len(samples))
        self._initial_tensors = network.get_parameter_arrays(network.state_dict())
        self._shared_names = filter_names(self._initial_tensors, [SHARED_TENSOR_PATTERN])
        self._optimizer_state: OptimizerState = {}
        # The checkpoint that the private tensors and optimizer state in memory belong to.
        self._current_checkpoint: Path | None = None
        state_directory.mkdir(parents=True, exist_ok=True)

    def get_installed_tag(self) -> str:
        """Return the tag of the installed version, or "untrained"."""
        return self.installed_version.tag if self.installed_version else "untrained"

    def get_inventory(self) -> Inventory:
        """Return the sample count and the data hash. There are no action labels to count."""
        return Inventory(len(self.samples), self.data_hash, {})

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Train for one round or turn from the global deltas `tensors`; return the shared modules' change.

        Raises:
            ConfigError: The task is not from a grounding coordinator.
            StorageError: The checkpoint of the preceding task is missing.
            ModelError: `tensors` do not fit the network, or training diverged.
        """
        if task.training.head_mode != "decoder":
            raise ConfigError(
                f"The coordinator's task has head_mode {task.training.head_mode!r}, not 'decoder'.",
                hint="Run `cefhri grounding coordinate` as the coordinator.",
            )
        checkpoint, previous_checkpoint = self._locate_checkpoints(task)
        self._restore_state(previous_checkpoint, tensors)
        shared_before = self.network.get_parameter_arrays(self._shared_names)
        # Set before training, so that a task that is interrupted and repeated reloads the previous state.
        self._current_checkpoint = checkpoint
        self._train_on_task(task, check_interrupt)
        trained_tensors = self.network.get_parameter_arrays(self._initial_tensors)
        if not all(np.isfinite(array).all() for array in trained_tensors.values()):
            raise ModelError("The client's training diverged.", hint="Use another seed or backbone.")
        self._save_checkpoint(checkpoint, trained_tensors)
        for stale_path in set(self.state_directory.glob("*.state")) - {previous_checkpoint, checkpoint}:
            stale_path.unlink()
        deltas = {name: trained_tensors[name] - shared_before[name] for name in self._shared_names}
        return TaskResult(len(self._round_samples), deltas)

    def evaluate_version(
        self, version: ModelVersion, tensors: Tensors, check_interrupt: InterruptCheck
    ) -> str | None:
        """Return a reason if there is no checkpoint to take the private tensors from, and otherwise None."""
        return None if self._find_latest_checkpoint() else "It took no part in the training."

    def can_install_immediately(self, version: ModelVersion) -> bool:
        """Return False: `evaluate_version` must always be called first."""
        return False

    def install_version(self, version: ModelVersion | None, tensors: Tensors) -> None:
        """Combine the final deltas `tensors` with the latest checkpoint, and save the model."""
        self._restore_state(self._find_latest_checkpoint(), tensors)
        save_network(self.network, self.model_directory)
        self.installed_version = version

    def _locate_checkpoints(self, task: Task) -> tuple[Path, Path | None]:
        """Return the checkpoint paths of `task` and of the task before it, if its run has one."""
        prefix = f"{self.data_hash}-{task.run_id}"
        checkpoint = self.state_directory / f"{prefix}-{task.round_index:06d}-{task.turn_index:06d}.state"
        earlier_paths = [path for path in self.state_directory.glob(f"{prefix}-*.state") if path < checkpoint]
        if not earlier_paths and (task.round_index or task.turn_index):
            raise StorageError(
                "The client has no checkpoint of the earlier rounds, or its data has changed.",
                hint="Restart all clients.",
            )
        return checkpoint, max(earlier_paths, default=None)

    def _find_latest_checkpoint(self) -> Path | None:
        """Return the last checkpoint that was trained on the current data, if there is one."""
        return max(self.state_directory.glob(f"{self.data_hash}-*.state"), default=None)

    def _train_on_task(self, task: Task, check_interrupt: InterruptCheck) -> None:
        """Train on the slice of the round's shuffled samples that belongs to `task`: all, or one turn's."""
        training = task.training
        round_size = len(self._round_samples)
        seed = zlib.crc32(f"{self.network.card.aimnet_config.seed} {round_size} {task.round_index}".encode())
        turn_size = (
            training.batch_size * training.batches_per_turn if training.batches_per_turn else round_size
        )
        offset = task.turn_index * turn_size
        sample_indices = np.random.default_rng(seed).permutation(round_size)[offset : offset + turn_size]
        samples = [self._round_samples[index] for index in sample_indices]
        start_progress = (task.round_index + offset / round_size) / task.max_rounds
        end_progress = (task.round_index + (offset + len(samples)) / round_size) / task.max_rounds
        trained_count = 0

        def compute_losses(batch: Sequence[ImageSample], _: np.random.Generator) -> Iterator[Tensor]:
            """Yield the loss of `batch`, and then report the progress."""
            nonlocal trained_count
            check_interrupt()
            patches = self.feature_cache.load_features([sample.path for sample in batch])
            yield self.network.compute_loss(patches, batch)
            trained_count += len(batch)
            self.on_progress(start_progress + (end_progress - start_progress) * trained_count / len(samples))

        # A round's last turn may have less than one batch, which must not take a full-size step.
        batch_fraction = min(1, len(samples) / min(round_size, training.batch_size))
        learning_rate = training.learning_rate * math.sqrt(batch_fraction)
        schedule = TrainingHyperparameters(
            1, training.batch_size, learning_rate, seed, progress_range=(start_progress, end_progress)
        )
        trainable_names = sorted(self._initial_tensors.keys() - {PATCH_MEAN_TENSOR})
        torch.manual_seed(seed + task.turn_index)
        self.network.train()
        self.network.dtype = get_fastest_dtype(self.network.device)
        try:
            train_network(
                self.network, trainable_names, samples, compute_losses, schedule, self._optimizer_state
            )
        finally:
            self.network.eval()
            self.network.dtype = torch.float32

    def _restore_state(self, checkpoint: Path | None, shared_deltas: Tensors) -> None:
        """Load `checkpoint`, and set the shared modules to their initial values plus `shared_deltas`."""
        if checkpoint != self._current_checkpoint:
            self._load_checkpoint(checkpoint)
        initial_tensors = {name: self._initial_tensors[name] for name in self._shared_names}
        if shared_deltas and _get_shapes(shared_deltas) != _get_shapes(initial_tensors):
            raise ModelError(
                "The coordinator's tensors do not match the shared modules of this client's model."
            )
        self.network.set_parameters(
            {name: array + shared_deltas.get(name, 0) for name, array in initial_tensors.items()}
        )

    def _load_checkpoint(self, checkpoint: Path | None) -> None:
        """Reset the network and optimizer, and then load the private state in `checkpoint`, if given."""
        self._optimizer_state = {}
        self._current_checkpoint = checkpoint
        self.network.set_parameters(self._initial_tensors)
        if checkpoint is None:
            return
        for key, tensor in safetensors.torch.load_file(checkpoint).items():
            name, _, state_key = key.partition("/")
            if state_key:
                parameter_state = self._optimizer_state.setdefault(name, {})
                parameter_state[state_key] = tensor.to(self.network.device, copy=True)
            else:
                self.network.set_parameters({name: tensor.numpy()})

    def _save_checkpoint(self, checkpoint: Path, tensors: Tensors) -> None:
        """Write the private ones of `tensors`, and the optimizer state as `<parameter>/<state key>`."""
        state = {name: torch.from_numpy(tensors[name]) for name in tensors.keys() - self._shared_names}
        for name, parameter_state in self._optimizer_state.items():
            state |= {f"{name}/{state_key}": tensor for state_key, tensor in parameter_state.items()}
        with atomic_write(checkpoint) as temporary_path:
            safetensors.torch.save_file(state, temporary_path)


def _estimate_patch_mean(samples: Sequence[ImageSample], feature_cache: ImageFeatureCache) -> Array:
    """Return the float32 mean patch feature of evenly spaced `samples`."""
    stride = 1 + len(samples) // MAX_MEAN_SAMPLE_COUNT
    patches = feature_cache.load_features([sample.path for sample in samples[::stride]])
    mean: Array = patches.mean(axis=(0, 1), dtype=np.float32)
    return mean


def _compute_data_hash(compatibility_hash: str, samples: Sequence[ImageSample]) -> str:
    """Return a digest of the image files and their annotations, which is sent to the coordinator.

    It includes the files' modification times, so it cannot be used to confirm a guess at the text.
    """
    entries = [
        (get_file_fingerprint(sample.path), tuple(map(_HashedAnnotation._make, sample.annotations)))
        for sample in samples
    ]
    return hashlib.sha256(repr((compatibility_hash, entries)).encode()).hexdigest()[:16]


def _get_shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor, by name."""
    return {name: array.shape for name, array in tensors.items()}
