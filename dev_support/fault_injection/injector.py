"""Injecting one fault into a supervised plant, and doing what an operator would have to do about it."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.federation.coordinator_service import read_live_overview
from cefhri.operations.backup import back_up_cell, restore_backup
from cefhri.operations.coordinator_backup import back_up_coordinator
from cefhri.storage import paths
from cefhri.storage.cell import open_clip_store
from cefhri.storage.retention_clock import SECONDS_PER_DAY
from dev_support.fault_injection.disk_damage import damage_files, damage_served_model, damage_working_files
from dev_support.fault_injection.faults import CHUNK_FAULTS, FaultKind
from dev_support.fault_injection.supervisor import PlantSupervisor
from dev_support.fault_injection.workers import COORDINATOR_NAME
from edge_models.errors import CefhriError
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.model_artifact import Model

MAX_OUTAGE_S = 2.0
DAMAGED_CLIP_COUNT = 6
# Time for a run that misconfigured cells must not get.
MISCONFIGURATION_S = 2.0
_OTHER_SAMPLE_RATE_HZ = 10


class FaultInjector:
    """Injects faults into targets that `rng` selects. A backup is written to `backup_path`."""

    def __init__(
        self,
        supervisor: PlantSupervisor,
        config: Config,
        cells: Sequence[str],
        backup_path: Path,
        rng: random.Random,
    ) -> None:
        self._supervisor = supervisor
        self._config = config
        self._cells = cells
        self._backup_path = backup_path
        self._rng = rng
        self._wrong_config = config.with_overrides(model={"sample_rate_hz": _OTHER_SAMPLE_RATE_HZ})
        load_or_build_base_model(self._wrong_config.model_spec)

    def inject_fault(self, kind: FaultKind) -> bool:
        """Inject a fault of `kind`. Return whether it took effect, and the plant reacted correctly."""
        supervisor = self._supervisor
        cell = self._rng.choice(self._cells)
        process_name = COORDINATOR_NAME if self._rng.random() < 0.5 else cell
        if kind in CHUNK_FAULTS:
            pending_fault = supervisor.pending_faults[process_name]
            pending_fault.set_fault(kind)
            return supervisor.wait_until(lambda: not pending_fault.is_set)
        # One that returns None always takes effect.
        injections: dict[FaultKind, Callable[[], bool | None]] = {
            FaultKind.BROKER_KILLED: lambda: supervisor.wait_until(supervisor.kill_broker),
            FaultKind.CELL_DISCONNECTED: lambda: supervisor.proxies[cell].start_outage(
                self._rng.uniform(0, MAX_OUTAGE_S)
            ),
            FaultKind.CELL_KILLED: lambda: supervisor.kill_processes(cell),
            FaultKind.COORDINATOR_KILLED: lambda: supervisor.kill_processes(COORDINATOR_NAME),
            FaultKind.ALL_KILLED: lambda: supervisor.kill_processes(COORDINATOR_NAME, *self._cells),
            FaultKind.MODEL_DAMAGED: lambda: self._damage_model(cell),
            FaultKind.WORKING_FILES_DAMAGED: lambda: self._damage_working_files(cell),
            FaultKind.CLIP_FILES_DAMAGED: lambda: self._damage_clip_files(cell),
            FaultKind.CLIP_DATABASE_DAMAGED: lambda: self._damage_clip_database(cell),
            FaultKind.REGISTRY_DAMAGED: self._damage_registry,
            FaultKind.CLOCK_JUMPED: lambda: self._set_clocks(cell),
            FaultKind.CELLS_MISCONFIGURED: lambda: self._misconfigure_cells(cell),
        }
        return injections[kind]() is not False

    def _damage_model(self, cell: str) -> bool:
        """Damage the model of the running `cell`, and return whether it gets the plant's version back."""
        cell_directory = self._config.get_cell_directory(cell)

        def serves_selected_version() -> bool:
            with suppress(CefhriError):
                version_number = Model.load(
                    cell_directory / paths.MODEL_DIRECTORY / "current"
                ).manifest.version
                return version_number == self._supervisor.registry.get_selection().number > 0
            return False

        if not self._supervisor.wait_until(serves_selected_version):
            return False
        damage_served_model(cell_directory, self._rng)
        return self._supervisor.wait_until(serves_selected_version)

    def _damage_working_files(self, cell: str) -> bool:
        """Damage the working files of the running `cell` and coordinator. Return whether any exist."""
        directories = (self._config.get_cell_directory(cell), self._config.coordinator_directory)
        return self._supervisor.wait_until(
            lambda: sum(damage_working_files(directory, self._rng) for directory in directories) > 0
        )

    def _damage_clip_files(self, cell: str) -> None:
        """Back up the running `cell`, damage some of its videos, and restore them a little later."""
        clip_store = open_clip_store(self._config, cell)
        clips = self._rng.sample(clip_store.list_clips(labelled=True), DAMAGED_CLIP_COUNT)
        back_up_cell(self._config, cell, self._clear_backup_path())
        damage_files([clip_store.get_video_path(clip.id) for clip in clips], self._rng)
        self._supervisor.run_for(self._rng.uniform(0, MAX_OUTAGE_S))
        restore_backup(self._config, self._backup_path)

    def _damage_clip_database(self, cell: str) -> None:
        """Stop `cell`, back it up, damage its database and restore it."""
        with self._supervisor.stop_processes(cell):
            back_up_cell(self._config, cell, self._clear_backup_path())
            damage_files([self._config.get_cell_directory(cell) / paths.CLIP_DATABASE], self._rng)
            restore_backup(self._config, self._backup_path)

    def _damage_registry(self) -> None:
        """Stop the coordinator, back it up, damage its registry and restore it."""
        with self._supervisor.stop_processes(COORDINATOR_NAME):
            back_up_coordinator(self._config, self._clear_backup_path())
            damage_files([self._config.registry_path], self._rng)
            restore_backup(self._config, self._backup_path)
            self._supervisor.reopen_registry()

    def _set_clocks(self, cell: str) -> None:
        """Set the clocks of `cell` and of the coordinator days or a year ahead, or back, and leave them."""
        offsets_s = [8 * SECONDS_PER_DAY, 400 * SECONDS_PER_DAY, -SECONDS_PER_DAY, 60 - time.time()]
        for name in (cell, COORDINATOR_NAME):
            self._supervisor.clocks[name].set_offset(self._rng.choice(offsets_s))

    def _misconfigure_cells(self, stopped_cell: str) -> bool:
        """Run only the other cells, with another sample rate. Return whether the plant names them all."""
        other_cells = [cell for cell in self._cells if cell != stopped_cell]

        def are_cells_named() -> bool:
            overview = read_live_overview(self._config)
            clients = overview.clients if overview else {}
            return all(cell in clients and clients[cell].state == "other model" for cell in other_cells)

        supervisor = self._supervisor
        with (
            supervisor.stop_processes(stopped_cell),
            supervisor.replace_config(self._wrong_config, *other_cells),
        ):
            are_named = supervisor.wait_until(are_cells_named)
            supervisor.run_for(MISCONFIGURATION_S)
        return are_named

    def _clear_backup_path(self) -> Path:
        """Delete the previous backup, and return its path."""
        self._backup_path.unlink(missing_ok=True)
        return self._backup_path
