"""From a stream's frames to its people: scheduling the detector, tracking, ranking and cropping."""

import concurrent.futures
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edge_models.roi import Region
from edge_models.schema import Array
from edge_models.tracking.boxes import convert_to_fractions, get_image_size
from edge_models.tracking.detection import Detection, DetectionRequest, DetectionSource
from edge_models.tracking.framing import FramingClassifier
from edge_models.tracking.motion_search import CELL_SIZE, MotionSearch
from edge_models.tracking.options import TrackingOptions
from edge_models.tracking.scene import Person, PersonCrop, Scene
from edge_models.tracking.schedule import CLOSE_UP_INTERVAL_S, STATIC_INTERVAL_S, choose_detection_interval
from edge_models.tracking.track import Track
from edge_models.tracking.tracker import MAX_OCCLUSION_S, PeopleTracker, TrackerSnapshot
from edge_models.video.frame_sampling import TIMESTAMP_ROUNDING_S
from edge_models.video.person_cropper import PersonCropper
from edge_models.video.resizing import resize_to_area
from edge_models.video.static_scene import StaticSceneDetector

# People are tracked in an image of this many pixels.
TRACKING_PIXEL_COUNT = 480 * 270
# With no detections for longer than this, nothing is known about who is there.
MAX_DETECTION_AGE_S = STATIC_INTERVAL_S + 2
# A live stream waits this long for the detections of its first frame, and never for those of another.
FIRST_DETECTION_TIMEOUT_S = 0.5


class _PendingDetection(NamedTuple):
    """A search in progress, and the tracker's state at its frame."""

    future: concurrent.futures.Future[list[Detection]]
    snapshot: TrackerSnapshot


