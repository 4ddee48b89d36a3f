import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from dev_support.checkpoints import write_detr
from dev_support.models import randomize_model
from dev_support.synthetic import make_frames
from edge_models.errors import DeviceError
from edge_models.export.build_cache import ensure_graph_built
from edge_models.export.detector_export import export_detector
from edge_models.export.graph_io import FRAMES_INPUT, GRAPH_FILENAME, PROBE_FILENAME, STREAM_DIMENSION, Probe
from edge_models.export.onnx_export import export_graph
from edge_models.inference.backend import StepInput
from edge_models.inference.engine import InferenceEngine
from edge_models.inference.onnx_backend import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    TENSORRT_PROVIDER,
    OnnxRuntimeBackend,
    create_cpu_session,
)
from edge_models.inference.onnx_runners import HostRunner, IoBindingRunner
from edge_models.schema import RuntimeConfig
from edge_models.video.motion import estimate_clip_motion

skip_if_cuda = pytest.mark.skipif(
    CUDA_PROVIDER in onnxruntime.get_available_providers(), reason="this ONNX Runtime has CUDA"
)


def make_step_inputs(frames):
    return list(map(StepInput, frames, estimate_clip_motion(frames, grid=2)))


def compute_descriptors(model, precision, adapter_tensors):
    """Run a red and then a blue clip through the graph of `precision`, on the CPU."""
    runner = HostRunner(create_cpu_session(ensure_graph_built(model, precision), 1, 1), 1)
    state = runner.create_state()
    step_inputs = make_step_inputs([*make_frames("red", 6), *make_frames("blue", 6)])
    return np.array(
        [
            runner.step({0: step_input}, [index == 0], state, adapter_tensors)
            for index, step_input in enumerate(step_inputs)
        ]
    )


@pytest.fixture
def inaccurate_int8_graph(base_model, tmp_path, monkeypatch):
    """Use a build cache whose int8 graph differs from its probe in the last feature group only."""
    for precision in ("int8", "fp32"):
        graph_directory = ensure_graph_built(base_model, precision)
        shutil.copytree(graph_directory, tmp_path / graph_directory.name)
    monkeypatch.setenv("CEFHRI_CACHE", str(tmp_path))
    graph_directory = ensure_graph_built(base_model, "int8")
    probe = Probe.load(graph_directory)
    probe.descriptors[:, -probe.group_dims[-1] :] *= 1.5
    probe.save(graph_directory)


def test_a_cpu_defaults_to_int8(base_model):
    assert InferenceEngine(base_model, RuntimeConfig(device="cpu")).precision == "int8"


def test_an_inaccurate_precision_is_skipped_or_refused(base_model, inaccurate_int8_graph, caplog):
    assert InferenceEngine(base_model, RuntimeConfig(device="cpu")).precision == "fp32"
    assert "In int8" in caplog.text
    with pytest.raises(DeviceError, match="incorrect results in int8"):
        InferenceEngine(base_model, RuntimeConfig(device="cpu", precision="int8"))


def test_a_precision_that_the_device_lacks_is_refused(base_model):
    with pytest.raises(DeviceError, match="Use auto, int8 or fp32"):
        InferenceEngine(base_model, RuntimeConfig(device="cpu", precision="fp16"))


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.1), ("fp16", 0.01)])
def test_each_precision_is_close_to_fp32(base_model, precision, tolerance):
    random_tensors = randomize_model(base_model, 1).adapter_tensors
    adapter_tensors = {name: array / 10 for name, array in random_tensors.items()}
    expected = compute_descriptors(base_model, "fp32", adapter_tensors)
    actual = compute_descriptors(base_model, precision, adapter_tensors)
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < tolerance


