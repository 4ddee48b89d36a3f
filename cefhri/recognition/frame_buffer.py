"""A camera's recent frames, and slicing them into clips of one person's crops or of whole frames."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from edge_models.inference.scene_recognizer import WHOLE_FRAME_TRACK_ID
from edge_models.inference.stream import Prediction
from edge_models.schema import WINDOW_LENGTH, Array, Framing
from edge_models.tracking.scene import PersonCrop, Scene
from edge_models.video.person_clips import ClipFrames

# In a labelled clip, the previous crop is repeated for up to this many frames in which its track has none.
MAX_REPEATED_CROP_COUNT = WINDOW_LENGTH // 2
# Backups and label files identify a clip by its time and size, so simultaneous clips differ by this interval.
SIMULTANEOUS_CLIP_OFFSET_S = 0.001


@dataclass
class RecordedFrame:
    """A sampled frame, shared between the recorder and the inference queue.

    Attributes:
        time_s: The frame's timestamp.
        pixels: The whole region, uint8 RGB [size, size, 3].
        sequence_id: Changes at each gap or backward jump in the video.
        scene: The people and their crops, or None if the model receives `pixels`.
        prediction: None while the frame waits for the model, or if the queue dropped it.
        arrival_time_s: The wall-clock time at which it arrived.
        index: The number of frames that its `FrameBuffer` received before it.
    """

    time_s: float
    pixels: Array
    sequence_id: int
    scene: Scene | None = None
    prediction: Prediction | None = None
    arrival_time_s: float = field(default_factory=time.time)
    index: int = 0

    def get_crops(self) -> dict[int, PersonCrop]:
        """Return the crops by track id, in order of priority."""
        people = self.scene.people if self.scene else ()
        return {person.track_id: person.crop for person in people if person.crop}

    def list_track_ids(self) -> list[int]:
        """Return the ids of the tracks with a crop, or only `WHOLE_FRAME_TRACK_ID` if `scene` is None."""
        return [WHOLE_FRAME_TRACK_ID] if self.scene is None else list(self.get_crops())

    def get_primary_track_id(self) -> int | None:
        """Return the track id of the primary person, or None if there is none or the track is lost."""
        people = self.scene.people if self.scene else ()
        return people[0].track_id if people and people[0].crop else None

    def get_prediction(self, track_id: int) -> Prediction | None:
        """Return the prediction for the crop of `track_id`, or for the whole frame. None if there is none."""
        if self.prediction is None or track_id not in self.list_track_ids():
            return None
        if track_id == WHOLE_FRAME_TRACK_ID:
            return self.prediction
        # The descriptor is kept where the label was overruled, so that the clip still gets an embedding.
        entries = (entry for entry in self.prediction.people if entry.track_id == track_id)
        return next((replace(entry.prediction, descriptor=entry.descriptor) for entry in entries), None)


class BufferedClip(NamedTuple):
    """Consecutive frames of one track.

    Attributes:
        track_id: The person whose crops form the clip, or `WHOLE_FRAME_TRACK_ID`. It is never stored.
        context_frames: The frames before `frames` that the first features depend on.
        frames: The frames that a label refers to.
    """

    track_id: int
    context_frames: list[RecordedFrame]
    frames: list[RecordedFrame]

    @property
    def framing(self) -> Framing:
        """Whether the clip has a person's crops or whole frames."""
        return "frame" if self.track_id == WHOLE_FRAME_TRACK_ID else "people"

    @property
    def predictions(self) -> list[Prediction]:
        """The predictions that the track has received in `frames` so far."""
        return [prediction for frame in self.frames if (prediction := frame.get_prediction(self.track_id))]

    @property
    def recorded_at(self) -> float:
        """The wall-clock time at which the last frame arrived, offset by the person's rank in that frame."""
        last_frame = self.frames[-1]
        rank = last_frame.list_track_ids().index(self.track_id) if self.framing == "people" else 0
        return last_frame.arrival_time_s + rank * SIMULTANEOUS_CLIP_OFFSET_S

    def stack_frames(self) -> ClipFrames:
        """Return the model's input, context frames included. A missing crop repeats the previous one."""
        frames = self.context_frames + self.frames
        if self.framing == "frame":
            return ClipFrames(np.stack([frame.pixels for frame in frames]))
        crops: list[PersonCrop] = []
        for frame in frames:
            crops.append(frame.get_crops().get(self.track_id) or crops[-1])
        return ClipFrames.from_crops(crops)


