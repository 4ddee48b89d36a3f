"""Another program's detections as a `DetectionSource`: filtering them, and matching them to frames."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from edge_models.roi import Region
from edge_models.schema import Array
from edge_models.tracking.boxes import get_box_area, get_box_center, get_box_size, get_image_size
from edge_models.tracking.detection import Detection, DetectionRequest

# 0 is the index of `person` in the COCO models of the YOLO family.
PERSON_CLASS_IDS = ("person", "0")
# A message may precede its frame by half the interval between two messages, within these bounds.
MIN_STAMP_TOLERANCE_S = 0.02
MAX_STAMP_TOLERANCE_S = 0.3
# A stamp that is further ahead of the camera's clock is from another clock.
MAX_STAMP_LEAD_S = 1.0
# A message that precedes the frame by more than this is not used for interpolation.
MAX_INTERPOLATION_AGE_S = 2.5
# Boxes of two messages can be one person if they imply at most this speed, in longer box sides a second.
MAX_PERSON_SPEED = 2.0
MAX_BUFFERED_MESSAGES = 64
MAX_BOXES_PER_MESSAGE = 64
MAX_IGNORED_CLASS_IDS = 8
# A box that reaches further from the origin, in pixels, is invalid.
_MAX_COORDINATE = 1e6


class ExternalDetection(NamedTuple):
    """An object of any class, in pixels of the camera's whole image, rotated about its centre."""

    class_id: str
    center_x: float
    center_y: float
    width: float
    height: float
    angle_rad: float = 0.0


class _Message(NamedTuple):
    """The people of one message, as pixel boxes. `arrival_s` is in the monotonic clock."""

    stamp_s: float
    arrival_s: float
    boxes: list[Array]


class _PendingRequest(NamedTuple):
    """A request without a result. `image_size` is [width, height] of its region of interest."""

    future: Future[list[Detection]]
    time_s: float
    arrival_s: float
    image_size: Array


