"""Simulating a plant's training run on a dataset: `cefhri.simulate`, which `cefhri simulate` calls.

PyTorch is imported only after the arguments and the datasets have been validated, because it takes seconds.
"""

import itertools
import numbers
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cefhri.arguments import PathArgument, parse_config, parse_path
from cefhri.config.backbone_source import resolve_backbone
from cefhri.config.recipes import MAX_EPOCHS, MAX_ROUNDS
from cefhri.config.settings import Config
from cefhri.datasets import load_train_and_val, resolve_read_options
from cefhri.errors import SimulationError, describe_error
from cefhri.simulation.partitioning import Partitions, partition_dataset
from cefhri.simulation.results import Comparison, CurvePoint
from edge_models.datasets import DatasetOptions, SkippedFile
from edge_models.errors import InvalidArgumentError, StorageError
from edge_models.evaluation.results import SegmentMetrics
from edge_models.utils.progress import ProgressTracker, track_silently
from fl_coordinator.errors import CoordinatorError

if TYPE_CHECKING:
    from cefhri.simulation.experiment import ExperimentRunner

_WORK_DIRECTORY_NAME = ".unfinished"
# The keys of the `night` section that the report lists.
_REPORTED_TRAINING_KEYS = {"recipe", "aggregator", "epochs", "cells_per_round"}


