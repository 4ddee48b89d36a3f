"""The interface that the networks of all model families share."""

import numpy as np
import pytest
import torch

from dev_support.models import load_network, make_base_model, randomize_model
from dev_support.synthetic import make_frames
from edge_models.nn.network import drop_context_frames
from edge_models.schema import WINDOW_LENGTH
from edge_models.video.person_clips import ClipFrames


@pytest.fixture(params=["default", "lstm", "paper"])
def model(request, backbone):
    return make_base_model(backbone, request.param)


def test_clip_descriptors_fit_the_head(model):
    network = load_network(model)
    inputs = network.compute_clip_inputs(ClipFrames(make_frames("red", 20)))
    descriptors = network.compute_clip_descriptors(inputs, context_frame_count=4)

    assert inputs.x.dtype == (np.float16 if network.frozen_stage_count else np.uint8)
    # After 4 context frames, 9 full windows remain, and 2 cover them.
    assert len(descriptors) == (9 if model.family.is_streaming else 2)
    assert descriptors.shape[1] == model.descriptor_dim == sum(network.group_dims.values())
    assert model.head.compute_scores(descriptors).shape == (len(descriptors), 3)
    actual_shapes = {name: array.shape for name, array in model.linear_head_tensors.items()}
    assert model.get_linear_head_shapes(model.descriptor_dim) == actual_shapes


def test_consecutive_steps_reproduce_the_probe(model):
    network = load_network(model)
    steps = network.compute_probe_steps(make_frames("blue", 3), np.random.RandomState(0))
    state = torch.zeros_like(steps.state)
    for index, expected in enumerate(steps.descriptors):
        frames = network.to_batch(steps.frames[index])
        motion = network.to_batch(steps.motion[index, None])
        descriptors, state = network.run_step(frames, motion, torch.tensor([index == 0]), state)
        torch.testing.assert_close(descriptors[0], expected, atol=1e-4, rtol=1e-4)


def test_a_crop_with_a_smaller_grid_gives_the_descriptors_of_the_exported_path(backbone):
    network = load_network(randomize_model(make_base_model(backbone, "default", image_size=64), 1))
    frames = make_frames("red", WINDOW_LENGTH, size=48)
    training_inputs = network.compute_clip_inputs(ClipFrames(frames))
    (expected,) = network.compute_clip_descriptors(training_inputs, context_frame_count=0)

    network.tower.embedding.fix_grid(3)
    steps = network.compute_probe_steps(frames, np.random.RandomState(0))
    state = torch.zeros_like(steps.state)
    for index, motion in enumerate(steps.motion):
        step_inputs = network.to_batch(steps.frames[index]), network.to_batch(motion[None])
        descriptors, state = network.run_step(*step_inputs, torch.tensor([index == 0]), state)
    # Training caches the frozen tokens in float16.
    np.testing.assert_allclose(descriptors[0], expected, atol=5e-3)


def test_dropping_context_frames_keeps_at_least_the_last_frame():
    assert drop_context_frames(np.arange(5), 3).tolist() == [3, 4]
    assert drop_context_frames(np.arange(5), 8).tolist() == [4]
