"""Reading a live camera with a bounded delay.

One thread receives packets and stamps them, which costs little. The caller's thread decodes them, and skips
ahead when it falls behind.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

import av
from av.container import InputContainer

from edge_models.errors import VideoError
from edge_models.video.camera_source import CameraSource, convert_camera_error, open_camera
from edge_models.video.capture_clock import MAX_FRAME_AGE_S, CaptureClock
from edge_models.video.containers import (
    InvalidVideoError,
    Packet,
    demux_packets,
    is_bare_stream,
    select_video_stream,
)
from edge_models.video.decoding import decode_packet
from edge_models.video.timeline import TimedFrames

# A key frame replaces the waiting packets if the oldest of them is this old.
MAX_BACKLOG_S = 0.25
# After a pause, this long is allowed for the buffered packets to arrive.
BURST_DURATION_S = 0.1
WARNING_INTERVAL_S = 60.0
_DEVICE_POLL_INTERVAL_S = 0.005
# A smaller backward step of a frame's time is an error of measurement, and not a change of the wall clock.
_MAX_CLOCK_JITTER_S = 0.1

log = logging.getLogger(__name__)


class _ReceivedPacket(NamedTuple):
    """A video packet, and its estimated capture time and its arrival time on the monotonic clock."""

    packet: Packet
    capture_s: float
    arrival_s: float


class _PacketReceiver:
    """Demultiplexes a camera's video packets into a queue, on a thread of its own.

    Attributes:
        skipped_count: The number of packets that were discarded, because the decoder was behind.
    """

    def __init__(self, source: CameraSource, container: InputContainer, stream: av.VideoStream) -> None:
        self.skipped_count = 0
        self._source = source
        self._container = container
        self._stream = stream
        self._packets: deque[_ReceivedPacket] = deque()
        self._condition = threading.Condition()
        self._error: VideoError | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._receive_packets, name="receiver", daemon=True)
        self._thread.start()

    def pop_packet(self, timeout_s: float) -> _ReceivedPacket | None:
        """Return the oldest packet, or None after `timeout_s`. Raise `VideoError` at the stream's end."""
        with self._condition:
            self._condition.wait_for(lambda: self._packets or self._error, timeout_s)
            if self._error and not self._packets:
                raise self._error
            return self._packets.popleft() if self._packets else None

    def get_newest_arrival_s(self) -> float:
        """Return the arrival time of the newest waiting packet, or -inf if there is none."""
        with self._condition:
            return self._packets[-1].arrival_s if self._packets else -math.inf

    def stop_thread(self) -> None:
        """Wait until the thread has left FFmpeg, which takes at most the source's timeout."""
        self._stop_event.set()
        self._thread.join()

    def _receive_packets(self) -> None:
        """Fill the queue until the stream ends or fails, or `stop_thread` is called."""
        clock = CaptureClock(str(self._source))
        time_base = None if is_bare_stream(self._container) else self._stream.time_base
        failure = VideoError(f"{self._source} ended its stream.")
        try:
            for packet in self._demux_video():
                arrival_s = time.monotonic()
                timestamp_s = float(packet.dts * time_base) if time_base and packet.dts is not None else None
                capture_s = clock.estimate_capture_time(timestamp_s, arrival_s)
                self._push_packet(_ReceivedPacket(packet, capture_s, arrival_s))
        except av.FFmpegError as error:
            failure = convert_camera_error(self._source, error)
        finally:
            with self._condition:
                self._error = failure
                self._condition.notify()

    def _demux_video(self) -> Iterator[Packet]:
        """Yield the video packets, and poll a device that has none ready."""
        while True:
            try:
                # Other streams are read too, so that audio without video cannot hide the stop event.
                for packet in demux_packets(self._container):
                    if self._stop_event.is_set():
                        return
                    # V4L2 returns a corrupted buffer as an empty packet, which would drain the decoder.
                    if packet.stream is self._stream and packet.size:
                        yield packet
                return
            except av.InvalidDataError:
                # After a wrong Content-Length, each attempt skips one line, until the next boundary.
                if self._container.format.name != "mpjpeg" or self._stop_event.is_set():
                    raise
            except av.BlockingIOError:
                if self._stop_event.wait(_DEVICE_POLL_INTERVAL_S):
                    return

    def _push_packet(self, received: _ReceivedPacket) -> None:
        """Append `received` to the queue, and discard a backlog that it makes unnecessary."""
        # A stream without key frames must not fill the memory either.
        max_backlog_s = MAX_BACKLOG_S if received.packet.is_keyframe else self._source.timeout_s
        with self._condition:
            if self._packets and received.arrival_s - self._packets[0].capture_s > max_backlog_s:
                self.skipped_count += len(self._packets)
                self._packets.clear()
            self._packets.append(received)
            self._condition.notify()


