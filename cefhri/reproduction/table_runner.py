"""Measuring the rows of one of the paper's tables with simulated training runs."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.reproduction.tables import TableRow
from cefhri.simulation.experiment import ExperimentRunner
from cefhri.simulation.partitioning import Partitions, partition_dataset
from cefhri.simulation.records import RunResult, compute_result_key
from cefhri.simulation.resumable_run import NoModelError
from edge_models.datasets import LabelledVideo, SkippedFile
from edge_models.nn.factory import create_base_manifest
from edge_models.training.distillation import DistillationPlan, distill_backbone, transfer_to_teacher
from edge_models.video.source import VideoSource

_BYTES_PER_PARAMETER = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowMeasurement:
    """The means over the seeds for one row. The field names are keys of `cefhri reproduce --json`.

    Costs and bytes count the uploads of all cells together.

    Attributes:
        accuracy: The mean of `accuracies`.
        accuracies: The validation accuracy with each seed.
        accuracy_on_cells: The accuracy of the distilled model that the cells serve, if blocks were dropped.
        trained_parameters: The number of parameters that are trained.
        cost_bytes: The paper's formula: rounds x parameters x cells in a round x 4.
        sent_bytes: The size of the MQTT packets.
        rounds_to_target: The first round at which the mean accuracy reaches the target.
        cost_bytes_to_target: `cost_bytes` up to that round.
        sent_bytes_to_target: `sent_bytes` up to that round.
    """

    accuracy: float
    accuracies: list[float]
    accuracy_on_cells: float | None
    trained_parameters: int
    cost_bytes: int
    sent_bytes: int
    rounds_to_target: int | None = None
    cost_bytes_to_target: int | None = None
    sent_bytes_to_target: int | None = None


@dataclass(frozen=True)
class TableRunner:
    """Runs a table's rows on one dataset.

    Attributes:
        experiment_runner: Runs and memoizes the simulations.
        config: The settings that all rows share.
        training_videos: The videos to partition among the cells.
        cell_count: The number of cells.
        seeds: Each row is run once with each seed.
        target_accuracy: The accuracy for `rounds_to_target`.
        distillation_sources: The unlabelled videos that a smaller backbone is distilled on.
        distillation_epochs: The number of epochs of distillation.
        skipped: Collects the videos that could not be used.
    """

    experiment_runner: ExperimentRunner
    config: Config
    training_videos: Sequence[LabelledVideo]
    cell_count: int
    seeds: range
    target_accuracy: float
    distillation_sources: Sequence[VideoSource]
    distillation_epochs: int
    skipped: set[SkippedFile] = field(default_factory=set)

    def count_cells_per_round(self, row: TableRow) -> int:
        """Return the number of cells that train in each round of `row`, which is at least 1."""
        return max(1, round(row.participation * self.cell_count))

    def validate_partitions(self, rows: Sequence[TableRow]) -> None:
        """Raise DatasetError now, rather than hours into the table, if a row's split cannot be drawn."""
        for alpha in dict.fromkeys(row.alpha for row in rows):
            for seed in self.seeds:
                self._partition_videos(alpha, seed)

    def measure_row(self, row: TableRow, *, record_curve: bool) -> RowMeasurement | None:
        """Run `row` with every seed, or return None if it has no recipe or a training run fails.

        The costs of reaching the target accuracy are measured only with `record_curve`.
        """
        if row.recipe is None:
            return None
        cells_per_round = self.count_cells_per_round(row)
        log.info("%s, at alpha %g with %d cells in a round.", row.name, row.alpha, cells_per_round)
        config = self.config.adapt_to_dataset(
            (video.label for video in self.training_videos),
            model={"backbone": str(self._distill_student(row)) if row.dropped_block_count else None},
            night={"recipe": row.recipe, "cells_per_round": cells_per_round},
        )
        try:
            runs = [
                self.experiment_runner.run_training(
                    config, seed, self._partition_videos(row.alpha, seed), record_curve=record_curve
                )
                for seed in self.seeds
            ]
        except NoModelError as error:
            log.warning("%s has no result. %s", row.name, error)
            return None
        for run in runs:
            self.skipped.update(run.skipped, run.evaluation.skipped)

        accuracies = [run.evaluation.accuracy for run in runs]
        accuracy_on_cells = None
        if row.dropped_block_count:
            accuracy_on_cells = statistics.mean(accuracies)
            accuracies = [self._evaluate_on_teacher(run) for run in runs]
        round_cost_bytes = runs[0].trained_parameters * cells_per_round * _BYTES_PER_PARAMETER
        measurement = RowMeasurement(
            accuracy=statistics.mean(accuracies),
            accuracies=accuracies,
            accuracy_on_cells=accuracy_on_cells,
            trained_parameters=runs[0].trained_parameters,
            cost_bytes=config.build_plan().recipe.round_count * round_cost_bytes,
            sent_bytes=round(statistics.mean(sum(run.uploaded_bytes) for run in runs)),
        )
        return self._add_target_costs(measurement, runs, round_cost_bytes) if record_curve else measurement

    def _add_target_costs(
        self, measurement: RowMeasurement, runs: Sequence[RunResult], round_cost_bytes: int
    ) -> RowMeasurement:
        """Return `measurement` with the costs until the mean curve of `runs` first reaches the target."""
        for points in zip(*(run.curve for run in runs), strict=True):
            if statistics.mean(point.accuracy for point in points) >= self.target_accuracy:
                mean_upload_bytes = statistics.mean(point.upload_bytes for point in points)
                return replace(
                    measurement,
                    rounds_to_target=points[0].rounds,
                    cost_bytes_to_target=points[0].rounds * round_cost_bytes,
                    sent_bytes_to_target=round(mean_upload_bytes * self.cell_count),
                )
        return measurement

    def _partition_videos(self, alpha: float, seed: int) -> Partitions:
        """Partition the training videos by a Dirichlet split with concentration `alpha`."""
        return partition_dataset(self.training_videos, self.cell_count, f"dirichlet:{alpha}", seed)

    def _evaluate_on_teacher(self, run: RunResult) -> float:
        """Return the accuracy of the full backbone with the tensors that `run` trained on the student."""
        model = transfer_to_teacher(self.experiment_runner.load_model(run), self.config.model.backbone)
        return self.experiment_runner.evaluator.evaluate(model).accuracy

    def _distill_student(self, row: TableRow) -> Path:
        """Return the directory of the smaller backbone for `row`, distilling it unless it is stored.

        All seeds use the same one.
        """
        model_spec = self.config.model_spec
        plan = DistillationPlan(
            dropped_block_count=row.dropped_block_count,
            epochs=0 if row.distillation == "none" else self.distillation_epochs,
            drop_first_blocks=row.distillation == "first",
        )
        fingerprints = [source.get_fingerprint() for source in self.distillation_sources]
        key = compute_result_key(create_base_manifest(model_spec).compatibility_hash, plan, fingerprints)
        directory = self.experiment_runner.work_directory.resolve() / f"backbone-{key}"
        if not directory.exists():
            result = distill_backbone(
                model_spec,
                plan,
                self.distillation_sources,
                directory,
                self.config.cell,
                self.experiment_runner.evaluator.track_progress,
            )
            log.info(
                "The mean squared error went from %.3f to %.3f.", result.error_before, result.error_after
            )
            self.skipped.update(result.skipped)
        return directory
