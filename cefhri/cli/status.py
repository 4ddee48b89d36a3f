"""The command `cefhri status`."""

from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.options import AsJson, ConfigFile
from cefhri.cli.output import format_timestamp, print_result

if TYPE_CHECKING:
    from cefhri.config.settings import Config
    from cefhri.operations.status import CellStatus, PlantStatus
    from fl_coordinator.storage.reports import RunReport


def show_status(
    cell: Annotated[str | None, typer.Option("--cell", help="Show only this cell of this machine.")] = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show what happened last night, and how each cell is. Exits with 1 if the coordinator is down.

    On a machine without the coordinator, it shows the cells that are there, and exits with 1 if one is down.
    """
    from cefhri.config.settings import load_config
    from cefhri.operations.status import PlantStatus, get_machine_status

    config = load_config(config_path)
    status = get_machine_status(config, cell)
    if isinstance(status, PlantStatus):
        lines = _format_plant_status(status, config)
    else:
        lines = [_format_cell_status(name, cell_status, config) for name, cell_status in status.cells.items()]
    print_result(as_json, status.to_dict(), "\n".join(lines))
    raise typer.Exit(0 if status.is_running else 1)


def _format_plant_status(status: "PlantStatus", config: "Config") -> list[str]:
    """Return the lines that describe the coordinator, the last and the next run, and the members."""
    state = "running" if status.is_running else "NOT running"
    pin_note = ", which is pinned" if status.selection.is_pinned else ""
    lines = [
        f"{status.plant}: the coordinator is {state}. "
        f"Cells are to serve version {status.selection.number}{pin_note}."
    ]
    if status.overview.error_message:
        lines.append(status.overview.error_message)
    if status.last_report:
        lines += ["", *_format_last_run(status.last_report, config)]
    lines += ["", _format_schedule(status, config), "", *_format_cell_table(status)]
    if status.readers:
        lines.append(f"Readers: {', '.join(status.readers)}")
    return lines


def _format_last_run(report: "RunReport", config: "Config") -> list[str]:
    """Return the lines that give a run's times, outcome, contributors and notes."""
    start_time = format_timestamp(report.start_time_s, config)
    end_time = format_timestamp(report.end_time_s, config)
    lines = [f"Last night, {start_time} to {end_time}:", f"  {report.detail}"]
    if report.contributors:
        cell_count = len(report.contributors)
        cells = f"{cell_count} cells" if cell_count > 1 else "one cell"
        lines.append(f"  It learnt from {sum(report.contributors.values())} clips of {cells}.")
    return lines + [f"  {cell}: {note}" for cell, note in report.notes.items()]


def _format_schedule(status: "PlantStatus", config: "Config") -> str:
    """Describe the active run's progress, or else what the next run waits for."""
    run = status.overview.active_run
    if run:
        return (
            f"Now: round {run.round_number} of at most {run.max_rounds} ({run.phase}), "
            f"waiting for {run.format_pending_clients()}."
        )
    if status.overview.blocking_reason:
        return f"No night has started: {status.overview.blocking_reason}."
    if status.window:
        start_time = format_timestamp(status.window.start, config)
        return f"Window: {start_time} to {format_timestamp(status.window.end, config)}."
    return "A night starts whenever labels have changed."


def _format_cell_table(status: "PlantStatus") -> list[str]:
    """Return the rows of the table of enrolled cells, with its header."""
    if not status.cells:
        return ["No cell is enrolled."]
    name_width = max(map(len, ["Cell", *status.cells]))
    rows = [f"{'Cell':{name_width}}  {'State':11}  Clips  Version"]
    for name, cell in status.cells.items():
        state = cell.state if status.is_running else "unknown"
        clip_count = "" if cell.clip_count is None else cell.clip_count
        version = "" if cell.version is None else cell.version
        row = f"{name:{name_width}}  {state:11}  {clip_count:>5}  {version:>7}  {cell.error_message or ''}"
        rows.append(row.rstrip())
    return rows


def _format_cell_status(name: str, status: "CellStatus", config: "Config") -> str:
    """Describe a cell on this machine in one line."""
    running_nodes = " and ".join(status.running_nodes) or "nothing"
    enrolment = "not enrolled"
    if status.certificate_expiry_s:
        enrolment = f"certificate valid until {format_timestamp(status.certificate_expiry_s, config)}"
    return (
        f"{name}: version {status.version_number}, {status.labelled_clip_count} labelled clips, "
        f"{running_nodes} running, {enrolment}."
    )
