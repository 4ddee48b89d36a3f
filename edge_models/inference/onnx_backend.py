"""The ONNX Runtime backend, for the CPU and NVIDIA GPUs. All of its silent fallbacks are disabled."""

import contextlib
import functools
import logging
import sys
from pathlib import Path
from typing import Any

import onnxruntime

from edge_models.errors import DeviceError
from edge_models.export.graph_io import DETECTOR_GRAPH_FILENAME, GRAPH_FILENAME, STREAM_DIMENSION
from edge_models.inference.backend import DetectorRunner, InferenceBackend, Runner
from edge_models.inference.onnx_runners import HostRunner, IoBindingRunner
from edge_models.schema import Precision, RuntimeConfig
from edge_models.utils import cpu, gpu

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"

_PRECISIONS_BY_DEVICE: dict[str, tuple[Precision, ...]] = {"cpu": ("int8", "fp32"), "cuda": ("fp16", "fp32")}
# ONNX Runtime's messages start with a C++ signature and end with the cause, so only the end is shown.
_ERROR_WORD_COUNT = 28

log = logging.getLogger(__name__)


class OnnxRuntimeBackend(InferenceBackend):
    """Runs the graph with ONNX Runtime's CPU, CUDA or TensorRT execution provider."""

    def select_device(self, runtime: RuntimeConfig) -> str:
        """Return `cpu` or `cuda`. With `auto`, a GPU build of ONNX Runtime selects the GPU."""
        if runtime.device == "cpu":
            return "cpu"
        if CUDA_PROVIDER in onnxruntime.get_available_providers():
            return "cuda"
        install_hint = "Install cefhri[cell-gpu] in place of cefhri[cell]"
        if runtime.device == "cuda":
            raise DeviceError(
                "The device is cuda, but this ONNX Runtime has no CUDA support.",
                hint=f"{install_hint}, or set the device to cpu.",
            )
        gpu.warn_if_gpu_unused("recognition", install_hint)
        return "cpu"

    def list_precisions(self, device: str) -> tuple[Precision, ...]:
        """List the precisions that run on `device`, fastest first."""
        return _PRECISIONS_BY_DEVICE[device]

    def list_providers(self, device: str) -> list[str]:
        """List the execution providers for `device`, fastest first. A GPU's list never has the CPU's."""
        if device == "cpu":
            return [CPU_PROVIDER]
        if TENSORRT_PROVIDER in onnxruntime.get_available_providers():
            return [TENSORRT_PROVIDER, CUDA_PROVIDER]
        return [CUDA_PROVIDER]

    def open_runner(
        self, graph_directory: Path, provider: str, stream_count: int, thread_count: int
    ) -> Runner:
        """Create a session on `provider`, and wrap it in the runner for its device."""
        if provider == CPU_PROVIDER:
            return HostRunner(create_cpu_session(graph_directory, stream_count, thread_count), stream_count)
        session = create_gpu_session(graph_directory, stream_count, provider)
        return IoBindingRunner(session, "cuda", CUDA_PROVIDER)

    def open_detector(self, graph_directory: Path, device: str) -> DetectorRunner:
        """Create the detector's session. Its input size varies, which rules out TensorRT and CUDA graphs."""
        provider = CPU_PROVIDER if device == "cpu" else CUDA_PROVIDER
        options = _create_session_options(fixed_batch_size=None)
        if device != "cpu":
            _preload_gpu_libraries()
            _disable_cpu_fallback(options)
        # It runs beside the ViT, whose latency matters more.
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(
            graph_directory / DETECTOR_GRAPH_FILENAME, options, [provider], enable_fallback=False
        )
        _require_provider(session, provider)
        return functools.partial(session.run, None)

    def describe_failure(self, provider: str, error: Exception) -> str:
        """Return a sentence that names `provider` and quotes the end of ONNX Runtime's message."""
        cause = " ".join(str(error).split()[-_ERROR_WORD_COUNT:])
        return f"{provider} did not start ({cause})."

    def get_failure_hint(self, device: str, graph_directory: Path) -> str:
        """Return what the user can do when the last provider of `device` fails."""
        if device == "cpu":
            return super().get_failure_hint(device, graph_directory)
        return (
            "Check the NVIDIA driver, the GPU's free memory and that CUDA and cuDNN match onnxruntime-gpu, "
            f"or set the device to cpu. {gpu.get_permission_hint()}"
        ).rstrip()


