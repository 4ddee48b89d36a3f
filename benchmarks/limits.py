"""Measure this CPU's int8 throughput and memory bandwidth, and compare an int8 step with both. Prints JSON.

As in the roofline model, each of the two limits gives a lower bound on the time of a step.
"""

import json
import math
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from cefhri.config.settings import Config
from cefhri.operations.bench import measure_call_ms, render_moving_frames
from edge_models.export.build_cache import ensure_graph_built, load_or_build_base_model
from edge_models.export.graph_io import GRAPH_FILENAME
from edge_models.inference.backend import StepInput
from edge_models.inference.onnx_backend import CPU_PROVIDER, create_cpu_session
from edge_models.inference.onnx_runners import HostRunner
from edge_models.model_artifact import Model
from edge_models.utils.cpu import count_cores, describe_cpu, has_int8_saturation
from edge_models.video.motion import MotionEstimator
from edge_models.video.preprocessing import FramePreprocessor

FRAME_HEIGHT = 720
STEP_COUNT = 100
REPORTED_OPERATOR_COUNT = 12
# The number of rows and of columns in the matrices that measure the int8 throughput.
MATRIX_SIZE = 2048
# The size of the buffer that measures the memory bandwidth. It is much larger than a CPU's caches.
BUFFER_BYTES = 512 * 2**20
# Each limit is measured by the fastest of this many trials.
LIMIT_TRIAL_COUNT = 20

KernelEvent = dict[str, Any]
"""The record of one execution of one node in ONNX Runtime's profile."""


def main() -> None:
    """Time and profile a step of the default model, measure both limits, and print the results."""
    model = load_or_build_base_model(Config().model_spec)
    graph_directory = ensure_graph_built(model, "int8")
    # Profiling slows a step, so the step is timed in a session without it.
    step_ms = measure_step_ms(model, create_cpu_session(graph_directory, stream_count=1, thread_count=0))
    kernel_events = profile_steps(model, graph_directory)
    operations_per_step = count_int8_operations(kernel_events) / STEP_COUNT
    # A graph whose weights are small enough to be embedded has no external data file.
    weight_bytes = sum(path.stat().st_size for path in graph_directory.glob(f"{GRAPH_FILENAME}.data"))

    torch.set_num_threads(count_cores())
    operations_per_ms = measure_int8_operations_per_ms()
    bytes_per_ms = measure_memory_bytes_per_ms()
    results = {
        "int8_gops": operations_per_ms / 1e6,
        "memory_gb_s": bytes_per_ms / 1e6,
        "step_gop": operations_per_step / 1e9,
        "step_weights_mb": weight_bytes / 1e6,
        "matrix_floor_ms": operations_per_step / operations_per_ms,
        "memory_floor_ms": weight_bytes / bytes_per_ms,
        "step_ms": step_ms,
        "profile": compute_time_fractions(kernel_events),
        "cpu": describe_cpu(),
    }
    print(json.dumps(results))


def measure_step_ms(model: Model, session: onnxruntime.InferenceSession) -> float:
    """Run `STEP_COUNT` steps of `session` on one frame, and return their median wall time."""
    preprocessing = model.manifest.preprocessing
    frame = FramePreprocessor(preprocessing).transform_image(render_moving_frames(FRAME_HEIGHT)[0])
    inputs = {0: StepInput(frame, MotionEstimator(preprocessing.grid).estimate_motion(frame))}
    reset_mask = [False]
    runner = HostRunner(session, stream_count=1)
    state = runner.create_state()
    return statistics.median(
        measure_call_ms(runner.step, inputs, reset_mask, state, model.adapter_tensors)
        for _ in range(STEP_COUNT)
    )


def profile_steps(model: Model, graph_directory: Path) -> list[KernelEvent]:
    """Run `STEP_COUNT` steps under ONNX Runtime's profiler, and return the events of all their kernels."""
    with tempfile.TemporaryDirectory() as profile_directory:
        session = create_cpu_session(
            graph_directory, stream_count=1, thread_count=0, profile_prefix=Path(profile_directory, "profile")
        )
        measure_step_ms(model, session)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    return [event for event in events if event["name"].endswith("kernel_time")]


def count_int8_operations(kernel_events: Sequence[KernelEvent]) -> int:
    """Count the operations of the int8 matrix products in `kernel_events`. A multiply-add counts as two."""
    operation_count = 0
    for event in kernel_events:
        node = event["args"]
        if node["op_name"] == "MatMulIntegerToFloat":
            # The profile describes each tensor as a dict with one entry, from its dtype to its shape.
            (input_shape,) = node["input_type_shape"][0].values()
            (output_shape,) = node["output_type_shape"][0].values()
            operation_count += 2 * math.prod(input_shape) * output_shape[-1]
    return operation_count


def compute_time_fractions(kernel_events: Sequence[KernelEvent]) -> dict[str, float]:
    """Return the fraction of the total kernel time for each of the operators that take the most."""
    durations_us: Counter[str] = Counter()
    for event in kernel_events:
        durations_us[event["args"]["op_name"]] += event["dur"]
    return {
        operator_name: round(duration_us / durations_us.total(), 3)
        for operator_name, duration_us in durations_us.most_common(REPORTED_OPERATOR_COUNT)
    }


def measure_int8_operations_per_ms() -> float:
    """Return the throughput of a large int8 matrix product, in the faster of ONNX Runtime and PyTorch."""
    activations = torch.randint(0, 100, (MATRIX_SIZE, MATRIX_SIZE), dtype=torch.uint8)
    # As in the model's graph, the weights are unsigned on a CPU whose uint8 x int8 product can saturate.
    weights = activations if has_int8_saturation() else activations.to(torch.int8)
    session = _create_matmul_session(weights)
    product_ms = _measure_min_ms(lambda: session.run(None, {"x": activations.numpy()}))
    # PyTorch has a fast int8 product only for the other CPUs.
    if not has_int8_saturation():
        product_ms = min(product_ms, _measure_min_ms(lambda: torch._int_mm(weights, weights)))
    return 2 * MATRIX_SIZE**3 / product_ms


def measure_memory_bytes_per_ms() -> float:
    """Return the bandwidth of reading memory, measured by summing a large float32 buffer."""
    buffer = torch.ones(BUFFER_BYTES // torch.float32.itemsize, dtype=torch.float32)
    return BUFFER_BYTES / _measure_min_ms(buffer.sum)


def _create_matmul_session(weights: torch.Tensor) -> onnxruntime.InferenceSession:
    """Create a session that multiplies its uint8 input `x` by the constant `weights`, on all cores."""
    onnx_model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        f"product (uint8[{MATRIX_SIZE}, {MATRIX_SIZE}] x) => (int32[?, ?] y)"
        "{ y = MatMulInteger(x, weights) }"
    )
    onnx_model.graph.initializer.append(onnx.numpy_helper.from_array(weights.numpy(), "weights"))
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = count_cores()
    return onnxruntime.InferenceSession(
        onnx_model.SerializeToString(), session_options, providers=[CPU_PROVIDER]
    )


def _measure_min_ms(function: Callable[[], object]) -> float:
    """Call `function` `LIMIT_TRIAL_COUNT` times, and return the shortest wall time."""
    return min(measure_call_ms(function) for _ in range(LIMIT_TRIAL_COUNT))


if __name__ == "__main__":
    main()
