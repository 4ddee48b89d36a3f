"""The commands `cefhri page` and `cefhri password`."""

import signal
from contextlib import suppress
from typing import Annotated

import typer

from cefhri.cli.options import CellName, ConfigFile, open_cell_store


def serve_cell_page(
    port: Annotated[
        int | None, typer.Option("--port", min=0, max=65535, help="In place of cell.page.port.")
    ] = None,
    cell: CellName = None,
    config_path: ConfigFile = None,
) -> None:
    """Serve the operator's page of a cell that is not running. It then has no live view."""
    from cefhri.labelling.page import serve_page

    config, clip_store = open_cell_store(config_path, cell)
    with suppress(KeyboardInterrupt), serve_page(config, clip_store.directory.name, port) as url:
        print(f"The operator's page is at {url}", flush=True)
        signal.pause()


def set_page_password(
    cell: Annotated[
        str | None, typer.Option("--cell", help="For that cell's page, and not the plant's.")
    ] = None,
    should_prompt: Annotated[
        bool, typer.Option("--choose", help="Type one, in place of having one made.")
    ] = False,
    config_path: ConfigFile = None,
) -> None:
    """Give a page a new password, which logs everybody out of it."""
    from cefhri.config.settings import load_config
    from cefhri.operations.page_password import reset_page_password

    password = reset_page_password(
        load_config(config_path), cell, _prompt_password if should_prompt else None
    )
    page_owner = cell or "the plant"
    print(f"The password of {page_owner}'s page is {'set.' if should_prompt else password}")


def _prompt_password() -> str:
    """Read a password from the terminal twice, without echo."""
    return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))
