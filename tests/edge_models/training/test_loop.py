"""The training loop and its learning-rate schedule."""

import numpy as np
import pytest
import torch

from dev_support.models import load_network
from dev_support.synthetic import make_frames
from edge_models.nn.network import ClipInputs
from edge_models.tensor_names import ADAPTER_PREFIX
from edge_models.training.loop import TrainingHyperparameters, train_network
from edge_models.training.objectives import CausalLoss, TrainingExample
from edge_models.video.motion import estimate_clip_motion

LAST_UP_PROJECTION = "adapters.4.up"


def train_causal(network, trainable_names, examples, schedule, check_interrupt=lambda: None):
    loss = CausalLoss(network, 0, check_interrupt)
    return train_network(network, trainable_names, examples, loss, schedule)


def train_three_rounds(network, trainable_names, examples):
    """Return the mean loss of each round."""
    schedules = [
        TrainingHyperparameters(epochs=2, batch_size=2, learning_rate=3e-3, seed=seed) for seed in range(3)
    ]
    return [train_causal(network, trainable_names, examples, schedule) for schedule in schedules]


@pytest.fixture
def examples():
    def make_example(frames, label_index):
        inputs = ClipInputs(frames, estimate_clip_motion(frames, grid=2))
        return TrainingExample(lambda: inputs, label_index)

    return [
        make_example(make_frames(color, frame_count), label_index)
        for label_index, color in enumerate(["red", "blue"])
        for frame_count in (3, 10, 40)
    ]


def test_training_lowers_the_loss_and_changes_only_the_trainable_parameters(base_model, examples):
    network = load_network(base_model)
    all_names = list(dict(network.named_parameters()))
    adapter_names = [name for name in all_names if name.startswith(ADAPTER_PREFIX)]
    before = network.get_parameter_arrays(all_names)
    losses = train_three_rounds(network, adapter_names, examples)
    after = network.get_parameter_arrays(all_names)
    assert losses[-1] < 0.7 * losses[0]
    assert {name for name in all_names if not np.array_equal(before[name], after[name])} == set(adapter_names)


def test_proximal_term_keeps_parameters_near_their_initial_values(base_model, examples):
    def measure_drift(proximal_mu):
        network = load_network(base_model)
        train_causal(
            network, [LAST_UP_PROJECTION], examples, TrainingHyperparameters(4, 2, 3e-3, 0, proximal_mu)
        )
        return np.linalg.norm(network.get_parameter_arrays([LAST_UP_PROJECTION])[LAST_UP_PROJECTION])

    assert 0 < measure_drift(1000) < measure_drift(0) / 2


def test_interrupted_training_leaves_no_gradients(base_model, examples):
    network = load_network(base_model)
    # The second call raises, after the first clip's backward pass.
    check_interrupt = [None].pop
    with pytest.raises(IndexError):
        train_causal(
            network, [LAST_UP_PROJECTION], examples, TrainingHyperparameters(1, 4, 1e-3, 0), check_interrupt
        )
    assert all(parameter.grad is None and not parameter.requires_grad for parameter in network.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_learns_like_float32(base_model, examples, dtype):
    def compute_losses(compute_dtype):
        network = load_network(base_model)
        network.set_compute_dtype(compute_dtype, base_model.adapter_tensors)
        return train_three_rounds(network, list(base_model.adapter_tensors), examples)

    float32_losses = compute_losses(torch.float32)
    mixed_losses = compute_losses(dtype)
    assert mixed_losses != float32_losses
    assert mixed_losses[-1] < 0.7 * float32_losses[0]


def test_trainable_backbone_weight_stays_float32(base_model, examples):
    """bfloat16 would round a small update to zero."""
    name = "tower.blocks.1.fc1.weight"
    network = load_network(base_model)
    network.set_compute_dtype(torch.bfloat16, [name])
    before = network.get_parameter_arrays([name])[name]
    train_causal(network, [name], examples, TrainingHyperparameters(1, 6, 1e-6, 0))
    after = network.get_parameter_arrays([name])[name]
    assert 0 < np.median(np.abs(after - before)) < 2e-6


def test_learning_rate_warms_up_and_decays_once_over_all_rounds():
    schedules = [
        TrainingHyperparameters(8, 8, 1e-3, 0, progress_range=(round_index / 40, (round_index + 1) / 40))
        for round_index in range(40)
    ]
    rates = np.array([schedule.get_learning_rate(epoch / 8) for schedule in schedules for epoch in range(8)])
    np.testing.assert_allclose(rates[:11], np.linspace(0, 1e-3, 11), atol=1e-12)
    assert (np.diff(rates[10:]) < 0).all()
    assert (rates[165], schedules[-1].get_learning_rate(1)) == pytest.approx((5e-4, 0))
