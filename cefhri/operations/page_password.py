"""Setting the password of the plant's or a cell's page: what `cefhri password` does."""

from collections.abc import Callable

from cefhri.config.settings import Config
from cefhri.federation.coordinator_service import open_authority
from cefhri.storage.cell import open_clip_store, resolve_cell_name
from fl_coordinator.web.password import PasswordFile, generate_password


def reset_page_password(
    config: Config, cell: str | None = None, read_password: Callable[[], str] | None = None
) -> str:
    """Set and return a new password for the page of `cell`, by default for the plant's. All sessions end.

    The password is generated, unless `read_password` is given. That is called only if the page exists.

    Raises:
        CefhriError: If `cell` is not on this machine.
        CredentialsError: If the plant is not on this machine, or the password's length is invalid.
    """
    if cell:
        # Opening the store closes the cell's directory to other users.
        directory = open_clip_store(config, resolve_cell_name(config, cell, create=False)).directory
    else:
        open_authority(config).close()
        directory = config.coordinator_directory
    password = read_password() if read_password else generate_password()
    PasswordFile(directory).set_password(password)
    return password
