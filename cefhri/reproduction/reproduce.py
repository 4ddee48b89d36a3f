"""Reproducing one of the paper's tables on a dataset, which is what `cefhri reproduce` does.

PyTorch is imported only after the arguments and the datasets have been validated, because it takes seconds.
"""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cefhri.arguments import parse_config
from cefhri.config.recipes import DISTILLATION_EPOCHS
from cefhri.config.settings import Config
from cefhri.datasets import load_train_and_val, resolve_read_options
from cefhri.reproduction.tables import (
    DEFAULT_TARGET_ACCURACY,
    PAPER_BACKBONE,
    PAPER_CELL_COUNT,
    TableRow,
    resolve_table_name,
    select_rows,
)
from edge_models.datasets import DatasetOptions, SkippedFile, load_unlabelled_directory
from edge_models.utils.progress import ProgressTracker, track_silently

if TYPE_CHECKING:
    from cefhri.reproduction.table_runner import RowMeasurement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowResult:
    """A row of the table, with its measurement, which is None if it was not run or failed."""

    row: TableRow
    cells_per_round: int
    measurement: "RowMeasurement | None"

    @property
    def outcome(self) -> str:
        """`measured`, `failed`, or `not run` if the row has no recipe."""
        if self.measurement:
            return "measured"
        return "failed" if self.row.recipe else "not run"

    def to_dict(self) -> dict[str, Any]:
        """Return the row's JSON object: its settings, its measurement and the paper's figures."""
        return {
            "method": self.row.name,
            "recipe": self.row.recipe,
            "alpha": self.row.alpha,
            "cells_per_round": self.cells_per_round,
            "outcome": self.outcome,
            **(asdict(self.measurement) if self.measurement else {}),
            **self.row.paper_metrics,
        }


@dataclass(frozen=True)
class ReproductionResult:
    """The result of `reproduce_table`.

    Attributes:
        table_name: A key of `TABLES`.
        settings: The backbone and the training budget that were used, by JSON key.
        rows: The table's rows.
        skipped: The videos that could not be used.
    """

    table_name: str
    settings: dict[str, object]
    rows: list[RowResult]
    skipped: list[SkippedFile]

    @property
    def has_failed_rows(self) -> bool:
        """Whether the training run of any row failed."""
        return any(row.outcome == "failed" for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `cefhri reproduce --json` prints."""
        return {
            "table": self.table_name,
            **self.settings,
            "rows": [row.to_dict() for row in self.rows],
            "skipped": [{"path": str(path), "reason": reason} for path, reason in self.skipped],
        }


def reproduce_table(
    table: str,
    train_path: Path,
    val_path: Path,
    output_directory: Path,
    *,
    backbone: str | None = None,
    image_size: int | None = None,
    cell_count: int = PAPER_CELL_COUNT,
    round_count: int | None = None,
    epoch_count: int | None = None,
    alpha: float | None = None,
    participation: float | None = None,
    seed_count: int = 1,
    target_accuracy: float = DEFAULT_TARGET_ACCURACY,
    distillation_directory: Path | None = None,
    distillation_epochs: int = DISTILLATION_EPOCHS,
    ray_address: str | None = None,
    region: str | None = None,
    topic: str | None = None,
    frame_rate_hz: float | None = None,
    video_directory: Path | None = None,
    label_column: str | None = None,
    config: Config | Path | None = None,
    track_progress: ProgressTracker = track_silently,
) -> ReproductionResult:
    """Run every row of one of the paper's tables, and return it with the paper's figures.

    Each training run is stored in `output_directory`, so that another table or a repeated call reuses it.
    The options are those of `cefhri reproduce`, and default to the paper's settings. `alpha` and
    `participation` restrict the table to one Dirichlet concentration and one fraction of cells per round.

    Raises:
        InvalidArgumentError: `table` names no table.
        DatasetError: A dataset cannot be loaded, or cannot be partitioned as a row requires.
    """
    table_name = resolve_table_name(table)
    rows = select_rows(table_name, alpha, participation)
    if not label_column and ".json" in train_path.name.lower():
        # The paper uses COIN's 180 tasks as its classes.
        label_column = "class"
    base_config = parse_config(config)
    read_options = resolve_read_options(
        base_config.cell, region=region, topic=topic, frame_rate_hz=frame_rate_hz
    )
    dataset_options = DatasetOptions(read_options, video_directory, label_column)
    train_set, val_set = load_train_and_val(train_path, val_path, dataset_options)
    if distillation_directory:
        distillation_sources = load_unlabelled_directory(distillation_directory)
    else:
        distillation_sources = [video.source for video in train_set.videos]
        if table_name == "V":
            log.warning("Distilling on the cells' own clips, which no owner has. Give --distill-on.")
    if not backbone and "backbone" not in base_config.model.model_fields_set:
        backbone = PAPER_BACKBONE
    paper_config = base_config.with_overrides(
        model={"backbone": backbone or None, "image_size": image_size},
        night={"recipe": "paper", "rounds": round_count, "epochs": epoch_count},
    )

    from cefhri.reproduction.table_runner import TableRunner
    from cefhri.simulation.experiment import open_experiment_runner

    settings = _describe_settings(paper_config, cell_count, seed_count)
    if table_name == "II":
        settings["target"] = target_accuracy
    if table_name == "V":
        settings["distill_on"] = str(distillation_directory or train_path)
        settings["distill_epochs"] = distillation_epochs
    curve_settings = _select_curve_settings(table_name, alpha, participation)
    with open_experiment_runner(
        output_directory / "runs", val_set.videos, paper_config, track_progress, ray_address
    ) as experiment_runner:
        table_runner = TableRunner(
            experiment_runner=experiment_runner,
            config=paper_config,
            training_videos=train_set.videos,
            cell_count=cell_count,
            seeds=range(seed_count),
            target_accuracy=target_accuracy,
            distillation_sources=distillation_sources,
            distillation_epochs=distillation_epochs,
            skipped={*train_set.skipped, *val_set.skipped},
        )
        table_runner.validate_partitions(rows)
        row_results = []
        for row in rows:
            record_curve = (row.alpha, row.participation) in curve_settings
            measurement = table_runner.measure_row(row, record_curve=record_curve)
            row_results.append(RowResult(row, table_runner.count_cells_per_round(row), measurement))
    return ReproductionResult(table_name, settings, row_results, sorted(table_runner.skipped))


def _select_curve_settings(
    table_name: str, alpha: float | None, participation: float | None
) -> set[tuple[float, float]]:
    """Return the pairs of alpha and participation whose rows record a learning curve.

    Table II needs the curves. Table I includes the same training runs, and records them for it to reuse.
    """
    if table_name not in ("I", "II"):
        return set()
    return {(row.alpha, row.participation) for row in select_rows("II", alpha, participation)}


def _describe_settings(config: Config, cell_count: int, seed_count: int) -> dict[str, object]:
    """Return the backbone and the training budget that every table reports, by JSON key."""
    from edge_models.nn.factory import create_base_manifest

    manifest = create_base_manifest(config.model_spec)
    recipe = config.build_plan().recipe
    return {
        "backbone": manifest.backbone.source,
        "licence": manifest.backbone.licence,
        "image_size": manifest.preprocessing.size,
        "cells": cell_count,
        "rounds": recipe.round_count,
        "epochs": recipe.training.epochs,
        "seeds": seed_count,
    }
