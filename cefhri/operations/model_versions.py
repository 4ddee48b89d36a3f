"""Listing the plant's model versions and selecting one: what `cefhri models` does."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from cefhri.config.settings import Config
from cefhri.federation.coordinator_service import is_coordinator_running, open_authority, open_registry
from cefhri.operations.coordinator_backup import describe_damage
from cefhri.storage.process_lock import acquire_process_lock
from cefhri.storage.quarantine import choose_quarantine_path, replace_database
from edge_models.errors import StorageError
from fl_coordinator.storage.registry import ModelRegistry, VersionSelection
from fl_coordinator.storage.reports import RunReport

_REPORT_FIELDS = {"end_time_s", "detail", "contributors", "evaluations", "rounds"}


@dataclass(frozen=True)
class VersionListing:
    """The plant's model versions, and which of them is selected."""

    selection: VersionSelection
    reports: dict[int, RunReport]
    """By version number, oldest first: the report of the run that produced it. Version 0 has none."""

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `cefhri models list --json`."""
        versions = [
            {
                "version": number,
                "replaced": report.baseline_version,
                "notes": report.notes,
                **report.model_dump(include=_REPORT_FIELDS),
            }
            for number, report in self.reports.items()
        ]
        return {"served": self.selection.number, "pinned": self.selection.is_pinned, "versions": versions}


@dataclass(frozen=True)
class SelectionResult:
    """The selection after a change. Cells receive it only while the coordinator is running."""

    selection: VersionSelection
    is_coordinator_running: bool


def list_versions(config: Config) -> VersionListing:
    """Read the promoted versions and the selection from the plant's registry."""
    with closing(open_registry(config)) as registry:
        selection = registry.get_selection()
        reports = list(registry.iter_reports("promoted"))
    reports_by_number = {report.version.number: report for report in reversed(reports) if report.version}
    return VersionListing(selection, reports_by_number)


def roll_back_version(config: Config, number: int | None = None) -> SelectionResult:
    """Select version `number`, by default the one that the served version replaced."""
    with closing(open_registry(config)) as registry:
        return SelectionResult(registry.roll_back_version(number), is_coordinator_running(config))


def pin_version(config: Config, number: int | None = None) -> SelectionResult:
    """Select version `number`, by default the served one, and keep it when later runs promote others."""
    with closing(open_registry(config)) as registry:
        return SelectionResult(registry.pin_version(number), is_coordinator_running(config))


def unpin_version(config: Config) -> SelectionResult:
    """Remove the pin, and select the version that passed the promotion gate meanwhile, if any."""
    with closing(open_registry(config)) as registry:
        return SelectionResult(registry.unpin_version(), is_coordinator_running(config))


def reset_registry(config: Config) -> int:
    """Replace a missing or corrupted registry with an empty one, and return its first version's number.

    The corrupted file is kept beside it, as `registry.db.damaged-N`.

    Raises:
        StorageError: If the registry is intact, or the coordinator is running.
    """
    open_authority(config).close()
    path = config.registry_path
    with acquire_process_lock(path, f"A coordinator for {config.plant}"):
        if not describe_damage(config, path):
            raise StorageError(
                f"{path} is not damaged, so it is kept.",
                hint="To serve version 0, run `cefhri models rollback 0`.",
            )
        with replace_database(path, choose_quarantine_path(path)) as new_path:
            ModelRegistry.create_file(new_path)
        with closing(ModelRegistry(path)) as registry:
            return registry.get_next_version_number()
