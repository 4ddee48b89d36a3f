"""Forgetting clips at a person's request, which also cuts their frames out of the clips that overlap them.

Consecutive clips share their context frames. A clip from the `label` service overlaps the unlabelled clips of
that moment, and one person's crop can show another person.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.integrity import compute_checksum, read_verified_video
from cefhri.storage.quarantine import delete_quarantined_files
from cefhri.storage.tombstones import append_tombstones, format_successor
from edge_models.errors import VideoError
from edge_models.schema import Array

# A clip that would keep less of its own frames is removed, unless it is labelled and keeps the duration.
MIN_KEPT_FRACTION = 0.5
MIN_LABELLED_DURATION_S = 0.6
# Far below a frame period, and above rounding errors.
_TOLERANCE_S = 0.005
# By the system clock, consecutive clips can overlap this much.
_ARRIVAL_JITTER_S = 0.15
# The cameras of a cell share its ids, so the ids of one camera's consecutive clips differ by up to this.
_MAX_ID_GAP = 8
# In levels of 255, the most that encoding changes the mean of a block of this many pixels a side.
_MAX_BLOCK_DIFFERENCE = 6
_BLOCK_SIZE = 8

_Interval = tuple[float, float]
"""A start and an end, in seconds from the start of a video file."""


class ForgetResult(NamedTuple):
    """The other clips that showed forgotten frames.

    Attributes:
        shortened_clips: Those whose video was cut, as they were before.
        removed_clips: Those of which too little remained.
        uncertain_ids: Unchanged clips of the same moment, whose camera is not known.
        quarantined_paths: The deleted files that a repair had set aside, which may have had those frames.
    """

    shortened_clips: list[Clip]
    removed_clips: list[Clip]
    uncertain_ids: list[int]
    quarantined_paths: list[Path]


def list_dependent_clips(
    clip_store: ClipStore, clips: Sequence[Clip], *, keep_labelled: bool = False
) -> list[Clip]:
    """Return the other clips that `forget_clips` would remove with these arguments. Nothing is changed."""
    overlaps = _OverlapFinder(clip_store, clips).find_overlaps(keep_labelled=keep_labelled)
    return [clip for clip, intervals in overlaps.items() if _select_kept_interval(clip, intervals) is None]


def forget_clips(
    clip_store: ClipStore, clips: Sequence[Clip], *, keep_labelled: bool = False
) -> ForgetResult:
    """Delete `clips`, and their frames from all other clips. After an interruption it can be repeated.

    Args:
        clip_store: The store of `clips`.
        clips: The clips to forget. Their own context frames belong to the clips before them.
        keep_labelled: Whether a labelled clip loses only context frames.
    """
    quarantined_paths = delete_quarantined_files(clip_store.directory) if clips else []
    clip_store.mark_streams_forgotten(position for clip in clips if (position := clip.stream_position))
    finder = _OverlapFinder(clip_store, clips)
    overlaps = finder.find_overlaps(keep_labelled=keep_labelled)
    estimated_clips = clip_store.list_estimated_clips()
    # First, so that a full disk has room for the shortened videos.
    for clip in clips:
        clip_store.get_video_path(clip.id).unlink(missing_ok=True)

    result = ForgetResult([], [], finder.list_uncertain_ids(), quarantined_paths)
    for neighbor, intervals in overlaps.items():
        kept_interval = _select_kept_interval(neighbor, intervals)
        if kept_interval is None:
            result.removed_clips.append(neighbor)
        else:
            _shorten_clip(clip_store, neighbor, *kept_interval)
            result.shortened_clips.append(neighbor)

    removed_ids = {clip.id for clip in (*clips, *result.removed_clips)}
    clip_store.remove_clips(removed_ids)
    # The keys of these clips are unknown, so a restore recognises them by their videos.
    changed_ids = removed_ids | {clip.id for clip in overlaps}
    if checksums := [clip.sha256 for clip in estimated_clips if clip.id in changed_ids and clip.sha256]:
        append_tombstones(clip_store.directory, checksums)
    clip_store.remove_orphaned_files()
    return result


class _OverlapFinder:
    """Finds the frames of the forgotten clips in the store's other clips."""

    def __init__(self, clip_store: ClipStore, forgotten_clips: Sequence[Clip]) -> None:
        self._clip_store = clip_store
        forgotten_ids = {clip.id for clip in forgotten_clips}
        self._other_clips = [
            clip
            for clip in clip_store.list_clips()
            if clip.id not in forgotten_ids and not clip.import_digest
        ]
        recorded_clips = [clip for clip in forgotten_clips if clip.import_digest is None]
        self._recorded_clips_by_id = {clip.id: clip for clip in recorded_clips}
        self._max_duration_s = max((clip.duration_s for clip in recorded_clips), default=0)
        # By stream id, the forgotten clips with their ends. Under None are all of them, by the system clock.
        self._timelines: dict[str | None, list[tuple[float, Clip]]] = defaultdict(list)
        for clip in recorded_clips:
            self._timelines[None].append((clip.recorded_at, clip))
            if position := clip.stream_position:
                self._timelines[position.stream_id].append((position.time_s, clip))
        for timeline in self._timelines.values():
            timeline.sort(key=lambda entry: entry[0])
        self._load_geometry = functools.lru_cache(maxsize=64)(self._read_geometry)
        self._load_boundary_frames = functools.lru_cache(maxsize=64)(self._read_boundary_frames)

    def find_overlaps(self, *, keep_labelled: bool) -> dict[Clip, list[_Interval]]:
        """Return, for each other clip that has any, the intervals to cut out of its video."""
        overlaps = {}
        for clip in self._other_clips:
            limit_s = clip.context_duration_s if keep_labelled and clip.label else clip.video_duration_s
            intervals = [
                (start_s, min(end_s, limit_s))
                for start_s, end_s in self._iter_intervals(clip)
                if start_s < limit_s - _TOLERANCE_S
            ]
            if intervals:
                overlaps[clip] = intervals
        return overlaps

    def list_uncertain_ids(self) -> list[int]:
        """Return the clips whose own frames overlap a forgotten clip in time, if either has no position."""
        return [
            clip.id
            for clip in self._other_clips
            if any(
                not (clip.stream_position and forgotten.stream_position)
                and min(end_s, clip.duration_s) - max(start_s, 0) > _ARRIVAL_JITTER_S
                for forgotten, start_s, end_s in self._iter_candidates(
                    None, clip.recorded_at, clip.duration_s
                )
            )
        ]

    def _iter_intervals(self, clip: Clip) -> Iterator[_Interval]:
        """Yield each interval in which the video of `clip` shows a forgotten clip."""
        if position := clip.stream_position:
            for forgotten, start_s, end_s in self._iter_candidates(*position, clip.video_duration_s):
                if self._shows_person(clip, forgotten, start_s, end_s):
                    yield max(start_s, 0), end_s
        # Without both stream positions, the camera is unknown and the times are inexact. So the whole context
        # goes, and the clip's own frames stay.
        context_end_s = clip.recorded_at - clip.duration_s
        candidates = self._iter_candidates(None, context_end_s, clip.context_duration_s)
        if clip.context_duration_s and (
            any(not (position and forgotten.stream_position) for forgotten, _, _ in candidates)
            or (position is None and self._continues_forgotten_clip(clip))
        ):
            yield 0, clip.context_duration_s

    def _continues_forgotten_clip(self, clip: Clip) -> bool:
        """Return whether the context of `clip` ends with the last frame of a forgotten clip just before it.

        The times miss this if the frames arrived slower than real time, or the system clock was set.
        """
        earlier_clips = map(self._recorded_clips_by_id.get, range(clip.id - 1, clip.id - 1 - _MAX_ID_GAP, -1))
        return any(
            _is_same_frame(self._load_boundary_frames(clip)[0], self._load_boundary_frames(forgotten)[1])
            for forgotten in earlier_clips
            if forgotten and not forgotten.stream_position
        )

    def _read_boundary_frames(self, clip: Clip) -> tuple[Array | None, Array | None]:
        """Return the last context frame and the last frame of `clip`, or None for each if it is damaged."""
        from cefhri.storage.video_files import decode_video

        with suppress(OSError, VideoError, IndexError):
            frames, rate_hz = decode_video(self._clip_store.get_video_path(clip.id).read_bytes())
            return frames.pixels[round(clip.context_duration_s * rate_hz) - 1].copy(), frames.pixels[
                -1
            ].copy()
        return None, None

    def _iter_candidates(
        self, stream_id: str | None, end_s: float, duration_s: float
    ) -> Iterator[tuple[Clip, float, float]]:
        """Yield each forgotten clip within `duration_s` before `end_s`, with its bounds from that start."""
        timeline = self._timelines.get(stream_id, [])
        start_s = end_s - duration_s
        first_index, stop_index = (
            bisect.bisect(timeline, time_s, key=lambda entry: entry[0])
            for time_s in (start_s + _TOLERANCE_S, end_s + self._max_duration_s)
        )
        for forgotten_end_s, forgotten in timeline[first_index:stop_index]:
            forgotten_start_s = forgotten_end_s - forgotten.duration_s
            if forgotten_start_s < end_s - _TOLERANCE_S:
                yield forgotten, forgotten_start_s - start_s, forgotten_end_s - start_s

    def _shows_person(self, clip: Clip, forgotten: Clip, start_s: float, end_s: float) -> bool:
        """Return whether `clip` may show the person of `forgotten` between `start_s` and `end_s`."""
        geometry, forgotten_geometry = self._load_geometry(clip), self._load_geometry(forgotten)
        if geometry is None or forgotten_geometry is None:
            return True
        (windows, _, rate_hz), (_, boxes, forgotten_rate_hz) = geometry, forgotten_geometry
        times_s = (np.arange(len(windows)) + 0.5) / rate_hz
        is_shared = (times_s > start_s) & (times_s < end_s)
        box_times_s = times_s[is_shared] - start_s + forgotten.context_duration_s
        boxes = boxes.take((box_times_s * forgotten_rate_hz).astype(int), axis=0, mode="clip")
        windows = windows[is_shared]
        intersects = (windows[:, :2] < boxes[:, 2:]) & (boxes[:, :2] < windows[:, 2:])
        return bool(intersects.all(axis=1).any())

    def _read_geometry(self, clip: Clip) -> tuple[Array, Array, float] | None:
        """Return the windows, boxes and frame rate of `clip`, or None for whole frames or a damaged file."""
        if clip.framing == "people":
            # Imported lazily, because most `cefhri clips` commands need no video library.
            from edge_models.video.person_clips import read_geometry

            with suppress(VideoError):
                return read_geometry(self._clip_store.get_video_path(clip.id))
        return None


