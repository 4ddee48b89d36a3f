"""The check of the person detector, on a checkpoint with one tensor."""

import json
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

from cefhri.config.settings import Config
from cefhri.doctor.checks import run_check
from cefhri.doctor.detector import check_detector, explain_unused_detector
from edge_models.backbones import checkpoint
from edge_models.errors import DeviceError
from edge_models.inference.onnx_backend import CUDA_PROVIDER


@pytest.fixture
def detector_directory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "detr", "id2label": {"1": "person"}}))
    (tmp_path / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    safetensors.numpy.save_file({"weight": np.zeros(4)}, tmp_path / "model.safetensors")
    return tmp_path


def run_detector_check(source, device="cpu"):
    config = Config.model_validate({"cell": {"detector": str(source), "device": device}})
    findings = run_check(lambda: check_detector(config))
    assert all(finding.hint for finding in findings if finding.level != "ok")
    return findings


@pytest.mark.parametrize(
    ("settings", "expected_reason"),
    [
        ({}, None),
        ({"cell": {"framing": "frame"}}, "framing: frame"),
        ({"cell": {"detections_topic": "/boxes"}}, "detections_topic"),
        ({"night": {"recipe": "paper"}}, "recipe paper"),
        ({"cell": {"framing": "frame", "cameras": ["a", {"name": "b", "framing": "auto"}]}}, None),
        ({"cell": {"cameras": ["a", {"name": "b", "detections_topic": "/boxes"}]}}, None),
        (
            {
                "cell": {
                    "cameras": [{"name": "a", "framing": "frame"}, {"name": "b", "detections_topic": "/b"}]
                }
            },
            "detections_topic",
        ),
    ],
)
def test_detector_is_needed_if_any_camera_can_use_it(settings, expected_reason):
    config = Config.model_validate(settings)
    if expected_reason is None:
        assert explain_unused_detector(config) is None
    else:
        (finding,) = check_detector(config)
        assert finding.level == "ok"
        assert expected_reason in finding.message


def test_licence_is_reported_and_a_noncommercial_one_is_a_warning(detector_directory):
    (finding,) = run_detector_check(detector_directory)
    assert finding.level == "ok"
    assert "apache-2.0" in finding.message
    (detector_directory / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    assert [finding.level for finding in run_detector_check(detector_directory)] == ["ok", "warn"]


@pytest.mark.parametrize(
    ("filename", "expected_message"), [("config.json", "not a DETR"), ("model.safetensors", "is damaged")]
)
def test_invalid_file_fails(detector_directory, filename, expected_message):
    (detector_directory / filename).write_text("{}")
    (finding,) = run_detector_check(detector_directory)
    assert finding.level == "fail"
    assert expected_message in finding.message


def test_missing_detector_is_a_warning_unless_downloads_are_disabled(tmp_path, monkeypatch):
    monkeypatch.delenv(checkpoint.PACKED_BACKBONES_VARIABLE, raising=False)
    assert [finding.level for finding in run_detector_check("example/absent")] == ["warn"]
    monkeypatch.setenv(checkpoint.PACKED_BACKBONES_VARIABLE, str(tmp_path))
    (finding,) = run_detector_check("example/absent")
    assert finding.level == "fail"
    assert "cefhri pack" in finding.hint


@pytest.mark.parametrize(
    ("error", "expected_level"),
    [(None, "ok"), (DeviceError("No GPU."), "fail"), (RuntimeError("cuDNN"), "fail")],
)
def test_detector_must_run_on_the_gpu(detector_directory, monkeypatch, error, expected_level):
    detector = Mock(detect_people=Mock(side_effect=error))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER])
    monkeypatch.setattr("edge_models.inference.detector.PersonDetector", Mock(return_value=detector))
    findings = run_detector_check(detector_directory, device="auto")
    assert [finding.level for finding in findings] == ["ok", expected_level]
