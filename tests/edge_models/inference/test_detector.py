"""The person detector, on a tiny random DETR."""

import json
import logging
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch

from dev_support.checkpoints import write_detr
from dev_support.people import render_scene
from edge_models.backbones.checkpoint import CONFIG_FILENAME, WEIGHTS_FILENAME
from edge_models.errors import ModelError
from edge_models.export.detector_export import export_detector
from edge_models.export.graph_io import DETECTOR_GRAPH_FILENAME, DETECTOR_IMAGE_INPUT
from edge_models.inference.detector import MIN_SCORE, PersonDetector
from edge_models.schema import RuntimeConfig
from edge_models.tracking.detection import DetectionRequest


@pytest.fixture(scope="module")
def shared_checkpoint(tmp_path_factory):
    """The checkpoint's directory, and transformers' model of it."""
    directory = tmp_path_factory.mktemp("detr")
    return directory, write_detr(directory)


@pytest.fixture
def checkpoint_directory(shared_checkpoint, tmp_path, monkeypatch):
    """A copy of the checkpoint, with a separate build cache."""
    monkeypatch.setenv("CEFHRI_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(shared_checkpoint[0], tmp_path / "detr")


def test_fp32_graph_matches_transformers_at_any_input_size(shared_checkpoint, tmp_path):
    directory, reference_model = shared_checkpoint
    export_detector(directory, "fp32", tmp_path / "graph")
    session = onnxruntime.InferenceSession(tmp_path / "graph" / DETECTOR_GRAPH_FILENAME)
    for height, width in [(96, 160), (130, 70)]:
        image = np.random.default_rng(0).integers(0, 256, (1, height, width, 3), np.uint8)
        scores, boxes = session.run(None, {DETECTOR_IMAGE_INPUT: image})
        pixel_values = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        with torch.no_grad():
            expected = reference_model(torch.from_numpy(pixel_values).float().permute(0, 3, 1, 2))
        np.testing.assert_allclose(scores, expected.logits[0].softmax(-1)[:, 1], atol=2e-5)
        np.testing.assert_allclose(boxes, expected.pred_boxes[0], atol=2e-5)
        assert boxes.std(axis=0).min() > 1e-3


def test_int8_detector_is_built_and_returns_boxes_inside_the_frame(checkpoint_directory):
    weights = safetensors.numpy.load_file(checkpoint_directory / WEIGHTS_FILENAME)
    weights["class_labels_classifier.bias"] = np.float32([0, 10, 0, 0])
    safetensors.numpy.save_file(weights, checkpoint_directory / WEIGHTS_FILENAME)
    detector = PersonDetector(str(checkpoint_directory), RuntimeConfig(device="cpu"))
    detections = detector.submit_request(DetectionRequest(0, render_scene(red=(240, 160)))).result()
    assert detector.precision == "int8"
    assert detections
    for (left, top, right, bottom), score in detections:
        assert 0 <= left < right <= 1
        assert 0 <= top < bottom <= 1
        assert MIN_SCORE <= score <= 1


def test_channel_with_negligible_weights_is_quantized_without_bias_overflow(
    checkpoint_directory, tmp_path, request
):
    """ONNX Runtime 1.23 raises on such an overflow. Later versions correct it, so the scale is checked."""
    weights = safetensors.numpy.load_file(checkpoint_directory / WEIGHTS_FILENAME)
    weights["model.backbone.conv_encoder.model.bn1.weight"][0] = 1e-12
    weights["model.backbone.conv_encoder.model.bn1.bias"][0] = 1
    safetensors.numpy.save_file(weights, checkpoint_directory / WEIGHTS_FILENAME)
    # The int8 export disables logging, since it normally has a process of its own.
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    export_detector(checkpoint_directory, "int8", tmp_path / "graph")

    graph = onnx.load(tmp_path / "graph" / DETECTOR_GRAPH_FILENAME).graph
    bias_name = next(node.input[-1] for node in graph.node if node.op_type == "QLinearConv")
    bias = next(
        onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == bias_name
    )
    assert 0 < bias[0] < np.iinfo(np.int32).max / 2


@pytest.mark.parametrize(
    "overrides", [{"model_type": "yolos"}, {"id2label": {"0": "cat"}}, {"dilation": True}]
)
def test_checkpoint_of_another_type_is_rejected(checkpoint_directory, tmp_path, overrides):
    config_path = checkpoint_directory / CONFIG_FILENAME
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    with pytest.raises(ModelError, match="not a DETR with the class `person`"):
        export_detector(checkpoint_directory, "fp32", tmp_path / "graph")


def test_incomplete_truncated_or_missing_weights_are_reported(checkpoint_directory, tmp_path):
    weights_path = checkpoint_directory / WEIGHTS_FILENAME
    weights = safetensors.numpy.load_file(weights_path)
    del weights["model.input_projection.weight"]
    safetensors.numpy.save_file(weights, weights_path)
    with pytest.raises(ModelError, match=r"lacks 'model\.input_projection\.weight'"):
        export_detector(checkpoint_directory, "fp32", tmp_path / "graph")
    weights_path.write_bytes(weights_path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="is damaged"):
        export_detector(checkpoint_directory, "fp32", tmp_path / "graph")
    weights_path.unlink()
    with pytest.raises(ModelError, match=f"The detector .* has no {WEIGHTS_FILENAME}"):
        PersonDetector(str(checkpoint_directory), RuntimeConfig(device="cpu"))
