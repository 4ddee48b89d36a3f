"""Detecting an NVIDIA GPU without PyTorch or ONNX Runtime, which may be CPU-only builds."""

import functools
import logging
import os
from pathlib import Path

DEVICE_DIRECTORY = Path("/dev")
# The device files that CUDA opens. All but the first two are a Jetson's.
_CUDA_DEVICE_PATTERNS = ("nvidia[0-9]*", "nvidiactl", "nvmap", "nvgpu/igpu*/ctrl", "dri/renderD*")

log = logging.getLogger(__name__)


def is_gpu_present() -> bool:
    """Return whether an NVIDIA device file exists and CUDA_VISIBLE_DEVICES does not hide all GPUs."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(DEVICE_DIRECTORY.glob("nvidia[0-9]*"))


def get_permission_hint() -> str:
    """Return advice on joining the groups of the GPU device files that this user cannot read, if any.

    CUDA reports such a file only as a missing device or an unsupported operation.
    """
    paths = [path for pattern in _CUDA_DEVICE_PATTERNS for path in sorted(DEVICE_DIRECTORY.glob(pattern))]
    denied_paths = [path for path in paths if path.exists() and not os.access(path, os.R_OK)]
    if not denied_paths:
        return ""
    group_ids = sorted({path.stat().st_gid for path in denied_paths})
    docker_options = " ".join(f"--group-add {group_id}" for group_id in group_ids)
    return (
        f"This user cannot open {', '.join(map(str, denied_paths))}. Add the user to the owning group, "
        f"usually video or render; for a container, pass `{docker_options}`."
    )


@functools.cache
def warn_if_gpu_unused(workload: str, hint: str) -> None:
    """Log a warning, once, if there is a GPU although the device `auto` has put `workload` on the CPU.

    `hint` says how to enable the GPU, as an imperative clause without a full stop.
    """
    if is_gpu_present():
        log.warning(
            "This machine has an NVIDIA GPU, but %s runs on the CPU. %s, or set the device to cpu.",
            workload,
            hint,
        )
