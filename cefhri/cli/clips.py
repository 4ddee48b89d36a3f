"""The `cefhri clips` commands."""

import sys
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.data import (
    DataArgument,
    FrameRateOption,
    LabelColumnOption,
    RegionOption,
    TopicOption,
    VideosOption,
)
from cefhri.cli.options import AsJson, CellName, ConfigFile, open_cell_store
from cefhri.cli.output import console, print_result, report_skipped, track_progress

if TYPE_CHECKING:
    from cefhri.operations.clips import ClipListing, ListedClip
    from cefhri.storage.repair import RepairResult

app = typer.Typer(
    help="List, label, import, forget and repair a cell's clips.", no_args_is_help=True, rich_markup_mode=None
)

_MAX_SQLITE_INTEGER = 2**63 - 1
_TIME_FORMATS = ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S"]
ClipIdsArgument = Annotated[list[int], typer.Argument(metavar="ID...", min=1, max=_MAX_SQLITE_INTEGER)]


@app.command("list")
def list_clips(
    labelled: Annotated[bool | None, typer.Option("--labelled/--unlabelled", help="Only those.")] = None,
    cell: CellName = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the clips, oldest first, with the files to watch them in."""
    from cefhri.operations.clips import build_clip_listing

    config, clip_store = open_cell_store(config_path, cell)
    listing = build_clip_listing(clip_store, config.actions, labelled=labelled)
    print_result(as_json, listing.to_dict(), _format_listing(listing, config.night.tzinfo))


@app.command("label")
def label_clips(
    action: str, clip_ids: ClipIdsArgument, cell: CellName = None, config_path: ConfigFile = None
) -> None:
    """Label clips with an action. They are then never evicted."""
    from cefhri.operations import clips

    config, clip_store = open_cell_store(config_path, cell)
    assigned_action = clips.label_clips(clip_store, config.actions, clip_ids, action)
    print(f"Labelled {len(set(clip_ids))} as {assigned_action.name}.")


@app.command("unlabel")
def unlabel_clips(clip_ids: ClipIdsArgument, cell: CellName = None, config_path: ConfigFile = None) -> None:
    """Take the labels off clips. They may then be evicted."""
    _, clip_store = open_cell_store(config_path, cell)
    clip_store.set_label(clip_ids, None)
    print(f"Took the label off {len(set(clip_ids))}.")


@app.command("import")
def import_clips(
    dataset_path: DataArgument,
    region: RegionOption = None,
    topic: TopicOption = None,
    frame_rate_hz: FrameRateOption = None,
    video_directory: VideosOption = None,
    label_column: LabelColumnOption = None,
    cell: CellName = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Add labelled videos to the cell. Importing one again adds nothing."""
    from cefhri.config.settings import load_config
    from cefhri.operations.clip_import import import_dataset

    result = import_dataset(
        load_config(config_path),
        dataset_path,
        cell,
        region=region,
        topic=topic,
        frame_rate_hz=frame_rate_hz,
        video_directory=video_directory,
        label_column=label_column,
        track_progress=track_progress,
    )
    skipped = report_skipped(result.skipped_files)
    text = f"Imported {result.imported_count} videos; {len(skipped)} skipped."
    print_result(as_json, {"imported": result.imported_count, "skipped": skipped}, text)
    raise typer.Exit(0 if result.imported_count else 1)


@app.command("forget")
def delete_clips(
    clip_ids: Annotated[
        list[int] | None, typer.Argument(metavar="[ID]...", min=1, max=_MAX_SQLITE_INTEGER)
    ] = None,
    since: Annotated[
        datetime | None,
        typer.Option(formats=_TIME_FORMATS, metavar="TIME", help="Such as '2030-05-17 14:00'."),
    ] = None,
    until: Annotated[
        datetime | None,
        typer.Option(formats=_TIME_FORMATS, metavar="TIME", help="A date alone is its start."),
    ] = None,
    only_unlabelled: Annotated[
        bool, typer.Option("--unlabelled", help="Only clips without a person's label.")
    ] = False,
    select_all: Annotated[bool, typer.Option("--all", help="Every clip.")] = False,
    skip_confirmation: Annotated[
        bool, typer.Option("--yes", help="Do not ask before removing labelled clips.")
    ] = False,
    cell: CellName = None,
    config_path: ConfigFile = None,
) -> None:
    """Remove clips, and all that was cached from them. A clip must match everything that is given.

    An id also names the clips that share its video through a trim. Their frames are also cut out of the
    clips that overlap them.
    """
    from cefhri.operations import clips
    from cefhri.storage.forgetting import forget_clips, list_dependent_clips

    criteria = clips.ClipCriteria(
        clip_ids or (), since, until, only_unlabelled=only_unlabelled, select_all=select_all
    )
    config, clip_store = open_cell_store(config_path, cell)
    selection = clips.select_clips(clip_store, criteria, config.night.tzinfo)
    summary = f"{len(selection.clips)} clips, of which {selection.labelled_count}"
    is_labelled_range = bool(selection.labelled_count) and not clip_ids
    # A script that names ids is never asked. It reads of the other removed clips afterwards.
    if not skip_confirmation and (is_labelled_range or sys.stdin.isatty()):
        dependent_clips = list_dependent_clips(clip_store, selection.clips, keep_labelled=only_unlabelled)
        labelled_ids = ", ".join(str(clip.id) for clip in dependent_clips if clip.label)
        addition = (
            f", and the labelled clips {labelled_ids}, which show the same video" if labelled_ids else ""
        )
        if is_labelled_range or labelled_ids:
            typer.confirm(f"Remove {summary} are labelled{addition}?", abort=True, err=True)
    result = forget_clips(clip_store, selection.clips, keep_labelled=only_unlabelled)
    print(f"Removed {summary} were labelled.")
    if result.shortened_clips:
        print(f"Cut their frames out of {len(result.shortened_clips)} other clips.")
    for clip in result.removed_clips:
        state = f"labelled {clip.label}" if clip.label else "unlabelled"
        print(f"Also removed clip {clip.id} ({state}), most of which showed the same video.")
    for path in result.quarantined_paths:
        print(f"Also deleted {path}, which a repair had set aside.")
    if result.uncertain_ids:
        console.print(
            f"warning: The clips {', '.join(map(str, result.uncertain_ids))} are of the same moment, and "
            "their camera was not recorded. Watch them, and forget those that show the same video."
        )


@app.command("repair")
def repair_clips(cell: CellName = None, config_path: ConfigFile = None) -> None:
    """Rebuild a damaged clips.db from what can be read and from the videos, and verify every video."""
    from cefhri.config.settings import load_config
    from cefhri.operations.clips import repair_cell
    from cefhri.storage.cell import resolve_cell_name

    config = load_config(config_path)
    report = repair_cell(config, resolve_cell_name(config, cell))
    if report.repair:
        print_repair(report.repair)
        if report.repair.estimated_count:
            print("Label those again, or restore a backup, before they expire.")
    for clip_id, damage in report.damage_by_id.items():
        console.print(f"warning: The video of clip {clip_id} {damage}. Restore a backup, or forget the clip.")
    print(f"The database and {report.intact_count} clips are intact.")
    raise typer.Exit(1 if report.damage_by_id else 0)


def print_repair(repair: "RepairResult") -> None:
    """Print how a clip database was rebuilt."""
    print(repair.cause)
    if repair.quarantine_path:
        print(f"It is now {repair.quarantine_path}, until it expires or a clip is forgotten.")
    for path in repair.unreadable_paths:
        console.print(f"warning: {path} cannot be decoded, and is no longer a clip.")
    print(
        f"Rebuilt it with {repair.salvaged_count} clips from its readable rows, and "
        f"{repair.estimated_count} from their videos alone, without labels."
    )


def _format_listing(listing: "ClipListing", time_zone: tzinfo | None) -> str:
    """Return a line for each clip of `listing`, followed by a line with the disk usage."""
    lines = []
    for entry in listing.entries:
        clip = entry.clip
        timestamp = datetime.fromtimestamp(clip.recorded_at, time_zone).strftime("%Y-%m-%d %H:%M:%S")
        label = _format_label(entry)
        lines.append(f"{clip.id:6}  {timestamp}  {clip.duration_s:4.1f} s  {label:32}  {entry.video_path}")
    usage = listing.usage
    lines.append(
        f"{len(listing.entries)} clips. The buffer holds {usage.total_bytes / 1e6:.1f} of "
        f"{listing.capacity_bytes / 1e6:g} MB, of which {usage.labelled_bytes / 1e6:.1f} MB is labelled."
    )
    return "\n".join(lines)


def _format_label(entry: "ListedClip") -> str:
    """Return the label column of a clip: its label, pseudo-label, skip, or the prediction when recorded."""
    if entry.action_name:
        return entry.action_name if entry.clip.label else f"{entry.action_name} (model-labelled)"
    if entry.clip.skipped:
        return "(skipped)"
    return f"(seen as {entry.clip.predicted_label or 'unknown'})"
