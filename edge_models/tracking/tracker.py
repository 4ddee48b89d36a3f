"""A causal tracker, which keeps people's identities between detections and through short occlusions."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edge_models.schema import Array
from edge_models.tracking.boxes import (
    compute_containment,
    compute_iou,
    get_box_area,
    get_box_center,
    get_box_size,
    get_image_size,
)
from edge_models.tracking.detection import CONFIDENT_SCORE, PROBABLE_SCORE, Detection
from edge_models.tracking.track import Sighting, Track

MAX_TRACKS = 32
# A person who is hidden for no longer than this keeps the track id.
MAX_OCCLUSION_S = 4.0
# Somebody who vanished away from the frame's edges may be behind a machine, and counts as lost for this long.
LOST_TIMEOUT_S = 60.0
# A track whose appearance is unchanged survives this many searches that do not find it.
MAX_MISS_COUNT = 1
# The largest distance between a track and its detection, in the longer side of their boxes.
MAX_MATCH_DISTANCE = 0.9
# How much further a hidden person may have walked.
MAX_HIDDEN_DISTANCE = 1.0
# One of two tracks that overlap by more than this IoU may be hidden by the other.
MIN_OCCLUSION_IOU = 0.2
# A weak detection must overlap its track by this IoU. Those under `PROBABLE_SCORE` keep a track for a limited
# time, or one that has slipped onto a machine could stay there.
MIN_WEAK_MATCH_IOU = 0.25
MAX_WEAK_DURATION_S = 10.0
# A person who is found late is looked for in this many earlier images, which are this far apart.
HISTORY_LENGTH = 5
HISTORY_INTERVAL_S = 1.0
# Bounds the memory that a detector which never answers can take.
MAX_REPLAYED_FRAMES = 25
# Somebody whose centre is this near an edge, in longer sides of the box, may have stepped in or out.
EDGE_MARGIN = 0.3
# A track with less than this fraction of its box in the frame is lost, until a search shows that it has left.
MIN_VISIBLE_FRACTION = 0.5
# A detection with more than this fraction inside a tracked box is a part of that person.
MAX_CONTAINMENT = 0.8
# With more than this fraction it may be one. Its track then ends, and is not lost, unless it is found again.
DUPLICATE_CONTAINMENT = 0.4


class TrackerSnapshot(NamedTuple):
    """A frame's image and time, and the box and the velocity that each track had in it."""

    image: Array
    time_s: float
    boxes: dict[Track, Array]
    velocities: dict[Track, Array]