class FrameBuffer:
    """A ring buffer of one camera's frames. Not thread-safe.

    Only the primary person can be labelled from a span. So the crops of other people are released once no
    unlabelled clip can include them, and memory hardly grows with the number of people.

    Attributes:
        frames: Oldest first.
    """

    def __init__(self, frame_count: int, context_frame_count: int, clip_frame_count: int) -> None:
        """Buffer `frame_count` frames, the latest `clip_frame_count` with all crops, plus context frames."""
        self.frames: deque[RecordedFrame] = deque(maxlen=frame_count + context_frame_count)
        self._frame_indices = itertools.count()
        self._context_frame_count = context_frame_count
        self._complete_frame_count = clip_frame_count + context_frame_count

    def append_frame(self, frame: RecordedFrame) -> None:
        """Append `frame`, and release the secondary crops of the frame that no longer needs them."""
        frame.index = next(self._frame_indices)
        self.frames.append(frame)
        index = len(self.frames) - self._complete_frame_count - 1
        if index >= 0 and (scene := self.frames[index].scene) and len(scene.people) > 1:
            # A copy, because a pending clip or the inference queue may still read the original.
            primary_scene = scene._replace(people=scene.people[:1])
            self.frames[index] = replace(self.frames[index], scene=primary_scene)

    def slice_clip(self, track_id: int, start_index: int, stop_index: int) -> BufferedClip:
        """Return an index range as a clip, with the adjacent context frames of its sequence and track."""
        frames = list(self.frames)
        sequence_id = frames[start_index].sequence_id

        def is_context(frame: RecordedFrame) -> bool:
            has_input = track_id == WHOLE_FRAME_TRACK_ID or track_id in frame.get_crops()
            return has_input and frame.sequence_id == sequence_id

        earlier_frames = frames[max(0, start_index - self._context_frame_count) : start_index]
        context_frames = list(itertools.takewhile(is_context, reversed(earlier_frames)))[::-1]
        return BufferedClip(track_id, context_frames, frames[start_index:stop_index])

    def slice_primary_clip(self, start_index: int, stop_index: int) -> BufferedClip:
        """Return the clip of the person who is primary in the most frames of an index range.

        It is limited to the longest part in which that person is tracked. If most frames have no visible
        primary person, the clip has the whole frames of the range.
        """
        frames = list(self.frames)[start_index:stop_index]
        primary_ids = [track_id for frame in frames if (track_id := frame.get_primary_track_id()) is not None]
        if 2 * len(primary_ids) < len(frames):
            return self.slice_clip(WHOLE_FRAME_TRACK_ID, start_index, stop_index)
        ((track_id, _),) = Counter(primary_ids).most_common(1)
        indices = [index for index, frame in enumerate(frames, start_index) if track_id in frame.get_crops()]
        run = _find_longest_run(indices)
        return self.slice_clip(track_id, run[0], run[-1] + 1)


def _find_longest_run(indices: Sequence[int]) -> list[int]:
    """Return the longest run of the ascending `indices` with no gap above `MAX_REPEATED_CROP_COUNT`."""
    runs: list[list[int]] = []
    for index in indices:
        if not runs or index - runs[-1][-1] - 1 > MAX_REPEATED_CROP_COUNT:
            runs.append([])
        runs[-1].append(index)
    return max(runs, key=len)
