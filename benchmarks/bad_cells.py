"""Measure the candidate's accuracy, before the gate, when 2 of 16 simulated cells scale their updates.

They scale their features in a `head` round, and their parameter deltas in a `train` round. Prints one line
of JSON for each factor.
"""

import argparse
import json
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cefhri.config.settings import Config, load_config
from cefhri.federation.trainer_interface import InterruptCheck, TaskResult, Trainer, TrainerWrapper
from cefhri.simulation.local_plant import LocalPlant
from cefhri.simulation.partitioning import partition_dataset
from cefhri.simulation.shared_cache import SharedFeatureCache
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.importing import populate_cells
from cefhri.training.factory import create_shared_head_trainer
from cefhri.training.model_assembly import assemble_model
from edge_models.datasets import LabelledVideo, load_labelled_directory
from edge_models.evaluation.evaluator import Evaluator
from edge_models.export.build_cache import load_or_build_base_model
from fl_coordinator.protocol.limits import MIN_CLIP_COUNT
from fl_coordinator.protocol.messages import Task
from fl_coordinator.serialization.tensors import Tensors, dequantize_tensors
from fl_coordinator.server.run_state import RunState
from fl_coordinator.storage.reports import RunReport
from fl_coordinator.strategies.base import Strategy
from fl_coordinator.strategies.closed_form_head import ClosedFormHeadStrategy

CELL_COUNT = 16
BYZANTINE_CELL_COUNT = 2


class ScalingTrainer(TrainerWrapper):
    """A Byzantine trainer that multiplies the results of `wrapped` by `factor` in the given `phases`."""

    def __init__(self, wrapped: Trainer, factor: float, phases: Collection[str]) -> None:
        super().__init__(wrapped)
        self._factor = factor
        self._phases = phases

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Run `task` on the wrapped trainer, and scale its result if the phase is selected."""
        result = super().run_task(task, tensors, check_interrupt)
        if task.phase not in self._phases:
            return result
        return TaskResult(result.clip_count, scale_update(dequantize_tensors(result.tensors), self._factor))


def scale_update(tensors: Tensors, factor: float) -> Tensors:
    """Return the update that results from multiplying its features or deltas by `factor`.

    Clip counts and correlations are unchanged and deviations stay positive, so that the update is well
    formed and only the coordinator's bounds can reject it.
    """
    scaled_tensors = {}
    for name, array in tensors.items():
        if name == "clips" or name.endswith(".correlation"):
            scaled_tensors[name] = array
        elif name.endswith(".deviation"):
            scaled_tensors[name] = array * np.float32(abs(factor))
        else:
            scaled_tensors[name] = array * np.float32(factor)
    return scaled_tensors


def create_cell_trainer(config: Config, cell: str, cache_directory: Path | None) -> Trainer:
    """Create the trainer of `cell`. With `cache_directory`, it shares its frozen features there."""
    clip_store = open_clip_store(config, cell)
    feature_cache = SharedFeatureCache(cache_directory, clip_store) if cache_directory else None
    model_store = open_model_store(config, cell)
    return create_shared_head_trainer(cell, clip_store, model_store, config.cell, feature_cache)


def run_training(plant: LocalPlant) -> tuple[RunReport, Strategy]:
    """Complete one training run, and return its report and its strategy. Exit if it fails."""
    states: list[RunState] = []
    report = plant.run_training(on_round_end=states.append)
    if not report:
        raise SystemExit("No training run started.")
    if report.outcome == "failed":
        raise SystemExit(report.detail)
    return report, states[-1].strategy


def get_validation_losses(strategy: Strategy) -> list[float | None]:
    """Return the loss at each cross-validation of the run. Only a closed-form head has any."""
    if not isinstance(strategy, ClosedFormHeadStrategy):
        return []
    return [model.calibration.validation_loss for model in strategy.validated_models]


def measure_scaling_factor(
    config: Config,
    train_videos: Sequence[LabelledVideo],
    evaluator: Evaluator,
    factor: float,
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    """Train a new plant whose Byzantine cells scale by `factor`, and evaluate its candidate."""
    cells, _ = populate_cells(config, partition_dataset(train_videos, CELL_COUNT, "iid", arguments.seed))
    trainers = {cell: create_cell_trainer(config, cell, arguments.cache) for cell in cells}
    eligible_cells = [cell for cell in cells if trainers[cell].get_inventory().clip_count >= MIN_CLIP_COUNT]
    for cell in eligible_cells[:BYZANTINE_CELL_COUNT]:
        trainers[cell] = ScalingTrainer(trainers[cell], factor, arguments.phases)

    report, strategy = run_training(LocalPlant(config, config.build_plan(arguments.seed), trainers))
    candidate_tensors = dequantize_tensors(strategy.get_candidate_tensors())
    candidate = assemble_model(
        load_or_build_base_model(config.model_spec), strategy.labels, candidate_tensors, 1
    )
    return {
        "factor": factor,
        "accuracy": evaluator.evaluate(candidate).accuracy,
        "cells": len(eligible_cells),
        "losses": get_validation_losses(strategy),
        "detail": report.detail,
        "notes": report.notes,
    }


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="training videos, in one directory for each action")
    parser.add_argument("val", type=Path, help="validation videos, in one directory for each action")
    parser.add_argument(
        "--factors", type=float, nargs="+", default=[1, 100, 1.4, -1, -10], help="one run for each factor"
    )
    parser.add_argument("--phases", nargs="+", default=["head", "train"], help="the phases that are scaled")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the partition and the training")
    parser.add_argument("--config", type=Path, help="sets `night.bounds`, `night.aggregator` and the model")
    parser.add_argument("--cache", type=Path, help="a feature cache, as for `cefhri simulate`")
    return parser.parse_args()


def main() -> None:
    """Measure each factor with a plant in a temporary directory."""
    arguments = parse_arguments()
    train_videos = load_labelled_directory(arguments.train)
    base_config = load_config(arguments.config).adapt_to_dataset(
        (video.label for video in train_videos), cell={"framing": "frame"}
    )
    evaluator = Evaluator(load_labelled_directory(arguments.val), base_config.cell, framing="frame")
    for factor in arguments.factors:
        with tempfile.TemporaryDirectory() as data_directory:
            config = base_config.with_overrides(data_dir=data_directory)
            metrics = measure_scaling_factor(config, train_videos, evaluator, factor, arguments)
            print(json.dumps(metrics), flush=True)


if __name__ == "__main__":
    main()