def test_the_io_binding_runner_matches_the_host_runner(base_model):
    """The GPU's runner, on the CPU: two versions alternate over any subset of three streams."""
    graph_directory = ensure_graph_built(base_model, "fp32")
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name(STREAM_DIMENSION, 3)
    fixed_batch_session = onnxruntime.InferenceSession(
        graph_directory / GRAPH_FILENAME, options, [CPU_PROVIDER]
    )
    runners = [
        IoBindingRunner(fixed_batch_session, "cpu", CPU_PROVIDER),
        HostRunner(create_cpu_session(graph_directory, 3, 1), 3),
    ]
    adapter_sets = [randomize_model(base_model, 1, seed).adapter_tensors for seed in range(2)]
    states = [[runner.create_state() for runner in runners] for _ in adapter_sets]
    reset_masks = np.ones((2, 3), bool)
    rng = np.random.default_rng(0)
    for step_index in range(60):
        version = rng.integers(2)
        stream_indices = rng.permutation(3)[: rng.integers(1, 4)].tolist()
        frames = make_frames("red", len(stream_indices), seed=step_index)
        inputs = dict(zip(stream_indices, make_step_inputs(frames), strict=True))
        actual, expected = (
            runner.step(inputs, reset_masks[version].tolist(), state, adapter_sets[version])
            for runner, state in zip(runners, states[version], strict=True)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        reset_masks[version, stream_indices] = rng.random() < 0.1


def test_the_fp16_graph_has_only_operators_that_run_on_a_gpu(base_model, tmp_path):
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name(STREAM_DIMENSION, 2)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "fixed.onnx")
    graph_path = ensure_graph_built(base_model, "fp16") / GRAPH_FILENAME
    onnxruntime.InferenceSession(graph_path, options, [CPU_PROVIDER])
    nodes = onnx.load(tmp_path / "fixed.onnx", load_external_data=False).graph.node
    operators = {node.op_type for node in nodes}
    assert "LayerNormalization" in operators
    assert not operators & {"Shape", "If", "Loop", "NonZero"}
    assert {node.domain for node in nodes} == {""}
    # TensorRT takes uint8 only as the input of a cast.
    frame_consumers = {node.op_type for node in nodes if FRAMES_INPUT in node.input}
    assert frame_consumers == {"Cast"}


@skip_if_cuda
def test_a_missing_gpu_is_an_error(base_model):
    with pytest.raises(DeviceError, match="cell-gpu"):
        InferenceEngine(base_model, RuntimeConfig(device="cuda"))


@skip_if_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_provider_that_does_not_load_never_falls_back_to_the_cpu(base_model, monkeypatch, caplog):
    listed_providers = [TENSORRT_PROVIDER, CUDA_PROVIDER, CPU_PROVIDER]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed_providers)
    with pytest.raises(DeviceError, match=f"{CUDA_PROVIDER} did not start .* NVIDIA driver"):
        InferenceEngine(base_model)
    assert f"{TENSORRT_PROVIDER} did not start" in caplog.text


@skip_if_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_no_node_of_a_gpu_detector_may_run_on_the_cpu(tmp_path):
    write_detr(tmp_path)
    export_detector(tmp_path, "fp32", tmp_path / "graph")
    with pytest.raises(Exception, match=r"fallback to (the )?CPU EP"):
        OnnxRuntimeBackend().open_detector(tmp_path / "graph", "cuda")


def test_a_corrupted_model_does_not_affect_the_shared_graph(base_model, tmp_path, monkeypatch):
    state_dicts = []
    monkeypatch.setattr(
        torch.onnx, "export", lambda module, *_, **__: state_dicts.append(module.state_dict())
    )
    nan_tensors = {name: array * np.nan for name, array in base_model.adapter_tensors.items()}
    corrupted_model = replace(base_model, tensors=base_model.tensors | nan_tensors)
    for name, model in (("valid", base_model), ("corrupted", corrupted_model)):
        torch.manual_seed(0)
        export_graph(model, "int8", tmp_path / name)
    torch.testing.assert_close(*state_dicts, rtol=0, atol=0)
    valid_probe = (tmp_path / "valid" / PROBE_FILENAME).read_bytes()
    assert (tmp_path / "corrupted" / PROBE_FILENAME).read_bytes() == valid_probe


def test_onnx_runtime_writes_no_telemetry(base_model, engine, tmp_path):
    base_model.save(tmp_path / "model")
    code = (
        "import sys, pathlib; from edge_models.inference.engine import InferenceEngine, Model; "
        "InferenceEngine(Model.load(pathlib.Path(sys.argv[1])))"
    )
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    environment = {key: os.environ[key] for key in ("CEFHRI_CACHE", "PATH")} | {"HOME": str(home_directory)}
    subprocess.run([sys.executable, "-c", code, tmp_path / "model"], env=environment, check=True)
    assert not list(home_directory.rglob("*onnxruntime*"))
