"""The use case of `cefhri clips import`. Unlike `operations.clips`, it needs the video libraries."""

from pathlib import Path
from typing import NamedTuple

from cefhri.config.settings import Config
from cefhri.datasets import resolve_read_options
from cefhri.storage.cell import open_clip_store, open_model_store, resolve_cell_name
from cefhri.storage.importing import import_videos
from edge_models.datasets import DatasetOptions, SkippedFile, load_dataset
from edge_models.inference.framing_policy import survey_framing
from edge_models.utils.progress import ProgressTracker, track_silently


class ImportResult(NamedTuple):
    """The number of videos that are now in the store, and the files that could not be imported."""

    imported_count: int
    skipped_files: list[SkippedFile]


def import_dataset(
    config: Config,
    dataset_path: Path,
    cell: str | None = None,
    *,
    region: str | None = None,
    topic: str | None = None,
    frame_rate_hz: float | None = None,
    video_directory: Path | None = None,
    label_column: str | None = None,
    track_progress: ProgressTracker = track_silently,
) -> ImportResult:
    """Import the labelled videos at `dataset_path` into `cell`, which is created if the dataset is valid.

    The keyword arguments are those of `resolve_read_options` and `DatasetOptions`.

    Raises:
        DatasetError: The dataset cannot be parsed.
        StoreFullError: The cell's clip store has no room.
    """
    read_options = resolve_read_options(config.cell, region=region, topic=topic, frame_rate_hz=frame_rate_hz)
    dataset = load_dataset(dataset_path, DatasetOptions(read_options, video_directory, label_column))
    cell = resolve_cell_name(config, cell, create=True)
    clip_store = open_clip_store(config, cell)
    manifest = open_model_store(config, cell).base_model.manifest
    framing = survey_framing([video.source for video in dataset.videos], manifest, config.cell)
    videos = track_progress(dataset.videos, "Importing")
    failed_files = import_videos(clip_store, videos, manifest, framing, config.cell)
    return ImportResult(len(dataset.videos) - len(failed_files), dataset.skipped + failed_files)
