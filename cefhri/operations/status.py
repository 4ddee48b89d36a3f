"""The status of the plant, or of the cells on this machine: what `cefhri status` reports."""

import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from cefhri.config.settings import Config
from cefhri.federation.coordinator_service import (
    has_coordinator_files,
    open_authority,
    open_registry,
    read_live_overview,
)
from cefhri.federation.credentials import ClientCredentials, get_credentials_path
from cefhri.storage.cell import list_local_cells, open_clip_store, resolve_cell_name
from cefhri.storage.model_store import find_served_tag
from cefhri.storage.process_lock import is_process_lock_held
from fl_coordinator.monitoring.overview import ClientOverview, PlantOverview
from fl_coordinator.protocol.messages import parse_version_number
from fl_coordinator.server.schedule import WindowOccurrence
from fl_coordinator.storage.registry import VersionSelection
from fl_coordinator.storage.reports import RunReport

_LAST_RUN_FIELDS = {"outcome", "detail", "start_time_s", "end_time_s", "contributors", "evaluations"}
# The nodes that hold a process lock in their cell's directory.
_LOCKING_NODES = ("recognizer", "trainer")


@dataclass(frozen=True)
class PlantStatus:
    """The status of a plant, as its coordinator's machine knows it."""

    plant: str
    is_running: bool
    """Whether the coordinator is running. If not, `overview` is empty and every cell is "absent"."""
    overview: PlantOverview
    selection: VersionSelection
    last_report: RunReport | None
    window: WindowOccurrence | None
    """The current or next training window, or None if runs may start at any time."""
    cells: dict[str, ClientOverview]
    """Every enrolled cell, including those that the coordinator has not noticed yet."""
    readers: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `cefhri status --json`."""
        last_run = None
        if self.last_report:
            last_run = self.last_report.model_dump(include=_LAST_RUN_FIELDS)
            last_run["notes"] = self.last_report.notes
        return {
            "plant": self.plant,
            **self.overview.model_dump(exclude={"error_hint"}),
            "running": self.is_running,
            "served": self.selection.number,
            "pinned": self.selection.is_pinned,
            "last_night": last_run,
            "window": {"start": self.window.start, "end": self.window.end} if self.window else None,
            "cells": {name: cell.model_dump() for name, cell in self.cells.items()},
            "readers": self.readers,
        }


@dataclass(frozen=True)
class CellStatus:
    """The status of a cell, as its own machine knows it."""

    version_number: int
    labelled_clip_count: int
    running_nodes: list[str]
    certificate_expiry_s: int | None
    """As Unix time, or None if the cell is not enrolled."""

    def to_dict(self) -> dict[str, Any]:
        """Return the cell's entry in the output of `cefhri status --json`."""
        return {
            "version": self.version_number,
            "clips": self.labelled_clip_count,
            "running": self.running_nodes,
            "certificate_expires": self.certificate_expiry_s,
        }


@dataclass(frozen=True)
class LocalCellsStatus:
    """The status of some cells on this machine, by name."""

    plant: str
    cells: dict[str, CellStatus]

    @property
    def is_running(self) -> bool:
        """Whether every cell's recognizer is running."""
        return all("recognizer" in cell.running_nodes for cell in self.cells.values())

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `cefhri status --json`."""
        cells = {name: cell.to_dict() for name, cell in self.cells.items()}
        return {"plant": self.plant, "running": self.is_running, "cells": cells}


def get_machine_status(config: Config, cell: str | None = None) -> PlantStatus | LocalCellsStatus:
    """Return the status of `cell`. By default, return the plant's on its coordinator, else the local cells'.

    Raises:
        CefhriError: If `cell` is not on this machine.
        CredentialsError: If this machine has neither the plant's coordinator nor a cell.
    """
    if cell:
        cell_names = [resolve_cell_name(config, cell, create=False)]
    else:
        cell_names = [] if has_coordinator_files(config) else list_local_cells(config)
    if not cell_names:
        return get_plant_status(config)
    return LocalCellsStatus(config.plant, {name: get_cell_status(config, name) for name in cell_names})


def get_plant_status(config: Config) -> PlantStatus:
    """Combine the plant's databases with the live overview of its coordinator, if that is running."""
    with closing(open_authority(config)) as authority:
        members = authority.get_members()
    live_overview = read_live_overview(config)
    with closing(open_registry(config)) as registry:
        selection = registry.get_selection()
        last_report = registry.get_last_report()
    overview = live_overview or PlantOverview()
    cell_names = [name for name, member in members.items() if member.role == "cell"]
    training_window = config.night.training_window
    return PlantStatus(
        plant=config.plant,
        is_running=live_overview is not None,
        overview=overview,
        selection=selection,
        last_report=last_report,
        window=training_window.get_current_or_next(time.time()) if training_window else None,
        cells={name: overview.clients.get(name, ClientOverview()) for name in cell_names},
        readers=sorted(members.keys() - cell_names),
    )


def get_cell_status(config: Config, cell: str) -> CellStatus:
    """Read the status of `cell` from its directory, without building the base model."""
    cell_directory = config.get_cell_directory(cell)
    is_enrolled = get_credentials_path(config, cell).exists()
    clip_store = open_clip_store(config, cell)
    return CellStatus(
        certificate_expiry_s=ClientCredentials(config, cell).expiry_s if is_enrolled else None,
        running_nodes=[node for node in _LOCKING_NODES if is_process_lock_held(cell_directory / node)],
        version_number=parse_version_number(find_served_tag(cell_directory)) or 0,
        labelled_clip_count=len(clip_store.select_intact_clips(clip_store.list_clips(labelled=True))),
    )