def create_cpu_session(
    graph_directory: Path, stream_count: int, thread_count: int, profile_prefix: Path | None = None
) -> onnxruntime.InferenceSession:
    """Create a CPU session for the graph in `graph_directory`.

    Args:
        graph_directory: A directory from `ensure_graph_built`.
        stream_count: If over 1, the batch size is dynamic, so a step computes only streams that have a frame.
        thread_count: The number of intra-op threads, or 0 for one for each core.
        profile_prefix: Enables profiling, with a trace file whose path starts with this.
    """
    options = _create_session_options(fixed_batch_size=1 if stream_count == 1 else None)
    if profile_prefix is not None:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_prefix)
    # Without an explicit count, ONNX Runtime pins its threads, and the caller's often shares one's core.
    options.intra_op_num_threads = thread_count or cpu.count_cores()
    # Smaller work blocks, so that a preempted thread delays the others less.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    return onnxruntime.InferenceSession(
        graph_directory / GRAPH_FILENAME, options, providers=[CPU_PROVIDER], enable_fallback=False
    )


def create_gpu_session(
    graph_directory: Path, stream_count: int, provider: str
) -> onnxruntime.InferenceSession:
    """Create a session on the GPU `provider` that replays the whole step as one CUDA graph.

    Raises:
        RuntimeError: ONNX Runtime substituted another provider. It also raises errors of its own types.
    """
    _preload_gpu_libraries()
    if provider == TENSORRT_PROVIDER:
        provider_options = _get_tensorrt_options(graph_directory, stream_count)
    else:
        provider_options = {"enable_cuda_graph": True}
    # A fixed batch size folds away the shape arithmetic, which would otherwise be placed on the CPU.
    options = _create_session_options(fixed_batch_size=stream_count)
    options.intra_op_num_threads = 1
    _disable_cpu_fallback(options)
    session = onnxruntime.InferenceSession(
        graph_directory / GRAPH_FILENAME, options, [(provider, provider_options)], enable_fallback=False
    )
    _require_provider(session, provider)
    return session


def _preload_gpu_libraries() -> None:
    """Load CUDA and cuDNN, and keep ONNX Runtime's messages about them out of stdout."""
    with contextlib.redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()


def _disable_cpu_fallback(options: onnxruntime.SessionOptions) -> None:
    """Make a node without a GPU kernel an error. Otherwise ONNX Runtime silently runs it on the CPU."""
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")


def _require_provider(session: onnxruntime.InferenceSession, provider: str) -> None:
    """Raise RuntimeError if ONNX Runtime has substituted another provider for `provider`."""
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"{provider} did not load")


def _get_tensorrt_options(graph_directory: Path, stream_count: int) -> dict[str, Any]:
    """Return TensorRT's provider options, and log a notice if its engine is not cached yet."""
    # TensorRT's own cache key ignores the weights. The name of graph_directory is derived from them.
    cache_directory = graph_directory / f"tensorrt-{onnxruntime.__version__}-{stream_count}"
    if not any(cache_directory.glob("*.engine")):
        log.info("Trying TensorRT. Building its engine can take minutes, and is done once.")
    # Without trt_fp16_enable, TensorRT keeps to the graph's types, and float32 layers stay float32.
    return {
        "trt_cuda_graph_enable": True,
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(cache_directory),
    }


def _create_session_options(fixed_batch_size: int | None) -> onnxruntime.SessionOptions:
    """Create the options that all sessions share. With None, the batch size stays dynamic."""
    options = onnxruntime.SessionOptions()
    # Otherwise the threads busy-wait between frames, on cores that the robot needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if fixed_batch_size is not None:
        options.add_free_dimension_override_by_name(STREAM_DIMENSION, fixed_batch_size)
    return options
