"""Checking the person detector's checkpoint, and whether the cell needs it."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from cefhri.config.settings import Config
from cefhri.doctor.findings import Finding, Findings
from edge_models.backbones import checkpoint
from edge_models.backbones.checkpoint import PACKED_BACKBONES_VARIABLE
from edge_models.backbones.licence import is_noncommercial, read_licence
from edge_models.errors import DeviceError, ModelError
from edge_models.tracking.options import DEFAULT_DETECTOR

_PROBE_FRAME_SHAPE = (252, 448, 3)
_REPLACEMENT_HINT = f"Set `cell.detector` to {DEFAULT_DETECTOR}, or to a DETR that was fine-tuned from it."


def explain_unused_detector(config: Config) -> str | None:
    """Return a sentence that says why no camera can need the person detector, or None if one can."""
    cell = config.cell
    cropping_cameras = [
        camera for camera in cell.effective_cameras if cell.get_tracking_options(camera).framing != "frame"
    ]
    if not config.model_spec.architecture.family.follows_people:
        return f"The detector is not needed, since the recipe {config.night.recipe} takes whole frames."
    if not cropping_cameras:
        return "The detector is not needed, since every camera has `framing: frame`."
    if all(map(cell.get_detections_topic, cropping_cameras)):
        return (
            "The detector is not needed, since the cameras' boxes come from a `detections_topic`. "
            "Commands that read video files still use it."
        )
    return None


def check_detector(config: Config) -> Findings:
    """Check that the detector is on this machine, without downloading it, and that it runs on a GPU in use.

    Raises:
        ModelError: `$CEFHRI_BACKBONES` lacks it, or its files are present but cannot be loaded.
    """
    if explanation := explain_unused_detector(config):
        yield Finding("ok", explanation)
        return
    source = config.cell.detector
    if not checkpoint.find_local_checkpoint(source, "detector"):
        hint = f"Without internet, carry it in with `cefhri pack`, and set {PACKED_BACKBONES_VARIABLE}."
        yield Finding("warn", f"{source} will be downloaded when the cell first starts.", hint)
        return
    directory = checkpoint.locate_checkpoint(source, "detector")
    _validate_checkpoint(source, directory)
    licence = read_licence(directory) or "unknown"
    sha256 = checkpoint.compute_weights_sha256(directory)
    yield Finding("ok", f"{source} is here, with the licence {licence} and the SHA-256 {sha256}.")
    if is_noncommercial(licence):
        yield Finding("warn", f"The licence {licence} does not allow commercial use.", _REPLACEMENT_HINT)
    yield from _check_gpu_inference(config)


def _validate_checkpoint(source: str, directory: Path) -> None:
    """Raise `ModelError` unless `directory` has a DETR's config and a complete weights file.

    Only the header of the weights is parsed, because translating them to a graph takes seconds.
    """
    config_json = checkpoint.read_json(directory / checkpoint.CONFIG_FILENAME)
    class_names = {name.lower() for name in config_json.get("id2label", {}).values()}
    if config_json.get("model_type") != "detr" or config_json.get("dilation") or "person" not in class_names:
        raise ModelError(
            f"The detector {source} is not a DETR with the class `person`.", hint=_REPLACEMENT_HINT
        )
    weights_path = directory / checkpoint.WEIGHTS_FILENAME
    try:
        safe_open(weights_path, "numpy")
    except SafetensorError as error:
        raise ModelError(
            f"{weights_path} is damaged ({error}).", hint="Copy or download it again."
        ) from error


def _check_gpu_inference(config: Config) -> Findings:
    """Run the detector on one frame if the cell uses a GPU. It needs CUDA even where the ViT has TensorRT."""
    # Imported here because `cefhri pack` imports this module, and needs no inference library.
    import onnxruntime

    from edge_models.inference.detector import PersonDetector
    from edge_models.inference.onnx_backend import CUDA_PROVIDER, OnnxRuntimeBackend

    if config.cell.device == "cpu" or CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return
    hint = "Install the CUDA and cuDNN that this onnxruntime-gpu was built for, or set `cell.device: cpu`."
    try:
        PersonDetector(config.cell.detector, config.cell).detect_people(
            np.zeros(_PROBE_FRAME_SHAPE, np.uint8)
        )
    except (DeviceError, ModelError) as error:
        yield Finding("fail", error.message, error.hint or hint)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        yield Finding("fail", OnnxRuntimeBackend().describe_failure("The person detector", error), hint)
    else:
        yield Finding("ok", f"The detector runs on {CUDA_PROVIDER}.")
