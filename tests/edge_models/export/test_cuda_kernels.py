"""Every exported graph can run on a GPU alone, in each ONNX Runtime version that `cell-gpu` allows."""

import onnx
import onnxruntime
import pytest
from onnx import TensorProto

from cefhri.config.recipes import RECIPES
from dev_support.checkpoints import write_detr, write_xclip
from dev_support.models import make_base_model
from edge_models.backbones import vit
from edge_models.export.build_cache import ensure_graph_built
from edge_models.export.detector_export import export_detector
from edge_models.export.graph_io import DETECTOR_GRAPH_FILENAME, GRAPH_FILENAME, STREAM_DIMENSION
from edge_models.export.onnx_export import export_graph
from edge_models.inference.onnx_backend import CPU_PROVIDER

# Operators, with the opset that last changed each, that have CUDA kernels for both `FLOAT_TYPES` from ONNX
# Runtime 1.23 to 1.32. Before adding one, look it up in docs/OperatorKernels.md of each of those versions.
CUDA_OPERATORS = {
    *("Abs-13", "Add-14", "Cast-19", "Clip-13", "Concat-13", "Conv-11", "CumSum-14", "Div-14", "Expand-13"),
    *("Gather-13", "Gelu-20", "Identity-19", "LayerNormalization-17", "Log-13", "MatMul-13", "MaxPool-12"),
    *("Mul-14", "Pow-15", "Reciprocal-13", "ReduceL2-18", "ReduceMean-18", "ReduceSum-13", "Relu-14"),
    *("Reshape-19", "Shape-19", "Sigmoid-13", "Sin-7", "Slice-13", "Softmax-13", "Sqrt-13", "Sub-14"),
    *("Transpose-13", "Unsqueeze-13", "Where-16"),
}
FLOAT_TYPES = {TensorProto.FLOAT, TensorProto.FLOAT16}
INPUT_TYPES = {TensorProto.UINT8, TensorProto.BOOL}


def assert_cuda_kernels_exist(graph_path):
    """Assert that every node is one of `CUDA_OPERATORS`, and that no tensor has an unsupported type."""
    model = onnx.shape_inference.infer_shapes(onnx.load(graph_path))
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    operators = {
        f"{node.op_type}-{onnx.defs.get_schema(node.op_type, opset, node.domain).since_version}"
        for node in model.graph.node
    }
    assert not operators - CUDA_OPERATORS
    element_types = {value.type.tensor_type.elem_type for value in model.graph.value_info}
    assert element_types <= {*FLOAT_TYPES, *INPUT_TYPES, TensorProto.INT64}


def assert_step_graph_runs_on_cuda(graph_directory, tmp_path):
    """Assert also that a fixed stream count leaves no dynamic shape, which a CUDA graph cannot have."""
    assert_cuda_kernels_exist(graph_directory / GRAPH_FILENAME)
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name(STREAM_DIMENSION, 3)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "fixed.onnx")
    session = onnxruntime.InferenceSession(graph_directory / GRAPH_FILENAME, options, [CPU_PROVIDER])
    for tensor in (*session.get_inputs(), *session.get_outputs()):
        assert all(isinstance(length, int) for length in tensor.shape), tensor.name
    nodes = onnx.load(tmp_path / "fixed.onnx", load_external_data=False).graph.node
    assert "Shape" not in {node.op_type for node in nodes}


@pytest.fixture(scope="module")
def single_block_backbone(tmp_path_factory):
    """An X-CLIP checkpoint with one block, which exports quickly."""
    return write_xclip(tmp_path_factory.mktemp("single_block"), num_hidden_layers=1)


@pytest.mark.parametrize("precision", [pytest.param("fp16", marks=pytest.mark.slow), "fp32"])
def test_default_graph_runs_on_cuda(base_model, precision, tmp_path):
    assert_step_graph_runs_on_cuda(ensure_graph_built(base_model, precision), tmp_path)


@pytest.mark.parametrize("recipe", ["paper", pytest.param("lstm", marks=pytest.mark.slow)])
def test_windowed_and_lstm_graphs_run_on_cuda(single_block_backbone, recipe, tmp_path):
    export_graph(make_base_model(single_block_backbone, recipe), "fp16", tmp_path / "graph")
    assert_step_graph_runs_on_cuda(tmp_path / "graph", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone_fixture", "recipe"),
    [
        *(("single_block_backbone", recipe) for recipe in RECIPES),
        ("videomae", "paper"),
        ("dinov2", "default"),
    ],
)
def test_every_recipe_and_backbone_runs_on_cuda_with_fused_attention(
    backbone_fixture, recipe, request, monkeypatch, tmp_path
):
    monkeypatch.setattr(vit, "_MIN_FUSED_ATTENTION_TOKENS", 0)
    model = make_base_model(request.getfixturevalue(backbone_fixture), recipe)
    export_graph(model, "fp16", tmp_path / "graph")
    assert_step_graph_runs_on_cuda(tmp_path / "graph", tmp_path)


def test_detector_graph_runs_on_cuda(tmp_path):
    write_detr(tmp_path)
    export_detector(tmp_path, "fp32", tmp_path / "graph")
    assert_cuda_kernels_exist(tmp_path / "graph" / DETECTOR_GRAPH_FILENAME)
