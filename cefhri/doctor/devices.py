"""Checking that ONNX Runtime and PyTorch can use the GPU."""

import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

from cefhri.config.settings import Config
from cefhri.doctor.findings import Finding, Findings
from edge_models.export.graph_io import GRAPH_FILENAME
from edge_models.inference.backend import Runner, StepInput
from edge_models.inference.onnx_backend import CUDA_PROVIDER, TENSORRT_PROVIDER, OnnxRuntimeBackend
from edge_models.utils import gpu

_USE_CPU_HINT = "Or set `cell.device: cpu`."
# A graph with the inputs and outputs of `graph_io`. Its state is the sum of the pixels since the last reset.
# Like a model's graph, it needs cuBLAS for MatMul and cuDNN for ReduceL2.
_PROBE_GRAPH = """
<ir_version: 9, opset_import: ["" : 20]>
probe (
    uint8[streams, 1, 1, 1, 3] frames,
    float[streams, 1, 3] motion,
    bool[streams] reset_mask,
    float[streams, 3] state
) => (float[streams, 3] descriptors, float[streams, 3] next_state)
<int64[2] row_shape = {-1, 3}, int64[1] axis_1 = {1}, float[3, 3] identity = {1, 0, 0, 0, 1, 0, 0, 0, 1}>
{
    float_frames = Cast<to = 1>(frames)
    pixels = Reshape(float_frames, row_shape)
    pixel_sums = Add(state, pixels)
    reset_column = Unsqueeze(reset_mask, axis_1)
    next_state = Where(reset_column, pixels, pixel_sums)
    motion_rows = Reshape(motion, row_shape)
    motion_norm = ReduceL2(motion_rows, axis_1)
    product = MatMul(next_state, identity)
    descriptors = Mul(product, motion_norm)
}
"""
# ONNX Runtime captures the CUDA graph within the first steps, and the later ones replay it.
_PROBE_STEP_COUNT = 4


def check_gpu(config: Config) -> Findings:
    """Check that inference and training run on the GPU, unless the cell is meant to use the CPU."""
    import onnxruntime

    device = config.cell.device
    has_cuda_provider = CUDA_PROVIDER in onnxruntime.get_available_providers()
    if device == "cpu":
        yield Finding("ok", "The CPU is used, as configured.")
        return
    if device == "auto" and not (gpu.is_gpu_present() or has_cuda_provider):
        yield Finding("ok", "The CPU is used, as there is no NVIDIA GPU.")
        return
    if has_cuda_provider:
        yield from _check_gpu_providers()
    else:
        hint = "Uninstall onnxruntime, and install cefhri[cell-gpu]; on JetPack 6, with NVIDIA's wheels."
        yield Finding("fail", "This ONNX Runtime has no CUDA provider.", f"{hint} {_USE_CPU_HINT}")
    yield _check_torch_cuda()


def _check_gpu_providers() -> Findings:
    """Run a small graph on each GPU execution provider in order of preference, until one succeeds.

    ONNX Runtime lists a provider even if its libraries are missing, so only a run shows that it works.
    """
    backend = OnnxRuntimeBackend()
    with tempfile.TemporaryDirectory() as temporary_directory:
        graph_directory = Path(temporary_directory)
        onnx.save(onnx.parser.parse_model(_PROBE_GRAPH), graph_directory / GRAPH_FILENAME)
        for provider in backend.list_providers("cuda"):
            try:
                _verify_runner(backend.open_runner(graph_directory, provider, stream_count=1, thread_count=1))
            except Exception as error:  # ONNX Runtime's errors have no common base.
                message = backend.describe_failure(provider, error)
                if provider == TENSORRT_PROVIDER:
                    hint = "Install the TensorRT that it was built for. CUDA is tried next."
                    yield Finding("warn", message, hint)
                else:
                    hint = "Install the driver, CUDA and cuDNN that this onnxruntime-gpu was built for."
                    yield _create_cuda_failure(message, hint)
            else:
                yield Finding("ok", f"Recognition runs on {provider}.")
                return


def _verify_runner(runner: Runner) -> None:
    """Step `_PROBE_GRAPH` as recognition would, and raise RuntimeError if a result is incorrect.

    Each step has another input, because a CUDA graph with wrongly bound buffers repeats an earlier output.
    """
    state = runner.create_state()
    frames = np.arange(_PROBE_STEP_COUNT * 3, dtype=np.uint8).reshape(-1, 1, 1, 3)
    unit_motion = np.array([1, 0, 0], np.float32)
    for index, (frame, expected) in enumerate(zip(frames, frames.cumsum(axis=0), strict=True)):
        descriptors = runner.step({0: StepInput(frame, unit_motion)}, [index == 0], state, {})
        if not np.allclose(descriptors, expected[0], rtol=0.01):
            raise RuntimeError(f"step {index + 1} of a test graph gave an incorrect result")


def _check_torch_cuda() -> Finding:
    """Check that PyTorch loads, and can run its own CUDA kernels and those of cuBLAS."""
    try:
        import torch

        # A build for another GPU architecture detects this one, and fails only at its first kernel.
        matrix = torch.ones(2, 2, device="cuda")
        (matrix @ matrix).sum().item()
    # The import raises ImportError, OSError or ValueError if a library that the build links to is missing.
    except (AssertionError, ImportError, OSError, RuntimeError, ValueError) as error:
        # PyTorch's messages continue with paragraphs of general debugging advice.
        first_sentence = str(error).partition("\n")[0].partition(". ")[0]
        hint = "Install PyTorch's CUDA build for this GPU and driver. In a container, pass the GPU in."
        return _create_cuda_failure(f"PyTorch cannot train on a GPU ({first_sentence}).", hint)
    return Finding("ok", f"Training runs on {torch.cuda.get_device_name()}.")


def _create_cuda_failure(message: str, install_hint: str) -> Finding:
    """Create a failure whose hint also names any GPU device file that this user cannot open."""
    return Finding("fail", message, f"{gpu.get_permission_hint()} {install_hint} {_USE_CPU_HINT}".lstrip())