def _is_same_frame(first: Array | None, second: Array | None) -> bool:
    """Return whether two decoded frames differ by no more than two encodings of one frame do."""
    if first is None or second is None or first.shape != second.shape:
        return False
    difference = first.astype(int) - second
    for axis in (0, 1):
        difference = np.add.reduceat(difference, range(0, first.shape[axis], _BLOCK_SIZE), axis)
    return bool(np.abs(difference).max() <= _MAX_BLOCK_DIFFERENCE * _BLOCK_SIZE**2)


def _select_kept_interval(clip: Clip, cut_intervals: list[_Interval]) -> _Interval | None:
    """Return the interval between `cut_intervals` with most of the clip's own frames, or None if too few."""
    gaps = []
    gap_start_s = 0.0
    for start_s, end_s in [*sorted(cut_intervals), (clip.video_duration_s, clip.video_duration_s)]:
        gaps.append((start_s - max(gap_start_s, clip.context_duration_s), gap_start_s, start_s))
        gap_start_s = max(gap_start_s, end_s)
    duration_s, start_s, end_s = max(gaps)
    min_duration_s = MIN_KEPT_FRACTION * clip.duration_s
    if clip.label:
        min_duration_s = min(min_duration_s, MIN_LABELLED_DURATION_S)
    return (start_s, end_s) if duration_s >= min_duration_s - _TOLERANCE_S else None


def _shorten_clip(clip_store: ClipStore, clip: Clip, start_s: float, end_s: float) -> None:
    """Keep only `start_s` to `end_s` of the clip's video. A damaged video is deleted, and can be restored."""
    from cefhri.storage.video_files import cut_video

    mp4, _ = read_verified_video(clip, clip_store.get_video_path(clip.id))
    shortened_mp4 = None
    with suppress(VideoError):
        shortened_mp4 = cut_video(mp4, start_s, end_s) if mp4 else None
    context_duration_s = round(max(0.0, clip.context_duration_s - start_s), 6)
    dropped_s = round(clip.video_duration_s - end_s, 6)
    shortened_clip = replace(
        clip,
        recorded_at=clip.recorded_at - dropped_s,
        duration_s=round(end_s - start_s - context_duration_s, 6),
        context_duration_s=context_duration_s,
        original_key=clip.key,
        stream_time_s=None if clip.stream_time_s is None else clip.stream_time_s - dropped_s,
    )
    tombstones = [clip.revision_key]
    if shortened_mp4:
        tombstones.append(format_successor(clip.key, compute_checksum(shortened_mp4)))
    clip_store.replace_video(shortened_clip, shortened_mp4, tombstones=tombstones)
