"""The training loop that cells, commands, the simulator and the benchmarks share."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from edge_models.nn.trainable import TrainableModule

SGD_MOMENTUM = 0.9
MAX_GRADIENT_NORM = 1.0
# The fraction of a whole training run that is warm-up: 10 of the paper's 320 epochs.
WARMUP_FRACTION = 1 / 32
# Small gradients underflow in float16 unless the loss is scaled up. Each overflow costs a step and halves the
# scale, and a round may have only a few steps, so the scale starts lower than usual.
INITIAL_LOSS_SCALE = 256

ExampleT = TypeVar("ExampleT")
Objective = Callable[[Sequence[ExampleT], np.random.Generator], Iterator[Tensor]]
"""Yields terms whose sum is a batch's mean loss. Each is backpropagated before the next is computed."""
OptimizerState = dict[str, dict[str, Tensor]]
"""An optimizer's state for each parameter, by name."""


@dataclass(frozen=True)
class TrainingHyperparameters:
    """The hyperparameters of one call of `train_network`.

    Attributes:
        epochs: The number of passes over the examples.
        batch_size: The target number of examples in a batch. The examples are split evenly among the batches.
        learning_rate: The constant learning rate, or its peak if `progress_range` is set.
        seed: The seed of the shuffling and of the objective's random draws.
        proximal_mu: FedProx's mu: the weight of the squared distance from the initial parameters.
        optimizer: Adam with gradient clipping, or SGD with Nesterov momentum.
        progress_range: Where these epochs start and end in a whole training run, from 0 to 1. If it is None,
            the learning rate is constant.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    proximal_mu: float = 0.0
    optimizer: Literal["adam", "sgd"] = "adam"
    progress_range: tuple[float, float] | None = None

    def get_learning_rate(self, completed_fraction: float) -> float:
        """Return the rate after `completed_fraction` of these epochs: linear warm-up, then cosine decay."""
        if self.progress_range is None:
            return self.learning_rate
        start, end = self.progress_range
        progress = start + completed_fraction * (end - start)
        if progress < WARMUP_FRACTION:
            return self.learning_rate * (progress / WARMUP_FRACTION)
        decay = (1 + math.cos(math.pi * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))) / 2
        return self.learning_rate * decay


def train_network(
    network: TrainableModule,
    trainable_names: Sequence[str],
    examples: Sequence[ExampleT],
    objective: Objective[ExampleT],
    schedule: TrainingHyperparameters,
    optimizer_state: OptimizerState | None = None,
) -> float:
    """Train the parameters in `trainable_names` in place, and return the mean loss over all steps.

    If `optimizer_state` is given, the optimizer resumes from it and updates it. Afterwards, even after an
    exception, no parameter requires or holds a gradient.
    """
    parameters = [network.get_parameter(name).requires_grad_() for name in trainable_names]
    initial_values = [parameter.detach().clone() for parameter in parameters] if schedule.proximal_mu else []
    optimizer = _create_optimizer(parameters, schedule)
    if optimizer_state is not None:
        for name, parameter in zip(trainable_names, parameters, strict=True):
            optimizer.state[parameter] = optimizer_state.setdefault(name, {})
    scaler = torch.amp.GradScaler(
        network.device.type, init_scale=INITIAL_LOSS_SCALE, enabled=network.dtype == torch.float16
    )
    rng = np.random.default_rng(schedule.seed)
    batches_per_epoch = max(1, round(len(examples) / schedule.batch_size))
    step_count = schedule.epochs * batches_per_epoch
    # It stays on the device until the end, so that the next clips load while a GPU works.
    total_loss = torch.zeros((), device=network.device)
    try:
        for step, batch in enumerate(_iter_batches(examples, schedule.epochs, batches_per_epoch, rng)):
            for loss_term in objective(batch, rng):
                scaler.scale(loss_term).backward()
                total_loss += loss_term.detach()
            if schedule.proximal_mu:
                proximal_term = _compute_proximal_term(parameters, initial_values, schedule.proximal_mu)
                scaler.scale(proximal_term).backward()
            if schedule.optimizer == "adam":
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
            optimizer.param_groups[0]["lr"] = schedule.get_learning_rate((step + 0.5) / step_count)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    finally:
        network.requires_grad_(False).zero_grad()
    return total_loss.item() / step_count


def _create_optimizer(parameters: list[Tensor], schedule: TrainingHyperparameters) -> torch.optim.Optimizer:
    """Create the schedule's optimizer. The loop sets its learning rate before each step."""
    if schedule.optimizer == "adam":
        return torch.optim.Adam(parameters, fused=True)
    return torch.optim.SGD(parameters, momentum=SGD_MOMENTUM, nesterov=True)


def _iter_batches(
    examples: Sequence[ExampleT], epoch_count: int, batches_per_epoch: int, rng: np.random.Generator
) -> Iterator[list[ExampleT]]:
    """Yield the batches of every epoch, shuffling `examples` at the start of each epoch."""
    for _ in range(epoch_count):
        for indices in np.array_split(rng.permutation(len(examples)), batches_per_epoch):
            yield [examples[index] for index in indices.tolist()]


def _compute_proximal_term(
    parameters: Sequence[Tensor], initial_values: Sequence[Tensor], proximal_mu: float
) -> Tensor:
    """Return FedProx's penalty: `proximal_mu / 2` times the squared distance from `initial_values`."""
    squared_distances = [
        (parameter - initial).square().sum()
        for parameter, initial in zip(parameters, initial_values, strict=True)
    ]
    return proximal_mu / 2 * torch.stack(squared_distances).sum()
