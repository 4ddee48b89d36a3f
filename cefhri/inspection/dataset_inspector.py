"""Inspecting a dataset: decoding every clip once, to report its contents and any train-val leakage."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cefhri.config.settings import load_config
from cefhri.datasets import resolve_read_options
from cefhri.inspection.clip_scan import ScannedClip, find_duplicate_clips, scan_clip
from cefhri.inspection.contact_sheet import validate_sheet_path, write_contact_sheet
from cefhri.inspection.report import InspectionReport
from edge_models.datasets import (
    Dataset,
    DatasetOptions,
    SkippedFile,
    create_actions,
    group_by_subset,
    load_dataset,
)
from edge_models.datasets.overlap import DEFAULT_PERSON_PATTERN, get_person_id
from edge_models.errors import DatasetError, InvalidArgumentError
from edge_models.schema import Sampling, normalize_label
from edge_models.utils.cpu import count_cores
from edge_models.utils.progress import ProgressTracker, track_silently

# Inspection loads no backbone, so it assumes this input size unless the config sets one.
DEFAULT_IMAGE_SIZE = 224


def inspect_datasets(
    source: Path,
    val_path: Path | None = None,
    *,
    sheet_path: Path,
    person_regex: str | None = None,
    region: str | None = None,
    topic: str | None = None,
    frame_rate_hz: float | None = None,
    video_directory: Path | None = None,
    label_column: str | None = None,
    config_path: Path | None = None,
    track_progress: ProgressTracker = track_silently,
    on_skipped: Callable[[list[SkippedFile]], object] | None = None,
) -> InspectionReport:
    """Decode every clip of `source` and `val_path`, write a contact sheet to `sheet_path`, and report.

    Without `val_path`, the subsets of `source` are compared. `person_regex` finds the person in a file name.
    `on_skipped` receives the skipped files once all are known, even if no clip is readable. The other
    arguments are those of `resolve_read_options` and `DatasetOptions`.

    Raises:
        InvalidArgumentError: `sheet_path`, `person_regex`, `region` or `frame_rate_hz` is invalid.
        DatasetError: A dataset cannot be loaded, or none of the videos can be read.
    """
    validate_sheet_path(sheet_path)
    person_pattern = _compile_person_pattern(person_regex)
    config = load_config(config_path)
    read_options = resolve_read_options(config.cell, region=region, topic=topic, frame_rate_hz=frame_rate_hz)
    datasets = _load_subsets(source, val_path, DatasetOptions(read_options, video_directory, label_column))
    sampling = Sampling(
        sample_rate_hz=config.model_spec.sample_rate_hz, size=config.model.image_size or DEFAULT_IMAGE_SIZE
    )

    clips, skipped = _scan_datasets(datasets, sampling, track_progress)
    if on_skipped:
        on_skipped(skipped)
    if not clips:
        raise DatasetError(f"None of the videos can be read. The first: {skipped[0].reason}")

    clips_by_action = _group_by_action(clips)
    videos_by_action = {name: [clip.video for clip in group] for name, group in clips_by_action.items()}
    write_contact_sheet(videos_by_action, sampling, sheet_path)
    train_clips = [clip for clip in clips if clip.subset == "train"]
    val_clips = [clip for clip in clips if clip.subset == "val"]
    return InspectionReport(
        subsets=list(datasets),
        clips=clips,
        clips_by_action=clips_by_action,
        sample_rate_hz=sampling.sample_rate_hz,
        duplicates=find_duplicate_clips(train_clips, val_clips),
        shared_people=_find_shared_people(train_clips, val_clips, person_pattern),
        skipped=skipped,
        sheet_path=sheet_path,
    )


def _compile_person_pattern(person_regex: str | None) -> re.Pattern[str]:
    """Compile `person_regex`, or return the default pattern if it is None or empty."""
    try:
        return re.compile(person_regex) if person_regex else DEFAULT_PERSON_PATTERN
    except re.error as error:
        raise InvalidArgumentError(
            f"{person_regex!r} is not a regular expression ({error}).", hint="Correct --people."
        ) from error


def _load_subsets(source: Path, val_path: Path | None, options: DatasetOptions) -> dict[str, Dataset]:
    """Load `source` as `train` and `val_path` as `val`, or without `val_path` the subsets of `source`."""
    if val_path is None:
        return group_by_subset(load_dataset(source, options))
    return {"train": load_dataset(source, options, "train"), "val": load_dataset(val_path, options, "val")}


def _scan_datasets(
    datasets: Mapping[str, Dataset], sampling: Sampling, track_progress: ProgressTracker
) -> tuple[list[ScannedClip], list[SkippedFile]]:
    """Decode all clips on a thread for each core, and return the readable ones and all skipped files."""
    clips = []
    skipped = [file for dataset in datasets.values() for file in dataset.skipped]
    executor = ThreadPoolExecutor(count_cores())
    try:
        futures = [
            executor.submit(scan_clip, subset, video, sampling)
            for subset, dataset in datasets.items()
            for video in dataset.videos
        ]
        for future in track_progress(futures, "Reading"):
            result = future.result()
            if isinstance(result, ScannedClip):
                clips.append(result)
            else:
                skipped.append(result)
    finally:
        # Leaving a `with` block would make an interrupt wait for every queued clip.
        executor.shutdown(wait=False, cancel_futures=True)
    return clips, skipped


def _group_by_action(clips: Sequence[ScannedClip]) -> dict[str, list[ScannedClip]]:
    """Group `clips` by their normalized label, under its first spelling."""
    names_by_id = {action.id: action.name for action in create_actions(clip.video.label for clip in clips)}
    groups = defaultdict(list)
    for clip in clips:
        label = clip.video.label
        groups[names_by_id.get(normalize_label(label), label)].append(clip)
    return dict(groups)


def _find_shared_people(
    train_clips: Sequence[ScannedClip], val_clips: Sequence[ScannedClip], person_pattern: re.Pattern[str]
) -> list[str] | None:
    """List the people who appear in both sets, or return None if either set identifies nobody."""

    def collect_person_ids(clips: Sequence[ScannedClip]) -> set[str]:
        person_ids = {
            get_person_id(clip.video.person, clip.video.path.name, person_pattern) for clip in clips
        }
        return person_ids - {""}

    train_people = collect_person_ids(train_clips)
    val_people = collect_person_ids(val_clips)
    if not (train_people and val_people):
        return None
    return sorted(train_people & val_people)
