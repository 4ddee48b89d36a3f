"""Validation of the arguments that several functions of the Python API share."""

import os
import reprlib
from pathlib import Path

from cefhri.config.settings import Config, load_config
from edge_models.errors import InvalidArgumentError

PathArgument = str | os.PathLike[str]


def parse_path(parameter_name: str, value: object) -> Path:
    """Return `value` as a Path, or raise InvalidArgumentError with `parameter_name` in its message."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidArgumentError(
            f"{parameter_name}={reprlib.repr(value)} is not a path.",
            hint="Give a non-empty str or os.PathLike.",
        )
    return Path(text)


def parse_config(config: Config | PathArgument | None) -> Config:
    """Return the `Config` that a `config` argument stands for. None stands for the defaults.

    Raises:
        InvalidArgumentError: `config` is neither a `Config`, a path nor None.
        ConfigError: The file is missing or invalid.
    """
    if isinstance(config, Config):
        return config
    return load_config(None if config is None else parse_path("config", config))
