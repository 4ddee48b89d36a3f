"""Translating a DETR checkpoint with a ResNet backbone into an ONNX graph that finds people.

The graph is written node by node, which takes a second. Tracing transformers' model would need timm, and
half a minute at a cell's first start.
"""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edge_models.export.graph_io import (
    DETECTOR_BOXES_OUTPUT,
    DETECTOR_IMAGE_INPUT,
    DETECTOR_SCORES_OUTPUT,
)
from edge_models.schema import Array, Tensors

_RESNET = "model.backbone.conv_encoder.model"
_IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
_IMAGENET_STD = np.float32([0.229, 0.224, 0.225])
_BATCH_NORM_EPS = 1e-5
_MIN_WEIGHT_PER_BIAS = 1e-4
_POSITION_TEMPERATURE = 10_000
# The TensorRT of JetPack 6 reads no later opset.
_OPSET = 20
_IR_VERSION = 9


class DetrGraphBuilder:
    """Emits DETR's layers. Each method takes and returns the names of ONNX values.

    Args:
        weights: The checkpoint's tensors, under the names that transformers stores.
        head_count: The number of attention heads.
        person_index: The index of the class `person`.
    """

    def __init__(self, weights: Tensors, head_count: int, person_index: int) -> None:
        self._weights = weights
        self._head_count = head_count
        self._person_index = person_index
        self._width = weights["model.query_position_embeddings.weight"].shape[1]
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[TensorProto] = []

    def build_model(self) -> onnx.ModelProto:
        """Return the graph; `graph_io` describes its input and outputs.

        Raises:
            KeyError: The checkpoint lacks a tensor.
        """
        feature_map = self._add_resnet(self._add_normalization(DETECTOR_IMAGE_INPUT))
        feature_map = self._add_convolution(feature_map, "model.input_projection")
        positions = self._add_positions(feature_map)
        memory = self._add_encoder(self._flatten_to_tokens(feature_map), positions)
        queries = self._add_decoder(memory, positions)

        probabilities = self._add_node("Softmax", self._add_linear(queries, "class_labels_classifier"))
        scores = self._add_node("Gather", probabilities, np.array(self._person_index), axis=1)
        x = queries
        for index in range(2):
            x = self._add_node("Relu", self._add_linear(x, f"bbox_predictor.layers.{index}"))
        boxes = self._add_node("Sigmoid", self._add_linear(x, "bbox_predictor.layers.2"))
        outputs: dict[str, tuple[str, list[str | int]]] = {
            DETECTOR_SCORES_OUTPUT: (scores, ["queries"]),
            DETECTOR_BOXES_OUTPUT: (boxes, ["queries", 4]),
        }
        self._nodes += [helper.make_node("Identity", [value], [name]) for name, (value, _) in outputs.items()]
        graph = helper.make_graph(
            self._nodes,
            "detr",
            [
                helper.make_tensor_value_info(
                    DETECTOR_IMAGE_INPUT, TensorProto.UINT8, [1, "height", "width", 3]
                )
            ],
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
                for name, (_, shape) in outputs.items()
            ],
            self._initializers,
        )
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION
        )

    def _add_node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        """Append a node with one output. An array among `inputs` becomes an initializer."""
        input_names = []
        for value in inputs:
            name = value if isinstance(value, str) else f"constant{len(self._initializers)}"
            if not isinstance(value, str):
                self._initializers.append(numpy_helper.from_array(value, name))
            input_names.append(name)
        output = f"{operator}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, input_names, [output], name=output, **attributes))
        return output

    def _add_normalization(self, image: str) -> str:
        """Convert uint8 RGB [1, height, width, 3] to normalised float32 [1, 3, height, width]."""
        x = self._add_node("Sub", self._add_node("Cast", image, to=TensorProto.FLOAT), 255 * _IMAGENET_MEAN)
        return self._add_node("Transpose", self._add_node("Div", x, 255 * _IMAGENET_STD), perm=[0, 3, 1, 2])

    def _add_convolution(self, x: str, name: str, norm_name: str | None = None, stride: int = 1) -> str:
        """Append a convolution, with the frozen BatchNorm `norm_name` folded into it."""
        kernel = self._weights[f"{name}.weight"]
        if norm_name is None:
            bias = self._weights[f"{name}.bias"]
        else:
            gain, shift, mean, variance = (
                self._weights[f"{norm_name}.{key}"]
                for key in ("weight", "bias", "running_mean", "running_var")
            )
            scale = gain / np.sqrt(variance + _BATCH_NORM_EPS)
            kernel = kernel * scale[:, None, None, None]
            bias = shift - mean * scale
            # In int8, the bias of a channel with next to no weights overflows, and the quantizer of ONNX
            # Runtime 1.23 fails when it corrects that. One negligible weight raises the channel's scale.
            min_weights = _MIN_WEIGHT_PER_BIAS * np.abs(bias)
            is_dead = np.abs(kernel).max(axis=(1, 2, 3)) < min_weights
            kernel[is_dead, 0, 0, 0] = min_weights[is_dead]
        return self._add_node("Conv", x, kernel, bias, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)

    def _add_resnet(self, x: str) -> str:
        """Append the stem and the four stages of bottleneck blocks."""
        x = self._add_node("Relu", self._add_convolution(x, f"{_RESNET}.conv1", f"{_RESNET}.bn1", stride=2))
        x = self._add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            for index, block in enumerate(self._list_layers(f"{_RESNET}.layer{stage}", "conv1.weight")):
                stride = 2 if index == 0 and stage > 1 else 1
                y = self._add_node("Relu", self._add_convolution(x, f"{block}.conv1", f"{block}.bn1"))
                y = self._add_node("Relu", self._add_convolution(y, f"{block}.conv2", f"{block}.bn2", stride))
                y = self._add_convolution(y, f"{block}.conv3", f"{block}.bn3")
                if index == 0:
                    x = self._add_convolution(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
                x = self._add_node("Relu", self._add_node("Add", x, y))
        return x

    def _flatten_to_tokens(self, feature_map: str) -> str:
        """Convert [1, width, rows, columns] to [rows * columns, width]."""
        channels_last = self._add_node("Transpose", feature_map, perm=[0, 2, 3, 1])
        return self._add_node("Reshape", channels_last, np.array([-1, self._width]))

    def _add_positions(self, feature_map: str) -> str:
        """Append the sine position embeddings, [rows * columns, width]: the row's, then the column's."""
        channel = self._add_node("Slice", feature_map, np.array([0]), np.array([1]), np.array([1]))
        ones = self._add_node("Pow", channel, np.array(0, np.float32))
        indices = np.arange(self._width // 2)[:, None, None]
        frequencies = 2 * np.pi / _POSITION_TEMPERATURE ** (indices // 2 * 4 / self._width)
        # Odd channels are cosines.
        phases = indices % 2 * np.pi / 2
        embeddings = []
        for axis in (2, 3):
            counts = self._add_node("CumSum", ones, np.array(axis))
            # This is the maximum of `counts`. ReduceMax-20 has no CUDA kernel before ONNX Runtime 1.27.
            axis_length = self._add_node("ReduceSum", ones, np.array([axis]))
            fractions = self._add_node("Div", counts, axis_length)
            angles = self._add_node("Mul", fractions, frequencies.astype(np.float32))
            embeddings.append(self._add_node("Sin", self._add_node("Add", angles, phases.astype(np.float32))))
        return self._flatten_to_tokens(self._add_node("Concat", *embeddings, axis=1))

    def _add_encoder(self, x: str, positions: str) -> str:
        """Append the transformer encoder over the image's tokens."""
        for layer in self._list_layers("model.encoder.layers", "fc1.weight"):
            keys = self._add_node("Add", x, positions)
            x = self._add_feed_forward(self._add_attention(x, keys, keys, x, f"{layer}.self_attn"), layer)
        return x

    def _add_decoder(self, memory: str, positions: str) -> str:
        """Append the transformer decoder, and return one token for each object query."""
        query_positions = self._weights["model.query_position_embeddings.weight"]
        memory_keys = self._add_node("Add", memory, positions)
        x = self._add_node("Identity", np.zeros_like(query_positions))
        for layer in self._list_layers("model.decoder.layers", "fc1.weight"):
            queries = self._add_node("Add", x, query_positions)
            x = self._add_attention(x, queries, queries, x, f"{layer}.self_attn")
            queries = self._add_node("Add", x, query_positions)
            x = self._add_attention(x, queries, memory_keys, memory, f"{layer}.encoder_attn")
            x = self._add_feed_forward(x, layer)
        return self._add_layer_norm(x, "model.decoder.layernorm")

    def _add_attention(self, residual: str, queries: str, keys: str, values: str, name: str) -> str:
        """Append multi-head attention, its residual connection and its LayerNorm."""
        head_dim = self._width // self._head_count

        def project_heads(x: str, projection: str, permutation: list[int]) -> str:
            projected = self._add_linear(x, f"{name}.{projection}")
            heads = self._add_node("Reshape", projected, np.array([-1, self._head_count, head_dim]))
            return self._add_node("Transpose", heads, perm=permutation)

        logits = self._add_node(
            "MatMul", project_heads(queries, "q_proj", [1, 0, 2]), project_heads(keys, "k_proj", [1, 2, 0])
        )
        weights = self._add_node(
            "Softmax", self._add_node("Mul", logits, np.array(head_dim**-0.5, np.float32))
        )
        attended = self._add_node("MatMul", weights, project_heads(values, "v_proj", [1, 0, 2]))
        attended = self._add_node("Transpose", attended, perm=[1, 0, 2])
        output = self._add_linear(
            self._add_node("Reshape", attended, np.array([-1, self._width])), f"{name}.out_proj"
        )
        return self._add_layer_norm(self._add_node("Add", residual, output), f"{name}_layer_norm")

    def _add_feed_forward(self, x: str, layer: str) -> str:
        """Append a transformer layer's MLP, its residual connection and its LayerNorm."""
        output = self._add_linear(self._add_node("Relu", self._add_linear(x, f"{layer}.fc1")), f"{layer}.fc2")
        return self._add_layer_norm(self._add_node("Add", x, output), f"{layer}.final_layer_norm")

    def _add_linear(self, x: str, name: str) -> str:
        """Append the linear layer `name`."""
        product = self._add_node("MatMul", x, self._weights[f"{name}.weight"].T)
        return self._add_node("Add", product, self._weights[f"{name}.bias"])

    def _add_layer_norm(self, x: str, name: str) -> str:
        """Append the LayerNorm `name`."""
        return self._add_node(
            "LayerNormalization", x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        )

    def _list_layers(self, prefix: str, tensor_suffix: str) -> list[str]:
        """Return `prefix.0`, `prefix.1` and so on, while the checkpoint has their `tensor_suffix`."""
        names = (f"{prefix}.{index}" for index in itertools.count())
        return list(itertools.takewhile(lambda name: f"{name}.{tensor_suffix}" in self._weights, names))
