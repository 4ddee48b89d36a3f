"""Creating networks and base models, and choosing the device and precision that they train in."""

import functools
from typing import TypeVar

import torch

from edge_models.backbones.loading import Checkpoint
from edge_models.errors import DeviceError
from edge_models.model_artifact import Model
from edge_models.nn.network import Network
from edge_models.schema import Manifest, ModelSpec, Preprocessing, RuntimeConfig
from edge_models.utils import gpu

_NetworkT = TypeVar("_NetworkT", bound=Network)


def build_network(manifest: Manifest) -> Network:
    """Build the network of the manifest's family on the CPU, in float32, with untrained adapters."""
    network_class: type[Network] = manifest.family.import_network_class()
    return network_class(manifest)


def get_shared_network(manifest: Manifest, runtime: RuntimeConfig) -> Network:
    """Return this process's cached network for `manifest`, on the runtime's device in its fastest precision.

    All versions of a model get the same object. Callers set their own tensors with `override_parameters`, and
    must not use it concurrently.
    """
    return _build_cached_network(manifest.model_copy(update={"version": 0}), select_device(runtime))


@functools.lru_cache(maxsize=1)
def _build_cached_network(manifest: Manifest, device: torch.device) -> Network:
    return move_to_device(build_network(manifest), device)


def move_to_device(network: _NetworkT, device: torch.device, dtype: torch.dtype | None = None) -> _NetworkT:
    """Move `network` to `device` and make it compute in `dtype`, which defaults to the device's fastest."""
    network.set_compute_dtype(dtype or get_fastest_dtype(device), network.versioned_parameter_names)
    return network.to(device)


def select_device(runtime: RuntimeConfig) -> torch.device:
    """Return the device that `runtime` selects, and apply its thread count to PyTorch.

    With `auto`, it logs one warning if the machine has a GPU that PyTorch cannot use.

    Raises:
        DeviceError: The device is `cuda`, and PyTorch finds no GPU.
    """
    if runtime.device == "cuda" and not torch.cuda.is_available():
        raise DeviceError(
            "The device is cuda, but PyTorch finds no GPU.",
            hint="Install its CUDA build, or set the device to cpu.",
        )
    if runtime.device == "auto" and not torch.cuda.is_available():
        gpu.warn_if_gpu_unused("training", "Install PyTorch's CUDA build for this driver")
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    return torch.device("cuda" if runtime.device != "cpu" and torch.cuda.is_available() else "cpu")


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest training precision on `device`. Emulated bfloat16 would be slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def create_base_manifest(model_spec: ModelSpec) -> Manifest:
    """Create the manifest of the base model (version 0), without building its network."""
    checkpoint = Checkpoint(model_spec.backbone, model_spec.image_size)
    vit_config = checkpoint.vit_config
    return Manifest(
        version=0,
        backbone=checkpoint.backbone_info,
        architecture=model_spec.architecture,
        preprocessing=Preprocessing(
            sample_rate_hz=model_spec.sample_rate_hz,
            size=vit_config.size,
            grid=vit_config.grid,
            mean=vit_config.mean,
            std=vit_config.std,
        ),
        labels=model_spec.actions,
    )


def create_base_model(model_spec: ModelSpec) -> Model:
    """Create the untrained model (version 0), whose seeded adapters do not change the backbone's output.

    The causal family on X-CLIP gets a zero-shot head. Any other model gives every label the same score.
    """
    manifest = create_base_manifest(model_spec)
    network = build_network(manifest)
    return Model(manifest, network.initialize_base_tensors(Checkpoint(model_spec.backbone), manifest.labels))
