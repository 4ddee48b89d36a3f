"""The commands `cefhri labels export` and `cefhri labels import`."""

from pathlib import Path
from typing import Annotated

import typer

from cefhri.cli.options import AsJson, CellName, ConfigFile, open_cell_store
from cefhri.cli.output import print_result

app = typer.Typer(
    help="Exchange a cell's labels with a spreadsheet or Label Studio.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("export")
def export_cell_labels(file: Path, cell: CellName = None, config_path: ConfigFile = None) -> None:
    """Write every clip's label: as .csv, or for Label Studio its tasks as .json and its interface as .xml."""
    from cefhri.labelling.label_files import write_label_file

    config, store = open_cell_store(config_path, cell)
    write_label_file(store, config, file)
    print(f"Wrote {file}.")


@app.command("import")
def import_cell_labels(
    file: Path,
    replace: Annotated[
        bool, typer.Option("--replace", help="Also change labels that people gave here.")
    ] = False,
    cell: CellName = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Take the labels from a CSV file, or from Label Studio's .json."""
    from cefhri.labelling.label_files import import_label_file

    config, store = open_cell_store(config_path, cell)
    result = import_label_file(store, config, file, replace=replace)
    fields = {
        "changed": result.changed_count,
        "same": result.unchanged_count,
        "missing": result.missing_locations,
    }
    print_result(as_json, fields, result.summary)
