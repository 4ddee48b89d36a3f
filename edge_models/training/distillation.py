"""Distilling a smaller backbone for the cells, so that its owner need not give them the full one.

The student is the teacher without some blocks, trained to reproduce the teacher's last tokens.
"""

import functools
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_models.backbones.licence import warn_if_noncommercial
from edge_models.backbones.loading import Checkpoint
from edge_models.backbones.student import StudentConfig, save_student
from edge_models.backbones.weights import StateDict
from edge_models.datasets import SkippedFile
from edge_models.errors import CefhriError, DatasetError, InvalidArgumentError, ModelError
from edge_models.model_artifact import Model
from edge_models.nn.factory import create_base_manifest, move_to_device, select_device
from edge_models.nn.windowed import WindowedNetwork
from edge_models.schema import (
    Architecture,
    Manifest,
    ModelSpec,
    Preprocessing,
    RuntimeConfig,
    TeacherInfo,
    filter_names,
)
from edge_models.tensor_names import ADAPTER_PREFIX, BACKBONE_PREFIX
from edge_models.training.loop import TrainingHyperparameters, train_network
from edge_models.utils.progress import ProgressTracker, track_silently
from edge_models.video.encoding import encode_mp4
from edge_models.video.reader import load_clip, read_chunks
from edge_models.video.source import VideoSource
from edge_models.video.windows import sample_training_batch

BATCH_SIZE = 8
LEARNING_RATE = 5e-5
# A longer video is split into clips of this duration, which is that of Kinetics' clips.
CLIP_DURATION_S = 10
MAX_MEASURED_CLIPS = 16
# The final norm is not trained, so that one head fits both the student and the teacher.
_TRAINABLE_PATTERNS = (f"{BACKBONE_PREFIX}embedding.*", f"{BACKBONE_PREFIX}blocks.*")

_TensorT = TypeVar("_TensorT")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DistillationPlan:
    """Which blocks to drop, and how to train the rest.

    Attributes:
        dropped_block_count: How many blocks the student lacks.
        epochs: The number of passes over the clips. With 0, the blocks are only dropped.
        drop_first_blocks: Drop the first blocks instead of the last.
        seed: The seed of the shuffling and the crops.
    """

    dropped_block_count: int
    epochs: int
    drop_first_blocks: bool = False
    seed: int = 0


@dataclass(frozen=True)
class DistillationResult:
    """The outcome of `distill_backbone`.

    Attributes:
        block_count: The number of blocks in the student.
        clip_count: The number of clips that the videos were split into.
        error_before: The mean squared error from the teacher's last tokens before training, on a few clips.
        error_after: The same error after training.
        skipped: The videos that could not be read.
    """

    block_count: int
    clip_count: int
    error_before: float
    error_after: float
    skipped: list[SkippedFile]


@dataclass(frozen=True)
class _Distiller:
    """Trains `student` to reproduce the normalised last tokens of `teacher` on the clips in `clip_paths`."""

    teacher: WindowedNetwork
    student: WindowedNetwork
    clip_paths: list[Path]
    preprocessing: Preprocessing

    @property
    def trainable_names(self) -> list[str]:
        """The names of the student's parameters that are trained."""
        return [name for name in self.student.versioned_parameter_names if name.startswith(BACKBONE_PREFIX)]

    def compute_loss(self, batch: Sequence[Path], rng: np.random.Generator) -> Tensor:
        """Return the mean squared error on a random crop of one random window of each clip."""
        clip_loaders = [functools.partial(load_clip, path, self.preprocessing) for path in batch]
        windows = self.student.to_tensor(sample_training_batch(clip_loaders, rng, torch.get_num_threads()))
        student_tokens = self.student.tower.norm(self.student.compute_tokens(windows))
        teacher_tokens = self.teacher.tower.norm(self.teacher.compute_tokens(windows))
        return functional.mse_loss(student_tokens, teacher_tokens)

    def measure_error(self) -> float:
        """Return the mean loss on a few evenly spaced clips, with the same crops on every call."""
        rng = np.random.default_rng(0)
        stride = math.ceil(len(self.clip_paths) / MAX_MEASURED_CLIPS)
        return float(np.mean([self.compute_loss([path], rng).item() for path in self.clip_paths[::stride]]))

    def train_student(self, plan: DistillationPlan, track_progress: ProgressTracker) -> None:
        """Train the student for the plan's epochs, advancing the progress display once for each clip."""
        schedule = TrainingHyperparameters(
            plan.epochs, BATCH_SIZE, LEARNING_RATE, plan.seed, progress_range=(0, 1)
        )
        progress = iter(track_progress(range(plan.epochs * len(self.clip_paths)), "Distilling"))

        def yield_loss(batch: Sequence[Path], rng: np.random.Generator) -> Iterator[Tensor]:
            yield self.compute_loss(batch, rng)
            for _ in batch:
                next(progress)

        train_network(self.student, self.trainable_names, self.clip_paths, yield_loss, schedule)
        # Exhausting the iterator completes the display.
        next(progress, None)

    def get_trained_weights(self) -> StateDict:
        """Return the student's trained parameters, under the names of a `VisionTransformer`."""
        arrays = self.student.get_parameter_arrays(self.trainable_names)
        return {name.removeprefix(BACKBONE_PREFIX): torch.from_numpy(array) for name, array in arrays.items()}


