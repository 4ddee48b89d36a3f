"""Validation of the arguments of `Recognizer`. Each function raises InvalidArgumentError."""

import contextlib
import math
import numbers
import reprlib
from collections.abc import Iterable

import numpy as np
from pydantic import ValidationError

from cefhri.config.cell import CellConfig
from edge_models.datasets import create_actions
from edge_models.errors import InvalidArgumentError
from edge_models.schema import Action


def validate_frame(rgb: object) -> None:
    """Raise unless `rgb` is a non-empty uint8 array [height, width, 3]."""
    hint = "Give a uint8 NumPy array of shape (height, width, 3), in RGB order."
    if not isinstance(rgb, np.ndarray):
        raise InvalidArgumentError(f"rgb has the type {type(rgb).__name__}.", hint=hint)
    if rgb.dtype != np.uint8:
        raise InvalidArgumentError(f"rgb has the dtype {rgb.dtype}.", hint=hint)
    if rgb.ndim != 3 or rgb.shape[2] != 3:
        raise InvalidArgumentError(f"rgb has the shape {rgb.shape}.", hint=hint)
    if rgb.size == 0:
        raise InvalidArgumentError(f"rgb is empty: it has the shape {rgb.shape}.", hint=hint)


def parse_time(time_s: object) -> float:
    """Return `time_s` as a float, or raise unless it is a finite real number."""
    if isinstance(time_s, numbers.Real) and not isinstance(time_s, bool):
        with contextlib.suppress(OverflowError):
            if math.isfinite(time_s):
                return float(time_s)
    raise InvalidArgumentError(
        f"time_s={reprlib.repr(time_s)} is not a finite number.",
        hint="Give the frame's timestamp in seconds.",
    )


def parse_labels(labels: Iterable[str]) -> tuple[Action, ...]:
    """Return one action for each distinct name in `labels`, or raise unless there are at least two."""
    names = list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(
            f"labels={reprlib.repr(labels)} is not a list of strings.",
            hint='Give names such as ["walking", "waving"].',
        )
    actions = create_actions(names)
    if len(actions) < 2:
        raise InvalidArgumentError(
            f"The labels {reprlib.repr(names)} have fewer than two distinct names.",
            hint="Give at least two. --labels takes them with commas: walking,waving.",
        )
    return actions


def override_cell_config(cell_config: CellConfig, **overrides: object) -> CellConfig:
    """Return a copy of `cell_config` with those of `overrides` that are not None, after validating them."""
    settings = {name: value for name, value in overrides.items() if value is not None}
    try:
        validated = CellConfig.model_validate(settings)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        # A union type reports one error for each of its members.
        rules = [details["msg"] for details in error.errors() if details["loc"][0] == name]
        raise InvalidArgumentError(
            f"{name}={reprlib.repr(settings[name])} is invalid.", hint=f"{', or: '.join(rules)}."
        ) from error
    return cell_config.model_copy(update={name: getattr(validated, name) for name in settings})
