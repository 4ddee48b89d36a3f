"""The CEFHRI paper's model and its baselines."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from cefhri.config.recipes import RECIPES
from dev_support.models import load_network, make_base_model, randomize_model
from dev_support.synthetic import COLORS, make_frames
from edge_models.families import WINDOWED
from edge_models.model_artifact import Model
from edge_models.nn.network import get_block_stages
from edge_models.nn.temporal_cache import TemporalCache
from edge_models.schema import filter_names
from edge_models.tensor_names import HEAD_MEAN, HEAD_MEAN_SQUARE
from edge_models.training.loop import TrainingHyperparameters, train_network
from edge_models.training.objectives import TrainingExample, WindowedLoss
from edge_models.video.windows import select_evaluation_windows

WINDOWED_RECIPES = [name for name, preset in RECIPES.items() if preset.architecture.family == WINDOWED]


@pytest.mark.parametrize("recipe", ["paper", "adaptformer", "sequential"])
def test_adapted_block_matches_its_equations(videomae, recipe):
    network = load_network(randomize_model(make_base_model(videomae, recipe), version=1))
    adapter = network.adapters["0"]
    block = network.tower.blocks[0]

    def run_reference_adapter(x):
        hidden = x @ adapter.down + adapter.down_bias
        if recipe == "adaptformer":
            return hidden.relu() @ adapter.up + adapter.up_bias
        volume = hidden.unflatten(2, (2, 2)).movedim(-1, 1)
        kernel = adapter.taps.T[:, None, :, None, None]
        convolved = functional.conv3d(volume, kernel, adapter.taps_bias, padding=(1, 0, 0), groups=64)
        return convolved.movedim(1, -1).flatten(2, 3) @ adapter.up + adapter.up_bias

    x = torch.randn(2, 4, 4, 32, generator=torch.Generator().manual_seed(0))
    if recipe == "sequential":
        expected = block(x + run_reference_adapter(x))
    else:
        expected = block(x) + 2.5 * run_reference_adapter(block.norm2(block.run_attention(x)))
    stages = get_block_stages(0)
    actual = network.run_stages(x, stages.start, stages.stop, TemporalCache())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert list(network.adapters) == list("01234")


@pytest.mark.parametrize(
    ("backbone_fixture", "recipe"),
    [
        *itertools.product(["videomae"], WINDOWED_RECIPES),
        *itertools.product(["backbone", "dinov2"], ["prompt", "full"]),
    ],
)
def test_recipe_learns_by_changing_only_its_versioned_parameters(backbone_fixture, recipe, request):
    base_model = make_base_model(request.getfixturevalue(backbone_fixture), recipe)
    network = load_network(base_model)
    clips = [
        (make_frames(color, 6 + seed, seed), label_index)
        for label_index, color in enumerate(COLORS)
        for seed in range(4)
    ]
    examples = [TrainingExample(lambda frames=frames: frames, label_index) for frames, label_index in clips]
    all_names = list(dict(network.named_parameters()))
    versioned_names = network.versioned_parameter_names
    before = network.get_parameter_arrays(all_names)
    loss = WindowedLoss(network, len(examples), lambda: None)
    train_network(
        network, versioned_names, examples, loss, TrainingHyperparameters(8, 6, 1e-3, 0, optimizer="sgd")
    )
    after = network.get_parameter_arrays(all_names)

    changed_names = {name for name in all_names if not np.array_equal(before[name], after[name])}
    # These may have no gradient: BatchNorm cancels the final norm, softmax cancels a key's bias, and the
    # message tokens of these clips are all equal.
    exempt_patterns = ["tower.norm.*", "*.key.bias", "*.message.key.*", "*.message.query.*"]
    exempt_names = set(filter_names(versioned_names, exempt_patterns))
    assert changed_names - exempt_names == set(versioned_names) - exempt_names
    head = Model(base_model.manifest, after | loss.compute_batch_norm_statistics()).head
    for frames, label_index in clips:
        descriptors = network.compute_window_descriptors(select_evaluation_windows(frames))
        assert head.compute_scores(descriptors).mean(axis=0).argmax() == label_index


def test_scratch_weights_are_deterministic_and_independent_of_the_checkpoint(videomae):
    pretrained = make_base_model(videomae, "full").adapter_tensors
    first = make_base_model(videomae, "scratch").adapter_tensors
    second = make_base_model(videomae, "scratch").adapter_tensors
    assert first.keys() == pretrained.keys()
    assert not any(np.allclose(first[name], pretrained[name]) for name in first)
    assert all(np.array_equal(first[name], second[name]) for name in first)


def test_numpy_head_equals_batch_norm_and_a_linear_layer(videomae):
    descriptors = np.random.default_rng(0).normal(3, 0.1, (20, 32)).astype(np.float32)
    model = randomize_model(make_base_model(videomae), version=1)
    moments = {
        HEAD_MEAN: descriptors.mean(axis=0, dtype=float),
        HEAD_MEAN_SQUARE: (descriptors.astype(float) ** 2).mean(axis=0),
    }
    standardized = functional.batch_norm(torch.tensor(descriptors), None, None, training=True)
    logits = Model(model.manifest, model.tensors | moments).head.compute_logits(descriptors)
    np.testing.assert_allclose(logits, load_network(model).head(standardized), atol=1e-3)