def distill_backbone(
    model_spec: ModelSpec,
    plan: DistillationPlan,
    videos: Sequence[VideoSource],
    output_directory: Path,
    runtime: RuntimeConfig,
    track_progress: ProgressTracker = track_silently,
) -> DistillationResult:
    """Distil the backbone of `model_spec` on unlabelled `videos`, and write it to `output_directory`.

    Raises:
        InvalidArgumentError: The plan drops every block.
        DatasetError: None of the videos can be read.
        ModelError: The backbone cannot be used, or the training diverges.
    """
    checkpoint = Checkpoint(model_spec.backbone, model_spec.image_size)
    warn_if_noncommercial(checkpoint.backbone_info)
    student_config = _create_student_config(checkpoint, plan)
    block_count = student_config.layout.blocks.depth
    device = select_device(runtime)
    weights = _select_student_weights(checkpoint.load_weights(), plan, block_count)
    with tempfile.TemporaryDirectory(prefix="cefhri-") as temporary_directory:
        untrained_directory = Path(temporary_directory, "student")
        save_student(student_config, weights, untrained_directory)
        teacher_manifest = _create_windowed_manifest(model_spec, checkpoint.source, tuned=())
        student_manifest = _create_windowed_manifest(
            model_spec, str(untrained_directory), _TRAINABLE_PATTERNS
        )
        preprocessing = teacher_manifest.preprocessing
        clip_paths, skipped = _split_into_clips(
            track_progress(videos, "Reading"), preprocessing, Path(temporary_directory)
        )
        distiller = _Distiller(
            teacher=move_to_device(WindowedNetwork(teacher_manifest), device),
            student=move_to_device(WindowedNetwork(student_manifest), device),
            clip_paths=clip_paths,
            preprocessing=preprocessing,
        )
        error_before = error_after = distiller.measure_error()
        if plan.epochs:
            distiller.train_student(plan, track_progress)
            error_after = distiller.measure_error()
        else:
            log.warning("With 0 epochs, the remaining blocks have exactly the full backbone's weights.")
    if not np.isfinite(error_after):
        raise ModelError("The distillation diverged.", hint="Drop fewer blocks, or give other videos.")
    save_student(student_config, weights | distiller.get_trained_weights(), output_directory)
    return DistillationResult(block_count, len(clip_paths), error_before, error_after, skipped)


def transfer_to_teacher(model: Model, teacher_source: str) -> Model:
    """Move a model from a distilled backbone to its teacher, with the adapters in the teacher's last blocks.

    Raises:
        ModelError: The model's backbone was not distilled from `teacher_source`, or its recipe does not
            transfer.
    """
    teacher = model.manifest.backbone.teacher
    if teacher is None:
        raise ModelError(
            "The model was not trained on a backbone from `cefhri distill`.", hint="Leave out --backbone."
        )
    transferable_prefixes = (ADAPTER_PREFIX, f"{BACKBONE_PREFIX}norm.")
    is_transferable = all(name.startswith(transferable_prefixes) for name in model.adapter_tensors)
    if model.family.is_streaming or not is_transferable:
        raise ModelError(
            "This model does not plug into a full backbone.", hint="Train one with the recipe `paper`."
        )
    checkpoint = Checkpoint(teacher_source)
    if checkpoint.backbone_info.sha256 != teacher.sha256:
        raise ModelError(
            f"The model's backbone was not distilled from {teacher_source}.",
            hint=f"Give the one whose SHA-256 is {teacher.sha256}.",
        )
    block_count = checkpoint.vit_config.blocks.depth
    architecture = model.manifest.architecture
    if architecture.adapter_blocks is None:
        architecture = architecture.model_copy(update={"adapter_blocks": block_count - teacher.dropped})
    manifest = model.manifest.model_copy(
        update={"backbone": checkpoint.backbone_info, "architecture": architecture}
    )
    return Model(manifest, _shift_block_indices(model.tensors, ADAPTER_PREFIX, teacher.dropped, block_count))


