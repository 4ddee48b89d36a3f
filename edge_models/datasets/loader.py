"""Loading a dataset, or a part of one, in whichever format it has."""

import functools
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from edge_models.datasets.boris_format import parse_boris_entries
from edge_models.datasets.class_names import assign_class_names
from edge_models.datasets.coin_format import parse_coin_entries
from edge_models.datasets.csv_format import parse_csv_entries
from edge_models.datasets.directory_format import list_unassigned_recordings, scan_labelled_directory
from edge_models.datasets.discovery import list_subdirectories
from edge_models.datasets.list_format import parse_list_entries
from edge_models.datasets.path_resolver import PathResolver
from edge_models.datasets.records import Dataset, LabelledVideo, ListEntry, SkippedFile
from edge_models.datasets.subsets import SUBSET_ALIASES, SplitName, get_canonical_subset, select_entries
from edge_models.errors import DatasetError
from edge_models.schema import MAX_ACTIONS, normalize_label
from edge_models.utils.tables import MAX_FILE_BYTES, decode_text
from edge_models.video.source import (
    DEFAULT_FRAME_RATE_HZ,
    MEDIA_SUFFIXES,
    ReadOptions,
    TimeSpan,
    VideoSource,
    is_bag,
)

_ResolvePath = Callable[[str], Path | None]
_MARKUP_START = re.compile(r'\s*(<\?xml|\{\s*")')

log = logging.getLogger(__name__)


class DatasetOptions(NamedTuple):
    """The settings for loading a dataset.

    Attributes:
        read_options: How to read each of its videos.
        video_directory: Where to search for the files that an annotation file names. None is its directory.
        label_column: The column that holds the labels. None selects one by its name.
    """

    read_options: ReadOptions = ReadOptions()
    video_directory: Path | None = None
    label_column: str | None = None


def load_dataset(source: Path, options: DatasetOptions, split: SplitName | None = None) -> Dataset:
    """List the labelled clips of a dataset, without decoding any video.

    Args:
        source: A directory with a subdirectory for each action, or an annotation file. It may end in `#a,b`
            to select those subsets, people or recordings.
        options: How to find and read the videos.
        split: The subset to select if `source` has no `#` selector. None selects all.

    Raises:
        DatasetError: The dataset is missing, malformed or ambiguous, or has no usable clip.
    """
    path, selector = _split_selector(source)
    if not path.exists():
        raise DatasetError(
            f"There is nothing at {path}.", hint="Give a directory of videos per action, or a list."
        )
    if is_bag(path) or (path.is_file() and path.suffix.lower() in MEDIA_SUFFIXES):
        raise DatasetError(
            f"{path} has no labels.",
            hint="Give a CSV of its time spans, or put it in a directory per action.",
        )
    if path.is_dir():
        dataset = _load_directory(path, selector, split)
    else:
        try:
            dataset = _load_annotation_file(path, options, selector, split)
        except DatasetError as error:
            raise DatasetError(f"{path}: {error.message}", hint=error.hint) from error
    _check_action_count(path, dataset.videos)
    if not options.read_options.frame_rate_hz and _has_frame_directory(dataset.videos):
        log.warning(
            "Directories of frames are read at %g frames a second. If that is wrong, give --frame-rate.",
            DEFAULT_FRAME_RATE_HZ,
        )
    videos = [video._replace(read_options=options.read_options) for video in dataset.videos]
    return dataset._replace(videos=videos)


def _split_selector(source: Path) -> tuple[Path, str]:
    """Split `path#selector` into its two parts, unless a file exists whose name includes the `#`."""
    if source.exists() or "#" not in source.name:
        return source, ""
    name, _, selector = source.name.rpartition("#")
    return source.parent / name, selector


def _check_action_count(path: Path, videos: list[LabelledVideo]) -> None:
    """Raise `DatasetError` for over `MAX_ACTIONS` actions, and warn of a directory with only one."""
    labels = {video.label for video in videos}
    action_count = len({normalize_label(label) for label in labels})
    if action_count > MAX_ACTIONS:
        raise DatasetError(
            f"{path} has {action_count:,} actions, and the limit is {MAX_ACTIONS:,}.",
            hint="Check its layout.",
        )
    if action_count == 1 and path.is_dir():
        log.warning(
            "%s has one action, %r. If the actions lie within that, give that directory.",
            path,
            videos[0].label,
        )


def _has_frame_directory(videos: list[LabelledVideo]) -> bool:
    """Return whether any of `videos` is a directory of frames."""
    paths = {video.path for video in videos}
    return any(path.is_dir() and not is_bag(path) for path in paths)


def _load_directory(root: Path, selector: str, split: SplitName | None) -> Dataset:
    """Load the layout `root/<action>/`, or `root/<subset>/<action>/` if directories are named as subsets."""
    directories = list_subdirectories(root)
    subset_directories = [
        directory
        for directory in directories
        if normalize_label(directory.name) in SUBSET_ALIASES and list_subdirectories(directory)
    ]
    # A single match among other directories is an action that happens to be called, say, `test`.
    min_subset_count = 2 if len(directories) > 1 else 1
    if len(subset_directories) < min_subset_count:
        dataset = scan_labelled_directory(root)
        return dataset._replace(videos=select_entries(dataset.videos, selector, split))
    for directory in directories:
        if directory not in subset_directories:
            log.warning(
                "%s is not used, since it is not a subset like %s.", directory, subset_directories[0].name
            )
    subsets = {directory.name: scan_labelled_directory(directory) for directory in subset_directories}
    videos = [video._replace(subset=name) for name, subset in subsets.items() for video in subset.videos]
    videos = select_entries(videos, selector, split)
    selected_names = dict.fromkeys(video.subset for video in videos)
    skipped = [file for name in selected_names for file in subsets[name].skipped]
    return Dataset(videos, skipped + list_unassigned_recordings(root))