@dataclass(frozen=True)
class SimulationResult:
    """The result of `simulate`.

    Attributes:
        accuracy: The fraction of the validation clips that the model classifies correctly.
        precision: The precision, weighted by class support.
        recall: The recall, weighted by class support.
        f1: The F1 score, weighted by class support.
        clip_count: The number of validation clips that were scored.
        upload_bytes_per_cell: The mean of the MQTT bytes that each cell sent.
        upload_bytes_max: The most MQTT bytes that one cell sent.
        download_bytes_per_cell: The mean of the MQTT bytes that each cell received.
        trained_parameters: The number of parameters that were trained.
        licence: The licence of the model's backbone.
        clips_per_cell: The number of training videos that each cell was assigned.
        curve: The accuracy of each intermediate model.
        comparison: The baselines, or None without `compare`.
        outcome: `promoted`, or `dropped` if the candidate was rejected and the model is version 0.
        model_path: The model's directory.
        report_path: The HTML report.
        skipped: The training and validation videos that could not be used.
        decision_accuracy: The fraction of the published decisions that are correct.
        unknown_fraction: The fraction of the published decisions that are `unknown`.
        decision_count: The number of decisions that were scored.
        segments: The segment metrics, or None unless whole recordings were scored.
    """

    accuracy: float
    precision: float
    recall: float
    f1: float
    clip_count: int
    upload_bytes_per_cell: int
    upload_bytes_max: int
    download_bytes_per_cell: int
    trained_parameters: int
    licence: str
    clips_per_cell: list[int]
    curve: list[CurvePoint]
    comparison: Comparison | None
    outcome: str
    model_path: Path
    report_path: Path
    skipped: list[SkippedFile]
    decision_accuracy: float
    unknown_fraction: float
    decision_count: int
    segments: SegmentMetrics | None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `cefhri simulate --json` prints."""
        return {
            "decision_accuracy": self.decision_accuracy,
            "unknown_fraction": self.unknown_fraction,
            "decisions": self.decision_count,
            "segments": self.segments.to_dict() if self.segments else None,
            "accuracy": self.accuracy,
            "precision": self.precision,
            "recall": self.recall,
            "f1": self.f1,
            "clips": self.clip_count,
            "upload_bytes_per_cell": self.upload_bytes_per_cell,
            "upload_bytes_max": self.upload_bytes_max,
            "download_bytes_per_cell": self.download_bytes_per_cell,
            "trained_parameters": self.trained_parameters,
            "licence": self.licence,
            "clips_per_cell": self.clips_per_cell,
            "curve": [asdict(point) for point in self.curve],
            "comparison": asdict(self.comparison) if self.comparison else None,
            "outcome": self.outcome,
            "model": str(self.model_path),
            "report": str(self.report_path),
            "skipped": [{"path": str(path), "reason": reason} for path, reason in self.skipped],
        }


def simulate(
    train: PathArgument,
    val: PathArgument,
    out: PathArgument,
    *,
    cells: int = 3,
    split: str = "iid",
    seed: int = 0,
    recipe: str | None = None,
    rounds: int | None = None,
    epochs: int | None = None,
    cells_per_round: int | None = None,
    aggregator: str | None = None,
    backbone: PathArgument | None = None,
    image_size: int | None = None,
    compare: bool = False,
    cache: PathArgument | None = None,
    ray: str | None = None,
    region: str | Sequence[float] | None = None,
    topic: str | None = None,
    frame_rate: float | None = None,
    videos: PathArgument | None = None,
    label_column: str | None = None,
    config: Config | PathArgument | None = None,
    track_progress: ProgressTracker = track_silently,
) -> SimulationResult:
    """Train a model by federated learning on simulated cells, and evaluate it.

    After an interrupt, the same call resumes from the last completed round. An option that is None keeps its
    value from `config`.

    Args:
        train: The dataset to partition among the cells.
        val: The dataset to evaluate on.
        out: The directory that receives `model` and `report.html`.
        cells: The number of cells.
        split: How `train` is partitioned: `iid`, `dirichlet:A` or `group:REGEX`.
        seed: The seed of the partitioning and of training.
        recipe: The name of a recipe, as for `night.recipe`.
        rounds: The maximum number of training rounds.
        epochs: The number of local epochs in a round.
        cells_per_round: The number of cells that are sampled for each training round.
        aggregator: The name of an aggregator, as for `night.aggregator`.
        backbone: A Hugging Face name or a local directory.
        image_size: The side of the model's input, in pixels.
        compare: Whether to also train on all clips pooled, and on each cell alone.
        cache: A directory that keeps the clips' frozen features for other runs.
        ray: The address of a Ray cluster to run the cells on, or `local`.
        region: The region of interest: a camera's name, a named region, or four fractions.
        topic: The image topic, for bags that have several.
        frame_rate: The frame rate of directories of frames, in Hz.
        videos: The directory of a list's videos, if they are not beside it.
        label_column: The column that has the labels.
        config: A `Config` or the path of a config file. None is the defaults.
        track_progress: Wraps each long loop, for example in a progress bar.

    Raises:
        InvalidArgumentError: An argument is out of range or malformed, or `out` already has a model.
        ConfigError: The config is invalid, or `recipe`, `aggregator` or `image_size` makes it so.
        DatasetError: A dataset cannot be loaded, or has too few clips.
        ModelError: The backbone cannot be loaded.
        DeviceError: The configured device or precision is unavailable.
        StorageError: Another process is using `out`, or its data cannot be stored.
        ServiceError: Ray cannot be used.
        SimulationError: The training run failed.
        OSError: A file cannot be read or written.
    """
    cell_count = _validate_integer("cells", cells, minimum=1)
    seed = _validate_integer("seed", seed, minimum=0)
    training_overrides = _validate_training_counts(rounds, epochs, cells_per_round)
    train_path = parse_path("train", train)
    val_path = parse_path("val", val)
    output_directory = parse_path("out", out)
    video_directory = None if videos is None else parse_path("videos", videos)
    cache_directory = None if cache is None else parse_path("cache", cache)
    if backbone:
        # Only validated: a Hugging Face name must stay a str.
        parse_path("backbone", backbone)
    model_path = output_directory / "model"
    report_path = output_directory / "report.html"
    work_directory = output_directory / _WORK_DIRECTORY_NAME
    if model_path.exists():
        raise InvalidArgumentError(
            f"{model_path} already holds a model.", hint="Delete it, or give another --out."
        )

    base_config = parse_config(config)
    read_options = resolve_read_options(
        base_config.cell, region=region, topic=topic, frame_rate_hz=frame_rate
    )
    dataset_options = DatasetOptions(read_options, video_directory, label_column)
    train_set, val_set = load_train_and_val(train_path, val_path, dataset_options)
    partitions = partition_dataset(train_set.videos, cell_count, split, seed)
    run_config = base_config.adapt_to_dataset(
        (video.label for video in train_set.videos),
        model={"backbone": resolve_backbone(backbone), "image_size": image_size},
        night={"recipe": recipe, "aggregator": aggregator, **training_overrides},
    )

    from cefhri.simulation.experiment import open_experiment_runner
    from cefhri.simulation.report import render_report

    with (
        _translate_errors(),
        open_experiment_runner(
            work_directory, val_set.videos, run_config, track_progress, ray, cache_directory
        ) as runner,
    ):
        run = runner.run_training(run_config, seed, partitions, record_curve=True)
        model = runner.load_model(run)
        # This precedes the baselines, whose models would evict this one's descriptors from the cache.
        if runner.evaluator.can_evaluate_recordings(model):
            excluded_clips = [*val_set.excluded, *(video.source for video in train_set.videos)]
            evaluation = runner.evaluator.evaluate_recordings(model, excluded_clips)
            run = replace(run, evaluation=replace(evaluation, skipped=run.evaluation.skipped))
        comparison = _run_baselines(runner, run_config, seed, partitions) if compare else None

    backbone_info = model.manifest.backbone
    reported_settings = {
        "train": train_path,
        "val": val_path,
        "cells": cell_count,
        "split": split,
        "seed": seed,
        **run_config.night.model_dump(include=_REPORTED_TRAINING_KEYS, exclude_none=True),
        "backbone": backbone_info.source,
        "licence": backbone_info.licence,
    }
    html = render_report(reported_settings, run_config.actions, partitions, run, comparison)
    report_path.write_text(html, encoding="utf-8", errors="replace")
    manifest = model.manifest.model_copy(update={"region": read_options.region})
    replace(model, manifest=manifest).save(model_path)
    shutil.rmtree(work_directory)

    return SimulationResult(
        accuracy=run.evaluation.accuracy,
        precision=run.evaluation.precision,
        recall=run.evaluation.recall,
        f1=run.evaluation.f1,
        clip_count=run.evaluation.clip_count,
        upload_bytes_per_cell=round(sum(run.uploaded_bytes) / cell_count),
        upload_bytes_max=max(run.uploaded_bytes),
        download_bytes_per_cell=round(sum(run.downloaded_bytes) / cell_count),
        trained_parameters=run.trained_parameters,
        licence=backbone_info.licence,
        clips_per_cell=[len(partition) for partition in partitions],
        curve=run.curve,
        comparison=comparison,
        outcome=run.report.outcome,
        model_path=model_path,
        report_path=report_path,
        skipped=train_set.skipped + run.skipped + val_set.skipped + run.evaluation.skipped,
        decision_accuracy=run.evaluation.decision_accuracy,
        unknown_fraction=run.evaluation.unknown_fraction,
        decision_count=run.evaluation.decision_count,
        segments=run.evaluation.segments,
    )


def _validate_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Return the argument `name` as an int, or raise InvalidArgumentError if it is not one in range."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        integer = int(value)
        if integer >= minimum and (maximum is None or integer <= maximum):
            return integer
    allowed_range = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise InvalidArgumentError(f"`{name}` must be an integer {allowed_range}, not {value!r}.")


def _validate_training_counts(
    round_count: int | None, epoch_count: int | None, cells_per_round: int | None
) -> dict[str, int]:
    """Check the range of each count that is not None, and return those as keys of the `night` section."""
    counts_and_ranges = {
        "rounds": (round_count, 0, MAX_ROUNDS),
        "epochs": (epoch_count, 1, MAX_EPOCHS),
        "cells_per_round": (cells_per_round, 1, None),
    }
    return {
        name: _validate_integer(name, count, minimum, maximum)
        for name, (count, minimum, maximum) in counts_and_ranges.items()
        if count is not None
    }


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Re-raise the errors of the coordinator and of SQLite as the API's own error types."""
    try:
        yield
    except CoordinatorError as error:
        raise SimulationError(error.message, hint=error.hint) from error
    except sqlite3.Error as error:
        message, hint = describe_error(error)
        raise StorageError(message, hint=hint) from error


def _run_baselines(
    runner: "ExperimentRunner", config: Config, seed: int, partitions: Partitions
) -> Comparison:
    """Train on all partitions pooled in one cell, and then on each partition alone."""
    from cefhri.simulation.resumable_run import NoModelError

    pooled_videos = list(itertools.chain.from_iterable(partitions))
    pooled = runner.run_training(config, seed, [pooled_videos]).evaluation
    single_cell_accuracies: list[float | None] = []
    for partition in partitions:
        try:
            single_cell_accuracies.append(runner.run_training(config, seed, [partition]).evaluation.accuracy)
        except NoModelError:
            single_cell_accuracies.append(None)
    return Comparison(pooled.accuracy, pooled.precision, pooled.recall, pooled.f1, single_cell_accuracies)
