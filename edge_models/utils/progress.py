"""Progress reporting for long loops, independent of any display."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")

ProgressTracker = Callable[[Sequence[Any], str], Iterable[Any]]
"""Takes the items of a loop and a description of it, and yields those items while it reports progress."""


def track_silently(items: Sequence[_Item], description: str) -> Sequence[_Item]:
    """Return `items` without reporting anything. This is the default `ProgressTracker`."""
    return items
