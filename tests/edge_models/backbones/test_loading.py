"""Each type of backbone, checked against transformers, and the errors for unusable checkpoints."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Dinov2Model, VideoMAEConfig, VideoMAEForVideoClassification, XCLIPModel

from dev_support import checkpoints
from dev_support.models import load_network, make_base_model, make_network_inputs
from edge_models.backbones.checkpoint import (
    CONFIG_FILENAME,
    MODEL_CARD_FILENAME,
    WEIGHTS_FILENAME,
    locate_checkpoint,
)
from edge_models.backbones.licence import warn_if_noncommercial
from edge_models.errors import ModelError
from edge_models.model_artifact import Model
from edge_models.schema import DEFAULT_BACKBONE, WINDOW_LENGTH


def make_network_and_noise(source, image_size=None):
    """Return a windowed network, a window of noise for it, and the same window as transformers takes it."""
    model = make_base_model(source, image_size=image_size)
    preprocessing = model.manifest.preprocessing
    shape = WINDOW_LENGTH, preprocessing.size, preprocessing.size, 3
    frames = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    pixel_values = torch.tensor((frames / 255 - preprocessing.mean) / preprocessing.std).float()
    return load_network(model), torch.tensor(frames[None]), pixel_values.permute(0, 3, 1, 2)


@pytest.mark.parametrize("patch_size", [32, 16])
@torch.no_grad()
def test_windowed_xclip_tokens_match_transformers(patch_size, tmp_path):
    """Patch size 32 uses the pretrained checkpoint."""
    source = DEFAULT_BACKBONE if patch_size == 32 else str(checkpoints.write_xclip(tmp_path, image_size=224))
    network, window, pixel_values = make_network_and_noise(source)
    reference = XCLIPModel.from_pretrained(locate_checkpoint(source))
    expected = reference.vision_model(pixel_values).last_hidden_state
    assert expected.shape[1] == 1 + (224 // patch_size) ** 2
    torch.testing.assert_close(network.compute_tokens(window)[0], expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("image_size", [None, 98])
@torch.no_grad()
def test_pretrained_dinov2_tokens_match_transformers(image_size):
    source = "facebook/dinov2-small"
    network, window, pixel_values = make_network_and_noise(source, image_size)
    expected = Dinov2Model.from_pretrained(locate_checkpoint(source))(pixel_values).last_hidden_state
    actual = network.tower.norm(network.compute_tokens(window))[0]
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("query_bias", "value_bias"), [("q_bias", "v_bias"), ("query.bias", "value.bias")])
@torch.no_grad()
def test_videomae_pooled_feature_matches_transformers(query_bias, value_bias, tmp_path):
    """With the real 784 tokens, from a checkpoint for 16 frames, under both spellings of the biases."""
    directory = checkpoints.write_videomae(tmp_path, image_size=224)
    reference = VideoMAEForVideoClassification.from_pretrained(directory, num_frames=WINDOW_LENGTH)
    tensors = {
        name.replace("query.bias", query_bias).replace("value.bias", value_bias): tensor.clone()
        for name, tensor in reference.state_dict().items()
    }
    save_file(tensors, directory / WEIGHTS_FILENAME)
    network, window, pixel_values = make_network_and_noise(directory)
    expected = reference.fc_norm(reference.videomae(pixel_values[None]).last_hidden_state.mean(dim=1))
    torch.testing.assert_close(network.compute_descriptors(window), expected, atol=1e-4, rtol=1e-4)


def test_videomae_b_parameter_counts_match_the_paper(tmp_path):
    config = VideoMAEConfig(use_mean_pooling=True)
    with torch.device("meta"):
        state_dict = VideoMAEForVideoClassification(config).state_dict()
    config.save_pretrained(tmp_path)
    zeros = {name: torch.zeros(tensor.shape, dtype=torch.int8) for name, tensor in state_dict.items()}
    save_file(zeros, tmp_path / WEIGHTS_FILENAME)

    def count_parameters(recipe, class_count):
        model = make_base_model(tmp_path, recipe, map(str, range(class_count)))
        return sum(array.size for array in (model.adapter_tensors | model.linear_head_tensors).values())

    paper_counts = [count_parameters("paper", class_count) for class_count in (14, 30, 180)]
    assert paper_counts == [1_205_006, 1_217_310, 1_332_660]
    # Table II gives these in millions, truncated to two decimals: 86.23, 0.01, 0.10 and 0.08.
    counts = [count_parameters(recipe, 14) for recipe in ("full", "linear", "bias", "prompt", "adaptformer")]
    assert counts == [86_237_966, 10_766, 104_462, 84_494, 1_201_934]


def test_dinov2_is_causal_and_has_no_zero_shot_head(dinov2):
    model = make_base_model(dinov2, "default")
    network = load_network(model)
    frames = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8)
    clip_descriptors = network.compute_descriptors(*make_network_inputs(network, frames))[0]
    prefix_descriptors = network.compute_descriptors(*make_network_inputs(network, frames[:5]))[0]
    torch.testing.assert_close(clip_descriptors[:5], prefix_descriptors)
    assert model.is_blank


@pytest.mark.parametrize(
    ("backbone_fixture", "model_card", "expected_licence", "expects_warning"),
    [
        ("videomae", None, "cc-by-nc-4.0", True),
        ("videomae", "---\nlicense: mit\n---\n", "mit", False),
        ("dinov2", None, "unknown", False),
        ("dinov2", "---\r\nlicense: CC-BY-NC-SA-4.0\r\n---\r\n", "CC-BY-NC-SA-4.0", True),
        ("dinov2", "\ufeff---\nlicense: cc-by-nc-4.0\n---\n", "cc-by-nc-4.0", True),
        ("dinov2", "---\nlicense: other\nlicense_name: research-only\n---\n", "research-only", True),
    ],
)
def test_licence_is_saved_with_the_model(
    backbone_fixture, model_card, expected_licence, expects_warning, request, tmp_path, caplog
):
    directory = shutil.copytree(request.getfixturevalue(backbone_fixture), tmp_path / "backbone")
    if model_card:
        (directory / MODEL_CARD_FILENAME).write_bytes(model_card.encode())
    make_base_model(directory).save(tmp_path / "model")
    backbone_info = Model.load(tmp_path / "model").manifest.backbone
    warn_if_noncommercial(backbone_info)
    assert backbone_info.licence == expected_licence
    assert ("does not allow commercial use" in caplog.text) == expects_warning


def make_config_editor(**overrides):
    """Return a function that applies `overrides` to the config of a checkpoint directory."""

    def edit_config(directory):
        path = directory / CONFIG_FILENAME
        path.write_text(json.dumps(json.loads(path.read_text()) | overrides))

    return edit_config


def delete_last_mlp_output(directory):
    tensors = load_file(directory / WEIGHTS_FILENAME)
    remaining = {name: tensor.clone() for name, tensor in tensors.items() if "layer.4.output" not in name}
    save_file(remaining, directory / WEIGHTS_FILENAME)


@pytest.mark.parametrize(
    ("modify_checkpoint", "model_options", "expected_message"),
    [
        (make_config_editor(model_type="bert"), {}, "is a 'bert' model"),
        (make_config_editor(hidden_act="relu"), {}, "activation cannot be 'relu'"),
        (make_config_editor(intermediate_size=8), {}, "do not fit its config"),
        (make_config_editor(patch_size=0), {}, "patch cannot be 0"),
        (delete_last_mlp_output, {}, "lacks the tensor"),
        (lambda directory: (directory / CONFIG_FILENAME).write_text("{"), {}, "is damaged"),
        (lambda directory: (directory / WEIGHTS_FILENAME).write_text("junk"), {}, "is damaged"),
        (lambda directory: (directory / WEIGHTS_FILENAME).unlink(), {}, "has no model.safetensors"),
        (lambda directory: None, {"image_size": 40}, "patches of 16 pixels"),
        (lambda directory: None, {"recipe": "default"}, "cannot stream"),
    ],
)
def test_unusable_backbone_is_rejected_with_the_cause(
    modify_checkpoint, model_options, expected_message, videomae, tmp_path
):
    directory = shutil.copytree(videomae, tmp_path / "backbone")
    modify_checkpoint(directory)
    with pytest.raises(ModelError, match=expected_message):
        make_base_model(directory, **model_options)
