"""The commands `cefhri backup` and `cefhri restore`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.clips import print_repair
from cefhri.cli.options import ConfigFile
from cefhri.cli.output import console

if TYPE_CHECKING:
    from cefhri.operations.cell_restore import CellRestoreResult
    from cefhri.operations.coordinator_backup import CoordinatorRestoreResult

ArchiveArgument = Annotated[Path, typer.Argument(help="A zip file.")]


def create_backup(
    file: ArchiveArgument,
    cell: Annotated[str | None, typer.Option(help="Save this cell's labelled clips instead.")] = None,
    config_path: ConfigFile = None,
) -> None:
    """Save the coordinator's keys, members and model versions, or a cell's labels. Either may be running."""
    from cefhri.config.settings import load_config
    from cefhri.operations import backup
    from cefhri.operations.coordinator_backup import back_up_coordinator

    config = load_config(config_path)
    selected_cell = backup.select_backup_cell(config, cell)
    if selected_cell is None:
        back_up_coordinator(config, file)
        print(f"Saved the coordinator to {file}. It holds the plant's private key, so keep it secret.")
        return
    result = backup.back_up_cell(config, selected_cell, file)
    for clip_id, damage in result.damage_by_id.items():
        console.print(f"skipped: the video of clip {clip_id} {damage}.")
    print(
        f"Saved {result.clip_count} labelled clips of {result.cell} to {file}. "
        "It holds video of your workers."
    )
    if result.damage_by_id:
        console.print(
            f"error: This backup lacks {len(result.damage_by_id)} damaged clips, so keep the earlier ones. "
            "`cefhri restore` repairs the clips from one of them, and `cefhri clips forget` removes them."
        )
        raise typer.Exit(1)


def restore_backup(
    file: ArchiveArgument,
    cell: Annotated[str | None, typer.Option(help="The cell to give the clips to, if not their own.")] = None,
    undo_changes: Annotated[
        bool, typer.Option("--undo-changes", help="Also bring back clips and labels that were removed since.")
    ] = False,
    config_path: ConfigFile = None,
) -> None:
    """Bring back what is missing or damaged. What was forgotten or relabelled since stays so."""
    from cefhri.config.settings import load_config
    from cefhri.operations import backup
    from cefhri.operations.cell_restore import CellRestoreResult

    config = load_config(config_path)
    result = backup.restore_backup(config, file, cell, undo_changes=undo_changes)
    if isinstance(result, CellRestoreResult):
        _print_cell_restore(result)
        raise typer.Exit(1 if result.damage_by_id else 0)
    _print_coordinator_restore(result, config.plant)


def _print_cell_restore(result: "CellRestoreResult") -> None:
    """Print what happened to the backup's clips."""
    if result.repair:
        print_repair(result.repair)
        if result.repair.estimated_count:
            print("Those get the backup's labels, even if they were changed or taken off since.")
    for clip_id, damage in result.damage_by_id.items():
        console.print(f"skipped: the backup's video of clip {clip_id} {damage}. Try another backup.")
    omissions = [
        (result.deleted_count, "were forgotten or have expired, and stay deleted (see --undo-changes)"),
        (
            result.reannotated_count,
            "were relabelled, unlabelled or skipped, and stay so (see --undo-changes)",
        ),
        (result.expired_count, "are older than `cell.keep_labelled_days` by this machine's clock"),
        (len(result.damage_by_id), "are damaged"),
    ]
    omitted_count = sum(count for count, _ in omissions)
    prefix = f"{result.restored_count} of " if omitted_count else ""
    print(
        f"{result.cell} has {prefix}the backup's {result.restored_count + omitted_count} labelled clips. "
        f"Added {result.added_count} clips, and replaced {result.replaced_count} missing or damaged videos."
    )
    for count, reason in omissions:
        if count:
            print(f"{count} others {reason}.")


def _print_coordinator_restore(result: "CoordinatorRestoreResult", plant: str) -> None:
    """Print which of the coordinator's databases were restored."""
    print(f"Restored the coordinator of {plant}.")
    if result.has_restored_authority:
        print("Its members are as they were then, so repeat any `cefhri revoke` or `cefhri enroll` since.")
    else:
        print("Its authority and members were intact, and are unchanged.")
    if not result.has_restored_registry:
        print("Its nights and versions were intact, and are unchanged.")
    for path in result.quarantine_paths:
        print(f"The damaged file is now {path}.")
