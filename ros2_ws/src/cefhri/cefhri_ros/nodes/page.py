"""The page node: it serves the operator's labelling page, with a live view of the cameras."""

import functools
import logging
import signal
import time
from argparse import Namespace
from typing import Any, NamedTuple

import cv2
import rclpy
from cefhri_msgs.msg import Action
from rclpy.node import Node
from rclpy.subscription import Subscription
from sensor_msgs.msg import Image

from cefhri.config.settings import Config
from cefhri.labelling.page import LiveFrame, serve_page
from cefhri_ros.runtime.timers import create_steady_timer
from edge_models.schema import Array
from edge_models.video.image_messages import decode_image_message

# A camera is unsubscribed from this long after a browser's last request, because the recognizer draws
# annotated images whenever they have a subscriber.
VIEWER_TIMEOUT_S = 5.0
SUBSCRIPTION_UPDATE_PERIOD_S = 0.2
MAX_MESSAGE_AGE_S = 2.5
# The longer side of a preview, in pixels.
MAX_PREVIEW_SIZE = 640
JPEG_QUALITY = 80

_LIVE_VIEW_TOPICS = {"image_annotated": Image, "action": Action}

log = logging.getLogger(__name__)


class _ReceivedMessage(NamedTuple):
    """A message, and when it arrived by the monotonic clock."""

    arrival_time_s: float
    message: Any


class PageNode(Node):
    """The page's `LiveView`. It subscribes to a camera's topics only while a browser requests its frames."""

    def __init__(self, config: Config) -> None:
        super().__init__("page")
        self._cameras = config.cell.effective_cameras
        self._last_request_times_s = [float("-inf")] * len(self._cameras)
        self._subscriptions_by_camera: dict[int, list[Subscription]] = {}
        # Keyed by camera index and message class.
        self._latest_messages: dict[tuple[int, type], _ReceivedMessage] = {}
        create_steady_timer(self, SUBSCRIPTION_UPDATE_PERIOD_S, self._update_subscriptions)

    def get_latest_frame(self, camera_index: int) -> LiveFrame | None:
        """Return a camera's annotated frame and prediction, or None without a recent frame.

        The HTTP server's threads call it.
        """
        self._last_request_times_s[camera_index] = time.monotonic()
        image = self._get_recent_message(camera_index, Image)
        action = self._get_recent_message(camera_index, Action)
        if image is None:
            return None
        prediction = None
        if action is not None:
            prediction = {"label": action.label, "score": action.score, "version": action.model_version}
        return LiveFrame(_encode_preview(decode_image_message(image)), prediction)

    def _get_recent_message(self, camera_index: int, message_type: type) -> Any:
        """Return a camera's latest message of `message_type`, or None if it is `MAX_MESSAGE_AGE_S` old."""
        received = self._latest_messages.get((camera_index, message_type))
        if received is None or time.monotonic() - received.arrival_time_s >= MAX_MESSAGE_AGE_S:
            return None
        return received.message

    def _update_subscriptions(self) -> None:
        """Subscribe to the cameras that have a viewer, and unsubscribe from the others."""
        for camera_index, last_request_time_s in enumerate(self._last_request_times_s):
            has_viewer = time.monotonic() - last_request_time_s < VIEWER_TIMEOUT_S
            is_subscribed = camera_index in self._subscriptions_by_camera
            if has_viewer and not is_subscribed:
                self._subscribe_to_camera(camera_index)
            elif is_subscribed and not has_viewer:
                self._unsubscribe_from_camera(camera_index)

    def _subscribe_to_camera(self, camera_index: int) -> None:
        """Subscribe to a camera's `_LIVE_VIEW_TOPICS`."""
        camera = self._cameras[camera_index]
        callback = functools.partial(self._store_message, camera_index)
        self._subscriptions_by_camera[camera_index] = [
            self.create_subscription(message_type, camera.qualify_name(topic), callback, 1)
            for topic, message_type in _LIVE_VIEW_TOPICS.items()
        ]

    def _unsubscribe_from_camera(self, camera_index: int) -> None:
        """Destroy a camera's subscriptions, and discard its messages."""
        for subscription in self._subscriptions_by_camera.pop(camera_index):
            self.destroy_subscription(subscription)
            self._latest_messages.pop((camera_index, subscription.msg_type), None)

    def _store_message(self, camera_index: int, message: Any) -> None:
        """Keep `message` as the camera's latest of its type."""
        self._latest_messages[camera_index, type(message)] = _ReceivedMessage(time.monotonic(), message)


def run_node(config: Config, arguments: Namespace) -> None:
    """Serve the page until interrupted. If `cell.page.enabled` is false, only wait for the interrupt."""
    if not config.cell.page.enabled:
        log.info("The operator's page is disabled by `cell.page.enabled`.")
        # The launch file would restart a node that exits.
        while True:
            signal.pause()
    node = PageNode(config)
    with serve_page(config, arguments.cell, arguments.port, live_view=node) as url:
        log.info("The operator's page is at %s", url)
        rclpy.spin(node)


def _encode_preview(rgb: Array) -> bytes:
    """Encode `rgb` as JPEG, scaled down to at most `MAX_PREVIEW_SIZE` with its aspect ratio preserved."""
    scale = min(1, MAX_PREVIEW_SIZE / max(rgb.shape[:2]))
    preview_rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    preview_bgr = cv2.cvtColor(preview_rgb, cv2.COLOR_RGB2BGR)
    _, jpeg = cv2.imencode(".jpg", preview_bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return jpeg.tobytes()
