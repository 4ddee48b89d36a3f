"""The holdout split: clips that a cell excludes from all training, to evaluate model versions on them.

Clips are held out in sessions, since neighbouring clips are nearly identical. A session is one imported
video, or up to a minute of continuous recording from any of the cell's cameras.
"""

import bisect
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from cefhri.storage.clip import MAX_CLIP_DURATION_S, Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.trained_clips import Span

# The minimum time between a test clip and any training clip.
MIN_SEPARATION_S = 10.0
_ROUNDING_TOLERANCE = 1e-9


class HoldoutSplit:
    """Splits clips into training and test clips. A clip that was once trained on is never a test clip."""

    def __init__(self, clip_store: ClipStore) -> None:
        self._clip_store = clip_store

    def get_trained_clip_ids(self) -> set[int]:
        """Return the ids of the stored clips that were ever trained on, and of some deleted ones."""
        return self._clip_store.trained_clips.load_ids()

    def mark_trained(self, clip_ids: Iterable[int]) -> None:
        """Record permanently that `clip_ids` were trained on."""
        if new_ids := set(clip_ids) - self.get_trained_clip_ids():
            self._clip_store.trained_clips.add_clips(new_ids)

    def prune_record(self) -> None:
        """Drop the records of deleted clips that have no stored neighbour, which bounds the record's size."""
        deleted_rows = self._clip_store.trained_clips.list_deleted_rows()
        if not deleted_rows:
            return
        spans = [clip.time_span for clip in self._clip_store.list_clips() if clip.import_digest is None]
        # A neighbour may yet be labelled from the recorder's buffer.
        now_s = time.time()
        is_separate = _build_separation_test([*spans, (now_s - 2 * MAX_CLIP_DURATION_S, now_s)])
        row_ids = [row_id for row_id, span in deleted_rows.items() if span is None or is_separate(span)]
        if row_ids:
            self._clip_store.trained_clips.remove_rows(row_ids)

    def select_training_clips(
        self, clips: Sequence[Clip], holdout_fraction: float, min_training_count: int
    ) -> list[Clip]:
        """Return `clips` without the held-out ones, which are whole sessions that were never trained on.

        Args:
            clips: Labelled clips, oldest first.
            holdout_fraction: The maximum fraction of each label's clips to hold out.
            min_training_count: No session is held out if fewer clips than this would remain.
        """
        trained_ids = self.get_trained_clip_ids()
        sessions = _group_recorded_clips(clips) + _group_imported_clips(clips)
        untrained_sessions = [
            session for session in sessions if trained_ids.isdisjoint(clip.id for clip in session)
        ]
        # Oldest first, so that the sessions that were held out before remain held out.
        untrained_sessions.sort(key=lambda session: session[0].id)

        label_counts = Counter(clip.label for clip in clips)
        holdout_ids: set[int] = set()
        holdout_counts: Counter[str | None] = Counter()
        for session in untrained_sessions:
            session_counts = Counter(clip.label for clip in session)
            is_within_fraction = all(
                holdout_counts[label] + count <= holdout_fraction * label_counts[label] + _ROUNDING_TOLERANCE
                for label, count in session_counts.items()
            )
            remaining_count = len(clips) - len(holdout_ids) - len(session)
            if is_within_fraction and remaining_count >= min_training_count:
                holdout_ids |= {clip.id for clip in session}
                holdout_counts += session_counts
        return [clip for clip in clips if clip.id not in holdout_ids]

    def select_test_clips(self, clips: Sequence[Clip], stored_clips: Sequence[Clip]) -> list[Clip]:
        """Return those of `clips` that are separate from every clip that was ever trained on.

        Args:
            clips: The candidates.
            stored_clips: All clips in the store. A training clip counts even if it has lost its label.
        """
        trained_spans = self._clip_store.trained_clips.load_spans()
        return exclude_neighbors(clips, stored_clips, self.get_trained_clip_ids(), trained_spans)


def exclude_neighbors(
    clips: Sequence[Clip],
    stored_clips: Sequence[Clip],
    reference_ids: set[int],
    reference_spans: Iterable[Span] = (),
) -> list[Clip]:
    """Return `clips` without the reference clips and their neighbours.

    An imported clip is a neighbour if it is from the same video as a reference clip. A recorded clip is one
    if it is within `MIN_SEPARATION_S` of a recorded reference clip.

    Args:
        clips: The candidates.
        stored_clips: All clips in the store, oldest first.
        reference_ids: The ids of the reference clips.
        reference_spans: Further time spans to stay away from, such as those of deleted reference clips.
    """
    spans = set(reference_spans)
    spans.update(
        clip.time_span for clip in stored_clips if clip.id in reference_ids and clip.import_digest is None
    )
    is_separate = _build_separation_test(spans)

    separate_imported_ids: set[int] = set()
    for session in _group_imported_clips(stored_clips):
        session_ids = {clip.id for clip in session}
        if session_ids.isdisjoint(reference_ids):
            separate_imported_ids |= session_ids

    return [
        clip
        for clip in clips
        if (clip.id in separate_imported_ids if clip.import_digest else is_separate(clip.time_span))
    ]


def _build_separation_test(spans: Collection[Span]) -> Callable[[Span], bool]:
    """Return a function that tells whether a span is at least `MIN_SEPARATION_S` from all of `spans`."""
    span_starts = sorted(start_s for start_s, _ in spans)
    span_ends = sorted(end_s for _, end_s in spans)

    def is_separate(span: Span) -> bool:
        start_s, end_s = span
        # Every span that starts before this one's end must have ended before its start.
        started_count = bisect.bisect_left(span_starts, end_s + MIN_SEPARATION_S)
        ended_count = bisect.bisect_right(span_ends, start_s - MIN_SEPARATION_S)
        return started_count == ended_count

    return is_separate


def _group_recorded_clips(clips: Sequence[Clip]) -> list[list[Clip]]:
    """Group the recorded clips into sessions, which end at a gap or after `MAX_CLIP_DURATION_S`."""
    recorded_clips = [clip for clip in clips if clip.import_digest is None]
    sessions: list[list[Clip]] = []
    session_start_s = float("-inf")
    latest_end_s = float("-inf")
    for clip in sorted(recorded_clips, key=lambda clip: clip.time_span):
        start_s, end_s = clip.time_span
        if start_s - latest_end_s >= MIN_SEPARATION_S or end_s - session_start_s > MAX_CLIP_DURATION_S:
            sessions.append([])
            session_start_s = start_s
        sessions[-1].append(clip)
        latest_end_s = max(latest_end_s, end_s)
    return sessions


def _group_imported_clips(clips: Sequence[Clip]) -> list[list[Clip]]:
    """Group the imported clips into sessions, one for each source video."""
    imported_clips = [clip for clip in clips if clip.import_digest]
    sessions: list[list[Clip]] = []
    for clip in imported_clips:
        if not sessions or not _is_continuation(sessions[-1][-1], clip):
            sessions.append([])
        sessions[-1].append(clip)
    return sessions


def _is_continuation(previous_clip: Clip, clip: Clip) -> bool:
    """Return whether the imported `clip` continues the video of `previous_clip`.

    An import splits a long video into clips of the maximum duration, with consecutive ids.
    """
    return clip.id == previous_clip.id + 1 and previous_clip.duration_s > MAX_CLIP_DURATION_S - 1
