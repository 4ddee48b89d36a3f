"""The camera node. It publishes the frames of a V4L2 device, a stream URL, or a file played in a loop."""

import logging
import queue
import threading
import time
from argparse import Namespace
from pathlib import Path

import rclpy
from rclpy.node import Node
from rclpy.publisher import Publisher
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from cefhri.config.cell import CaptureConfig
from cefhri.config.settings import Config
from cefhri.config.yaml_file import expand_home_directory
from cefhri_ros.runtime.timers import WAKEUP_PERIOD_S, create_steady_timer
from cefhri_ros.transport.messages import create_image_message, seconds_to_stamp
from edge_models.errors import CefhriError, InvalidArgumentError
from edge_models.video.camera_source import CameraSource
from edge_models.video.decoding import convert_to_rgb, decode_frames
from edge_models.video.live import read_live_frames
from edge_models.video.timeline import TimedFrames

RETRY_INTERVAL_S = 2.0
STOP_TIMEOUT_S = 2.0
# Playback of a file resynchronizes with the wall clock when it is off by this much.
MAX_PLAYBACK_DRIFT_S = 1.0
# The frame interval of a file that has only one frame.
DEFAULT_FRAME_INTERVAL_S = 0.2

log = logging.getLogger(__name__)


def run_node(config: Config, arguments: Namespace) -> None:
    """Publish each camera's source from a thread of its own, until an interrupt or the first error."""
    cameras = config.cell.effective_cameras
    sources = _split_sources(arguments.source, len(cameras))
    node = Node("camera")
    stop_event = threading.Event()
    errors: queue.SimpleQueue[Exception] = queue.SimpleQueue()

    def publish_source(frames: TimedFrames, publisher: Publisher, frame_id: str) -> None:
        """Publish `frames` until `stop_event` is set. Pass any error to the main thread."""
        try:
            for time_s, frame in frames:
                if stop_event.is_set():
                    return
                header = Header(stamp=seconds_to_stamp(time_s), frame_id=frame_id)
                publisher.publish(create_image_message(convert_to_rgb(frame), header))
        except Exception as error:
            errors.put(error)

    def raise_thread_error() -> None:
        """Raise the error of a thread that has failed."""
        if not errors.empty():
            raise errors.get()

    threads = []
    for camera, source in zip(cameras, sources, strict=True):
        publisher = node.create_publisher(Image, camera.topic, 2)
        frame_id = f"{arguments.cell}_{camera.name or 'camera'}"
        frames = _open_source(source, config.cell.get_capture(camera), camera.name)
        threads.append(
            threading.Thread(target=publish_source, args=(frames, publisher, frame_id), daemon=True)
        )
    for thread in threads:
        thread.start()
    # The timer also lets a signal's handler run, even while simulated time is paused.
    create_steady_timer(node, WAKEUP_PERIOD_S, raise_thread_error)
    try:
        rclpy.spin(node)
    finally:
        stop_event.set()
        _join_threads(threads)


def _split_sources(source_argument: str, camera_count: int) -> list[str]:
    """Return one source for each camera. With a single camera, a comma is part of the source.

    Raises:
        InvalidArgumentError: The number of sources is not `camera_count`.
    """
    if camera_count == 1:
        return [source_argument]
    sources = [source.strip() for source in source_argument.split(",")]
    if len(sources) != camera_count:
        # The message omits the value, because a URL may contain a password.
        raise InvalidArgumentError(
            f"The config has {camera_count} cameras, and source names {len(sources)}.",
            hint="Give one for each, in the same order, with commas between.",
        )
    return sources


def _join_threads(threads: list[threading.Thread]) -> None:
    """Wait at most `STOP_TIMEOUT_S` in total, so that a stalled source cannot block the exit."""
    deadline_s = time.monotonic() + STOP_TIMEOUT_S
    for thread in threads:
        thread.join(max(0, deadline_s - time.monotonic()))


def _open_source(source: str, capture: CaptureConfig, camera_name: str) -> TimedFrames:
    """Return an endless iterator of wall-clock times and frames, for a URL, a V4L2 device or a file."""
    address = f"/dev/video{source}" if source.isdecimal() else source
    if "://" not in address and not address.startswith(("/dev/video", "/dev/v4l/")):
        return _play_file_in_loop(expand_home_directory(Path(source)))
    camera_source = CameraSource(
        address, capture.size, capture.frame_rate, capture.format, capture.certificate, capture.timeout_s
    )
    return _read_with_reconnection(camera_source, camera_name)


def _read_with_reconnection(source: CameraSource, camera_name: str) -> TimedFrames:
    """Yield each frame with its capture time, and reconnect indefinitely: a camera may be unplugged.

    An error that repeats with no frame in between is logged only once.
    """
    # The cameras of one recorder differ only in the part of their URLs that is not logged.
    prefix = f"Camera {camera_name}: " if camera_name else ""
    logged_error_message = None
    while True:
        try:
            for timed_frame in read_live_frames(source):
                if logged_error_message:
                    logged_error_message = None
                    log.info("%s%s is sending video.", prefix, source)
                yield timed_frame
        except CefhriError as error:
            if str(error) != logged_error_message:
                logged_error_message = str(error)
                log.error("%s%s Trying again every %g s.", prefix, error, RETRY_INTERVAL_S)
        time.sleep(RETRY_INTERVAL_S)


def _play_file_in_loop(path: Path) -> TimedFrames:
    """Yield the frames of `path` repeatedly at its own frame rate, each with its scheduled time."""
    loop_start_s = time.time()
    while True:
        previous_offset_s = 0.0
        frame_interval_s = DEFAULT_FRAME_INTERVAL_S
        for offset_s, frame in decode_frames(path):
            if offset_s != previous_offset_s:
                frame_interval_s = offset_s - previous_offset_s
            previous_offset_s = offset_s
            delay_s = loop_start_s + offset_s - time.time()
            if not -MAX_PLAYBACK_DRIFT_S < delay_s <= frame_interval_s + MAX_PLAYBACK_DRIFT_S:
                # Decoding has fallen behind, or the clock was set. Reschedule this frame for now.
                loop_start_s -= delay_s
                delay_s = 0
            time.sleep(max(0, delay_s))
            yield loop_start_s + offset_s, frame
        loop_start_s += previous_offset_s + frame_interval_s
