"""The `doctor` command."""

from typing import Annotated

import typer

from cefhri.cli.options import AsJson, ConfigFile
from cefhri.cli.output import print_result
from cefhri.doctor.findings import Finding


def run_doctor(
    cell: Annotated[
        str | None, typer.Option("--cell", help="Check this cell, even on the coordinator's machine.")
    ] = None,
    image_topic: Annotated[
        str | None,
        typer.Option("--image-topic", envvar="CEFHRI_IMAGE_TOPIC", help="As given to the launch file."),
    ] = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Check a cell or the coordinator, and say how to fix each fault. Exits with 1 if there is one."""
    from cefhri.doctor.checks import run_checks

    on_finding = None if as_json else _print_finding
    report = run_checks(config_path, cell=cell, image_topic=image_topic, on_finding=on_finding)
    summary = f"Checked {report.cell or 'the coordinator'}: {report.failure_count or 'nothing'} failed."
    print_result(as_json, report.to_dict(), summary)
    raise typer.Exit(1 if report.failure_count else 0)


def _print_finding(check_name: str, finding: Finding) -> None:
    """Print a finding as a table row, with its hint on a second line."""
    print(f"{finding.level:4}  {check_name:12}  {finding.message}", flush=True)
    if finding.hint:
        print(f"{'':18}  Fix: {finding.hint}", flush=True)
