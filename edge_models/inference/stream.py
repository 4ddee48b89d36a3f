"""Stateful inference on preprocessed frames: one prediction for each frame."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_models.inference.backend import StepInput
from edge_models.inference.decision_rule import select_label
from edge_models.inference.engine import InferenceEngine
from edge_models.model_artifact import Model
from edge_models.roi import Region
from edge_models.schema import WINDOW_LENGTH, Array
from edge_models.video.motion import MotionEstimator
from edge_models.video.reader import prefetch_frames, sample_frames
from edge_models.video.source import VideoSource
from edge_models.video.static_scene import StaticSceneDetector


@dataclass(frozen=True)
class Prediction:
    """The model's output for the window that ends with one frame.

    Attributes:
        label: The name of the top-scoring action, or `unknown` if its score is below the threshold.
        score: The score of the top-scoring action.
        scores: The score of each action, by name.
        model_version: The version of the model that made the prediction.
        descriptor: The head's input [features]. None if the label follows from the scene and not from the
            head: `idle` for an empty cell, and `unknown` for a lost track or a frozen image.
        people: For a whole scene, each person's prediction, the primary person's first.
        is_idle: Whether `label` is the model's idle action, which may have any name.
    """

    label: str
    score: float
    scores: dict[str, float]
    model_version: int
    descriptor: Array | None = field(compare=False, repr=False)
    people: tuple["PersonPrediction", ...] = ()
    is_idle: bool = False


class PersonPrediction(NamedTuple):
    """The prediction for one tracked person.

    Attributes:
        track_id: From 1, or 0 for the one entry of a camera whose model receives the whole frame.
        box: In fractions of the camera's whole frame.
        zone: The name of the person's zone, or an empty string if the camera has none.
        prediction: The person's label and scores.
        descriptor: The crop's descriptor, even if the head's label was overruled. None without a crop.
    """

    track_id: int
    box: Region
    zone: str
    prediction: Prediction
    descriptor: Array | None = None


class _ModelInstance:
    """One model version, with its temporal state for each camera."""

    def __init__(self, engine: InferenceEngine, model: Model) -> None:
        engine.validate_model(model)
        self.model = model
        # For each camera, the number of steps since its last reset. Setting it to 0 resets the camera.
        self.step_counts = [0] * engine.stream_count
        self._runner = engine.runner
        self._state = engine.runner.create_state()

    def compute_descriptors(self, inputs: Mapping[int, StepInput]) -> dict[int, Array]:
        """Advance the cameras in `inputs` by one step, and return their descriptors by camera index."""
        reset_mask = [step_count == 0 for step_count in self.step_counts]
        descriptors = self._runner.step(inputs, reset_mask, self._state, self.model.adapter_tensors)
        for camera_index in inputs:
            self.step_counts[camera_index] += 1
        return dict(zip(inputs, descriptors, strict=True))


class _CameraState:
    """The state of one camera that is not part of the graph."""

    def __init__(self, serving_instance: _ModelInstance, grid: int) -> None:
        self.serving_instance = serving_instance
        self.static_scene_detector = StaticSceneDetector()
        self.last_prediction: Prediction | None = None
        manifest = serving_instance.model.manifest
        self._motion_estimator = MotionEstimator(grid) if manifest.family.is_streaming else None
        self._window: deque[Array] = deque(maxlen=WINDOW_LENGTH)

    def append_to_window(self, frame: Array) -> None:
        """Append `frame` to a windowed model's window. The first frame fills the whole window."""
        repeat_count = 1 if self._window else WINDOW_LENGTH
        self._window.extend([frame] * repeat_count)

    def create_step_input(self, frame: Array, crop_window: Region | None) -> StepInput:
        """Consume `frame`, and return it with its motion or, for a windowed model, its whole window."""
        if self._motion_estimator is not None:
            return StepInput(frame, self._motion_estimator.estimate_motion(frame, crop_window))
        self.append_to_window(frame)
        return StepInput(np.stack(self._window), np.zeros(1, np.float32))


