"""Importing labelled videos into a cell's clip store."""

import hashlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cefhri.config.settings import Config
from cefhri.storage.cell import open_clip_store
from cefhri.storage.clip import MAX_CLIP_DURATION_S
from cefhri.storage.clip_store import ClipStore
from edge_models.datasets import LabelledVideo, SkippedFile
from edge_models.errors import InvalidArgumentError, VideoError
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.heads import find_idle_index
from edge_models.inference.framing_policy import create_scene_analyzer
from edge_models.schema import Array, Framing, Manifest, RuntimeConfig, find_action
from edge_models.tracking.framing import FramingClassifier
from edge_models.video.person_clips import (
    ClipFrames,
    has_geometry,
    iter_primary_crops,
    load_stored_clip,
    select_longest_track,
)
from edge_models.video.reader import sample_frames
from edge_models.video.source import VideoSource


class _SpooledClip(NamedTuple):
    """An encoded clip in the temporary file of an import."""

    size_bytes: int
    duration_s: float
    import_digest: str
    framing: Framing


def import_videos(
    clip_store: ClipStore,
    videos: Iterable[LabelledVideo],
    manifest: Manifest,
    framing: Framing = "frame",
    runtime: RuntimeConfig | None = None,
) -> list[SkippedFile]:
    """Store each video as labelled clips, preprocessed as `manifest` specifies.

    A video longer than `MAX_CLIP_DURATION_S` becomes several clips. With the `framing` `people`, they are
    crops of its primary person, whom the detector finds on the device of `runtime`.

    Returns:
        The videos that were skipped because they are unreadable, show nobody to crop, or have a label that is
        not one of the actions.

    Raises:
        StoreFullError: The store has no room. The videos before that one remain imported.
    """
    skipped_files = []
    for video in videos:
        try:
            _import_video(clip_store, video, manifest, framing, runtime or RuntimeConfig())
        except (InvalidArgumentError, VideoError) as error:
            skipped_files.append(SkippedFile(video.path, str(error)))
    return skipped_files


def _import_video(
    clip_store: ClipStore, video: LabelledVideo, manifest: Manifest, framing: Framing, runtime: RuntimeConfig
) -> None:
    """Store the clips of one video after all of it has been read, so that a corrupted file adds none."""
    action = find_action(manifest.labels, video.label)
    rate_hz = manifest.preprocessing.sample_rate_hz
    spooled_clips = []
    with tempfile.TemporaryFile(dir=clip_store.directory) as spool_file:
        is_idle = find_idle_index([action]) is not None
        for frames, hashed_frames in _read_clips(video.source, manifest, framing, runtime, is_idle=is_idle):
            import_digest = hashlib.sha256(b"".join(frame.tobytes() for frame in hashed_frames)).hexdigest()
            size_bytes = spool_file.write(frames.encode(rate_hz))
            spooled_clips.append(
                _SpooledClip(size_bytes, len(frames.pixels) / rate_hz, import_digest, frames.framing)
            )
        if not spooled_clips:
            raise VideoError(
                f"Nobody was found in {video.source}.",
                hint="Check `cell.zones` and `cell.masks`, or set `cell.framing` to `frame`.",
            )
        spool_file.seek(0)
        for size_bytes, duration_s, import_digest, clip_framing in spooled_clips:
            mp4 = spool_file.read(size_bytes)
            clip_store.add_clip(
                mp4, duration_s, label=action.id, import_digest=import_digest, framing=clip_framing
            )


def _read_clips(
    source: VideoSource, manifest: Manifest, framing: Framing, runtime: RuntimeConfig, *, is_idle: bool
) -> Iterator[tuple[ClipFrames, Iterable[Array]]]:
    """Yield each clip of `source`, with the frames that identify it in either framing.

    A clip has the primary person's crops, or whole frames for a close-up or an empty scene that `is_idle`. A
    cell's own file of crops keeps its boxes.
    """
    preprocessing = manifest.preprocessing
    if source.span is None and has_geometry(source.path):
        stored_clip = load_stored_clip(source.path, preprocessing, "people")
        yield stored_clip, stored_clip.pixels
        return
    analyzer = create_scene_analyzer(
        manifest, FramingClassifier(framing), source.read_options.tracking, runtime
    )
    samples = sample_frames(source, preprocessing, analyzer)
    while chunk := list(itertools.islice(samples, round(MAX_CLIP_DURATION_S * preprocessing.sample_rate_hz))):
        whole_frames = [sample.pixels for sample in chunk]
        if crops := select_longest_track(iter_primary_crops(chunk)):
            yield ClipFrames.from_crops(crops), whole_frames
        elif is_idle or framing == "frame":
            yield ClipFrames(np.stack(whole_frames)), whole_frames


def generate_cell_names(count: int) -> list[str]:
    """Return the names `cell1` to `cell<count>`."""
    return [f"cell{number}" for number in range(1, count + 1)]


def populate_cells(
    config: Config, partitions: Sequence[Iterable[LabelledVideo]], framing: Framing = "frame"
) -> tuple[list[str], list[SkippedFile]]:
    """Import each partition into a cell of its own, and return the cells' names and the skipped videos."""
    cell_names = generate_cell_names(len(partitions))
    manifest = load_or_build_base_model(config.model_spec).manifest
    skipped_files = []
    for cell, videos in zip(cell_names, partitions, strict=True):
        skipped_files += import_videos(open_clip_store(config, cell), videos, manifest, framing, config.cell)
    return cell_names, skipped_files