class _LossReporter:
    """Counts the frames that are not delivered, and logs them at most every `WARNING_INTERVAL_S`."""

    def __init__(self, source: CameraSource) -> None:
        self.damaged_count = 0
        self.late_count = 0
        self._source = source
        self._reported_counts = (0, 0)
        self._next_warning_s = -math.inf

    def log_new_losses(self, skipped_count: int) -> None:
        """Log the totals if they have grown. `skipped_count` late packets were never decoded."""
        counts = (self.damaged_count, self.late_count + skipped_count)
        if counts != self._reported_counts and time.monotonic() >= self._next_warning_s:
            self._reported_counts = counts
            self._next_warning_s = time.monotonic() + WARNING_INTERVAL_S
            log.warning("Dropped %d damaged and %d late frames of %s so far.", *counts, self._source)


def read_live_frames(source: CameraSource) -> Generator[tuple[float, av.VideoFrame], None, None]:
    """Yield the frames of one connection to `source`, each with its estimated capture time as a Unix time.

    A frame is dropped if it is damaged, or over `MAX_FRAME_AGE_S` old when it has been decoded.

    Raises:
        VideoError: The camera cannot be opened, ends its stream, or sends no decodable video for its timeout.
            This generator ends in no other way.
    """
    with open_camera(source) as container:
        try:
            stream = select_video_stream(container)
        except InvalidVideoError as error:
            raise VideoError(f"{source} cannot be read as video ({error}).") from None
        receiver = _PacketReceiver(source, container, stream)
        try:
            previous_time_s = -math.inf
            for capture_s, frame in _decode_fresh_frames(source, stream, receiver):
                time_s = time.time() - (time.monotonic() - capture_s)
                if not 0 <= previous_time_s - time_s < _MAX_CLOCK_JITTER_S:
                    previous_time_s = time_s
                    yield time_s, frame
        finally:
            receiver.stop_thread()


def _decode_fresh_frames(
    source: CameraSource, stream: av.VideoStream, receiver: _PacketReceiver
) -> TimedFrames:
    """Yield the frames that are not late, with their monotonic capture times, until a `VideoError`."""
    losses = _LossReporter(source)
    deadline_s = time.monotonic() + source.timeout_s
    cause = ""
    previous_arrival_s = burst_end_s = -math.inf
    while received := receiver.pop_packet(deadline_s - time.monotonic()):
        if received.arrival_s - previous_arrival_s > MAX_FRAME_AGE_S:
            # Packets that were buffered, also while FFmpeg probed the stream, arrive at once. Only the last
            # is known to be recent.
            time.sleep(BURST_DURATION_S)
            burst_end_s = receiver.get_newest_arrival_s()
        previous_arrival_s = received.arrival_s
        frames = []
        try:
            frames = decode_packet(stream.codec_context, received.packet)
        except VideoError as error:
            losses.damaged_count += 1
            cause = f" {error}"
        if frames:
            cause = ""
            if time.monotonic() - received.capture_s > MAX_FRAME_AGE_S:
                losses.late_count += 1
            elif received.arrival_s >= burst_end_s:
                yield received.capture_s, frames[-1]
            losses.log_new_losses(receiver.skipped_count)
            deadline_s = time.monotonic() + source.timeout_s
        elif time.monotonic() > deadline_s:
            break
    raise VideoError(f"{source} sent no decodable video for {source.timeout_s:g} s.{cause}")
