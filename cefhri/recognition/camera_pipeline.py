"""The queue between one camera and the inference worker, and the delivery of its predictions."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from cefhri.config.cell import CameraConfig, CellConfig
from cefhri.recognition.lock_step import LockStepDetector
from cefhri.recognition.recognizer import CameraInput
from cefhri.recognition.recorder import ClipRecorder, RecordedFrame
from cefhri.recognition.stream_monitor import StreamMonitor
from edge_models.errors import VideoError
from edge_models.inference.framing_policy import create_framing_classifier, create_scene_analyzer
from edge_models.inference.scene_recognizer import SceneInput
from edge_models.inference.segments import Segment, SegmentDebouncer
from edge_models.inference.stream import Prediction
from edge_models.model_artifact import Model
from edge_models.schema import WINDOW_LENGTH, Array, Framing, Manifest, find_action
from edge_models.tracking.detection import DetectionSource
from edge_models.tracking.framing import FramingClassifier
from edge_models.video.preprocessing import FramePreprocessor

# Frames that may wait for the model. Older ones are dropped, which bounds the latency of a prediction.
MAX_QUEUE_LENGTH = 4
# Two versions run during a swap, so a slow machine may fall further behind, for this many predictions.
MAX_SWAP_QUEUE_LENGTH = 20
SWAP_PREDICTION_COUNT = 100

# What the caller attaches to a frame and receives with its prediction, such as a ROS header.
Context = TypeVar("Context")
Context_contra = TypeVar("Context_contra", contravariant=True)


class PredictionListener(Protocol[Context_contra]):
    """Receives one camera's output, on the inference thread."""

    def on_prediction(self, prediction: Prediction, context: Context_contra, rgb: Array, /) -> None:
        """Handle the prediction for a frame. `rgb` is its region at the camera's resolution."""

    def on_segment(self, segment: Segment, /) -> None:
        """Handle the start or the end of a segment."""


@dataclass(frozen=True)
class QueuedFrame(Generic[Context]):
    """A sampled frame that waits for the model.

    Attributes:
        frame: The preprocessed frame, shared with the recorder.
        step_count: How many samples a slow camera's frame stands for, so that a window keeps its duration.
        context: The caller's context.
        cropped_rgb: The frame's region at the camera's resolution.
        preceding_frames: Earlier samples that belong in its window, but get no prediction of their own.
    """

    frame: RecordedFrame
    step_count: int
    context: Context
    cropped_rgb: Array
    preceding_frames: tuple[Array, ...] = ()


