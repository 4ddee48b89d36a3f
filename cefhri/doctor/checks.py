"""Selecting and running the checks that apply to this machine."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from cefhri.config.settings import Config, load_config
from cefhri.doctor.camera import build_ros_arguments, check_cameras
from cefhri.doctor.connectivity import (
    check_authority,
    check_broker_access,
    check_cell_certificate,
    check_coordinator,
)
from cefhri.doctor.findings import DoctorReport, Finding, Findings
from cefhri.doctor.machine import check_cell_disk, check_clip_database, check_clock, check_coordinator_disk
from cefhri.errors import EXPECTED_ERRORS, describe_error
from cefhri.storage.cell import resolve_cell_name

Check = Callable[[], Findings]


def run_checks(
    config_path: Path | None,
    *,
    cell: str | None = None,
    image_topic: str | None = None,
    on_finding: Callable[[str, Finding], None] | None = None,
) -> DoctorReport:
    """Check the cell or the coordinator on this machine.

    Args:
        config_path: The plant's YAML file, or None for the defaults.
        cell: The cell to check, even on the coordinator's machine.
        image_topic: The camera's topic, as given to the launch file. It implies that a cell is checked.
        on_finding: Called with the check's name and each of its findings as soon as that check ends.
    """
    config = load_config(config_path)
    if cell or image_topic or _is_cell_machine(config):
        cell_name = resolve_cell_name(config, cell, create=True)
        # This raises for an invalid name, which would otherwise fail every check.
        config.get_cell_directory(cell_name)
        ros_arguments = build_ros_arguments(cell_name, image_topic, is_cell_named=bool(cell))
        checks = _create_cell_checks(config, config_path, cell_name, ros_arguments)
    else:
        cell_name = None
        checks = _create_coordinator_checks(config)
    findings_by_check = {}
    for check_name, check in checks.items():
        findings_by_check[check_name] = run_check(check)
        if on_finding:
            for finding in findings_by_check[check_name]:
                on_finding(check_name, finding)
    return DoctorReport(cell_name, findings_by_check)


def run_check(check: Check) -> list[Finding]:
    """Return the findings of `check`, or a single failure with the message and hint of an expected error."""
    try:
        return list(check())
    except EXPECTED_ERRORS as error:
        message, hint = describe_error(error)
        return [Finding("fail", message, hint)]


def _is_cell_machine(config: Config) -> bool:
    """Return whether this machine has ONNX Runtime and lacks the plant's CA, unlike a coordinator's."""
    return find_spec("onnxruntime") is not None and not config.authority_path.exists()


def _create_cell_checks(
    config: Config, config_path: Path | None, cell: str, ros_arguments: list[str]
) -> dict[str, Check]:
    """Return a cell's checks by name, in the order in which they run."""
    # Imported here because a coordinator's installation lacks their dependencies.
    from cefhri.doctor.backbone import check_backbone
    from cefhri.doctor.detector import check_detector
    from cefhri.doctor.devices import check_gpu

    return {
        "gpu": partial(check_gpu, config),
        "backbone": partial(check_backbone, config),
        "detector": partial(check_detector, config),
        "camera": partial(check_cameras, config, config_path, cell, ros_arguments),
        "certificates": partial(check_cell_certificate, config, cell),
        "broker": partial(check_broker_access, config, cell),
        "clock": partial(check_clock, config),
        "disk": partial(check_cell_disk, config, cell),
        "clips": partial(check_clip_database, config, cell),
    }


def _create_coordinator_checks(config: Config) -> dict[str, Check]:
    """Return the coordinator's checks by name, in the order in which they run."""
    return {
        "certificates": partial(check_authority, config),
        "broker": partial(check_coordinator, config),
        "clock": partial(check_clock, config),
        "disk": partial(check_coordinator_disk, config),
    }
