"""Exporting `Network.run_step` as an ONNX graph, from frames and states to descriptors and next states."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from edge_models.export import graph_io
from edge_models.export.calibration import generate_calibration_frames
from edge_models.export.quantization import quantize_network
from edge_models.export.quantized_layers import INT8_OPSET
from edge_models.model_artifact import Model
from edge_models.nn.factory import build_network
from edge_models.nn.network import Network, ProbeSteps
from edge_models.schema import Framing, Precision, Tensors

PROBE_STEP_COUNT = 3
PROBE_WEIGHT_STD = 0.03
# The TensorRT of JetPack 6 reads no later opset.
FLOAT_OPSET = 20


class _StepModule(nn.Module):
    """A module whose `forward` is a network's `run_step`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, frames: Tensor, motion: Tensor, reset_mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.network.run_step(frames, motion, reset_mask, state)


class _FunctionalStepModule(nn.Module):
    """A `_StepModule` that takes the parameters in `tensor_names` as arguments, to make them graph inputs."""

    def __init__(self, network: Network, tensor_names: Sequence[str]) -> None:
        super().__init__()
        self.step = _StepModule(network)
        self.parameter_names = [f"network.{name}" for name in tensor_names]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        # One list holds all the inputs. If an argument were an empty list, as `tensors` is for a network
        # without adapters, the exporter would not name the stream dimension, and a GPU could not fix it.
        frames, motion, reset_mask, state, *tensors = inputs
        parameters = {
            name: tensor.to(self.step.get_parameter(name).dtype)
            for name, tensor in zip(self.parameter_names, tensors, strict=True)
        }
        return list(torch.func.functional_call(self.step, parameters, (frames, motion, reset_mask, state)))


def convert_precision(network: Network, model: Model, precision: Precision) -> None:
    """Convert the backbone of `network` to `precision` in place.

    The adapters stay in float32, and in fp16 so do the layers after the blocks.
    """
    if precision == "int8":
        embedding = network.tower.embedding
        quantize_network(network, embedding.grid * embedding.patch_size, model.adapter_tensors)
    elif precision == "fp16":
        network.tower.embedding.half()
        network.tower.blocks.half()


def export_graph(
    model: Model, precision: Precision, output_directory: Path, framing: Framing = "frame"
) -> None:
    """Create `output_directory`, and write to it the ONNX graph of `model` and a `Probe` that checks it.

    The adapter tensors are inputs of the graph and the head is left out, so one graph serves every version.
    For the same reason, only the names of the model's tensors are used here, and never their values.
    """
    network = build_network(model.manifest)
    preprocessing = model.manifest.preprocessing
    network.tower.embedding.fix_grid(preprocessing.get_grid(framing))
    frames = generate_calibration_frames(PROBE_STEP_COUNT, preprocessing.get_size(framing), seed=1)
    rng = np.random.RandomState(0)
    probe_tensors = _create_probe_tensors(network, sorted(model.adapter_tensors), rng)
    with network.override_parameters(probe_tensors):
        steps = network.compute_probe_steps(frames, rng)
    output_directory.mkdir()
    group_dims = tuple(network.group_dims.values())
    probe = graph_io.Probe(steps.frames, steps.motion, steps.descriptors.numpy(), group_dims, probe_tensors)
    probe.save(output_directory)

    convert_precision(network, model, precision)
    opset = INT8_OPSET if precision == "int8" else FLOAT_OPSET
    _write_graph(network, steps, probe_tensors, opset, output_directory / graph_io.GRAPH_FILENAME)


def _create_probe_tensors(network: Network, names: Sequence[str], rng: np.random.RandomState) -> Tensors:
    """Return the named parameters, with random values in place of those that are all zero.

    The zeros of a new adapter would hide a fault in its inputs or its state.
    """
    return {
        name: array if array.any() else rng.normal(0, PROBE_WEIGHT_STD, array.shape).astype(np.float32)
        for name, array in network.get_parameter_arrays(names).items()
    }


def _write_graph(network: Network, steps: ProbeSteps, tensors: Tensors, opset: int, path: Path) -> None:
    """Trace one step with examples from `steps` and `tensors`, and save it with a dynamic stream count."""
    # The example has two streams, because the exporter takes a dimension of size 1 for a constant.
    example_inputs = {
        graph_io.FRAMES_INPUT: torch.tensor(steps.frames[:2]),
        graph_io.MOTION_INPUT: torch.tensor(steps.motion[:2, None]),
        graph_io.RESET_MASK_INPUT: torch.tensor([True, False]),
        graph_io.STATE_INPUT: steps.state.repeat(2, 1),
    }
    stream_axis = {0: torch.export.Dim(graph_io.STREAM_DIMENSION)}
    torch.onnx.export(
        _FunctionalStepModule(network, list(tensors)).eval(),
        ([*example_inputs.values(), *(torch.tensor(array) for array in tensors.values())],),
        path,
        input_names=[*example_inputs, *tensors],
        output_names=[graph_io.DESCRIPTORS_OUTPUT, graph_io.NEXT_STATE_OUTPUT],
        dynamic_shapes=([stream_axis for _ in example_inputs] + [{} for _ in tensors],),
        opset_version=opset,
        dynamo=True,
        verbose=False,
    )
