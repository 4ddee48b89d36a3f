"""The baselines for inference: standard ways to run X-CLIP, each on a whole window for every prediction."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from transformers import XCLIPModel

from edge_models.inference.onnx_backend import CPU_PROVIDER
from edge_models.schema import WINDOW_LENGTH, Array

WINDOW_INPUT = "window"
# The first opset with an Attention operator, which ONNX Runtime runs as one fused kernel.
ONNXRUNTIME_OPSET = 23
OPENVINO_OPSET = 20

VideoEncoder = Callable[[Array], Array]
"""Maps a window of normalised frames [1, time, 3, size, size] to its embedding [1, features]."""


class _XClipVideoModule(nn.Module):
    """The video encoder of transformers' X-CLIP in float32, as a module that can be exported."""

    def __init__(self, checkpoint_directory: Path) -> None:
        super().__init__()
        self.model = XCLIPModel.from_pretrained(checkpoint_directory, dtype=torch.float32)

    def forward(self, window: Tensor) -> Tensor:
        """Map `window` [batch, time, 3, size, size] to its embedding [batch, features]."""
        embedding: Tensor = self.model.get_video_features(window).pooler_output
        return embedding


class _MatMulPatchEmbedding(nn.Module):
    """A patch convolution as the equivalent matrix product, since ONNX Runtime's int8 convolution is slow."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.patch_size = convolution.kernel_size[0]
        self.weight = nn.Parameter(convolution.weight.flatten(1).T.contiguous())

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` [batch, 3, size, size] to patch embeddings [batch, width, rows, columns]."""
        # [batch, 3, rows, patch_size, columns, patch_size]
        patches = images.unflatten(3, (-1, self.patch_size)).unflatten(2, (-1, self.patch_size))
        # [batch, rows, columns, 3 * patch_size * patch_size]
        flat_patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3)
        embeddings: Tensor = (flat_patches @ self.weight).permute(0, 3, 1, 2)
        return embeddings


def create_transformers_encoder(checkpoint_directory: Path) -> VideoEncoder:
    """Create an encoder that runs transformers' own model in float32, with PyTorch's thread count."""
    module = _XClipVideoModule(checkpoint_directory).eval().requires_grad_(False)

    @torch.inference_mode()
    def encode_window(window: Array) -> Array:
        embedding: Tensor = module(torch.from_numpy(window))
        return embedding.numpy()

    return encode_window


def create_onnxruntime_encoder(
    checkpoint_directory: Path, image_size: int, thread_count: int, export_directory: Path
) -> VideoEncoder:
    """Create an ONNX Runtime encoder with fused attention, and every matrix product in dynamic int8."""
    module = _XClipVideoModule(checkpoint_directory)
    embeddings = module.model.vision_model.embeddings
    embeddings.patch_embedding = _MatMulPatchEmbedding(embeddings.patch_embedding)
    float_model = _export_onnx(module, image_size, ONNXRUNTIME_OPSET, export_directory / "fp32.onnx")
    # The quantizer infers the shapes again, and fails if the exporter's are present.
    del float_model.graph.value_info[:]
    int8_path = export_directory / "int8.onnx"
    quantize_dynamic(float_model, int8_path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(int8_path, session_options, providers=[CPU_PROVIDER])
    return lambda window: session.run(None, {WINDOW_INPUT: window})[0]


def create_openvino_encoder(
    checkpoint_directory: Path, image_size: int, thread_count: int, export_directory: Path
) -> VideoEncoder:
    """Create an OpenVINO encoder that is tuned for latency, and uses bfloat16 if the CPU supports it."""
    # Importing OpenVINO sends usage telemetry, unless its telemetry package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    onnx_path = export_directory / "openvino.onnx"
    _export_onnx(_XClipVideoModule(checkpoint_directory), image_size, OPENVINO_OPSET, onnx_path)
    properties = {
        "INFERENCE_PRECISION_HINT": "bf16",
        "INFERENCE_NUM_THREADS": thread_count,
        "PERFORMANCE_HINT": "LATENCY",
    }
    compiled_model = openvino.Core().compile_model(onnx_path, "CPU", properties)
    return lambda window: compiled_model(window, share_inputs=True)[0]


def _export_onnx(module: _XClipVideoModule, image_size: int, opset: int, path: Path) -> onnx.ModelProto:
    """Export `module` to `path` for a batch of one window, and return the ONNX model."""
    example_window = torch.zeros(1, WINDOW_LENGTH, 3, image_size, image_size)
    # Standard output is reserved for the benchmark's JSON.
    with contextlib.redirect_stdout(sys.stderr):
        torch.onnx.export(
            module.eval(),
            (example_window,),
            path,
            input_names=[WINDOW_INPUT],
            opset_version=opset,
            dynamo=True,
            verbose=False,
        )
    return onnx.load(path)
