"""The time of a local training epoch with the default recipe, compared with the paper's recipe.

Every variant runs the product's own network and training loop, on the same frames.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cefhri.config.cell import CellConfig
from cefhri.config.recipes import RECIPES
from cefhri.operations.bench import measure_call_ms
from cefhri.storage.clip_store import ClipStore
from cefhri.training.feature_extractor import FeatureExtractor
from edge_models.model_artifact import Model
from edge_models.nn.causal import CausalNetwork
from edge_models.nn.factory import get_fastest_dtype, move_to_device
from edge_models.nn.network import Network
from edge_models.nn.windowed import WindowedNetwork
from edge_models.schema import WINDOW_LENGTH, Array, filter_names
from edge_models.training.loop import Objective, TrainingHyperparameters, train_network
from edge_models.training.objectives import CausalLoss, TrainingExample, WindowedLoss
from edge_models.video.encoding import encode_mp4
from edge_models.video.preprocessing import FramePreprocessor

CLIP_COUNT = 8
# Large enough that the store evicts no clip and no cached features.
STORE_CAPACITY_MB = 10_000

Trainer = Callable[[int], float]
"""Trains from the base model for a given number of epochs, and returns the last epoch's mean loss."""


class LabelledClip(NamedTuple):
    """A clip's uint8 RGB frames [time, size, size, 3], and the index of its label among the model's."""

    frames: Array
    label_index: int


class TrainingBenchmark:
    """Creates and times trainers that share one set of labelled clips.

    Attributes:
        caching_ms_per_clip: The median time to decode a stored clip and cache its frozen features.
    """

    def __init__(
        self, base_model: Model, clips: Sequence[LabelledClip], store_directory: Path, device: torch.device
    ) -> None:
        """Add `clips` to a new clip store in `store_directory`, and fill its feature cache on `device`."""
        self._base_model = base_model
        self._clips = clips
        self._device = device
        manifest = base_model.manifest
        clip_store = ClipStore(store_directory, capacity_mb=STORE_CAPACITY_MB)
        for clip in clips:
            clip_store.add_clip(encode_mp4(clip.frames, manifest.preprocessing.sample_rate_hz), duration_s=1)
        self._stored_clips = sorted(clip_store.list_clips(), key=lambda stored_clip: stored_clip.id)
        self._extractor = FeatureExtractor(clip_store, manifest, CellConfig(framing="frame"))
        network = move_to_device(CausalNetwork(manifest), device)
        self.caching_ms_per_clip = statistics.median(
            measure_call_ms(self._extractor.compute_frozen_features, network, stored_clip)
            for stored_clip in self._stored_clips
        )

    def create_default_trainer(self, dtype: torch.dtype) -> Trainer:
        """Create a trainer for the default recipe in `dtype`, which reads the cached frozen features."""
        network = move_to_device(CausalNetwork(self._base_model.manifest), self._device, dtype)
        network.set_parameters(self._base_model.tensors)
        input_loaders = [
            functools.partial(self._extractor.compute_frozen_features, network, stored_clip)
            for stored_clip in self._stored_clips
        ]
        objective = CausalLoss(network, network.frozen_stage_count, check_interrupt=lambda: None)
        return self._create_trainer("default", network, input_loaders, objective)

    def create_paper_trainer(self, dtype: torch.dtype) -> Trainer:
        """Create a trainer for the paper's recipe in `dtype`, on the base model's backbone.

        It reads frames from memory, so its time excludes the decoding that a cell would do.
        """
        architecture = RECIPES["paper"].architecture
        manifest = self._base_model.manifest.model_copy(update={"architecture": architecture})
        network = move_to_device(WindowedNetwork(manifest), self._device, dtype)
        network.head.weight.zero_()
        network.head.bias.zero_()
        input_loaders = [clip.frames.copy for clip in self._clips]
        objective = WindowedLoss(network, len(self._clips), check_interrupt=lambda: None)
        return self._create_trainer("paper", network, input_loaders, objective)

    def measure_ms_per_clip(self, trainers: Mapping[str, Trainer], trial_count: int) -> dict[str, float]:
        """Return each trainer's median time for one epoch, divided by the number of clips.

        Each trial runs every trainer once, so that a drift in the machine's speed affects all of them.
        """
        epoch_times_ms: dict[str, list[float]] = {name: [] for name in trainers}
        for _ in range(trial_count):
            for name, trainer in trainers.items():
                epoch_times_ms[name].append(measure_call_ms(trainer, 1))
        return {
            name: statistics.median(times_ms) / len(self._clips) for name, times_ms in epoch_times_ms.items()
        }

    def _create_trainer(
        self,
        recipe_name: str,
        network: Network,
        input_loaders: Sequence[Callable[[], Any]],
        objective: Objective[TrainingExample[Any]],
    ) -> Trainer:
        """Create a trainer with the recipe's hyperparameters. `input_loaders` has one entry for each clip."""
        training_config = RECIPES[recipe_name].recipe.training
        trainable_names = filter_names(network.versioned_parameter_names, training_config.trainable_patterns)
        examples = [
            TrainingExample(load_inputs, clip.label_index)
            for load_inputs, clip in zip(input_loaders, self._clips, strict=True)
        ]
        schedule = TrainingHyperparameters(
            epochs=1,
            batch_size=training_config.batch_size,
            learning_rate=training_config.learning_rate,
            seed=0,
            optimizer="sgd" if training_config.head_mode == "trained" else "adam",
        )

        def train_epochs(epoch_count: int) -> float:
            # The parameters are restored afterwards, so that every call starts from the base model.
            with network.override_parameters({}, also_restore=trainable_names):
                for epoch_index in range(epoch_count):
                    epoch_schedule = replace(schedule, seed=epoch_index)
                    loss = train_network(network, trainable_names, examples, objective, epoch_schedule)
            return loss

        return train_epochs


