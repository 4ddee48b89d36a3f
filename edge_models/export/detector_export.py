"""Building the person detector's ONNX graph from a checkpoint, in int8 or float32."""

import logging
from pathlib import Path

import onnx
import safetensors.numpy
from onnxruntime import quantization
from safetensors import SafetensorError

from edge_models.backbones.checkpoint import CONFIG_FILENAME, WEIGHTS_FILENAME, read_json
from edge_models.errors import ModelError
from edge_models.export.calibration import generate_calibration_frames
from edge_models.export.detr_graph import DetrGraphBuilder
from edge_models.export.graph_io import DETECTOR_GRAPH_FILENAME, DETECTOR_IMAGE_INPUT
from edge_models.schema import Array, Precision
from edge_models.utils import cpu

_CALIBRATION_FRAME_COUNT = 12
_CALIBRATION_FRAME_SIZE = 224


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Supplies synthetic frames, so that every cell builds the same graph."""

    def __init__(self) -> None:
        frames = generate_calibration_frames(_CALIBRATION_FRAME_COUNT, _CALIBRATION_FRAME_SIZE, seed=0)
        self._inputs = ({DETECTOR_IMAGE_INPUT: frame[None]} for frame in frames)

    def get_next(self) -> dict[str, Array] | None:
        """Return the next graph input, or None after the last."""
        return next(self._inputs, None)


def export_detector(checkpoint_directory: Path, precision: Precision, output_directory: Path) -> None:
    """Create `output_directory`, and write to it the graph of the DETR in `checkpoint_directory`.

    Raises:
        ModelError: The checkpoint is damaged, or is not a DETR with a ResNet that knows the class `person`.
    """
    model = _build_float_model(checkpoint_directory)
    output_directory.mkdir()
    graph_path = output_directory / DETECTOR_GRAPH_FILENAME
    if precision != "int8":
        onnx.save(model, graph_path)
        return
    # The quantizer logs advice about a preprocessing step that this graph does not need.
    logging.disable(logging.WARNING)
    convolution_indices = [index for index, node in enumerate(model.graph.node) if node.op_type == "Conv"]
    resnet_nodes = model.graph.node[convolution_indices[0] : convolution_indices[-1] + 1]
    options = {"per_channel": True, "reduce_range": cpu.has_int8_saturation()}
    quantization.quantize_static(
        model,
        graph_path,
        _CalibrationReader(),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_quantize=[node.name for node in resnet_nodes],
        **options,
    )
    quantization.quantize_dynamic(graph_path, graph_path, op_types_to_quantize=["MatMul"], **options)


def _build_float_model(directory: Path) -> onnx.ModelProto:
    """Read the checkpoint in `directory`, and translate it."""
    config = read_json(directory / CONFIG_FILENAME)
    hint = "Use facebook/detr-resnet-50, or a DETR that was fine-tuned from it."
    person_indices = [index for index, name in config.get("id2label", {}).items() if name.lower() == "person"]
    if config.get("model_type") != "detr" or config.get("dilation") or not person_indices:
        raise ModelError(f"The detector {directory} is not a DETR with the class `person`.", hint=hint)
    weights_path = directory / WEIGHTS_FILENAME
    try:
        weights = {
            name: array.astype("float32") for name, array in safetensors.numpy.load_file(weights_path).items()
        }
        return DetrGraphBuilder(
            weights, config["encoder_attention_heads"], int(person_indices[0])
        ).build_model()
    except SafetensorError as error:
        raise ModelError(f"{weights_path} is damaged ({error}).", hint="Download it again.") from error
    except KeyError as error:
        raise ModelError(f"The detector {directory} lacks {error}.", hint=hint) from error