def _create_student_config(teacher: Checkpoint, plan: DistillationPlan) -> StudentConfig:
    """Return the teacher's config with fewer blocks and no integration transformer."""
    teacher_blocks = teacher.vit_config.blocks
    if plan.dropped_block_count >= teacher_blocks.depth:
        raise InvalidArgumentError(
            f"{teacher.source} has {teacher_blocks.depth} blocks, so --drop must be below that."
        )
    blocks = teacher_blocks.model_copy(update={"depth": teacher_blocks.depth - plan.dropped_block_count})
    return StudentConfig(
        licence=teacher.backbone_info.licence,
        teacher=TeacherInfo(sha256=teacher.backbone_info.sha256, dropped=plan.dropped_block_count),
        layout=teacher.vit_config.model_copy(update={"blocks": blocks, "integration": None}),
    )


def _select_student_weights(
    teacher_weights: StateDict, plan: DistillationPlan, block_count: int
) -> StateDict:
    """Return the student's initial weights, which are those of the teacher's remaining blocks.

    A tensor that training would not change would reach the cells as the teacher has it. So, except for the
    final norm, such tensors are zeroed or left out, as X-CLIP's text tower is.
    """
    offset = -plan.dropped_block_count if plan.drop_first_blocks else 0
    weights = _shift_block_indices(teacher_weights, "blocks.", offset, block_count)
    # The first block's message tokens are all equal, so their queries and keys have no effect.
    for name in filter_names(weights, ["blocks.0.message.query.*", "blocks.0.message.key.*"]):
        weights[name] = 0 * weights[name]
    return {
        name: tensor for name, tensor in weights.items() if not name.startswith(("project.", "integration."))
    }


def _shift_block_indices(
    tensors: dict[str, _TensorT], prefix: str, offset: int, block_count: int
) -> dict[str, _TensorT]:
    """Add `offset` to N in each name `<prefix>N.*`, dropping those whose N leaves `range(block_count)`."""
    shifted = {}
    for name, tensor in tensors.items():
        if not name.startswith(prefix):
            shifted[name] = tensor
            continue
        index_text, suffix = name.removeprefix(prefix).split(".", 1)
        block_index = int(index_text) + offset
        if 0 <= block_index < block_count:
            shifted[f"{prefix}{block_index}.{suffix}"] = tensor
    return shifted


def _create_windowed_manifest(model_spec: ModelSpec, source: str, tuned: tuple[str, ...]) -> Manifest:
    """Create the manifest of a windowed model on the backbone `source`, without adapters."""
    architecture = Architecture(causal=False, adapter_blocks=0, tuned=tuned)
    return create_base_manifest(
        model_spec.model_copy(update={"backbone": source, "architecture": architecture})
    )


def _split_into_clips(
    videos: Iterable[VideoSource], preprocessing: Preprocessing, output_directory: Path
) -> tuple[list[Path], list[SkippedFile]]:
    """Re-encode `videos` as short, small clips, which every epoch decodes again.

    Returns:
        The paths of the clips, and the videos that could not be read.
    """
    clip_paths: list[Path] = []
    skipped = []
    for video in videos:
        try:
            for frames in read_chunks(video, preprocessing, CLIP_DURATION_S):
                clip_path = output_directory / f"{len(clip_paths)}.mp4"
                clip_path.write_bytes(encode_mp4(frames, preprocessing.sample_rate_hz))
                clip_paths.append(clip_path)
        except CefhriError as error:
            skipped.append(SkippedFile(video.path, str(error)))
    if not clip_paths:
        raise DatasetError(f"None of the videos could be read. The first: {skipped[0].reason}")
    return clip_paths, skipped
