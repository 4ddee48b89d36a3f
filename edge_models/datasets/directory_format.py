"""Datasets with one directory for each action, which holds videos, bags, directories of frames or images."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from edge_models.datasets.discovery import (
    MAX_DIRECTORY_DEPTH,
    consists_of_images,
    find_unlisted_files,
    find_video_sources,
    list_subdirectories,
)
from edge_models.datasets.records import Dataset, LabelledVideo, SkippedFile
from edge_models.datasets.unlisted_files import classify_unlisted_file, describe_access_error
from edge_models.errors import DatasetError
from edge_models.video.rosbag.layout import has_metadata
from edge_models.video.source import VideoSource, is_bag, is_image_file, list_frame_files

# The names that file managers and media tools give to the images they add, and to directories of them.
_THUMBNAIL_NAMES = {"cover", "folder", "poster", "preview", "thumb", "thumbnail"}

log = logging.getLogger(__name__)


def load_labelled_directory(root: Path) -> list[LabelledVideo]:
    """Return the clips of `scan_labelled_directory`, and log a warning for each skipped file."""
    dataset = scan_labelled_directory(root)
    _log_skipped(dataset.skipped)
    return dataset.videos


def scan_labelled_directory(root: Path) -> Dataset:
    """List the clips at any depth under each `root/<label>/`, and the possible recordings that are skipped.

    An image is a clip only if it lies directly in an action's directory that holds nothing but images. Other
    images are summarized in a warning.

    Raises:
        DatasetError: `root` is not a directory, or holds no clip.
    """
    if not root.is_dir():
        raise DatasetError(
            f"There is no directory at {root}.", hint="Give one that holds a directory of videos per action."
        )
    paths_by_directory = {}
    skipped = []
    for directory in list_subdirectories(root):
        if not _is_complete_bag(directory):
            paths_by_directory[directory], unknown_files = _find_sources(directory)
            skipped += unknown_files
    skipped += list_unassigned_recordings(root)
    videos = []
    excluded_by_reason = defaultdict(list)
    for path, label, exclusion_reason in _classify_paths(paths_by_directory):
        if exclusion_reason:
            excluded_by_reason[exclusion_reason].append(path)
        else:
            videos.append(LabelledVideo(path, label))
    warnings = [
        f"{paths[0]} ({len(paths)} such in all) is not used, since {reason}"
        for reason, paths in excluded_by_reason.items()
    ]
    if not videos:
        causes = [*(file.reason for file in skipped), *warnings]
        raise DatasetError(
            " ".join([f"{root} holds no labelled videos or images.", *causes[:1]]),
            hint=f"Lay them out as {root}/<action>/<clip>.mp4, or give a list of their labels.",
        )
    for warning in warnings:
        log.warning("%s", warning)
    return Dataset(videos, skipped)


def list_unassigned_recordings(root: Path) -> list[SkippedFile]:
    """List the recordings directly in `root`, which have no label, and its dangling links."""
    paths, unreadable_files = _find_sources(root, max_depth=0)
    return [file for file in unreadable_files if not file.path.exists()] + [
        SkippedFile(path, f"{path} is not used, since it is in no action's directory.")
        for path in paths
        if (_is_complete_bag(path) if path.is_dir() else not is_image_file(path))
    ]


def load_unlabelled_directory(root: Path) -> list[VideoSource]:
    """List every source under `root` except single images, or raise `DatasetError` if there is none."""
    paths, unknown_files = _find_sources(root) if root.is_dir() else ([], [])
    _log_skipped(unknown_files)
    sources = [VideoSource(path) for path in paths if not is_image_file(path)]
    if not sources:
        raise DatasetError(f"{root} is not a directory with videos in it.", hint="Give one that is.")
    return sources


def _find_sources(
    directory: Path, max_depth: int = MAX_DIRECTORY_DEPTH
) -> tuple[list[Path], list[SkippedFile]]:
    """Return the sorted sources under `directory`, of any suffix, and what is unreadable there."""
    paths = list(find_video_sources(directory, max_depth))
    unknown_files = []
    for path in find_unlisted_files(directory, max_depth):
        kind = classify_unlisted_file(path)
        if reason := describe_access_error(path):
            unknown_files.append(SkippedFile(path, reason))
        elif kind == "video":
            paths.append(path)
        elif kind == "unknown":
            unknown_files.append(SkippedFile(path, f"{path} is not a video in a format that can be read."))
    return sorted(paths), unknown_files


def _is_complete_bag(directory: Path) -> bool:
    """Return whether `directory` is a bag with metadata. Without, `wave/wave_0.mcap` is a clip of `wave`."""
    return has_metadata(directory) and is_bag(directory)


def _log_skipped(skipped: Sequence[SkippedFile]) -> None:
    """Log the reason of each of `skipped` as a warning."""
    for file in skipped:
        log.warning("%s", file.reason)


def _classify_paths(paths_by_directory: Mapping[Path, list[Path]]) -> Iterator[tuple[Path, str, str | None]]:
    """Yield each action directory's sources as (path, label, exclusion reason). A clip's reason is None."""
    dataset_has_videos = not all(
        is_image_file(path) for paths in paths_by_directory.values() for path in paths
    )
    for directory, paths in paths_by_directory.items():
        if not paths:
            yield directory, directory.name, "it holds no videos or images."
        image_filter = _ImageFilter(directory, paths, dataset_has_videos=dataset_has_videos)
        for path in paths:
            reason = image_filter.get_exclusion_reason(path) if consists_of_images(path) else None
            yield path, directory.name, reason


class _ImageFilter:
    """Distinguishes clips from thumbnails among the images and directories of frames of one action.

    Args:
        directory: The action's directory.
        paths: All the sources under it.
        dataset_has_videos: Whether any action has a source other than single images.
    """

    def __init__(self, directory: Path, paths: Sequence[Path], *, dataset_has_videos: bool) -> None:
        self._directory = directory
        self._is_thumbnail_directory = dataset_has_videos and _is_thumbnail_name(directory.name)
        self._has_videos = not all(map(is_image_file, paths))
        self._video_stems = {
            path.stem for path in paths if not is_image_file(path) and (path.is_file() or is_bag(path))
        }

    def get_exclusion_reason(self, path: Path) -> str | None:
        """Return why an image or a directory of frames is not a clip, to follow "since", or None if it is."""
        if self._is_thumbnail_directory or _is_thumbnail_name(path.stem):
            return "its name is that of a cover or a thumbnail. Rename it if it is a clip."
        if path.is_dir():
            is_derived_from_videos = path.name in self._video_stems or all(
                frame.stem in self._video_stems for frame in list_frame_files(path)
            )
            return "its images are named after videos of its action." if is_derived_from_videos else None
        if path.parent != self._directory:
            return "it is not a numbered frame of a clip. Move single images up into the action's directory."
        if self._has_videos:
            return "it is an image among videos. If it is a clip, move it from <action>/ to <action>_/."
        return None


def _is_thumbnail_name(name: str) -> bool:
    """Return whether `name` is one of `_THUMBNAIL_NAMES` or its plural, in any case."""
    return name.lower().removesuffix("s") in _THUMBNAIL_NAMES