class CameraPipeline(Generic[Context]):
    """Samples, records and queues one camera's frames, and passes their predictions to a listener.

    `submit_frame` and `save_labelled_clip` are for the camera's thread, and the other methods for the
    inference thread.

    Attributes:
        region: The camera's region of interest.
        tracking_options: The camera's framing setting, zones and masks.
        recorder: Receives every sampled frame, including those that the queue drops.
        timestamp_monitor: Knows whether arrival times replace the camera's timestamps.
        lock_step_detector: Knows whether the frames arrive in response to the predictions.
        stream_monitor: Knows whether the sampled frames are usable.
        max_gap_s: The longest interval between two frames that does not reset the stream.
        prediction_count: The number of predictions published.
        dropped_frame_count: The number of sampled frames that got no prediction.
        on_frame_queued: Called on the camera's thread after a frame is queued.
    """

    def __init__(
        self,
        manifest: Manifest,
        recorder: ClipRecorder,
        listener: PredictionListener[Context],
        cell_config: CellConfig,
        camera: CameraConfig,
        detection_source: DetectionSource | None = None,
    ) -> None:
        """`detection_source` replaces the built-in detector. Frames stay whole until `select_framing`."""
        self.region = cell_config.get_region(camera)
        self.tracking_options = cell_config.get_tracking_options(camera)
        self._analyzer = create_scene_analyzer(
            manifest,
            FramingClassifier("frame"),
            self.tracking_options,
            cell_config,
            is_live=True,
            detection_source=detection_source,
        )
        self._manifest = manifest
        self._listener = listener
        self._preprocessor = FramePreprocessor(manifest.preprocessing, self.region, self._analyzer)
        self._debouncer = SegmentDebouncer(1 / manifest.preprocessing.sample_rate_hz)
        self._queue: deque[QueuedFrame[Context]] = deque()
        self._queue_lock = threading.Lock()
        self._last_submit_time_s = float("-inf")
        self._active_sequence_id = 0
        self._swap_end_prediction_count = 0
        self.recorder = recorder
        self.timestamp_monitor = self._preprocessor.timestamp_monitor
        self.lock_step_detector = LockStepDetector()
        self.stream_monitor = StreamMonitor(self._preprocessor.max_gap_s)
        self.max_gap_s = self._preprocessor.max_gap_s
        self.prediction_count = 0
        self.dropped_frame_count = 0
        self.on_frame_queued: Callable[[], None] = lambda: None

    @property
    def is_stale(self) -> bool:
        """Whether no frame has arrived for twice `max_gap_s`."""
        return time.monotonic() - self._last_submit_time_s > 2 * self.max_gap_s

    @property
    def framing(self) -> Framing:
        """What the model currently receives from this camera."""
        return self._analyzer.classifier.framing

    def prepare_framing(self, model: Model, *, expects_close_up: bool = False) -> FramingClassifier:
        """Load the person detector if `model` needs it here, and return the classifier for `select_framing`.

        Raises:
            ModelError: The detector cannot be loaded.
        """
        classifier = create_framing_classifier(
            model, self.tracking_options, expects_close_up=expects_close_up
        )
        if classifier.needs_detections:
            self._analyzer.load_detector()
        return classifier

    def select_framing(self, classifier: FramingClassifier) -> None:
        """Adopt `classifier`, unless the current one is of its kind and has this camera's votes already."""
        if classifier.needs_detections != self._analyzer.classifier.needs_detections:
            self._analyzer.classifier = classifier

    def submit_frame(
        self,
        timestamp_s: float,
        read_frame: Callable[[], tuple[Array, Context]],
        arrival_s: float | None = None,
    ) -> None:
        """Record and queue a camera frame if it is sampled.

        `read_frame` is called only in that case. It returns the RGB pixels, and a context that the listener
        receives with the frame's prediction. `arrival_s` is in the clock that the timestamps should follow,
        and replaces them if they do not. With None, they are trusted.
        """
        self._last_submit_time_s = time.monotonic()
        self.lock_step_detector.add_frame(self._last_submit_time_s)
        contexts: list[Context] = []

        def read_pixels() -> Array:
            rgb, context = read_frame()
            contexts.append(context)
            return rgb

        sample = self._preprocessor.process_frame(timestamp_s, read_pixels, arrival_s)
        if sample is None:
            return
        self.lock_step_detector.add_sample()
        self.stream_monitor.add_frame(sample)
        frame = RecordedFrame(sample.time_s, sample.pixels, sample.sequence_index, sample.scene)
        for _ in range(sample.step_count):
            self.recorder.add_frame(frame)
        self._enqueue_frame(QueuedFrame(frame, sample.step_count, contexts[0], sample.cropped))
        self.on_frame_queued()

    def save_labelled_clip(
        self, action: str, span_s: tuple[float, float] | None, duration_s: float
    ) -> Future[int]:
        """Save the timestamps in `span_s`, or else the latest `duration_s`, as a clip labelled `action`.

        Returns:
            A future of the clip's id.

        Raises:
            InvalidArgumentError: `action` is unknown, or the span or duration is invalid.
            VideoError: There is no recent video.
        """
        action_id = find_action(self._manifest.labels, action).id
        if span_s:
            return self.recorder.label_span(action_id, *span_s)
        if self.is_stale:
            raise VideoError(
                "The camera is silent, so there is no recent video to label.", hint="Check the camera."
            )
        return self.recorder.label_latest(action_id, duration_s)

    def pop_frame(self) -> QueuedFrame[Context] | None:
        """Remove and return the oldest queued frame, or return None if the queue is empty."""
        with self._queue_lock:
            return self._queue.popleft() if self._queue else None

    def start_inference(self, queued_frame: QueuedFrame[Context]) -> CameraInput:
        """Return the model input for a popped frame. If it follows a gap, end the active segment first."""
        # Sequence ids are compared because the first frame after a gap may have been dropped.
        is_restart = queued_frame.frame.sequence_id != self._active_sequence_id
        if is_restart:
            self._active_sequence_id = queued_frame.frame.sequence_id
            self.end_segment()
        scene_input = SceneInput(queued_frame.frame.pixels, queued_frame.frame.scene, self.region)
        return CameraInput(scene_input, queued_frame.step_count, is_restart, queued_frame.preceding_frames)

    def publish_prediction(self, queued_frame: QueuedFrame[Context], prediction: Prediction) -> None:
        """Attach `prediction` to the recorded frame, and send it and any segment events to the listener."""
        self.prediction_count += 1
        frame = queued_frame.frame
        frame.prediction = prediction
        self.lock_step_detector.add_prediction(time.monotonic())
        self._listener.on_prediction(prediction, queued_frame.context, queued_frame.cropped_rgb)
        for segment in self._debouncer.add_prediction(frame.time_s, prediction.label, prediction.score):
            self._listener.on_segment(segment)

    def end_segment(self) -> None:
        """End the active segment, if there is one, and notify the listener."""
        for segment in self._debouncer.flush():
            self._listener.on_segment(segment)

    def prepare_for_swap(self) -> None:
        """Allow a longer queue for the next `SWAP_PREDICTION_COUNT` predictions."""
        self._swap_end_prediction_count = self.prediction_count + SWAP_PREDICTION_COUNT

    def _enqueue_frame(self, queued_frame: QueuedFrame[Context]) -> None:
        """Append `queued_frame`, and drop the oldest frames beyond the queue's limit."""
        with self._queue_lock:
            if not self._manifest.family.is_streaming:
                queued_frame = self._coalesce_with_queue(queued_frame)
            self._queue.append(queued_frame)
            is_swapping = self.prediction_count < self._swap_end_prediction_count
            max_length = MAX_SWAP_QUEUE_LENGTH if is_swapping else MAX_QUEUE_LENGTH
            while len(self._queue) > max_length:
                self._queue.popleft()
                self.dropped_frame_count += 1

    def _coalesce_with_queue(self, newest: QueuedFrame[Context]) -> QueuedFrame[Context]:
        """Merge the queued frame, if any, and the repeats of `newest` into one single-step entry.

        A windowed model that is slower than the camera thus predicts less often, on windows without holes.
        """
        preceding_frames: list[Array] = []
        if self._queue:
            older = self._queue.pop()
            self.dropped_frame_count += 1
            if older.frame.sequence_id == newest.frame.sequence_id:
                preceding_frames = [*older.preceding_frames, older.frame.pixels]
        preceding_frames += [newest.frame.pixels] * (newest.step_count - 1)
        return replace(newest, step_count=1, preceding_frames=tuple(preceding_frames[-WINDOW_LENGTH:]))
