"""The GPU check, with the GPU's runner on ONNX Runtime's CPU provider."""

import os
import sys

import onnxruntime
import pytest

from cefhri.doctor.devices import check_gpu
from edge_models.export.graph_io import GRAPH_FILENAME, STREAM_DIMENSION
from edge_models.inference import onnx_backend
from edge_models.inference.onnx_backend import CPU_PROVIDER, CUDA_PROVIDER, OnnxRuntimeBackend
from edge_models.inference.onnx_runners import IoBindingRunner
from edge_models.utils import gpu


class CudaGraphSession(onnxruntime.InferenceSession):
    """A CPU session that, like one with a CUDA graph, must be run with bound buffers."""

    def run(self, *arguments):
        raise RuntimeError("A CUDA graph needs I/O binding.")


@pytest.fixture
def simulated_cuda_provider(monkeypatch):
    """Lists the CUDA provider, and gives it CPU sessions and buffers."""

    def create_session(graph_directory, stream_count, provider):
        options = onnxruntime.SessionOptions()
        options.add_free_dimension_override_by_name(STREAM_DIMENSION, stream_count)
        return CudaGraphSession(graph_directory / GRAPH_FILENAME, options, [CPU_PROVIDER])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    monkeypatch.setattr(onnx_backend, "create_gpu_session", create_session)
    monkeypatch.setattr(
        onnx_backend, "IoBindingRunner", lambda session, *_: IoBindingRunner(session, "cpu", CPU_PROVIDER)
    )


def test_cuda_without_tensorrt_passes_with_io_binding(config, simulated_cuda_provider):
    assert next(check_gpu(config)) == ("ok", f"Recognition runs on {CUDA_PROVIDER}.", "")


def test_cuda_graph_that_repeats_an_earlier_output_fails(config, simulated_cuda_provider, monkeypatch):
    executions = [CudaGraphSession.run_with_iobinding] * 2 + [lambda *_: None] * 100
    monkeypatch.setattr(CudaGraphSession, "run_with_iobinding", lambda *args: executions.pop(0)(*args))
    finding = next(check_gpu(config))
    assert finding.level == "fail"
    assert "step 3 of a test graph gave an incorrect result" in finding.message


def test_pytorch_that_cannot_be_imported_fails(config, simulated_cuda_provider, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    *_, finding = check_gpu(config)
    assert finding.level == "fail"
    assert "PyTorch cannot train on a GPU (import of torch" in finding.message


@pytest.mark.parametrize("device_name", ["dri/renderD128", "nvmap", "nvidia0"])
def test_failure_names_the_device_file_that_the_user_cannot_open(
    config, simulated_cuda_provider, device_name, monkeypatch, tmp_path
):
    device_path = tmp_path / "dev" / device_name
    device_path.parent.mkdir(parents=True)
    device_path.touch()
    monkeypatch.setattr(gpu, "DEVICE_DIRECTORY", tmp_path / "dev")
    monkeypatch.setattr(onnx_backend, "create_gpu_session", None)
    assert "cannot open" not in next(check_gpu(config)).hint

    # File modes do not restrict root, so they cannot simulate this.
    monkeypatch.setattr(os, "access", lambda path, mode: path != device_path)
    for hint in (next(check_gpu(config)).hint, OnnxRuntimeBackend().get_failure_hint("cuda", tmp_path)):
        assert f"cannot open {device_path}." in hint
        assert f"`--group-add {device_path.stat().st_gid}`" in hint
