"""Training from datasets to scored models: the use cases of `cefhri grounding train` and `join`."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cefhri.config.grounding_defaults import DEFAULT_MODEL_DIRECTORY
from cefhri.config.settings import Config
from cefhri.federation.credentials import ClientCredentials
from cefhri.grounding.data.loader import load_dataset
from cefhri.grounding.data.samples import GroundingDataset, ImageSample
from cefhri.grounding.evaluation import encode_samples
from cefhri.grounding.federation.runners import join_coordinator, train_in_process
from cefhri.grounding.federation.trainer import GroundingTrainer
from cefhri.grounding.metrics import evaluate_network
from cefhri.grounding.nn.feature_cache import ImageFeatureCache
from cefhri.grounding.nn.image_encoder import ImageEncoder, create_backbone_manifest
from cefhri.grounding.schema import AimNetConfig, GroundingTask
from cefhri.storage.cell import resolve_cell_name
from cefhri.storage.process_lock import acquire_process_lock
from edge_models.backbones.licence import warn_if_noncommercial
from edge_models.datasets import SkippedFile
from edge_models.errors import DatasetError, InvalidArgumentError
from edge_models.nn.factory import select_device
from edge_models.utils.progress import ProgressTracker, track_silently
from fl_coordinator.protocol.limits import MIN_CLIP_COUNT
from fl_coordinator.server.plan import TrainingPlan

MAX_MODEL_NAME_LENGTH = 60

FederatedSetting = Literal["alone", "horizontal", "vertical", "transfer"]
TrainingMonitor = Callable[[Sequence[GroundingTrainer]], AbstractContextManager[object]]


@dataclass(frozen=True)
class ExperimentOptions:
    """The settings that local and remote training have in common.

    Attributes:
        output_directory: Gets a model directory for each dataset.
        aimnet_config: It must be equal on all clients.
        image_directory: Where the images are, if not near the annotation files.
        cache_directory: Keeps the image features for other runs, if given.
        track_progress: Shows the progress of encoding images.
        monitor_training: Returns a context that is open while the trainers train, for showing their progress.
    """

    output_directory: Path = DEFAULT_MODEL_DIRECTORY
    aimnet_config: AimNetConfig = field(default_factory=AimNetConfig)
    image_directory: Path | None = None
    cache_directory: Path | None = None
    track_progress: ProgressTracker = track_silently
    monitor_training: TrainingMonitor = nullcontext


@dataclass(frozen=True)
class ClientResult:
    """One client's saved model. `metrics` is empty if its dataset has no usable test images."""

    model_directory: Path
    task: GroundingTask
    training_image_count: int
    test_image_count: int
    metrics: dict[str, float]
    skipped: list[SkippedFile]


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train_models`. Both lists have one entry for each dataset."""

    setting: FederatedSetting
    upload_bytes: list[int]
    clients: list[ClientResult]


def train_models(
    sources: Sequence[Path], plan: TrainingPlan, config: Config, options: ExperimentOptions
) -> TrainingResult:
    """Train a model for each dataset in `sources`, federated within this process, and score the models.

    After an interrupt, the same call resumes.

    Raises:
        DatasetError: A dataset cannot be read, or has too few usable images.
        InvalidArgumentError: A model's directory exists already.
        ModelError: Training failed.
        StorageError: Another process is training into the output directory.
    """
    datasets = [load_dataset(source, options.image_directory) for source in sources]
    with _open_trainers(datasets, config, options) as trainers:
        with options.monitor_training(trainers):
            upload_bytes = train_in_process(trainers, plan, _get_work_directory(options))
        clients = [
            _evaluate_client(trainer, dataset, options.track_progress)
            for trainer, dataset in zip(trainers, datasets, strict=True)
        ]
    return TrainingResult(classify_setting(datasets), upload_bytes, clients)


def join_training(source: Path, cell: str | None, config: Config, options: ExperimentOptions) -> ClientResult:
    """Train on the dataset at `source` as the enrolled client `cell` of a remote coordinator, and score it.

    `cell` may be None if this machine has only one. The errors are those of `train_models`, and those of
    `ClientCredentials` if the cell is not enrolled.
    """
    credentials = ClientCredentials(config, resolve_cell_name(config, cell, create=True))
    dataset = load_dataset(source, options.image_directory)
    with _open_trainers([dataset], config, options) as (trainer,):
        with options.monitor_training([trainer]):
            join_coordinator(trainer, credentials)
        return _evaluate_client(trainer, dataset, options.track_progress)


def classify_setting(datasets: Sequence[GroundingDataset]) -> FederatedSetting:
    """Return the paper's name for the federated setting of `datasets`.

    With different tasks it is vertical if over half of the smallest dataset's images are in all the others.
    """
    if len(datasets) == 1:
        return "alone"
    if len({dataset.task for dataset in datasets}) == 1:
        return "horizontal"
    path_sets = [{sample.path.resolve() for sample in dataset.training_samples} for dataset in datasets]
    common_count = len(set.intersection(*path_sets))
    return "vertical" if 2 * common_count > min(map(len, path_sets)) else "transfer"


def _get_work_directory(options: ExperimentOptions) -> Path:
    """Return the directory that holds an unfinished run's features, checkpoints and coordinator state."""
    return options.output_directory / ".unfinished"


@contextmanager
def _open_trainers(
    datasets: Sequence[GroundingDataset], config: Config, options: ExperimentOptions
) -> Iterator[list[GroundingTrainer]]:
    """Lock the work directory, encode the training images, and yield a trainer for each dataset.

    The work directory is deleted only if the context exits normally, so an interrupted run can resume.
    """
    model_directories = [options.output_directory / name for name in _generate_model_names(datasets)]
    for model_directory, dataset in zip(model_directories, datasets, strict=True):
        if model_directory.exists():
            raise InvalidArgumentError(
                f"{model_directory} exists already.", hint="Delete it, or give another --out."
            )
        _check_sample_count(dataset.training_samples, dataset)
    work_directory = _get_work_directory(options)
    work_directory.mkdir(0o700, parents=True, exist_ok=True)
    with acquire_process_lock(work_directory / "grounding", f"A run in {options.output_directory}"):
        manifest = create_backbone_manifest(config.model.backbone, config.model.image_size)
        warn_if_noncommercial(manifest.backbone)
        encoder = ImageEncoder(manifest, select_device(config.cell))
        feature_cache = ImageFeatureCache(encoder, options.cache_directory or work_directory / "features")
        trainers = []
        for model_directory, dataset in zip(model_directories, datasets, strict=True):
            samples = encode_samples(dataset.training_samples, dataset, feature_cache, options.track_progress)
            _check_sample_count(samples, dataset)
            state_directory = work_directory / "clients" / model_directory.name
            trainers.append(
                GroundingTrainer(
                    dataset.task,
                    samples,
                    feature_cache,
                    options.aimnet_config,
                    state_directory,
                    model_directory,
                )
            )
        yield trainers
    shutil.rmtree(work_directory)


def _generate_model_names(datasets: Sequence[GroundingDataset]) -> list[str]:
    """Return a directory name for each dataset's model: its source's stem, numbered if that is not unique."""
    stems = [dataset.source.resolve().stem for dataset in datasets]
    names = [re.sub(r"\W+", "-", stem).strip("-")[:MAX_MODEL_NAME_LENGTH] or "model" for stem in stems]
    return [f"{name}-{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def _check_sample_count(samples: Sequence[ImageSample], dataset: GroundingDataset) -> None:
    """Raise DatasetError if `samples`, the usable training samples of `dataset`, are too few."""
    if len(samples) >= MIN_CLIP_COUNT:
        return
    hint = "Add more, and check any list of training images beside it."
    if dataset.skipped:
        hint += f" {dataset.skipped[0].path}: {dataset.skipped[0].reason}"
    raise DatasetError(
        f"{dataset.source} has {len(samples)} usable images to train on, and needs {MIN_CLIP_COUNT}.",
        hint=hint,
    )


def _evaluate_client(
    trainer: GroundingTrainer, dataset: GroundingDataset, track_progress: ProgressTracker
) -> ClientResult:
    """Return the result of a finished trainer, scored on its dataset's test subset if there is one."""
    samples = encode_samples(dataset.subsets.get("test", []), dataset, trainer.feature_cache, track_progress)
    return ClientResult(
        model_directory=trainer.model_directory,
        task=dataset.task,
        training_image_count=len(trainer.samples),
        test_image_count=len(samples),
        metrics=evaluate_network(trainer.network, trainer.feature_cache, samples) if samples else {},
        skipped=dataset.skipped,
    )
