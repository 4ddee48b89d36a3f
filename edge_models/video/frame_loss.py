"""Detecting the frames that a decoder drops without an error."""

import av

from edge_models.video.containers import Packet

# The most frames by which H.264 and H.265 reorder their output.
MAX_REORDER_DEPTH = 16


class TimedLossDetector:
    """Finds the lost frames of a stream that has timestamps.

    A healthy packet may have no frame either, such as a second field. So a packet is suspect only between a
    decoding error and the next key frame, or in a run of over `MAX_REORDER_DEPTH` without any output.
    """

    def __init__(self) -> None:
        self._suspect_times_s: list[float] = []
        self._is_recovering = False
        # None until the first frame, since a stream may start between key frames.
        self._frameless_times_s: list[float] | None = None

    def record_error(self) -> None:
        """Record that the decoder rejected a packet."""
        self._is_recovering = True

    def add_packet(self, packet: Packet, timestamp_s: float | None) -> None:
        """Record a packet that the decoder accepted."""
        self._is_recovering = self._is_recovering and not packet.is_keyframe
        if timestamp_s is None or packet.is_discard:
            return
        if self._is_recovering:
            self._suspect_times_s.append(timestamp_s)
        elif self._frameless_times_s is not None:
            self._frameless_times_s.append(timestamp_s)

    def add_frame(self, timestamp_s: float) -> list[float]:
        """Record a frame, or with infinity the stream's end, and return the earlier lost frames' times."""
        if self._frameless_times_s and len(self._frameless_times_s) > MAX_REORDER_DEPTH:
            self._suspect_times_s += self._frameless_times_s
        self._frameless_times_s = []
        lost_times_s = [time_s for time_s in self._suspect_times_s if time_s < timestamp_s]
        self._suspect_times_s = [time_s for time_s in self._suspect_times_s if time_s > timestamp_s]
        return lost_times_s


class UntimedLossDetector:
    """Counts the lost frames of a stream without timestamps, where each would shift all later times.

    Every packet before a key frame is displayed before it, so one that has no frame by then is lost.
    """

    def __init__(self) -> None:
        self._pending_indices: set[int] = set()
        self._packet_count = 0
        # A stream that starts between key frames, or with an open GOP, has undecodable packets up to here.
        self._leading_frame_count = 2

    def add_packet(self, packet: Packet) -> None:
        """Record `packet` before it is decoded. Its `pts` becomes its index, which its frame inherits."""
        if packet.size and not packet.is_discard:
            packet.pts = self._packet_count
            self._pending_indices.add(self._packet_count)
            self._packet_count += 1

    def record_error(self) -> None:
        """Record that the decoder rejected the last packet, whose frame the caller counts."""
        self._pending_indices.discard(self._packet_count - 1)
        self._leading_frame_count = 0

    def add_frame(self, frame: av.VideoFrame) -> int:
        """Record a decoded frame, and return the number of frames that are now known to be lost."""
        index = frame.pts or 0
        self._pending_indices.discard(index)
        is_leading = self._leading_frame_count > 0
        self._leading_frame_count -= 1
        if not frame.key_frame and not is_leading:
            return 0
        earlier_indices = {pending for pending in self._pending_indices if pending < index}
        self._pending_indices -= earlier_indices
        # An interlaced frame may have a packet for each field.
        return 0 if is_leading or frame.interlaced_frame else len(earlier_indices)
