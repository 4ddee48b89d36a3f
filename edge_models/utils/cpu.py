"""Detecting this machine's CPU cores and instruction sets."""

import os
import platform
from pathlib import Path

_MATRIX_FLAG_SUFFIXES = ("vnni", "bf16", "amx_int8", "asimddp", "i8mm")


def count_cores() -> int:
    """Count the physical cores that this process may use.

    The hardware threads of a core share its matrix unit, so they count as one.
    """
    core_ids: set[str | Path] = set()
    for cpu_index in os.sched_getaffinity(0):
        topology_directory = Path(f"/sys/devices/system/cpu/cpu{cpu_index}/topology")
        if topology_directory.is_dir():
            core_ids.add((topology_directory / "thread_siblings_list").read_text())
        else:
            # Some sandboxes hide the topology. Each logical CPU then counts as a core.
            core_ids.add(topology_directory)
    return len(core_ids)


def get_matrix_instructions() -> list[str]:
    """Return the CPU's feature flags that accelerate int8 or bfloat16 matrix products, on x86 or Arm."""
    cpu_info = _read_cpu_info()
    flags = cpu_info.get("flags", cpu_info.get("Features", "")).split()
    return [flag for flag in flags if flag.endswith(_MATRIX_FLAG_SUFFIXES)]


def has_int8_saturation() -> bool:
    """Return whether the fast int8 product saturates with signed weights, as it does on x86 without VNNI.

    Unsigned weights avoid that, but are a third slower on other CPUs.
    """
    if platform.machine() != "x86_64":
        return False
    return not any(flag.endswith("vnni") for flag in get_matrix_instructions())


def describe_cpu() -> str:
    """Return the CPU's model name, followed by its matrix instructions in parentheses."""
    model_name = _read_cpu_info().get("model name", platform.machine())
    instructions = ", ".join(get_matrix_instructions()) or "no matrix instructions"
    return f"{model_name} ({instructions})"


def _read_cpu_info() -> dict[str, str]:
    """Parse /proc/cpuinfo into its fields, with the values of the last CPU."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}
