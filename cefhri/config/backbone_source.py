"""Resolving a backbone argument, which is a Hugging Face name or a local directory."""

import os
from pathlib import Path


def resolve_backbone(source: str | os.PathLike[str] | None) -> str | None:
    """Return `source` as an absolute path if it is a local directory, and otherwise unchanged.

    A source is local if it is an existing directory or starts with `.` or `/`.
    """
    if source is None:
        return None
    name = os.fspath(source)
    if name and (Path(name).is_dir() or name.startswith((".", "/"))):
        return str(Path(name).resolve())
    return name