def compare_training_speed(base_model: Model, frames: Sequence[Array], trial_count: int) -> dict[str, Any]:
    """Time both recipes on the CPU, in float32 and in its fastest precision, and return the JSON results."""
    clips = _split_into_clips(base_model, frames)
    device = torch.device("cpu")
    fastest_dtype = get_fastest_dtype(device)
    with tempfile.TemporaryDirectory() as store_directory:
        benchmark = TrainingBenchmark(base_model, clips, Path(store_directory), device)
        trainers = {
            "cefhri": benchmark.create_default_trainer(fastest_dtype),
            "cefhri_fp32": benchmark.create_default_trainer(torch.float32),
            "paper": benchmark.create_paper_trainer(torch.float32),
            "paper_mixed": benchmark.create_paper_trainer(fastest_dtype),
        }
        # This untimed epoch is also the warm-up.
        losses = {name: trainer(1) for name, trainer in trainers.items()}
        ms_per_clip = benchmark.measure_ms_per_clip(trainers, trial_count)
    return {
        "training_speedup": ms_per_clip["paper"] / ms_per_clip["cefhri"],
        "training_speedup_fp32": ms_per_clip["paper"] / ms_per_clip["cefhri_fp32"],
        "training_ms_a_clip": ms_per_clip,
        "caching_ms_a_clip": benchmark.caching_ms_per_clip,
        "training_loss": losses,
        "training_dtype": str(fastest_dtype),
    }


def _split_into_clips(base_model: Model, frames: Sequence[Array]) -> list[LabelledClip]:
    """Resize `frames` and split them into `CLIP_COUNT` clips of one window, wrapping around if necessary.

    The labels cycle through the model's, regardless of the frames' content.
    """
    preprocessor = FramePreprocessor(base_model.manifest.preprocessing)
    resized_frames = np.stack([preprocessor.transform_image(rgb) for rgb in frames])
    label_count = len(base_model.label_names)
    clips = []
    for clip_index in range(CLIP_COUNT):
        frame_indices = clip_index * WINDOW_LENGTH + np.arange(WINDOW_LENGTH)
        clip_frames = resized_frames.take(frame_indices, axis=0, mode="wrap")
        clips.append(LabelledClip(clip_frames, clip_index % label_count))
    return clips
