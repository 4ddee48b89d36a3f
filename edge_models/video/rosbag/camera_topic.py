"""Selecting a bag's camera topic, and deserializing its messages."""

import itertools
import logging
import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rosbags.serde import SerdeError
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from edge_models.errors import VideoError
from edge_models.video.camera_messages import (
    CAMERA_TYPES,
    COMPRESSED_VIDEO_TYPE,
    FFMPEG_PACKET_TYPE,
    get_timestamp_s,
    is_video_packet,
)
from edge_models.video.rosbag.recording import Recording
from edge_models.video.rosbag.storage import Topic
from edge_models.video.source import VideoSource
from edge_models.video.timestamp_faults import FrameTimes, is_arrival_rate_implausible

# The fields of the types that are not part of ROS, for Humble's `.db3` files, which hold no definitions.
_DEFAULT_DEFINITIONS = {
    FFMPEG_PACKET_TYPE: (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
        "bool is_bigendian\nuint8[] data"
    ),
    COMPRESSED_VIDEO_TYPE: "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format",
}
# This many messages show the interval between the timestamps.
_HEAD_MESSAGE_COUNT = 8

log = logging.getLogger(__name__)


class TimedMessage(NamedTuple):
    """A message, or None if it is damaged, and its position in seconds from the bag's start."""

    time_s: float
    message: Any


class CameraTopic:
    """The messages of the requested camera topic of a bag, or of its only one.

    A message's position is when it was recorded. If a converter has invented those times, it is the
    message's timestamp, counted from the first.

    Attributes:
        first_message: The first undamaged message, or None.
        origin_s: The time since the epoch that position 0 stands for.
        is_timed_by_timestamps: Whether the positions are timestamps.
    """

    def __init__(self, recording: Recording, source: VideoSource) -> None:
        """Select the topic, or raise `VideoError` if it is missing or ambiguous."""
        self.origin_s = recording.start_ns / 1e9
        self.is_timed_by_timestamps = False
        self._recording = recording
        self._topic = _select_topic(recording, source)
        self._typestore = _create_typestore(self._topic.type_name, recording.definitions)
        valid_messages = (entry for entry in self.read_messages() if entry.message is not None)
        head = list(itertools.islice(valid_messages, _HEAD_MESSAGE_COUNT))
        self.first_message = head[0].message if head else None
        if len(head) > 1 and self._has_invented_times(head):
            self.is_timed_by_timestamps = True
            self.origin_s = get_timestamp_s(self.first_message)
            log.info("The recording times of %s are not a camera's, so its timestamps are used.", source.path)

    def get_duration_s(self) -> float:
        """Return the position of the bag's last message."""
        if self.is_timed_by_timestamps:
            return max(entry.time_s for entry in self.read_messages())
        return (self._recording.end_ns - self._recording.start_ns) / 1e9

    def read_messages(self, start_s: float = -math.inf, stop_s: float = math.inf) -> Iterator[TimedMessage]:
        """Yield the messages whose positions are from `start_s` to before `stop_s`."""
        recording = self._recording
        start_ns, stop_ns = recording.start_ns, recording.end_ns + 1
        if not self.is_timed_by_timestamps:
            if math.isfinite(stop_s):
                stop_ns = start_ns + round(stop_s * 1e9)
            start_ns += round(max(0, start_s) * 1e9)
        time_s = 0.0
        for time_ns, data in recording.read_messages(self._topic, start_ns, stop_ns):
            message = self._deserialize(data)
            if not self.is_timed_by_timestamps:
                time_s = (time_ns - recording.start_ns) / 1e9
            elif message is not None:
                time_s = round(get_timestamp_s(message) - self.origin_s, 6)
            if start_s <= time_s < stop_s:
                yield TimedMessage(time_s, message)

    def _deserialize(self, data: bytes | None) -> Any:
        """Return the message in `data`, or None if it is damaged."""
        with suppress(SerdeError, IndexError):
            return self._typestore.deserialize_cdr(memoryview(data or b""), self._topic.type_name)
        return None

    def _has_invented_times(self, head: list[TimedMessage]) -> bool:
        """Return whether both the first messages and the whole bag were recorded at a converter's pace."""
        timestamps_s = [get_timestamp_s(entry.message) for entry in head]
        if is_video_packet(self.first_message):
            # Packets are in decoding order.
            timestamps_s[1:] = sorted(timestamps_s[1:])
        interval_s = statistics.median(later - earlier for earlier, later in itertools.pairwise(timestamps_s))
        recorded_intervals_s = (
            (head[-1].time_s - head[0].time_s) / (len(head) - 1),
            self.get_duration_s() / max(1, self._recording.message_counts[self._topic] - 1),
        )
        first_frame = FrameTimes(timestamps_s[0], self.origin_s + head[0].time_s)
        return (
            timestamps_s == sorted(timestamps_s)
            and not min(recorded_intervals_s) < interval_s < max(recorded_intervals_s)
            and all(
                is_arrival_rate_implausible(first_frame, FrameTimes(interval_s, recorded_s), is_live=False)
                for recorded_s in recorded_intervals_s
            )
        )


def _select_topic(recording: Recording, source: VideoSource) -> Topic:
    """Return the requested camera topic, or the bag's only one."""
    candidates = [topic for topic in recording.message_counts if topic.type_name in CAMERA_TYPES]
    if not candidates:
        type_names = ", ".join(type_name.replace("/msg/", "/") for type_name in CAMERA_TYPES)
        raise VideoError(
            f"{source.path} holds no message of these types: {type_names}.", hint="Record the camera's topic."
        )
    requested_name = source.read_options.topic
    selected = [
        topic
        for topic in candidates
        if requested_name is None or topic.name.strip("/") == requested_name.strip("/")
    ]
    if len({topic.name for topic in selected}) != 1:
        cause = f"no images on {requested_name}" if requested_name else "several image topics"
        names = ", ".join(sorted({topic.name for topic in candidates}))
        raise VideoError(f"{source.path} has {cause}.", hint=f"Give --topic one of: {names}.")
    return max(selected, key=recording.message_counts.__getitem__)


def _create_typestore(type_name: str, definitions: dict[str, str]) -> Typestore:
    """Return a type store with `type_name`, as the bag defines it if it is not a type of ROS itself."""
    # The types of sensor_msgs are the same in every distribution.
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    if type_name in _DEFAULT_DEFINITIONS:
        types = get_types_from_msg(_DEFAULT_DEFINITIONS[type_name], type_name)
        if definitions.get(type_name):
            with suppress(TypesysError):
                types = get_types_from_msg(definitions[type_name], type_name)
        typestore.register({name: fields for name, fields in types.items() if name not in typestore.types})
    return typestore
