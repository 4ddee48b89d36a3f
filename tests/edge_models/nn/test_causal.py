"""The causal network: its agreement with X-CLIP, its receptive field and its frozen stages."""

import numpy as np
import pytest
import torch
from transformers import XCLIPModel

from dev_support.checkpoints import write_xclip
from dev_support.models import load_network, make_base_model, make_network_inputs, randomize_model
from dev_support.synthetic import COLORS, make_frames
from edge_models.backbones.checkpoint import locate_checkpoint
from edge_models.datasets import create_actions
from edge_models.errors import ModelError
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.nn.factory import build_network
from edge_models.nn.temporal_cache import TemporalCache
from edge_models.schema import DEFAULT_BACKBONE, WINDOW_LENGTH, Architecture, BackboneInfo, ModelSpec


@pytest.fixture(scope="module")
def pretrained_model():
    return load_or_build_base_model(
        ModelSpec(actions=create_actions([f"a {color} square" for color in COLORS]))
    )


@pytest.fixture
def random_network(base_model):
    return load_network(randomize_model(base_model, version=1))


@pytest.mark.parametrize("model_fixture", ["base_model", "pretrained_model"])
def test_static_scene_embedding_matches_transformers(model_fixture, request):
    """When all frames are equal, attending to a frame's own message token equals attending to them all."""
    model = request.getfixturevalue(model_fixture)
    preprocessing = model.manifest.preprocessing
    frames = np.repeat(make_frames("red", 1, size=preprocessing.size), WINDOW_LENGTH, axis=0)
    network = load_network(model)
    descriptors = network.compute_descriptors(*make_network_inputs(network, frames))
    content = descriptors[0, -1, : network.tower.feature_dim]

    pixel_values = torch.tensor((frames / 255 - preprocessing.mean) / preprocessing.std).float()
    reference = XCLIPModel.from_pretrained(locate_checkpoint(model.manifest.backbone.source))
    with torch.no_grad():
        expected = reference.get_video_features(pixel_values.permute(0, 3, 1, 2)[None]).pooler_output[0]
    np.testing.assert_allclose(content, expected / expected.norm(), atol=1e-4)


def test_pretrained_backbone_recognizes_zero_shot(pretrained_model):
    assert pretrained_model.manifest.backbone.source == DEFAULT_BACKBONE
    network = load_network(pretrained_model)
    for color in COLORS:
        inputs = make_network_inputs(network, make_frames(color, WINDOW_LENGTH, size=224))
        last_descriptor = network.compute_descriptors(*inputs)[0, -1:]
        scores = pretrained_model.head.compute_scores(last_descriptor.numpy())[0]
        assert pretrained_model.label_names[scores.argmax()] == f"a {color} square"
        assert scores.max() > 0.5


def test_prediction_depends_on_exactly_the_window_and_its_context(random_network, base_model):
    frames = make_frames("red", 24)
    modified_frames = frames.copy()
    modified_frames[3] = 255
    logits = random_network(*make_network_inputs(random_network, frames))[0]
    modified_logits = random_network(*make_network_inputs(random_network, modified_frames))[0]
    affected_frames = (logits != modified_logits).any(dim=1).nonzero().flatten().tolist()
    receptive_field = base_model.manifest.architecture.context_frame_count + WINDOW_LENGTH
    assert affected_frames == list(range(3, 3 + receptive_field))


def test_logits_from_frozen_stage_outputs_equal_those_from_pixels(random_network):
    frames, motion = make_network_inputs(random_network, make_frames("green"))
    start_stage = random_network.frozen_stage_count
    assert start_stage == 4
    tokens = random_network.run_stages(frames, 0, start_stage, TemporalCache())
    torch.testing.assert_close(random_network(tokens, motion, start_stage), random_network(frames, motion))


def test_first_frame_does_not_change_the_later_logits(random_network):
    inputs = make_network_inputs(random_network, make_frames("green", 12))
    torch.testing.assert_close(random_network(*inputs, first_frame=9), random_network(*inputs)[:, 9:])


def test_tuned_backbone_has_no_frozen_stages(base_model):
    architecture = Architecture(tuned=("tower.embedding.positions",))
    network = build_network(base_model.manifest.model_copy(update={"architecture": architecture}))
    assert network.frozen_stage_count == 0


def test_checkpoint_with_another_weights_hash_is_rejected(base_model):
    backbone_info = BackboneInfo(source=base_model.manifest.backbone.source, sha256="0" * 64)
    with pytest.raises(ModelError, match="does not hold the weights"):
        build_network(base_model.manifest.model_copy(update={"backbone": backbone_info}))


def test_backbone_that_is_distilled_to_one_block_has_all_feature_groups(tmp_path):
    network = load_network(make_base_model(write_xclip(tmp_path, num_hidden_layers=1), "default"))
    descriptors = network.compute_descriptors(*make_network_inputs(network, make_frames("red", 3)))
    assert descriptors.shape == (1, 3, sum(network.group_dims.values()))
    assert descriptors.isfinite().all()