class StreamingRecognizer:
    """Predicts on the preprocessed frames of a file, or of each of an engine's cameras. Not thread-safe.

    Frames are uint8 RGB [size, size, 3], at the model's sample rate. Camera indices start at 0. For an engine
    of crops, each person takes the place of a camera.

    Attributes:
        skipped_step_counts: For each camera, the number of predictions repeated for a static scene.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        model: Model,
        unknown_below: float | None = None,
        skip_still: bool = True,
    ) -> None:
        """Create an empty stream for each camera of `engine`.

        Args:
            engine: An engine that is compatible with `model`. Several recognizers may share one.
            model: The model version to serve.
            unknown_below: The score below which the label is `unknown`. None uses the head's threshold.
            skip_still: Whether a static scene repeats the last prediction instead of running the model.

        Raises:
            ModelError: `model` is incompatible with `engine`.
        """
        self.skipped_step_counts = [0] * engine.stream_count
        self._engine = engine
        self._unknown_below = unknown_below
        self._skip_still = skip_still
        self._newest_instance = _ModelInstance(engine, model)
        self._cameras = [_CameraState(self._newest_instance, engine.grid) for _ in range(engine.stream_count)]
        self._is_streaming = model.manifest.family.is_streaming
        # The number of frames that one prediction depends on.
        self._receptive_field = model.manifest.architecture.context_frame_count + WINDOW_LENGTH

    def get_serving_model(self, camera_index: int = 0) -> Model:
        """Return the model that predicts for a camera. During a swap, that is still the old one."""
        return self._cameras[camera_index].serving_instance.model

    def reset(self, camera_index: int = 0) -> None:
        """Discard a camera's temporal state. Its next frame is served by the newest model."""
        self._newest_instance.step_counts[camera_index] = 0
        self._cameras[camera_index] = _CameraState(self._newest_instance, self._engine.grid)

    def swap_model(self, model: Model) -> None:
        """Start the change to `model`, between two frames.

        The temporal state is valid only for the weights that produced it. So the new version runs beside the
        old one until it has seen a full receptive field, and no prediction mixes the two.

        Raises:
            ModelError: `model` is incompatible with the engine. The running version is kept.
        """
        self._newest_instance = _ModelInstance(self._engine, model)
        for camera_index, camera in enumerate(self._cameras):
            if camera.last_prediction is None:
                self.reset(camera_index)

    def append_to_window(self, frames: Iterable[Array], camera_index: int = 0) -> None:
        """Append `frames` to a windowed model's window, without predicting at each."""
        camera = self._cameras[camera_index]
        for frame in frames:
            camera.append_to_window(frame)
            if camera.static_scene_detector.count_static_frames(frame) <= self._receptive_field:
                # The scene has changed since the last prediction, which must therefore not be repeated.
                camera.last_prediction = None

    def predict_step(self, frame: Array) -> Prediction:
        """Predict for the next frame of camera 0."""
        return self.predict_batch({0: frame})[0]

    def predict_batch(
        self, frames: Mapping[int, Array], crop_windows: Mapping[int, Region | None] | None = None
    ) -> dict[int, Prediction]:
        """Predict for the next frame of any subset of the cameras, as one batch. Keys are camera indices.

        If the frames are crops, `crop_windows` has the part of the camera's frame that each shows.
        """
        predictions: dict[int, Prediction] = {}
        batches: dict[_ModelInstance, dict[int, StepInput]] = defaultdict(dict)
        for camera_index in sorted(frames):
            camera = self._cameras[camera_index]
            repeated_prediction = self._reuse_prediction_if_static(camera, frames[camera_index])
            if repeated_prediction is not None:
                self.skipped_step_counts[camera_index] += 1
                predictions[camera_index] = repeated_prediction
                continue
            if self._is_newest_warmed_up(camera_index):
                camera.serving_instance = self._newest_instance
            step_input = camera.create_step_input(
                frames[camera_index], (crop_windows or {}).get(camera_index)
            )
            # These are two different batches only during a swap.
            batches[camera.serving_instance][camera_index] = step_input
            batches[self._newest_instance][camera_index] = step_input

        for instance, batch in batches.items():
            for camera_index, descriptor in instance.compute_descriptors(batch).items():
                camera = self._cameras[camera_index]
                if camera.serving_instance is instance:
                    camera.last_prediction = self._classify_descriptor(instance.model, descriptor)
                    predictions[camera_index] = camera.last_prediction
        return predictions

    def predict_source(self, source: Path | VideoSource) -> Iterator[tuple[float, Prediction]]:
        """Yield the time in seconds and the prediction for each sampled frame of `source`, as camera 0.

        Raises:
            VideoError: `source` cannot be read, or has no frames.
        """
        preprocessing = self.get_serving_model().manifest.preprocessing
        for sample in prefetch_frames(sample_frames(source, preprocessing)):
            if sample.is_restart:
                self.reset()
            yield sample.time_s, self.predict_step(sample.pixels)

    def _reuse_prediction_if_static(self, camera: _CameraState, frame: Array) -> Prediction | None:
        """Feed `frame` to the static scene detector, and return the last prediction if it still holds.

        It holds once the whole receptive field shows one scene. Another step would then leave the temporal
        state unchanged, so the state is still correct for the first frame that differs.
        """
        if not self._skip_still:
            return None
        is_static = camera.static_scene_detector.count_static_frames(frame) > self._receptive_field
        if is_static and camera.serving_instance is self._newest_instance:
            return camera.last_prediction
        return None

    def _is_newest_warmed_up(self, camera_index: int) -> bool:
        """Return whether the newest model's next step for a camera covers a full receptive field."""
        if not self._is_streaming:
            # A windowed model has no temporal state.
            return True
        return self._newest_instance.step_counts[camera_index] + 1 >= self._receptive_field

    def _classify_descriptor(self, model: Model, descriptor: Array) -> Prediction:
        """Apply the head of `model` and the `unknown` threshold to `descriptor`."""
        class_scores = model.head.compute_scores(descriptor[None])[0]
        scores = dict(zip(model.label_names, class_scores.tolist(), strict=True))
        top_label = max(scores, key=scores.__getitem__)
        label = select_label(model, class_scores, self._unknown_below)
        is_idle = label == model.idle_label
        return Prediction(
            label, scores[top_label], scores, model.manifest.version, descriptor, is_idle=is_idle
        )
