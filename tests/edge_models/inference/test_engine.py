"""The engine's choice of precision and provider, through a backend that runs no inference library."""

import subprocess
import sys

import numpy as np
import pytest

from edge_models.errors import DeviceError
from edge_models.export.graph_io import Probe
from edge_models.inference.backend import InferenceBackend
from edge_models.inference.engine import InferenceEngine
from edge_models.inference.stream import StreamingRecognizer
from edge_models.schema import RuntimeConfig

ALL_CANDIDATES = [("int8", "fast"), ("int8", "slow"), ("fp32", "fast"), ("fp32", "slow")]


class ReplayRunner:
    """Returns the probe's reference descriptors, multiplied by `scale`."""

    def __init__(self, probe, scale):
        self._descriptors = probe.descriptors * scale

    def create_state(self):
        return iter(self._descriptors)

    def step(self, inputs, reset_mask, state, adapter_tensors):
        return next(state)[None]


class FakeBackend(InferenceBackend):
    """`faults` maps a (precision, provider) to an exception to raise, or to a factor for the output."""

    def __init__(self, faults=None):
        self._faults = faults or {}
        self.attempts = []

    def select_device(self, runtime):
        return "npu"

    def list_precisions(self, device):
        return ["int8", "fp32"]

    def list_providers(self, device):
        return ["fast", "slow"]

    def open_runner(self, graph_directory, provider, stream_count, thread_count):
        precision = graph_directory.name.partition("-")[0]
        self.attempts.append((precision, provider))
        fault = self._faults.get((precision, provider), 1)
        if isinstance(fault, Exception):
            raise fault
        return ReplayRunner(Probe.load(graph_directory), fault)

    def open_detector(self, graph_directory, device):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("faults", "attempt_count"),
    [
        ({}, 1),
        ({("int8", "fast"): 1.1}, 1),
        ({("int8", "fast"): RuntimeError("no driver")}, 2),
        ({("int8", "fast"): 1.3}, 2),
        ({("int8", "fast"): np.nan}, 2),
        ({("int8", "fast"): RuntimeError("no driver"), ("int8", "slow"): 1.3}, 3),
        ({("int8", "fast"): 1.3, ("int8", "slow"): 1.3, ("fp32", "fast"): 1.1}, 4),
    ],
)
def test_the_first_candidate_within_its_tolerance_is_used(base_model, caplog, faults, attempt_count):
    backend = FakeBackend(faults)
    engine = InferenceEngine(base_model, backend=backend)
    assert backend.attempts == ALL_CANDIDATES[:attempt_count]
    assert (engine.device, engine.precision, engine.provider) == ("npu", *backend.attempts[-1])
    assert sum(record.levelname == "WARNING" for record in caplog.records) == attempt_count - 1


def test_a_failure_of_the_last_provider_is_an_error_and_not_a_change_of_precision(base_model):
    backend = FakeBackend(dict.fromkeys(ALL_CANDIDATES[:2], RuntimeError("no driver")))
    with pytest.raises(DeviceError, match=r"slow did not start \(no driver\)") as raised:
        InferenceEngine(base_model, backend=backend)
    assert "delete" in raised.value.hint
    assert backend.attempts == ALL_CANDIDATES[:2]


def test_incorrect_results_from_every_candidate_are_an_error(base_model):
    with pytest.raises(DeviceError, match="incorrect results in fp32 on npu"):
        InferenceEngine(base_model, backend=FakeBackend(dict.fromkeys(ALL_CANDIDATES, 2)))


def test_an_explicit_precision_has_no_fallback(base_model):
    backend = FakeBackend(dict.fromkeys(ALL_CANDIDATES[:2], 2))
    with pytest.raises(DeviceError, match="incorrect results in int8"):
        InferenceEngine(base_model, RuntimeConfig(precision="int8"), backend=backend)
    assert backend.attempts == ALL_CANDIDATES[:2]


def test_a_stream_runs_on_any_backend(base_model):
    stream = StreamingRecognizer(InferenceEngine(base_model, backend=FakeBackend()), base_model)
    size = base_model.manifest.preprocessing.size
    assert list(stream.predict_step(np.zeros((size, size, 3), np.uint8)).scores) == base_model.label_names


def test_the_engine_and_the_stream_do_not_import_onnx_runtime():
    code = "import sys, edge_models.inference.stream; sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