class ExternalDetectionSource:
    """Completes each of one camera's requests with the first message that is not older than its frame.

    Not thread-safe: call `add_message` on the thread that submits the camera's frames.

    Attributes:
        has_received_person: Whether any message has had a valid box of a person.
        ignored_class_ids: The first `MAX_IGNORED_CLASS_IDS` other classes that messages have had.
        uses_timestamps: False while the camera's timestamps, which a detector copies, are unusable.
    """

    is_costly = False

    def __init__(self, region: Region, get_time_s: Callable[[], float] = time.monotonic) -> None:
        """`region` is the camera's region of interest, and `get_time_s` a monotonic clock."""
        self.has_received_person = False
        self.ignored_class_ids: set[str] = set()
        self.uses_timestamps = True
        self._region = region
        self._get_time_s = get_time_s
        self._messages: deque[_Message] = deque(maxlen=MAX_BUFFERED_MESSAGES)
        self._previous_message: _Message | None = None
        self._pending: _PendingRequest | None = None
        self._last_arrival_s = -math.inf

    @property
    def message_age_s(self) -> float:
        """The time since the last message arrived, which is infinite before the first."""
        return self._get_time_s() - self._last_arrival_s

    def add_message(self, stamp_s: float, detections: Iterable[ExternalDetection]) -> None:
        """Add all `detections` in the image with the timestamp `stamp_s`, which is 0 if it is not set."""
        boxes = []
        for detection in detections:
            if detection.class_id.strip().casefold() not in PERSON_CLASS_IDS:
                if len(self.ignored_class_ids) < MAX_IGNORED_CLASS_IDS:
                    self.ignored_class_ids.add(detection.class_id)
            elif (box := _compute_enclosing_box(detection)) is not None:
                boxes.append(box)
        self.has_received_person |= bool(boxes)
        self._last_arrival_s = self._get_time_s()
        largest_boxes = sorted(boxes, key=get_box_area, reverse=True)[:MAX_BOXES_PER_MESSAGE]
        self._messages.append(_Message(stamp_s, self._last_arrival_s, largest_boxes))
        self._complete_request()

    def submit_request(self, request: DetectionRequest) -> Future[list[Detection]]:
        """Return the future of the people at `request.time_s`. Any earlier request then never completes."""
        future: Future[list[Detection]] = Future()
        future.set_running_or_notify_cancel()
        image_size = get_image_size(request.rgb)
        self._pending = _PendingRequest(future, request.time_s, self._get_time_s(), image_size)
        self._complete_request()
        return future

    def _complete_request(self) -> None:
        """Consume the buffered messages, oldest first, until one completes the pending request."""
        while (request := self._pending) and self._messages:
            previous, message = self._previous_message, self._messages.popleft()
            self._previous_message = message
            offset_s = self._compute_offset(message, request)
            previous_offset_s = self._compute_offset(previous, request) if previous else -math.inf
            interval_s = offset_s - previous_offset_s
            if offset_s < -min(max(interval_s / 2, MIN_STAMP_TOLERANCE_S), MAX_STAMP_TOLERANCE_S):
                continue
            boxes = message.boxes
            # The tracker adds each person's movement since the request's frame, so a later box would
            # count a part of that movement twice.
            if previous and -MAX_INTERPOLATION_AGE_S <= previous_offset_s <= 0 < offset_s:
                boxes = _interpolate_boxes(previous.boxes, boxes, interval_s, -previous_offset_s / interval_s)
            self._pending = None
            request.future.set_result(self._convert_to_detections(boxes, request.image_size))

    def _compute_offset(self, message: _Message, request: _PendingRequest) -> float:
        """Return the seconds from the frame of `request` to that of `message`, by stamp or else by arrival.

        A stamp that is far behind is kept, because the boxes of a late detector must not be taken as current.
        """
        stamp_offset_s = message.stamp_s - request.time_s
        arrival_offset_s = message.arrival_s - request.arrival_s
        is_stamp_usable = message.stamp_s and stamp_offset_s <= arrival_offset_s + MAX_STAMP_LEAD_S
        return stamp_offset_s if self.uses_timestamps and is_stamp_usable else arrival_offset_s

    def _convert_to_detections(self, boxes: Sequence[Array], image_size: Array) -> list[Detection]:
        """Clip pixel `boxes` to the region, which has `image_size`, and convert them to fractions of it."""
        frame_size = image_size / get_box_size(np.array(self._region))
        detections = []
        for box in boxes:
            frame_box = Region(*(box / np.tile(frame_size, 2)))
            clipped_box = np.clip(self._region.map_to_inside(frame_box), 0, 1)
            if (get_box_size(clipped_box) * image_size).min() >= 1:
                # The detector has applied its own threshold, so each of its boxes may start a track.
                detections.append(Detection(Region(*clipped_box.tolist()), score=1.0))
        return detections


def _compute_enclosing_box(detection: ExternalDetection) -> Array | None:
    """Return the axis-aligned box around `detection`, or None if it is empty, not finite or out of range."""
    _, center_x, center_y, width, height, angle_rad = detection
    is_in_range = all(
        abs(value) < _MAX_COORDINATE for value in (center_x, center_y, width, height, angle_rad)
    )
    if not is_in_range or min(width, height) <= 0:
        return None
    cosine, sine = abs(math.cos(angle_rad)), abs(math.sin(angle_rad))
    half_width, half_height = (width * cosine + height * sine) / 2, (width * sine + height * cosine) / 2
    return np.array(
        [center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height]
    )


def _interpolate_boxes(
    earlier_boxes: Sequence[Array], later_boxes: Sequence[Array], interval_s: float, weight: float
) -> list[Array]:
    """Return `later_boxes`, each interpolated with its nearest earlier box if it has one.

    `weight` is 0 at the earlier message and 1 at the later one, which is `interval_s` seconds after it.
    """
    candidates = []
    for (earlier_index, earlier), (later_index, later) in itertools.product(
        enumerate(earlier_boxes), enumerate(later_boxes)
    ):
        distance = math.dist(get_box_center(earlier), get_box_center(later))
        if distance <= MAX_PERSON_SPEED * interval_s * get_box_size(later).max():
            candidates.append((distance, earlier_index, later_index))
    matches: dict[int, int] = {}
    for _, earlier_index, later_index in sorted(candidates):
        if later_index not in matches and earlier_index not in matches.values():
            matches[later_index] = earlier_index
    return [
        weight * box + (1 - weight) * earlier_boxes[matches[index]] if index in matches else box
        for index, box in enumerate(later_boxes)
    ]
