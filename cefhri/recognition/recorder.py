"""Cutting a live stream into clips, and storing them in the background."""

import logging
import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.recognition.clip_filter import ClipFilter, is_confident, is_idle_clip
from cefhri.recognition.frame_buffer import BufferedClip, FrameBuffer, RecordedFrame
from cefhri.storage.clip import MAX_CLIP_DURATION_S, RECORDED_FRAME_COUNT, StreamPosition
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.embeddings import ClipEmbedding, compute_clip_embedding
from cefhri.storage.eviction import DiskUsage
from edge_models.errors import InvalidArgumentError, VideoError
from edge_models.schema import WINDOW_LENGTH, Manifest

__all__ = ["ClipRecorder", "RecordedFrame"]

BUFFER_DURATION_S = MAX_CLIP_DURATION_S
CLIP_FRAME_COUNT = RECORDED_FRAME_COUNT
# With more unlabelled clips than this waiting, the disk has stalled, and further ones are dropped. Clips
# that end with the same frame count as one, so that a crowd alone never reaches the limit.
MAX_PENDING_CLIPS = 8
# How far a labelled span may extend beyond the buffered frames.
SPAN_TOLERANCE_S = 1.0
WRITER_NICENESS = 10

log = logging.getLogger(__name__)


class ClipRecorder:
    """Stores one camera's clips for later labelling, and buffers recent frames so a span can be labelled.

    While the camera follows people, each track has its own clips, which start when it appears. No unlabelled
    clip then has whole frames.

    Attributes:
        is_recording: False while recording is paused.
        error_message: Why the last unlabelled clip could not be stored, or None.
        usage: The store's disk usage after the last clip. It is cached, so that no frame waits for the disk.
        last_save_time_s: When `usage` was read, by the monotonic clock.
        group_dims: The length of each feature group of a descriptor. While empty, clips get no embedding.
    """

    def __init__(self, store: ClipStore, manifest: Manifest, is_recording: bool = True) -> None:
        self.is_recording = is_recording
        self.error_message: str | None = None
        try:
            self.usage = store.get_disk_usage()
        except EXPECTED_ERRORS as error:
            self.usage = DiskUsage(0, 0, 0)
            self._record_error(error)
        self.last_save_time_s = float("-inf")
        self.group_dims: tuple[int, ...] = ()
        self._store = store
        self._stream_id = secrets.token_hex(8)
        self._compatibility_hash = manifest.compatibility_hash
        self._clip_filter = ClipFilter()
        self._sample_rate_hz = manifest.preprocessing.sample_rate_hz
        self._buffer = FrameBuffer(
            round(BUFFER_DURATION_S * self._sample_rate_hz),
            manifest.architecture.context_frame_count,
            CLIP_FRAME_COUNT,
        )
        # By track id, the length of each open clip. Every open clip ends with the newest buffered frame.
        self._open_clip_lengths: dict[int, int] = {}
        self._pending_slots = threading.Semaphore(MAX_PENDING_CLIPS)
        # Several cameras end their clips at the same moment, so the writer has a low priority. On Linux,
        # niceness applies to a single thread.
        self._writer = ThreadPoolExecutor(1, "recorder", initializer=os.nice, initargs=(WRITER_NICENESS,))

    def set_recording(self, is_recording: bool) -> None:
        """Pause or resume recording. While paused, no frame is kept, on disk or in memory."""
        self.is_recording = is_recording
        if not is_recording:
            self._buffer.frames.clear()
            self._open_clip_lengths.clear()

    def add_frame(self, frame: RecordedFrame) -> None:
        """Buffer `frame`. A clip ends at a gap, when its track has no input, or after `CLIP_FRAME_COUNT`."""
        if not self.is_recording:
            return
        frames = self._buffer.frames
        if frames and frame.sequence_id != frames[-1].sequence_id:
            self.flush_clip()
            if frame.time_s < frames[-1].time_s:
                # The clock went back, so a timestamp could match two frames.
                frames.clear()
        lengths = self._open_clip_lengths
        track_ids = frame.list_track_ids()
        self._close_clips([track_id for track_id in lengths if track_id not in track_ids])
        self._buffer.append_frame(frame)
        for track_id in track_ids:
            lengths[track_id] = lengths.get(track_id, 0) + 1
        self._close_clips([track_id for track_id in track_ids if lengths[track_id] == CLIP_FRAME_COUNT])

    def flush_clip(self) -> None:
        """End every track's open clip, and store those that fill a window and pass the filter."""
        self._close_clips(list(self._open_clip_lengths))

    def label_span(self, action_id: str, start_s: float, end_s: float) -> Future[int]:
        """Store the frames with timestamps from `start_s` to `end_s` as a clip labelled `action_id`.

        The clip has the primary person's crops or whole frames, as `FrameBuffer.slice_primary_clip` selects.

        Returns:
            A future of the clip's id.

        Raises:
            InvalidArgumentError: The span is outside the buffer, or contains a gap.
            VideoError: Recording is paused, or no frame has arrived.
        """
        self._require_buffered_frames()
        frames = self._buffer.frames
        oldest_s = frames[0].time_s
        newest_s = frames[-1].time_s
        indices = [index for index, frame in enumerate(frames) if start_s <= frame.time_s <= end_s]
        if not indices or start_s < oldest_s - SPAN_TOLERANCE_S or end_s > newest_s + SPAN_TOLERANCE_S:
            raise InvalidArgumentError(
                f"The buffered video has timestamps from {oldest_s:.1f} to {newest_s:.1f} s, not "
                f"{start_s:.1f} to {end_s:.1f} s.",
                hint="Give a span inside that, or label a stored clip with `cefhri clips label`.",
            )
        if frames[indices[0]].sequence_id != frames[indices[-1]].sequence_id:
            raise InvalidArgumentError(
                f"The camera stopped during the span from {start_s:.1f} to {end_s:.1f} s.",
                hint="Give a span on one side of the gap.",
            )
        clip = self._buffer.slice_primary_clip(indices[0], indices[-1] + 1)
        return self._writer.submit(self._save_clip, clip, action_id)

    def label_latest(self, action_id: str, duration_s: float) -> Future[int]:
        """Call `label_span` for the latest `duration_s` seconds, or for less if there was a gap in them."""
        if not 0 < duration_s <= BUFFER_DURATION_S:
            raise InvalidArgumentError(
                f"duration_s is {duration_s:g}.", hint=f"Give more than 0 and at most {BUFFER_DURATION_S:g}."
            )
        self._require_buffered_frames()
        frames = self._buffer.frames
        newest = frames[-1]
        sequence_start_s = next(frame.time_s for frame in frames if frame.sequence_id == newest.sequence_id)
        # Each frame stands for one period, so half a period excludes the frame exactly duration_s back.
        start_s = min(newest.time_s, newest.time_s - duration_s + 0.5 / self._sample_rate_hz)
        return self.label_span(action_id, max(sequence_start_s, start_s), newest.time_s)

    def close(self) -> None:
        """End the open clips, and wait until all pending clips are stored."""
        self.flush_clip()
        self._writer.shutdown()

    def _require_buffered_frames(self) -> None:
        """Raise VideoError if there is no video to label."""
        if not self.is_recording:
            raise VideoError(
                "Recording is paused, so there is no video to label.", hint="Resume it with `record`."
            )
        if not self._buffer.frames:
            raise VideoError(
                "No frame has arrived yet, so there is no video to label.", hint="Check the camera."
            )

    def _close_clips(self, track_ids: Sequence[int]) -> None:
        """End the open clips of `track_ids`, and pass those that fill a window to the writer."""
        stop_index = len(self._buffer.frames)
        lengths = {track_id: self._open_clip_lengths.pop(track_id) for track_id in track_ids}
        clips = [
            self._buffer.slice_clip(track_id, stop_index - length, stop_index)
            for track_id, length in lengths.items()
            if length >= WINDOW_LENGTH
        ]
        if clips and self._pending_slots.acquire(blocking=False):
            self._writer.submit(self._save_unlabelled_clips, clips)

    def _compute_embedding(self, clip: BufferedClip) -> ClipEmbedding | None:
        """Compute the embedding of `clip` from its predictions, or return None if that is impossible."""
        descriptors = [
            prediction.descriptor for prediction in clip.predictions if prediction.descriptor is not None
        ]
        if not descriptors or not self.group_dims:
            return None
        return compute_clip_embedding(descriptors, self._compatibility_hash, self.group_dims)

    def _save_clip(
        self, clip: BufferedClip, action_id: str | None = None, *, is_routine: bool = False
    ) -> int:
        """Encode `clip`, add it to the store with its most frequent predicted label, and return its id.

        Its embedding is stored too. `action_id` becomes its label, and a routine clip is evicted first.
        """
        # The buffer may still hold the frames of a clip that has been forgotten.
        first_index = round(self._store.get_forgotten_end_s(self._stream_id) * self._sample_rate_hz)
        context_frames = [frame for frame in clip.context_frames if frame.index >= first_index]
        embedding = self._compute_embedding(clip) if len(context_frames) == len(clip.context_frames) else None
        clip = clip._replace(context_frames=context_frames)
        end_s = (clip.frames[-1].index + 1) / self._sample_rate_hz
        label_counts = Counter(prediction.label for prediction in clip.predictions)
        return self._store.add_clip(
            clip.stack_frames().encode(self._sample_rate_hz),
            duration_s=len(clip.frames) / self._sample_rate_hz,
            context_duration_s=len(clip.context_frames) / self._sample_rate_hz,
            label=action_id,
            predicted_label=max(label_counts, key=label_counts.__getitem__, default=None),
            recorded_at=clip.recorded_at,
            embedding=embedding,
            is_routine=is_routine,
            framing=clip.framing,
            stream_position=StreamPosition(self._stream_id, end_s),
            # The system clock may have been set since the frames arrived.
            age_s=0.0,
        )

    def _save_unlabelled_clips(self, clips: Sequence[BufferedClip]) -> None:
        """Filter and store `clips`, which end with the same frame, and release their pending slot."""
        # The model is busy with that frame. Encoding now would double that prediction's latency.
        time.sleep(0.25 / self._sample_rate_hz)
        try:
            for clip in clips:
                self._save_unlabelled_clip(clip)
        finally:
            self._pending_slots.release()

    def _save_unlabelled_clip(self, clip: BufferedClip) -> None:
        """Store `clip` if the filter accepts it, and record a failure in `error_message`."""
        try:
            predictions = clip.predictions
            pixels = clip.stack_frames().pixels[len(clip.context_frames) :]
            is_idle = is_idle_clip(pixels, predictions)
            # After a failure the filter is bypassed, so that a recovery is detected with the next clip.
            if self.error_message or self._clip_filter.accept_clip(
                clip.recorded_at, self._compute_embedding(clip), is_idle=is_idle
            ):
                self._save_clip(clip, is_routine=is_idle or is_confident(predictions))
                self.usage = self._store.get_disk_usage()
                self.last_save_time_s = time.monotonic()
                self.error_message = None
        except EXPECTED_ERRORS as error:
            self._record_error(error)

    def _record_error(self, error: Exception) -> None:
        """Set `error_message`, and log it unless recording had already stopped."""
        if self.error_message is None:
            log.warning("Recording has stopped. %s", format_error(error))
        self.error_message = format_error(error)