def _load_annotation_file(
    path: Path, options: DatasetOptions, selector: str, split: SplitName | None
) -> Dataset:
    """Load the selected clips of a list, a CSV or COIN's JSON. The caller adds `path` to error messages."""
    if options.video_directory and not options.video_directory.is_dir():
        raise DatasetError(f"There is no directory at {options.video_directory}.", hint="Correct --videos.")
    resolve_path = functools.cache(PathResolver(path.parent, options.video_directory).resolve)
    entries = list(_parse_annotation_file(path, options.label_column, resolve_path))
    if not entries:
        raise DatasetError(
            "The file names no videos.",
            hint="Give `path label` lines, or columns such as `path,start,end,label`.",
        )
    selected_entries = select_entries(assign_class_names(entries, path.parent), selector, split)
    dataset = _resolve_entries(selected_entries, resolve_path, path.name)
    if not dataset.videos:
        raise DatasetError(f"None of the entries can be used. The first: {dataset.skipped[0].reason}")
    # Only the selected file names are resolved, because another one may be ambiguous.
    paths_by_name = {entry.file_name: resolve_path(entry.file_name) for entry in selected_entries}
    return dataset._replace(excluded=_find_excluded_spans(entries, paths_by_name, dataset.videos))


def _find_excluded_spans(
    entries: Iterable[ListEntry], paths_by_name: dict[str, Path | None], videos: list[LabelledVideo]
) -> tuple[VideoSource, ...]:
    """Return the valid spans of `entries` whose file is in `paths_by_name`, but that are not in `videos`."""
    selected_clips = {(video.path, video.span) for video in videos}
    return tuple(
        VideoSource(path, entry.span)
        for entry in entries
        if (path := paths_by_name.get(entry.file_name))
        and entry.span
        and entry.span[0] < entry.span[1]
        and (path, entry.span) not in selected_clips
    )


def _parse_annotation_file(
    path: Path, label_column: str | None, resolve_path: _ResolvePath
) -> Iterable[ListEntry]:
    """Detect the format of an annotation file, and return its entries. A new format is added here."""
    with path.open("rb") as file:
        text = decode_text(file.read(MAX_FILE_BYTES + 1))
    if path.suffix.lower() == ".json":
        return parse_coin_entries(text, label_column)
    if _MARKUP_START.match(text):
        raise DatasetError(
            "The file is XML or JSON Lines, which are not read.",
            hint="Convert it to a CSV with the columns `path,start,end,label`.",
        )
    for parse_entries in (parse_boris_entries, parse_csv_entries):
        if (entries := parse_entries(text, label_column)) is not None:
            return entries
    if label_column:
        raise DatasetError(
            "The file has no header with a column of paths, so --label-column names nothing.",
            hint="Give it one, such as `path,label`.",
        )
    return parse_list_entries(text, resolve_path)


def _resolve_entries(entries: Iterable[ListEntry], resolve_path: _ResolvePath, list_name: str) -> Dataset:
    """Convert `entries` to clips, omitting duplicates and recording the unusable ones as skipped.

    Raises:
        DatasetError: Two entries give one clip different labels.
    """
    dataset = Dataset([], [])
    first_entries: dict[tuple[Path, TimeSpan | None, str], ListEntry] = {}
    for entry in entries:
        video_path = resolve_path(entry.file_name)
        if defect := _describe_defect(entry, video_path):
            reason = f"{entry.file_name or 'The row'}, at {entry.location} of {list_name}, {defect}."
            dataset.skipped.append(SkippedFile(Path(entry.file_name), reason))
            continue
        assert video_path and entry.label
        first_entry = first_entries.setdefault((video_path, entry.span, get_canonical_subset(entry)), entry)
        if first_entry is entry:
            dataset.videos.append(
                LabelledVideo(video_path, entry.label, entry.span, entry.person, entry.subset)
            )
        elif normalize_label(first_entry.label or "") != normalize_label(entry.label):
            raise DatasetError(
                f"{entry.file_name} is {first_entry.label!r} at {first_entry.location} "
                f"and {entry.label!r} at {entry.location}.",
                hint="Keep one.",
            )
    return dataset


def _describe_defect(entry: ListEntry, video_path: Path | None) -> str | None:
    """Return a predicate that says why `entry`, resolved to `video_path`, is unusable, or None."""
    if entry.defect:
        return entry.defect
    if not entry.file_name:
        return "names no file"
    if video_path is None:
        return "is not there. If the videos lie elsewhere, give --videos"
    if not entry.label:
        return "has no label"
    if entry.span and not 0 <= entry.span[0] < entry.span[1]:
        return "has no start before its end"
    return None
