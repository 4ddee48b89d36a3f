"""Finding the cells on this machine and opening their stores."""

from cefhri.config.settings import DEFAULT_CELL, Config
from cefhri.storage import paths
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.model_store import ModelStore
from edge_models.errors import InvalidArgumentError


def open_clip_store(config: Config, cell: str, *, is_lazy: bool = False) -> ClipStore:
    """Open the clip store of `cell`, creating it if necessary. For `is_lazy`, see `ClipIndex`."""
    return ClipStore(config.get_cell_directory(cell), config.cell.buffer_mb, is_lazy=is_lazy)


def open_model_store(config: Config, cell: str) -> ModelStore:
    """Open the model store of `cell`.

    The first call on a machine downloads the backbone and builds the base model.
    """
    # Imported lazily so that a coordinator, and labelling clips, work without the model's libraries.
    from edge_models.export.build_cache import load_or_build_base_model

    return ModelStore(config.get_cell_directory(cell), load_or_build_base_model(config.model_spec))


def list_local_cells(config: Config) -> list[str]:
    """Return the sorted names of the cells that have a clip store or credentials on this machine."""
    cells_directory = config.get_cell_directory(DEFAULT_CELL).parent
    return sorted(
        directory.name
        for directory in cells_directory.glob("*/")
        if (directory / paths.CLIP_DATABASE).exists()
        or (directory / paths.CREDENTIALS_DIRECTORY).exists()
        or paths.has_clip_data(directory)
    )


def resolve_cell_name(config: Config, requested_name: str | None, *, create: bool = False) -> str:
    """Return `requested_name`, or else the name of the only local cell, or else the default name.

    Raises:
        InvalidArgumentError: There are several cells and none is requested, or the cell does not exist and
            `create` is false.
    """
    local_cells = list_local_cells(config)
    if requested_name is None and len(local_cells) > 1:
        raise InvalidArgumentError(
            f"This machine has the cells {', '.join(local_cells)}.", hint="Choose one with --cell."
        )
    cell = requested_name or next(iter(local_cells), DEFAULT_CELL)
    if create or cell in local_cells:
        return cell
    if local_cells:
        hint = f"Use one of: {', '.join(local_cells)}."
    else:
        hint = "Give the --config that the cell runs with."
    cells_directory = config.get_cell_directory(DEFAULT_CELL).parent
    raise InvalidArgumentError(f"There is no cell {cell!r} in {cells_directory}.", hint=hint)
