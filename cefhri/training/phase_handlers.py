"""A cell's computation in each phase of a training run: one handler for each phase."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from cefhri.federation.trainer_interface import InterruptCheck, TaskResult
from cefhri.storage.clip import Clip
from cefhri.storage.disclosure import DisclosureControl
from cefhri.training.cross_validation import compute_statistics, cross_validate
from cefhri.training.feature_extractor import FeatureExtractor
from cefhri.training.gate_evaluator import GateEvaluator
from cefhri.training.model_provider import ModelProvider
from cefhri.training.training_setup import TrainingSetup, create_training_setup
from edge_models.errors import ModelError
from edge_models.nn.network import Network
from edge_models.schema import Tensors, filter_names
from edge_models.training.loop import TrainingHyperparameters, train_network
from fl_coordinator.lda.statistics import SufficientStatistics
from fl_coordinator.protocol.messages import Task
from fl_coordinator.protocol.tensor_names import POOLED_STATISTICS_PREFIX
from fl_coordinator.serialization.tensors import PackableTensors


class PhaseHandler(Protocol):
    """Computes a cell's result for the tasks of one phase."""

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Compute the result of `task` from the `tensors` that the coordinator broadcast."""


@dataclass
class StatisticsHandler:
    """The "head" phase: sends the sufficient statistics from which the coordinator solves the LDA head.

    Attributes:
        contributed_clips: The clips in the last statistics that this process sent.
    """

    model_provider: ModelProvider
    extractor: FeatureExtractor
    disclosure: DisclosureControl
    contributed_clips: list[Clip] = field(default_factory=list, init=False)

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Compute the statistics of the training set, and record which clips they disclose."""
        model, network, clips = self.model_provider.prepare_round(task, tensors, check_interrupt)
        descriptors = self.extractor.compute_labelled_descriptors(network, model, clips, check_interrupt)
        statistics = compute_statistics(descriptors, network.group_dims, len(model.label_names))
        self.disclosure.record_disclosure(clips)
        self.contributed_clips = clips
        return TaskResult(len(clips), statistics.encode())


@dataclass(frozen=True)
class CrossValidationHandler:
    """The "check" phase: sends the cross-validation losses from which the coordinator calibrates the head."""

    model_provider: ModelProvider
    extractor: FeatureExtractor
    statistics_handler: StatisticsHandler

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Cross-validate on the cell's clips, against the pooled statistics in `tensors`."""
        model, network, training_clips = self.model_provider.prepare_round(task, tensors, check_interrupt)
        # Clips are subtracted from the pooled statistics, so they must be those that were contributed.
        # After a restart, the current training set is the best estimate of them.
        clips = self.statistics_handler.contributed_clips or training_clips
        descriptors = self.extractor.compute_labelled_descriptors(network, model, clips, check_interrupt)
        pooled_statistics = _decode_pooled_statistics(tensors)
        results = cross_validate(
            descriptors, pooled_statistics, model.linear_head_tensors, task.statistics_weight
        )
        return TaskResult(len(descriptors), results)


@dataclass(frozen=True)
class TrainingHandler:
    """The "train" phase: trains locally, and sends the parameter deltas.

    Attributes:
        cell: The cell's name, which is part of the training seed.
        create_schedule: Returns the optimizer settings for a task and a seed.
        encode_deltas: Returns the form in which a task's deltas are sent.
    """

    cell: str
    model_provider: ModelProvider
    extractor: FeatureExtractor
    create_schedule: Callable[[Task, int], TrainingHyperparameters]
    encode_deltas: Callable[[Tensors, Task], PackableTensors]

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Train the task's model on the training set, or raise ModelError if training diverges."""
        model, network, clips = self.model_provider.prepare_round(task, tensors, check_interrupt)
        setup = create_training_setup(network, model, clips, self.extractor, check_interrupt)
        trainable_names = filter_names(network.versioned_parameter_names, task.training.trainable_patterns)
        seed = zlib.crc32(f"{task.seed} {self.cell}".encode())
        deltas = _compute_deltas(network, setup, trainable_names, self.create_schedule(task, seed))
        return TaskResult(
            len(setup.examples), {**self.encode_deltas(deltas, task), **setup.get_auxiliary_tensors()}
        )


@dataclass(frozen=True)
class EvaluationHandler:
    """The "score" phase: sends the counts from which the promotion gate decides."""

    model_provider: ModelProvider
    gate_evaluator: GateEvaluator

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Compare the task's candidate with the served model on the held-out clips."""
        candidate = self.model_provider.build_candidate(task, tensors, check_interrupt)
        evaluation = self.gate_evaluator.evaluate_candidate(candidate, check_interrupt)
        return TaskResult(evaluation.clip_count, evaluation.to_tensors())


def create_adam_schedule(task: Task, seed: int) -> TrainingHyperparameters:
    """Return the task's training settings with Adam and a constant learning rate."""
    config = task.training
    return TrainingHyperparameters(
        config.epochs, config.batch_size, config.learning_rate, seed, config.proximal_mu
    )


def create_sgd_schedule(task: Task, seed: int) -> TrainingHyperparameters:
    """Return the task's training settings with SGD, and a learning rate schedule that spans the whole run."""
    progress_range = (task.round_index / task.max_rounds, (task.round_index + 1) / task.max_rounds)
    return replace(create_adam_schedule(task, seed), optimizer="sgd", progress_range=progress_range)


def keep_deltas_dense(deltas: Tensors, task: Task) -> PackableTensors:
    """Return `deltas` unchanged, to be sent in float32 without compression."""
    return deltas


def _compute_deltas(
    network: Network, setup: TrainingSetup[Any], trainable_names: list[str], schedule: TrainingHyperparameters
) -> Tensors:
    """Train the parameters `trainable_names`, and return their changes. The network is restored afterwards.

    Raises:
        ModelError: A trained parameter is not finite.
    """
    with network.override_parameters(setup.initial_tensors, also_restore=trainable_names):
        initial_values = network.get_parameter_arrays(trainable_names)
        train_network(network, trainable_names, setup.examples, setup.objective, schedule)
        trained_values = network.get_parameter_arrays(trainable_names)
    for name, array in trained_values.items():
        if not np.isfinite(array).all():
            raise ModelError(
                f"The cell's training diverged: tensor {name!r} is not finite.",
                hint="Use another recipe or backbone.",
            )
    return {name: array - initial_values[name] for name, array in trained_values.items()}


def _decode_pooled_statistics(tensors: Tensors) -> SufficientStatistics:
    """Decode the pooled statistics among a task's `tensors`."""
    return SufficientStatistics.decode(
        {
            name.removeprefix(POOLED_STATISTICS_PREFIX): array
            for name, array in tensors.items()
            if name.startswith(POOLED_STATISTICS_PREFIX)
        }
    )