class SceneAnalyzer:
    """Finds and crops the people in the sampled frames of one stream. Not thread-safe.

    The detector runs beside the stream, and its result is applied at the next frame. A recording waits for
    it there, so its scenes do not depend on timing. A live stream goes on, and applies it when it arrives.

    Attributes:
        classifier: Decides between crops and the whole frame. Another thread may replace it.
        options: The stream's settings.
        load_detector: Returns the source of detections.
    """

    def __init__(
        self,
        load_detector: Callable[[], DetectionSource],
        classifier: FramingClassifier,
        options: TrackingOptions,
        crop_size: int,
        *,
        is_live: bool = False,
    ) -> None:
        """`load_detector` is called for each search, and never if `classifier` is fixed to whole frames."""
        self.classifier = classifier
        self.options = options
        self.load_detector = load_detector
        self._crop_size = crop_size
        self._is_live = is_live
        self._tracker = PeopleTracker(itertools.count(1))
        self._pending: _PendingDetection | None = None
        self._has_started = False
        self._image_size = np.zeros(2)
        self._restart()

    def analyze_frame(self, rgb: Array, time_s: float, region: Region, *, is_restart: bool) -> Scene | None:
        """Return the people in the next frame, or None if the model is to receive the whole frame.

        Args:
            rgb: The frame's region of interest, at the source's resolution.
            time_s: The frame's time.
            region: The part of the camera's frame that `rgb` is.
            is_restart: Whether a discontinuity precedes the frame, which ends the visible tracks.
        """
        if not self.classifier.needs_detections:
            self._image_size = np.zeros(2)
            return None
        image = resize_to_area(rgb, TRACKING_PIXEL_COUNT, CELL_SIZE)
        is_restart = is_restart or not np.array_equal(get_image_size(image), self._image_size)
        if is_restart:
            self._restart()
            self._tracker.restart(image, time_s)
            self._image_size = get_image_size(image)
        self._collect_detections(0 if self._is_live else None, region)
        self._tracker.advance(image, time_s)
        self._has_changed |= self._static_scene_detector.count_static_frames(image) == 1
        self._motion_search.add_image(image)
        self._request_detections(rgb, time_s)
        if is_restart and not self._is_live:
            self._collect_detections(None, region)
        elif is_restart:
            # Cameras and topics of detections share a thread, so a wait at each restart could cause the next.
            should_wait = not self._has_started and self.load_detector().is_costly
            self._collect_detections(FIRST_DETECTION_TIMEOUT_S if should_wait else 0, region)
        self._has_started = True
        if self.classifier.framing == "frame":
            return None
        if time_s - self._detected_s > MAX_DETECTION_AGE_S:
            return Scene(is_known=False)
        people = self._list_people(rgb, time_s, region)
        doubtful_boxes = (convert_to_fractions(box, self._image_size) for box in self._tracker.doubtful_boxes)
        return Scene(
            people, is_known=bool(people) or not any(self._is_counted(box, region) for box in doubtful_boxes)
        )

    def _is_counted(self, box: Region, region: Region) -> bool:
        """Return whether the zones and masks let a person count whose `box` is in fractions of `region`."""
        return self.options.zone_map.find_zone_index(region.map_from_inside(box)) is not None

    def _restart(self) -> None:
        """Forget the earlier frames, and any search in progress."""
        if self._pending and self.load_detector().is_costly:
            self._pending.future.cancel()
        self._static_scene_detector = StaticSceneDetector()
        self._motion_search = MotionSearch()
        self._pending = None
        self._requested_s = self._detected_s = -math.inf
        self._has_changed = True
        self._croppers: dict[int, PersonCropper] = {}

    def _request_detections(self, rgb: Array, time_s: float) -> None:
        """Start a search of `rgb` if one is due and none is in progress."""
        if self._pending:
            return
        detector = self.load_detector()
        tracks = self._tracker.tracks
        interval_s = choose_detection_interval(tracks, has_changed=self._has_changed)
        if self.classifier.framing == "frame":
            interval_s = CLOSE_UP_INTERVAL_S
        # The margin keeps jitter in the timestamps from postponing a search by a whole frame.
        if detector.is_costly and time_s - self._requested_s < 0.9 * interval_s - TIMESTAMP_ROUNDING_S:
            return
        expected_boxes = tuple(
            convert_to_fractions(box, self._image_size) for box in self._list_expected_boxes(time_s)
        )
        # The caller may reuse the frame's memory while the detector reads it.
        future = detector.submit_request(DetectionRequest(time_s, rgb.copy(), expected_boxes))
        self._pending = _PendingDetection(future, self._tracker.take_snapshot())
        self._requested_s = time_s
        self._has_changed = False

    def _list_expected_boxes(self, time_s: float) -> list[Array]:
        """Return where a person may be: at visible tracks, at unexplained movement, and at lost tracks."""
        if self.classifier.framing == "frame":
            return []
        tracks = self._tracker.tracks
        boxes = [track.box for track in tracks if not track.is_lost]
        moving_box = self._motion_search.pop_unexplained_box(boxes, time_s)
        if moving_box is not None:
            boxes.append(moving_box)
        return boxes + [
            track.box for track in tracks if track.is_lost and time_s - track.detected_s <= MAX_OCCLUSION_S
        ]

    def _collect_detections(self, timeout_s: float | None, region: Region) -> None:
        """Apply the pending search's result, if it is ready within `timeout_s`. None waits for it."""
        pending = self._pending
        if pending is None or not concurrent.futures.wait([pending.future], timeout_s).done:
            return
        self._pending = None
        detections = pending.future.result()
        self._detected_s = pending.snapshot.time_s
        counted_detections = [
            detection for detection in detections if self._is_counted(detection.box, region)
        ]
        self.classifier.add_detections(counted_detections, self._image_size)
        if self.classifier.framing == "people":
            self._tracker.apply_detections(detections, pending.snapshot)
        else:
            self._tracker.tracks.clear()

    def _list_people(self, rgb: Array, time_s: float, region: Region) -> tuple[Person, ...]:
        """Rank the tracks that count, and crop the visible ones up to the limit."""
        zone_map = self.options.zone_map
        boxes = {
            track: region.map_from_inside(convert_to_fractions(track.box, self._image_size))
            for track in self._tracker.tracks
        }
        zone_indices = {
            track: index
            for track, box in boxes.items()
            if (index := zone_map.find_zone_index(box)) is not None
        }
        for track in boxes.keys() - zone_indices.keys():
            # Time outside the zones does not count.
            track.arrived_s = time_s

        def get_rank(track: Track) -> tuple[bool, int, float, int]:
            is_long_lost = track.is_lost and time_s - track.detected_s > MAX_OCCLUSION_S
            # Of people who are found together, the one with the larger box has the smaller id.
            return is_long_lost, zone_indices[track], track.arrived_s, track.track_id

        ranked_tracks = sorted(zone_indices, key=get_rank)
        visible_tracks = [track for track in ranked_tracks if not track.is_lost]
        self._croppers = {
            track.track_id: self._croppers.get(track.track_id) or PersonCropper(self._crop_size)
            for track in visible_tracks[: self.options.max_people]
        }
        people = []
        for track in ranked_tracks:
            crop = None
            if cropper := self._croppers.get(track.track_id):
                others = [other for other in self._tracker.tracks if other is not track and not other.is_lost]
                pixels, window = cropper.crop_person(rgb, track, others, self._image_size)
                crop = PersonCrop(pixels, region.map_from_inside(window), boxes[track])
            zone = zone_map.get_zone_name(zone_indices[track])
            people.append(Person(track.track_id, boxes[track], zone, crop, track.is_lost))
        return tuple(people)
