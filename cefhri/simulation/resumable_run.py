"""One simulated training run, checkpointed after every round so that it can resume after an interrupt."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.errors import SimulationError
from cefhri.simulation.ray_cluster import RayCluster
from cefhri.simulation.records import RunCheckpoint, RunResult, escape_skipped, load_record, save_record
from cefhri.simulation.results import CurvePoint
from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage.importing import generate_cell_names, populate_cells
from cefhri.storage.paths import DOWNLOAD_DIRECTORY, MODEL_DIRECTORY
from cefhri.training.model_assembly import assemble_model
from edge_models.datasets import LabelledVideo
from edge_models.evaluation.evaluator import Evaluator
from edge_models.model_artifact import Model
from edge_models.schema import Framing
from fl_coordinator.serialization.state import dump_state
from fl_coordinator.serialization.tensors import dequantize_tensors, unpack_tensors
from fl_coordinator.server.run_state import RunState
from fl_coordinator.storage.database import get_marker_path
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.storage.reports import RunReport
from fl_coordinator.strategies.base import Strategy

_CHECKPOINT_FILENAME = "progress"
# It holds the outbox too.
_TRANSFER_DIRECTORY = Path(DOWNLOAD_DIRECTORY).parent


class NoModelError(SimulationError):
    """A simulated training run did not start, or ended without a candidate model."""


class ResumableRun:
    """A simulated plant in `config.data_dir`, restored from its checkpoint there if it has one.

    Args:
        config: The plant's config. Its `data_dir` is deleted unless it holds a valid checkpoint.
        seed: The seed of the training plan.
        partitions: The training videos of each cell.
        base_model: Version 0 of the model that `config` specifies.
        evaluator: Scores models on the validation videos.
        cache_directory: Where the cells share their frozen features.
        cluster: Where the cells' tasks run. None is this process.
        record_curve: Whether to score each intermediate model too.
    """

    def __init__(
        self,
        config: Config,
        seed: int,
        partitions: Sequence[Sequence[LabelledVideo]],
        *,
        base_model: Model,
        evaluator: Evaluator,
        cache_directory: Path,
        cluster: RayCluster | None,
        record_curve: bool,
    ) -> None:
        self._config = config
        self._base_model = base_model
        self._evaluator = evaluator
        self._record_curve = record_curve
        self._cell_names = generate_cell_names(len(partitions))
        self._checkpoint_path = config.data_dir / _CHECKPOINT_FILENAME
        self._checkpoint = load_record(RunCheckpoint, self._checkpoint_path) or self._create_cells(partitions)
        save_record(self._checkpoint, self._checkpoint_path)
        self._roll_back_to_checkpoint()
        self._plant = SimulatedPlant(
            config, config.build_plan(seed), self._cell_names, cache_directory, cluster
        )
        self._plant.broker.sent_bytes.update(self._checkpoint.sent_bytes)
        self._plant.broker.received_bytes.update(self._checkpoint.received_bytes)

    def train_model(self, result_key: str) -> tuple[RunResult, Model]:
        """Run the remaining rounds, and return the result and the model that the plant then serves.

        Raises:
            NoModelError: The training run did not start, or failed.
        """
        report = self._plant.run_training(self._handle_round_end)
        if report is None:
            raise NoModelError(
                "No cell has enough usable clips for a night.", hint="Lower --cells or add clips."
            )
        if report.outcome == "failed" or self._checkpoint.run_state is None:
            raise NoModelError(report.detail)
        strategy = self._checkpoint.run_state.strategy
        model = self._assemble_served_model(strategy)
        curve = self._complete_curve(strategy, report) if self._record_curve else []
        evaluation = self._evaluator.evaluate(model)
        evaluation.skipped = escape_skipped(evaluation.skipped)
        result = RunResult(
            key=result_key,
            report=report,
            evaluation=evaluation,
            curve=curve,
            trained_parameters=_count_trained_parameters(model, strategy),
            uploaded_bytes=[self._plant.broker.sent_bytes[name] for name in self._cell_names],
            downloaded_bytes=[self._plant.broker.received_bytes[name] for name in self._cell_names],
            skipped=self._checkpoint.skipped,
        )
        return result, model

    def _create_cells(self, partitions: Sequence[Sequence[LabelledVideo]]) -> RunCheckpoint:
        """Import each partition into a new cell in an empty `data_dir`, and return the initial checkpoint."""
        shutil.rmtree(self._config.data_dir, ignore_errors=True)
        tracked_partitions = [self._evaluator.track_progress(videos, "Importing") for videos in partitions]
        framing: Framing = "people" if self._config.cell.framing == "people" else "frame"
        _, skipped = populate_cells(self._config, tracked_partitions, framing)
        return RunCheckpoint(escape_skipped(skipped))

    def _roll_back_to_checkpoint(self) -> None:
        """Reset the coordinator's registry to the checkpoint, and delete the cells' models and transfers.

        The interrupted coordinator may have been one round ahead of the checkpoint, or have ended the run.
        That round is repeated.
        """
        registry_path = self._config.registry_path
        registry_path.unlink(missing_ok=True)
        get_marker_path(registry_path).unlink(missing_ok=True)
        if self._checkpoint.run_state:
            ModelRegistry(registry_path).save_checkpoint(dump_state(self._checkpoint.run_state))
        for name in self._cell_names:
            for subdirectory in (MODEL_DIRECTORY, _TRANSFER_DIRECTORY):
                shutil.rmtree(self._config.get_cell_directory(name) / subdirectory, ignore_errors=True)

    def _handle_round_end(self, state: RunState) -> None:
        """Add a curve point if the round completed a model, and save the checkpoint."""
        checkpoint = self._checkpoint
        if self._record_curve and state.strategy.candidate_count > len(checkpoint.curve):
            checkpoint.curve.append(self._evaluate_latest_candidate(state.strategy))
        checkpoint.run_state = state
        checkpoint.sent_bytes = self._plant.broker.sent_bytes
        checkpoint.received_bytes = self._plant.broker.received_bytes
        # A finished run cannot be resumed, so the previous checkpoint stays on disk.
        if not state.strategy.is_finished:
            save_record(checkpoint, self._checkpoint_path)

    def _evaluate_latest_candidate(self, strategy: Strategy) -> CurvePoint:
        """Score the strategy's newest complete model on the validation videos."""
        candidate = strategy.get_latest_candidate()
        model = assemble_model(self._base_model, strategy.labels, dequantize_tensors(candidate.tensors))
        round_count = candidate.training_round_count
        total_upload_bytes = sum(self._plant.broker.sent_bytes[name] for name in self._cell_names)
        return CurvePoint(
            name=f"After round {round_count}" if round_count else "Closed-form head",
            rounds=round_count,
            upload_bytes=total_upload_bytes // len(self._cell_names),
            accuracy=self._evaluator.evaluate(model).accuracy,
            held_out_loss=candidate.validation_loss,
        )

    def _assemble_served_model(self, strategy: Strategy) -> Model:
        """Return the model that the coordinator serves, which is the base model if none was promoted."""
        # It is not read from a cell, because that cell may have rejected it.
        served = self._plant.coordinator.served_model
        if served is None:
            return self._base_model
        tensors = unpack_tensors(served.packed_tensors)
        return assemble_model(self._base_model, strategy.labels, tensors, served.version.number)

    def _complete_curve(self, strategy: Strategy, report: RunReport) -> list[CurvePoint]:
        """Return the curve with the served model marked, and with the zero-shot model first if it exists."""
        curve = list(self._checkpoint.curve)
        is_promoted = report.version is not None
        if is_promoted:
            served_index = strategy.selected_candidate_index or 0
            curve[served_index] = replace(curve[served_index], served=True)
        if not self._base_model.is_blank:
            accuracy = self._evaluator.evaluate(self._base_model).accuracy
            curve.insert(
                0,
                CurvePoint(
                    "Names alone", rounds=0, upload_bytes=0, accuracy=accuracy, served=not is_promoted
                ),
            )
        return curve


def _count_trained_parameters(model: Model, strategy: Strategy) -> int:
    """Count the parameters of the head, and those of the adapters if the run had a training round."""
    tensors = model.linear_head_tensors | model.lstm_tensors
    if strategy.training_round_count:
        tensors |= model.adapter_tensors
    return sum(array.size for array in tensors.values())
