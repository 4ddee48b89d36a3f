"""Device selection, and PyTorch's results on a GPU compared with the CPU's."""

import numpy as np
import onnxruntime
import pytest
import torch

from dev_support.models import load_network, make_base_model, make_network_inputs, randomize_model
from dev_support.synthetic import COLORS, make_frames
from edge_models.errors import DeviceError
from edge_models.inference.onnx_backend import CPU_PROVIDER, OnnxRuntimeBackend
from edge_models.nn.factory import get_shared_network, move_to_device, select_device
from edge_models.nn.network import ClipInputs
from edge_models.schema import RuntimeConfig
from edge_models.training.loop import TrainingHyperparameters, train_network
from edge_models.training.objectives import CausalLoss, TrainingExample, WindowedLoss
from edge_models.utils import gpu
from edge_models.video.motion import estimate_clip_motion

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no CUDA GPU")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}
CUDA = torch.device("cuda")


def make_causal_example(frames, label_index):
    inputs = ClipInputs(frames, estimate_clip_motion(frames, grid=2))
    return TrainingExample(lambda: inputs, label_index)


def make_windowed_example(frames, label_index):
    return TrainingExample(lambda: frames, label_index)


@pytest.fixture
def gpu_device_file(monkeypatch, tmp_path):
    """Hides CUDA from PyTorch and ONNX Runtime. Creating the returned file simulates an installed GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU_PROVIDER])
    monkeypatch.setattr(gpu, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpu.warn_if_gpu_unused.cache_clear()
    return tmp_path / "nvidia0"


@pytest.mark.parametrize(
    ("device_selector", "workload"),
    [(OnnxRuntimeBackend().select_device, "recognition"), (select_device, "training")],
)
def test_unusable_gpu_raises_if_requested_and_warns_once_on_auto(
    device_selector, workload, gpu_device_file, caplog
):
    gpu_device_file.touch()
    with pytest.raises(DeviceError, match="The device is cuda"):
        device_selector(RuntimeConfig(device="cuda"))
    assert (str(device_selector(RuntimeConfig(device="cpu"))), caplog.text) == ("cpu", "")
    assert [str(device_selector(RuntimeConfig())) for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count(f"{workload} runs on the CPU") == 1


def test_absent_or_hidden_gpu_causes_no_warning(gpu_device_file, monkeypatch, caplog):
    OnnxRuntimeBackend().select_device(RuntimeConfig())
    gpu_device_file.touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    select_device(RuntimeConfig())
    assert not caplog.text


@requires_cuda
def test_auto_selects_the_gpu(base_model):
    assert gpu.is_gpu_present()
    assert get_shared_network(base_model.manifest, RuntimeConfig()).device.type == "cuda"
    assert get_shared_network(base_model.manifest, RuntimeConfig(device="cpu")).device.type == "cpu"


@requires_cuda
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_gpu_descriptors_match_the_cpu(base_model, dtype):
    def compute_feature_groups(network):
        adapter_tensors = randomize_model(base_model, version=1).adapter_tensors
        network.set_parameters({name: array / 10 for name, array in adapter_tensors.items()})
        frames = np.concatenate([make_frames("red"), make_frames("blue")])
        descriptors = network.compute_descriptors(*make_network_inputs(network, frames))
        return descriptors.cpu().split(list(network.group_dims.values()), dim=2)

    gpu_groups = compute_feature_groups(move_to_device(load_network(base_model), CUDA, dtype))
    cpu_groups = compute_feature_groups(load_network(base_model))
    for actual, expected in zip(gpu_groups, cpu_groups, strict=True):
        assert (actual - expected).norm() < TOLERANCES[dtype] * expected.norm()


@requires_cuda
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("backbone_fixture", "recipe"), [("backbone", "default"), ("videomae", "paper")])
def test_gpu_training_matches_the_cpu(backbone_fixture, recipe, dtype, request):
    model = make_base_model(request.getfixturevalue(backbone_fixture), recipe)
    make_example = make_causal_example if recipe == "default" else make_windowed_example
    examples = [
        make_example(make_frames(color, frame_count), label_index)
        for label_index, color in enumerate(COLORS)
        for frame_count in (3, 10, 40)
    ]

    def train_three_rounds(network):
        if recipe == "default":
            loss = CausalLoss(network, 0, lambda: None)
        else:
            loss = WindowedLoss(network, len(examples), lambda: None)
        names = network.versioned_parameter_names
        schedules = [TrainingHyperparameters(4, 4, 3e-3, seed, proximal_mu=0.01) for seed in range(3)]
        return [train_network(network, names, examples, loss, schedule) for schedule in schedules]

    cpu_losses = train_three_rounds(load_network(model))
    gpu_losses = train_three_rounds(move_to_device(load_network(model), CUDA, dtype))
    assert gpu_losses[-1] < 0.7 * cpu_losses[0]
    if dtype == torch.float32:
        assert gpu_losses == pytest.approx(cpu_losses, rel=0.02)


@pytest.mark.parametrize(("device", "term_count"), [("cpu", 4), pytest.param("cuda", 1, marks=requires_cuda)])
def test_padded_batch_has_the_loss_and_gradients_of_its_separate_clips(base_model, device, term_count):
    network = load_network(randomize_model(base_model, version=1)).to(device)
    parameters = [network.get_parameter(name).requires_grad_() for name in base_model.adapter_tensors]
    batch = [
        make_causal_example(make_frames("red", frame_count, seed=frame_count), index % 3)
        for index, frame_count in enumerate((1, 5, 11, 40))
    ]
    loss = CausalLoss(network, 0, lambda: None)
    rng = np.random.default_rng(0)

    separate_loss = sum(loss.compute_total_loss([example], rng) for example in batch)
    batched_loss = loss.compute_total_loss(batch, np.random.default_rng(0))
    torch.testing.assert_close(batched_loss, separate_loss, atol=1e-4, rtol=1e-4)
    batched_gradients = torch.autograd.grad(batched_loss, parameters)
    separate_gradients = torch.autograd.grad(separate_loss, parameters)
    torch.testing.assert_close(batched_gradients, separate_gradients, atol=1e-4, rtol=1e-3)
    terms = list(loss(batch, np.random.default_rng(0)))
    assert len(terms) == term_count
    torch.testing.assert_close(sum(terms), separate_loss / len(batch), atol=1e-4, rtol=1e-4)