class PeopleTracker:
    """Follows people through the frames of one stream. Boxes are in pixels of the images that it is given.

    Attributes:
        tracks: Oldest first, lost ones included.
        doubtful_boxes: What the last search found that is probably a person, but too weak to start a track.
    """

    def __init__(self, track_ids: Iterator[int]) -> None:
        """`track_ids` yields the id of each new track."""
        self.tracks: list[Track] = []
        self.doubtful_boxes: list[Array] = []
        self._track_ids = track_ids
        self._image: Array = np.zeros((1, 1, 3), np.uint8)
        self._time_s = 0.0
        self._history: deque[tuple[float, Array]] = deque(maxlen=HISTORY_LENGTH)
        self._frames_since_snapshot: deque[tuple[float, Array]] = deque(maxlen=MAX_REPLAYED_FRAMES)

    def restart(self, image: Array, time_s: float) -> None:
        """Start again at `image` after a discontinuity. Lost tracks stay, since they may be hidden."""
        self.tracks = [track for track in self.tracks if track.is_lost and not self._is_at_edge(track.box)]
        for track in self.tracks:
            track.box = track.box * np.tile(get_image_size(image) / get_image_size(self._image), 2)
            # The clock may have jumped either way.
            track.detected_s += time_s - self._time_s
        self.doubtful_boxes = []
        self._history.clear()
        self._image = image
        self._time_s = time_s

    def advance(self, image: Array, time_s: float) -> None:
        """Move the tracks into the next `image`, and end those that have been lost for too long."""
        for track in self.tracks:
            if not track.is_lost:
                _follow_track(track, self._image, image, time_s - self._time_s)
        self._image = image
        self._time_s = time_s
        self._frames_since_snapshot.append((time_s, image))
        if not self._history or time_s - self._history[-1][0] >= HISTORY_INTERVAL_S:
            self._history.append((time_s, image))
        self.tracks = [track for track in self.tracks if time_s - track.detected_s <= LOST_TIMEOUT_S]

    def take_snapshot(self) -> TrackerSnapshot:
        """Return the state at the current frame, to which that frame's detections will refer."""
        self._frames_since_snapshot.clear()
        boxes = {track: track.box for track in self.tracks}
        return TrackerSnapshot(
            self._image, self._time_s, boxes, {track: track.velocity for track in self.tracks}
        )

    def apply_detections(self, detections: Sequence[Detection], snapshot: TrackerSnapshot) -> None:
        """Correct, start and lose tracks, given the `detections` in the frame of `snapshot`.

        That frame may be earlier than the current one. A detected person is then followed through the
        frames since.
        """
        scale = np.tile(get_image_size(self._image), 2)
        boxes = [np.array(detection.box) * scale for detection in detections]
        is_confident = [detection.score >= CONFIDENT_SCORE for detection in detections]
        sightings = [
            Sighting(box, snapshot.image, snapshot.time_s, detection.score)
            for box, detection in zip(boxes, detections, strict=True)
        ]
        known_boxes = []
        matches = self._match_detections(boxes, is_confident, snapshot.boxes)
        for track in list(self.tracks):
            if track in matches:
                track.velocity = snapshot.velocities[track]
                track.confirm(sightings[matches[track]])
                self._replay_frames(track, snapshot)
                known_boxes.append(boxes[matches[track]])
            else:
                self._record_miss(track)

        self.doubtful_boxes = []
        for index in sorted(range(len(boxes)), key=lambda index: -get_box_area(boxes[index])):
            containment = max((compute_containment(boxes[index], box) for box in known_boxes), default=0)
            is_known = containment > MAX_CONTAINMENT
            if is_confident[index] and not is_known:
                self._start_track(
                    sightings[index], snapshot, may_be_duplicate=containment > DUPLICATE_CONTAINMENT
                )
                known_boxes.append(boxes[index])
            elif sightings[index].score >= PROBABLE_SCORE and not is_known:
                self.doubtful_boxes.append(boxes[index])

    def _match_detections(
        self, boxes: Sequence[Array], is_confident: Sequence[bool], track_boxes: dict[Track, Array]
    ) -> dict[Track, int]:
        """Pair tracks with indices of `boxes` greedily: confident detections first, and then by distance."""
        candidates = []
        for track, (index, box) in itertools.product(self.tracks, enumerate(boxes)):
            track_box = track_boxes[track]
            side = max(get_box_size(track_box).max(), 1)
            distance = _compute_distance(track_box, box)
            iou = compute_iou(box, track_box)
            age_s = self._time_s - track.detected_s
            if track.is_lost:
                max_distance = MAX_MATCH_DISTANCE + min(
                    age_s * np.linalg.norm(track.velocity) / side, MAX_HIDDEN_DISTANCE
                )
                is_plausible = is_confident[index] and age_s <= MAX_OCCLUSION_S and distance < max_distance
            elif is_confident[index]:
                # The track of somebody who is behind another person may have followed that person instead.
                is_occluded = any(
                    other is not track and compute_iou(track_box, track_boxes[other]) > MIN_OCCLUSION_IOU
                    for other in self.tracks
                    if not other.is_lost
                )
                is_plausible = distance < MAX_MATCH_DISTANCE + is_occluded * MAX_HIDDEN_DISTANCE
            else:
                is_plausible = (
                    iou >= MIN_WEAK_MATCH_IOU and self._time_s - track.probable_s <= MAX_WEAK_DURATION_S
                )
            if is_plausible:
                candidates.append(((not is_confident[index], distance - iou), track, index))
        matches: dict[Track, int] = {}
        for _, track, index in sorted(candidates, key=lambda candidate: candidate[0]):
            if track not in matches and index not in matches.values():
                matches[track] = index
        return matches

    def _record_miss(self, track: Track) -> None:
        """Count a search that did not find `track`. It may thereby be lost or, at an edge, have left."""
        track.miss_count += 1
        if track.is_match_poor or track.miss_count > MAX_MISS_COUNT:
            track.is_lost = True
        has_expired = self._time_s - track.detected_s > MAX_OCCLUSION_S
        has_left = track.is_leaving(self._image) or (has_expired and self._is_at_edge(track.box))
        if track.is_lost and (has_left or track.may_be_duplicate):
            self.tracks.remove(track)

    def _start_track(self, sighting: Sighting, snapshot: TrackerSnapshot, *, may_be_duplicate: bool) -> None:
        """Add a track. One that appears mid-frame beside a lost one was hidden, and replaces it."""
        box = sighting.box
        distances = {track: _compute_distance(track.box, box) for track in self.tracks if track.is_lost}
        if distances:
            nearest = min(distances, key=distances.__getitem__)
            was_hidden = distances[
                nearest
            ] < MAX_MATCH_DISTANCE + MAX_HIDDEN_DISTANCE and not self._is_at_edge(box)
            if was_hidden or len(self.tracks) >= MAX_TRACKS:
                self.tracks.remove(nearest)
        if len(self.tracks) < MAX_TRACKS:
            new_track = Track(next(self._track_ids), sighting)
            new_track.may_be_duplicate = may_be_duplicate
            for time_s, image in reversed(self._history):
                if time_s < snapshot.time_s and not new_track.is_shown_in(image):
                    break
                new_track.arrived_s = min(time_s, new_track.arrived_s)
            self._replay_frames(new_track, snapshot)
            self.tracks.append(new_track)

    def _replay_frames(self, track: Track, snapshot: TrackerSnapshot) -> None:
        """Follow `track` from the frame of `snapshot` to the current one."""
        frames = [(snapshot.time_s, snapshot.image), *self._frames_since_snapshot]
        for (previous_s, previous_image), (time_s, image) in itertools.pairwise(frames):
            if not track.is_lost:
                _follow_track(track, previous_image, image, time_s - previous_s)

    def _is_at_edge(self, box: Array) -> bool:
        """Return whether the centre of `box` is within `EDGE_MARGIN` of an edge of the frame."""
        center = get_box_center(box)
        distance = min(center.min(), (get_image_size(self._image) - center).min())
        return bool(distance < EDGE_MARGIN * get_box_size(box).max())


def _compute_distance(first: Array, second: Array) -> float:
    """Return the distance between the centres of two boxes, in the longest of their sides."""
    side = max(get_box_size(first).max(), get_box_size(second).max(), 1)
    return float(np.linalg.norm(get_box_center(first) - get_box_center(second)) / side)


def _follow_track(track: Track, previous_image: Array, image: Array, interval_s: float) -> None:
    """Move `track` into `image`, and mark it as lost if it is then mostly outside."""
    track.follow(previous_image, image, interval_s)
    track.is_lost = (
        compute_containment(track.box, np.array([0, 0, *get_image_size(image)])) < MIN_VISIBLE_FRACTION
    )
