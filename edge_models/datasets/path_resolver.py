"""Resolving the file names in an annotation file to paths on disk."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from edge_models.datasets.discovery import find_video_sources
from edge_models.errors import DatasetError
from edge_models.video.rosbag.layout import list_storage_files
from edge_models.video.source import MEDIA_SUFFIXES, VIDEO_SUFFIXES, is_bag, is_image_file, list_frame_files

MAX_SEARCH_DEPTH = 4


class _IndexedPath(NamedTuple):
    """A path on disk, and its normalized components relative to the searched directory."""

    path: Path
    parts: tuple[str, ...]


class PathResolver:
    """Resolves names that may lack their suffix and leading directories, or use backslashes or another case.

    Args:
        list_directory: The annotation file's directory, which is searched if `media_directory` is None.
        media_directory: The directory to search instead.
        option_name: The flag that sets `media_directory`, for error messages.
        find_media: Lists the candidate paths under a directory, down to a given depth.
    """

    def __init__(
        self,
        list_directory: Path,
        media_directory: Path | None,
        *,
        option_name: str = "--videos",
        find_media: Callable[[Path, int], Iterable[Path]] = find_video_sources,
    ) -> None:
        self._root = media_directory or list_directory
        self._is_root_explicit = media_directory is not None
        self._option_name = option_name
        self._find_media = find_media

    def resolve(self, name: str) -> Path | None:
        """Return the path that `name` refers to, or None. Raise `DatasetError` if it matches several."""
        if exact_path := self._resolve_exact_path(name):
            return exact_path
        matches = self._find_partial_matches(name)
        # A video's thumbnail and its directory of extracted frames share its name, and the video wins.
        matches = [path for path in matches if path.is_file() and not is_image_file(path)] or matches
        if len(matches) > 1:
            raise DatasetError(
                f"{name!r} may be {matches[0]} or {matches[1]}.",
                hint=f"Give {self._option_name} the right directory.",
            )
        return matches[0] if matches else None

    def _resolve_exact_path(self, name: str) -> Path | None:
        """Return the source at exactly the path `name` from the root, or None."""
        path = self._root / name.replace("\\", "/")
        with suppress(OSError, ValueError):
            if path.is_file() or is_bag(path):
                return path
            if name and path.is_dir() and list_frame_files(path):
                # Extracted frames have lost their timestamps, so a video of the same name is preferred.
                videos = (path.with_name(path.name + suffix) for suffix in sorted(VIDEO_SUFFIXES))
                return next(filter(Path.is_file, videos), path)
        return None

    def _find_partial_matches(self, name: str) -> list[Path]:
        """List the distinct indexed paths whose trailing components match those of `name`."""
        listed_path = PureWindowsPath(name)
        listed_parts = _normalize_parts(part for part in listed_path.parts if part != listed_path.anchor)
        if not listed_parts:
            return []
        candidates = self._paths_by_stem.get(_remove_media_suffix(listed_parts[-1]), ())
        matches = (
            candidate.path
            for candidate in candidates
            if _is_path_match(listed_parts, candidate.parts, is_absolute=bool(listed_path.anchor))
        )
        return list(dict.fromkeys(matches))

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[_IndexedPath]]:
        """Every candidate path, keyed by its normalized name without the suffix."""
        # UCF101 keeps its lists in a sibling of the videos' directory.
        should_search_parent = not self._is_root_explicit and all(
            is_image_file(path) for path in find_video_sources(self._root, MAX_SEARCH_DEPTH)
        )
        root = self._root.absolute().parent if should_search_parent else self._root
        index: dict[str, list[_IndexedPath]] = defaultdict(list)
        for path in _add_bag_splits(self._find_media(root, MAX_SEARCH_DEPTH)):
            parts = _normalize_parts(path.relative_to(root).parts)
            candidates = index[_remove_media_suffix(parts[-1])]
            candidates.append(_IndexedPath(path, parts))
            if should_search_parent and len(parts) > 1:
                # The list's paths may be relative to that sibling.
                candidates.append(_IndexedPath(path, parts[1:]))
        return index


def _add_bag_splits(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield `paths`, and after a bag's directory its storage files, which a list may name too."""
    for path in paths:
        yield path
        if path.is_dir():
            yield from (split for split in list_storage_files(path) if split.stem != path.name)


def _is_path_match(listed_parts: tuple[str, ...], disk_parts: tuple[str, ...], *, is_absolute: bool) -> bool:
    """Return whether a listed path can denote a path on disk, comparing their components from the end.

    A relative listed path must match in full. An absolute one may come from another machine, so it may have
    additional leading directories.
    """
    *listed_directories, listed_name = listed_parts
    *disk_directories, disk_name = disk_parts
    if listed_name not in (disk_name, _remove_media_suffix(disk_name)):
        return False
    if not is_absolute and len(listed_parts) > len(disk_parts):
        return False
    pairs = zip(reversed(listed_directories), reversed(disk_directories), strict=False)
    return all(listed == on_disk for listed, on_disk in pairs)


def _normalize_parts(parts: Iterable[str]) -> tuple[str, ...]:
    """Apply Unicode NFC normalization and case folding to each path component."""
    return tuple(unicodedata.normalize("NFC", part).casefold() for part in parts)


def _remove_media_suffix(name: str) -> str:
    """Return `name` without its suffix, if that is one of `MEDIA_SUFFIXES`."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in MEDIA_SUFFIXES else name
