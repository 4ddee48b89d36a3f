"""The two `Runner` implementations for an ONNX Runtime session: with host arrays, and with I/O binding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from edge_models.export.graph_io import (
    DESCRIPTORS_OUTPUT,
    FRAMES_INPUT,
    MOTION_INPUT,
    NEXT_STATE_OUTPUT,
    RESET_MASK_INPUT,
    STATE_INPUT,
)
from edge_models.inference.backend import StepInput
from edge_models.schema import Array, Tensors

# Copies rows between device buffers. The ONNX Runtime of JetPack 6 has no API for a device-to-device copy.
_SELECT_ROWS_GRAPH = """
<ir_version: 9, opset_import: ["" : 20]>
select_rows (bool[S, 1] mask, float[S, N] if_true, float[S, N] if_false) => (float[S, N] destination) {
    destination = Where(mask, if_true, if_false)
}
"""


class HostRunner:
    """A runner that keeps its tensors in host memory, and computes only the streams that have a frame."""

    def __init__(self, session: onnxruntime.InferenceSession, stream_count: int) -> None:
        self._session = session
        self._state_shape = (stream_count, _get_tensor_shapes(session)[STATE_INPUT][1])

    def create_state(self) -> Array:
        """Create a zeroed temporal state [streams, state size]."""
        return np.zeros(self._state_shape, np.float32)

    def step(
        self,
        inputs: Mapping[int, StepInput],
        reset_mask: Sequence[bool],
        state: Array,
        adapter_tensors: Tensors,
    ) -> Array:
        """Run the streams in `inputs` as one batch, and return their descriptors. See `Runner.step`."""
        stream_indices = list(inputs)
        graph_inputs = {
            FRAMES_INPUT: _stack_frames(inputs),
            MOTION_INPUT: np.stack([step_input.motion for step_input in inputs.values()])[:, None],
            RESET_MASK_INPUT: np.take(reset_mask, stream_indices),
            STATE_INPUT: state[stream_indices],
        }
        descriptors: Array
        descriptors, next_state = self._session.run(None, graph_inputs | adapter_tensors)
        state[stream_indices] = next_state
        return descriptors


class IoBindingRunner:
    """A runner that keeps every tensor on the device, at the fixed shape and address that a CUDA graph needs.

    A step uploads the frames and downloads the descriptors. It computes every stream, and discards the
    results of those without a frame.
    """

    def __init__(self, session: onnxruntime.InferenceSession, device: str, provider: str) -> None:
        """Allocate the buffers of `session` on `device`. `provider` runs the copies between them."""
        self._session = session
        self._device = device
        shapes = _get_tensor_shapes(session)
        self._host_frames = np.zeros(shapes[FRAMES_INPUT], np.uint8)
        self._host_motion = np.zeros(shapes[MOTION_INPUT], np.float32)
        dtypes = {FRAMES_INPUT: np.uint8, RESET_MASK_INPUT: np.bool_}
        self._buffers = {
            name: self._allocate_buffer(shape, dtypes.get(name, np.float32)) for name, shape in shapes.items()
        }
        self._binding = session.io_binding()
        for graph_input in session.get_inputs():
            self._binding.bind_ortvalue_input(graph_input.name, self._buffers[graph_input.name])
        for graph_output in session.get_outputs():
            self._binding.bind_ortvalue_output(graph_output.name, self._buffers[graph_output.name])
        self._uploaded_adapter_tensors: Tensors | None = None
        self._select_session = _create_select_session(provider)

    def create_state(self) -> OrtValue:
        """Create a zeroed temporal state [streams, state size] on the device."""
        return self._allocate_buffer(self._buffers[STATE_INPUT].shape(), np.float32)

    def step(
        self,
        inputs: Mapping[int, StepInput],
        reset_mask: Sequence[bool],
        state: OrtValue,
        adapter_tensors: Tensors,
    ) -> Array:
        """Run all streams, and return the descriptors of those in `inputs`. See `Runner.step`."""
        self._upload_adapter_tensors(adapter_tensors)
        self._upload_inputs(inputs, reset_mask)
        stream_indices = list(inputs)
        has_frame = np.isin(np.arange(len(reset_mask)), stream_indices)[:, None]
        bound_state = self._buffers[STATE_INPUT]
        # Two model versions alternate during a swap, so `state` is copied in before each step and out after.
        self._select_rows(has_frame, state, state, destination=bound_state)
        self._session.run_with_iobinding(self._binding)
        self._select_rows(has_frame, self._buffers[NEXT_STATE_OUTPUT], bound_state, destination=state)
        descriptors: Array = self._buffers[DESCRIPTORS_OUTPUT].numpy()[stream_indices]
        return descriptors

    def _upload_adapter_tensors(self, adapter_tensors: Tensors) -> None:
        """Copy `adapter_tensors` to the device, unless the previous step used the same object."""
        if adapter_tensors is self._uploaded_adapter_tensors:
            return
        for name, array in adapter_tensors.items():
            self._buffers[name].update_inplace(np.ascontiguousarray(array))
        self._uploaded_adapter_tensors = adapter_tensors

    def _upload_inputs(self, inputs: Mapping[int, StepInput], reset_mask: Sequence[bool]) -> None:
        """Copy one step's frames, motion and reset mask to the device."""
        stream_indices = list(inputs)
        self._host_frames[stream_indices] = _stack_frames(inputs)
        self._host_motion[stream_indices, 0] = [step_input.motion for step_input in inputs.values()]
        self._buffers[FRAMES_INPUT].update_inplace(self._host_frames)
        self._buffers[MOTION_INPUT].update_inplace(self._host_motion)
        self._buffers[RESET_MASK_INPUT].update_inplace(np.array(reset_mask))

    def _select_rows(self, mask: Array, if_true: OrtValue, if_false: OrtValue, destination: OrtValue) -> None:
        """Write `where(mask, if_true, if_false)` into `destination`, on the device."""
        binding = self._select_session.io_binding()
        binding.bind_cpu_input("mask", mask)
        binding.bind_ortvalue_input("if_true", if_true)
        binding.bind_ortvalue_input("if_false", if_false)
        binding.bind_ortvalue_output("destination", destination)
        self._select_session.run_with_iobinding(binding)

    def _allocate_buffer(self, shape: Sequence[int], dtype: type) -> OrtValue:
        """Allocate a zeroed buffer on the device."""
        return OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype), self._device)


def _create_select_session(provider: str) -> onnxruntime.InferenceSession:
    """Create the session that runs `_SELECT_ROWS_GRAPH` on `provider`."""
    # Imported here because recognition on a CPU does not need the onnx package in memory.
    import onnx.parser

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    serialized_graph = onnx.parser.parse_model(_SELECT_ROWS_GRAPH).SerializeToString()
    return onnxruntime.InferenceSession(serialized_graph, options, [provider], enable_fallback=False)


def _stack_frames(inputs: Mapping[int, StepInput]) -> Array:
    """Stack the frames as [streams, time, size, size, 3]. For a streaming model, time is 1."""
    frames = (step_input.frame for step_input in inputs.values())
    return np.stack([frame.reshape(-1, *frame.shape[-3:]) for frame in frames])


def _get_tensor_shapes(session: onnxruntime.InferenceSession) -> dict[str, list[Any]]:
    """Return the shape of each input and output of `session`, by name."""
    return {tensor.name: tensor.shape for tensor in (*session.get_inputs(), *session.get_outputs())}
