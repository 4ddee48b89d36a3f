"""Reading the camera frames of a ROS 2 bag, without ROS."""

import functools
import math
from collections.abc import Iterator
from contextlib import closing, suppress

from edge_models.errors import VideoError
from edge_models.schema import Array
from edge_models.video.bit_depth import RECORDING_SAMPLE_COUNT, BitDepthEstimator
from edge_models.video.camera_messages import (
    CameraDecoder,
    CameraFrame,
    get_encoding,
    get_timestamp_s,
    is_message_intact,
    is_video_packet,
)
from edge_models.video.damage import DamageCounter
from edge_models.video.frame_sampling import is_rate_implausible
from edge_models.video.frame_timing import resolve_recorded_times
from edge_models.video.image_messages import decode_image_message
from edge_models.video.rosbag.camera_topic import CameraTopic
from edge_models.video.rosbag.recording import Recording
from edge_models.video.source import SourceFrame, VideoSource
from edge_models.video.timestamp_faults import FrameTimes

# A span of video packets is decoded from the first of these distances before it that has a key frame.
_KEY_FRAME_BACKOFFS_S = (1, 4, 15, 60)
# At least this much is read from a span's start, so that a burst of frames is not taken for a fast clock.
_MIN_READ_DURATION_S = 3.0
# Packets are read this far past a span's end, because a frame in the span can depend on a later one.
_REORDER_MARGIN_S = 0.5
_CLOCK_TYPE = "rosgraph_msgs/msg/Clock"


class _SpanReader:
    """Decodes the frames in one span of a camera topic, and counts the damaged ones."""

    def __init__(self, topic: CameraTopic, source: VideoSource, damage: DamageCounter) -> None:
        self._topic = topic
        self._source = source
        self._damage = damage
        self._start_s, self._end_s = source.span or (-math.inf, math.inf)
        self._has_read_frame = self._has_failed_read = False

    def read_frames(self, *, is_playback: bool) -> Iterator[SourceFrame]:
        """Yield the frames of the span, or raise `VideoError` if it has only damaged ones."""
        frame_count = 0
        max_time_s = 0.0
        frames = resolve_recorded_times(self._decode_frames(), self._source.path, is_playback=is_playback)
        for sampled_time_s, frame in frames:
            max_time_s = max(max_time_s, sampled_time_s)
            if self._is_in_span(frame.context):
                frame_count += 1
                yield SourceFrame(
                    frame.context,
                    sampled_time_s,
                    functools.partial(self._read_pixels, frame),
                    functools.partial(is_message_intact, frame.message),
                )
        error = self._damage.last_error
        if error and not self._has_read_frame and (self._has_failed_read or not frame_count):
            raise VideoError(f"{self._source} has no image that can be read. {error.message}", error.hint)
        if not frame_count and not self._source.span:
            raise VideoError(
                f"{self._source} has no key frame, so its video cannot be decoded.",
                hint="Record for longer than the encoder's key frame interval.",
            )
        if is_rate_implausible(frame_count, max_time_s):
            raise VideoError(
                f"{self._source} has unusable timestamps and recording times: {frame_count} frames last "
                f"{max_time_s:.3f} s.",
                hint="Write each frame's capture time to its header.",
            )

    def _decode_frames(self) -> Iterator[tuple[FrameTimes, int, CameraFrame]]:
        """Yield the input of `resolve_recorded_times`. Each frame's context is its position."""
        time_s = -math.inf
        for frame in self._decode_messages():
            # Reordered frames have their own packets' times, which must not go back.
            time_s = frame.context if self._topic.is_timed_by_timestamps else max(time_s, frame.context)
            times = FrameTimes(get_timestamp_s(frame.message), self._topic.origin_s + time_s)
            yield times, frame.byte_count, frame._replace(context=time_s)

    def _decode_messages(self) -> Iterator[CameraFrame]:
        """Yield the frames of the span, and those around it that decoding and timing need."""
        decoder = CameraDecoder(self._record_damage, self._estimate_bit_depth())
        start_s, stop_s = self._start_s, self._end_s
        if self._source.span:
            stop_s = max(stop_s, start_s + _MIN_READ_DURATION_S)
            if self._topic.first_message and is_video_packet(self._topic.first_message):
                start_s, stop_s = self._find_decodable_start_s(), stop_s + _REORDER_MARGIN_S
        for time_s, message in self._topic.read_messages(start_s, stop_s):
            try:
                if message is None:
                    raise VideoError("The bag is damaged or cut off.")
                yield from decoder.decode_message(message, time_s)
            except VideoError as error:
                self._record_damage(time_s, error)
        yield from decoder.flush()

    def _find_decodable_start_s(self) -> float:
        """Return a position from which the packets include a key frame before the span."""
        for backoff_s in _KEY_FRAME_BACKOFFS_S:
            if backoff_s >= self._start_s:
                break
            decoder = CameraDecoder()
            entries = self._topic.read_messages(self._start_s - backoff_s, self._start_s)
            with suppress(VideoError):
                if any(decoder.decode_message(message) for _, message in entries if message is not None):
                    return self._start_s - backoff_s
        return -math.inf

    def _estimate_bit_depth(self) -> BitDepthEstimator:
        """Return an estimator that has seen the whole bag, so that a dark span is scaled like any other."""
        estimator = BitDepthEstimator()
        message = self._topic.first_message
        if message and not is_video_packet(message) and "16" in get_encoding(message):
            last_index = RECORDING_SAMPLE_COUNT - 1
            duration_s = self._topic.get_duration_s()
            for index in range(RECORDING_SAMPLE_COUNT):
                entry = next(self._topic.read_messages(0.99 * duration_s * index / last_index), None)
                if entry and entry.message:
                    with suppress(VideoError):
                        decode_image_message(entry.message, estimator)
        return estimator

    def _is_in_span(self, time_s: float) -> bool:
        return self._start_s <= time_s < self._end_s

    def _record_damage(self, time_s: float, error: VideoError) -> None:
        """Count a damaged frame at the position `time_s`, if that is in the span."""
        if self._is_in_span(time_s):
            self._damage.record_frame(error)

    def _read_pixels(self, frame: CameraFrame) -> Array | None:
        """Return the RGB pixels of `frame`, or count it as damaged and return None."""
        rgb = self._damage.try_decode(frame.read)
        self._has_read_frame |= rgb is not None
        self._has_failed_read |= rgb is None
        return rgb


def read_bag_frames(source: VideoSource, damage: DamageCounter) -> Iterator[SourceFrame]:
    """Yield the frames of a bag as a cell would have received them, and count the damaged ones in `damage`.

    Raises:
        VideoError: The bag is unreadable, its camera topic is missing or ambiguous, or no frame is valid.
    """
    try:
        with closing(Recording(source.path)) as recording:
            topic = CameraTopic(recording, source)
            if source.span:
                source.validate_span(topic.get_duration_s())
            # A simulator that runs faster or slower than real time publishes its clock.
            is_playback = any(candidate.type_name == _CLOCK_TYPE for candidate in recording.message_counts)
            yield from _SpanReader(topic, source, damage).read_frames(is_playback=is_playback)
    except OSError as error:
        raise VideoError(
            f"{source.path} cannot be read as a ROS 2 bag ({error}).", hint="Check it with `ros2 bag info`."
        ) from error
