"""The commands `cefhri models list`, `rollback`, `pin`, `unpin` and `reset`."""

from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.options import AsJson, ConfigFile
from cefhri.cli.output import format_timestamp, print_result

if TYPE_CHECKING:
    from cefhri.config.settings import Config
    from cefhri.operations.model_versions import SelectionResult, VersionListing
    from fl_coordinator.storage.registry import VersionSelection

app = typer.Typer(
    help="List the plant's model versions, and choose one.", no_args_is_help=True, rich_markup_mode=None
)

VersionArgument = Annotated[int | None, typer.Argument(metavar="[VERSION]", min=0, max=2**31 - 1)]


@app.command("list")
def list_models(config_path: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show each version, oldest first, with who contributed and why it was accepted."""
    from cefhri.config.settings import load_config
    from cefhri.operations.model_versions import list_versions

    config = load_config(config_path)
    listing = list_versions(config)
    print_result(as_json, listing.to_dict(), _format_listing(listing, config))


@app.command("rollback")
def roll_back_model(version: VersionArgument = None, config_path: ConfigFile = None) -> None:
    """Serve an earlier version: by default, the one that the served version replaced."""
    from cefhri.config.settings import load_config
    from cefhri.operations.model_versions import roll_back_version

    _print_selection(roll_back_version(load_config(config_path), version))


@app.command("pin")
def pin_model(version: VersionArgument = None, config_path: ConfigFile = None) -> None:
    """Serve a version, by default the served one, whatever later nights make."""
    from cefhri.config.settings import load_config
    from cefhri.operations.model_versions import pin_version

    _print_selection(pin_version(load_config(config_path), version))


@app.command("unpin")
def unpin_model(config_path: ConfigFile = None) -> None:
    """Let nights change the version again. One that passed the gate meanwhile is served now."""
    from cefhri.config.settings import load_config
    from cefhri.operations.model_versions import unpin_version

    _print_selection(unpin_version(load_config(config_path)))


@app.command("reset")
def reset_models(config_path: ConfigFile = None) -> None:
    """Replace a damaged registry.db with an empty one, if there is no backup to restore."""
    from cefhri.config.settings import load_config
    from cefhri.operations.model_versions import reset_registry

    next_number = reset_registry(load_config(config_path))
    print(
        "The plant has a new, empty registry. Cells keep their models until a night promotes another, "
        f"which will be version {next_number} or higher."
    )


def _format_listing(listing: "VersionListing", config: "Config") -> str:
    """Format each version with its date, its contributors and the promotion gate's reason."""
    lines = [f"{_format_version_title(0, listing.selection)}: the action names alone"]
    for number, report in listing.reports.items():
        title = _format_version_title(number, listing.selection)
        contributors = ", ".join(f"{cell} ({clip_count})" for cell, clip_count in report.contributors.items())
        lines += [
            f"{title}, {format_timestamp(report.end_time_s, config)}",
            f"  Clips from {contributors}.",
            f"  {report.detail}",
        ]
    return "\n".join(lines)


def _format_version_title(number: int, selection: "VersionSelection") -> str:
    """Return "Version `number`", marked as served or pinned if it is selected."""
    if number != selection.number:
        return f"Version {number}"
    return f"Version {number} ({'pinned' if selection.is_pinned else 'served'})"


def _print_selection(result: "SelectionResult") -> None:
    """Print which version is now selected, and for how long."""
    selection = result.selection
    duration = "until `cefhri models unpin`" if selection.is_pinned else "until a night makes a better one"
    message = f"Cells are to serve version {selection.number}, {duration}."
    if not result.is_coordinator_running:
        message += " They will hear of it when the coordinator is started."
    print(message)
