"""Export and import of a cell's labels, as CSV or in Label Studio's formats."""

from pathlib import Path
from typing import Literal, cast, get_args

from cefhri.config.settings import Config
from cefhri.labelling.csv_format import export_csv, parse_csv
from cefhri.labelling.label_import import ImportResult, apply_label_records
from cefhri.labelling.label_studio import export_interface, export_tasks, parse_tasks
from cefhri.storage.clip_store import ClipStore
from edge_models.errors import InvalidArgumentError
from edge_models.utils.files import atomic_write
from edge_models.utils.tables import MAX_FILE_BYTES, decode_text

ExportFormat = Literal["csv", "json", "xml"]
"""A spreadsheet, Label Studio's tasks, or Label Studio's labelling interface."""


def export_labels(store: ClipStore, config: Config, export_format: ExportFormat) -> bytes:
    """Return the content of an exported file."""
    if export_format == "csv":
        return export_csv(store, config.actions, config.night.tzinfo)
    if export_format == "json":
        return export_tasks(store, config.actions)
    return export_interface(config.actions, config.model_spec.sample_rate_hz)


def import_labels(
    store: ClipStore, config: Config, filename: str, content: bytes, *, replace: bool = False
) -> ImportResult:
    """Import `content` atomically: as Label Studio's tasks if `filename` ends in .json, and otherwise as CSV.

    Raises:
        DatasetError: `content` is invalid, or would change an operator's annotation and `replace` is false.
    """
    parse_records = parse_tasks if filename.lower().endswith(".json") else parse_csv
    return apply_label_records(store, config.actions, parse_records(decode_text(content)), replace=replace)


def write_label_file(store: ClipStore, config: Config, path: Path) -> None:
    """Export to the new file `path`, in the format that its suffix names.

    Raises:
        InvalidArgumentError: The suffix is not an `ExportFormat`, or `path` exists.
    """
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in get_args(ExportFormat):
        raise InvalidArgumentError(
            f"{path} does not say which format to write.", hint="End its name in .csv, .json or .xml."
        )
    if path.exists():
        raise InvalidArgumentError(
            f"{path} exists already, and may hold somebody's work.", hint="Give a new name."
        )
    with atomic_write(path.absolute()) as temporary_path:
        temporary_path.write_bytes(export_labels(store, config, cast(ExportFormat, suffix)))


def import_label_file(store: ClipStore, config: Config, path: Path, *, replace: bool = False) -> ImportResult:
    """Import the file at `path`, as `import_labels` does."""
    with path.open("rb") as file:
        # One byte over the limit is enough for `decode_text` to refuse a larger file.
        content = file.read(MAX_FILE_BYTES + 1)
    return import_labels(store, config, path.name, content, replace=replace)
