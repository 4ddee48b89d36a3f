"""Searching a directory tree for video sources or images."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from edge_models.video.source import MEDIA_SUFFIXES, is_bag, is_image_file, list_frame_files

MAX_DIRECTORY_DEPTH = 8
# Hidden files, and the metadata of macOS archives, Synology NAS drives and Windows.
_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")

log = logging.getLogger(__name__)


def list_subdirectories(directory: Path) -> list[Path]:
    """List the visible subdirectories of `directory`, sorted."""
    return [path for path in _list_visible_entries(directory) if path.is_dir()]


def find_video_sources(directory: Path, max_depth: int = MAX_DIRECTORY_DEPTH) -> Iterator[Path]:
    """Yield the videos, images, bags and directories of frames under `directory`, in sorted order.

    A bag or a directory of frames is one source. With a `max_depth` of 0, no subdirectory is entered.
    """
    for path in _list_visible_entries(directory):
        if not path.is_dir():
            if _has_listed_suffix(path):
                yield path
        elif is_bag(path):
            yield path
        elif max_depth and not _is_link_to_ancestor(path, directory):
            contents = list(find_video_sources(path, max_depth - 1))
            if _is_frame_directory(path, contents):
                yield path
            else:
                yield from contents


def find_images(directory: Path, max_depth: int = MAX_DIRECTORY_DEPTH) -> Iterator[Path]:
    """Yield every image file under `directory` in sorted order, even those that are numbered like frames."""
    for path in _list_visible_entries(directory):
        if is_image_file(path):
            yield path
        elif max_depth and path.is_dir() and not _is_link_to_ancestor(path, directory):
            yield from find_images(path, max_depth - 1)


def find_unlisted_files(directory: Path, max_depth: int = MAX_DIRECTORY_DEPTH) -> Iterator[Path]:
    """Yield the files under `directory` whose suffix is not one of `MEDIA_SUFFIXES`, except those of bags.

    A directory that cannot be listed is yielded itself.
    """
    if not _is_listable(directory):
        yield directory
        return
    for path in _list_visible_entries(directory):
        if not path.is_dir():
            if not _has_listed_suffix(path):
                yield path
        elif max_depth and not is_bag(path) and not _is_link_to_ancestor(path, directory):
            yield from find_unlisted_files(path, max_depth - 1)


def consists_of_images(source_path: Path) -> bool:
    """Return whether a path from `find_video_sources` is an image or a directory of frames."""
    return is_image_file(source_path) or (source_path.is_dir() and not is_bag(source_path))


def _has_listed_suffix(path: Path) -> bool:
    """Return whether the name of the file `path` is that of a video, an image or a bag's storage file."""
    return path.suffix.lower() in MEDIA_SUFFIXES or is_bag(path)


def _is_frame_directory(directory: Path, contents: Sequence[Path]) -> bool:
    """Return whether `directory` is one clip of numbered images, given the sources in it as `contents`."""
    direct_image_count = sum(path.parent == directory and is_image_file(path) for path in contents)
    if not direct_image_count or not all(map(consists_of_images, contents)):
        return False
    # Beside its frames it may have subdirectories of other images, such as depth maps.
    min_frame_count = 1 if direct_image_count == len(contents) else 2
    return len(list_frame_files(directory)) >= min_frame_count


def _is_link_to_ancestor(path: Path, parent: Path) -> bool:
    """Return whether `path` links to a directory on the way to its `parent`, which would form a cycle."""
    if not path.is_symlink():
        return False
    parent, target = Path(os.path.normpath(parent.absolute())), path.resolve()
    return any(ancestor.resolve().is_relative_to(target) for ancestor in (parent, *parent.parents))


def _is_listable(directory: Path) -> bool:
    """Return whether this user may list `directory` and open its entries."""
    return os.access(directory, os.R_OK | os.X_OK)


def _list_visible_entries(directory: Path) -> list[Path]:
    """List `directory`, sorted and without ignored names. If it is unreadable, warn and return nothing."""
    if not _is_listable(directory):
        log.warning("%s is skipped, since you do not have permission to read it.", directory)
        return []
    return sorted(path for path in directory.iterdir() if not path.name.startswith(_IGNORED_PREFIXES))
