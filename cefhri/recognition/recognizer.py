"""`cefhri.Recognizer`: action recognition on videos and live frames."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cefhri.arguments import PathArgument, parse_config, parse_path
from cefhri.config.cell import CellConfig
from cefhri.config.settings import Config
from cefhri.datasets import resolve_read_options
from cefhri.recognition.validation import override_cell_config, parse_labels, parse_time, validate_frame
from edge_models.errors import ModelError
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.inference.engine_pool import EnginePool
from edge_models.inference.framing_policy import create_framing_classifier, create_scene_analyzer
from edge_models.inference.scene_recognizer import SceneInput, SceneRecognizer
from edge_models.inference.stream import PersonPrediction, Prediction
from edge_models.model_artifact import Model
from edge_models.schema import Array, Framing
from edge_models.video.preprocessing import FramePreprocessor
from edge_models.video.source import ReadOptions, VideoSource


@dataclass(frozen=True)
class TrackedPerson:
    """One person's prediction.

    Attributes:
        track_id: From 1, and the same for as long as the person is followed. If the model receives the whole
            frame, there is one entry with the id 0.
        box: Left, top, right and bottom, as fractions of the whole frame.
        label: The person's action, or `unknown`.
        score: The score of the person's top-scoring action, from 0 to 1.
        zone: The name of the person's zone, or an empty string if there are no zones.
    """

    track_id: int
    box: tuple[float, float, float, float]
    label: str
    score: float
    zone: str

    @classmethod
    def from_prediction(cls, person: PersonPrediction) -> "TrackedPerson":
        """Convert `person`, with its box rounded to a fifth of a pixel of a 1080p frame."""
        left, top, right, bottom = (round(edge, 4) for edge in person.box)
        prediction = person.prediction
        return cls(
            person.track_id, (left, top, right, bottom), prediction.label, prediction.score, person.zone
        )


@dataclass(frozen=True)
class FramePrediction:
    """The prediction for the window that ends with one sampled frame.

    `label`, `score` and `scores` are the primary person's. With nobody in view, the label is `idle`.

    Attributes:
        time_s: The time of that frame, in seconds.
        label: The name of the top-scoring action, or `unknown` if its score is below the threshold.
        score: The score of the top-scoring action, from 0 to 1.
        scores: The score of each action, by name.
        model_version: The model's version. 0 is the untrained model.
        people: Everybody who counts, the primary person first.
    """

    time_s: float
    label: str
    score: float
    scores: dict[str, float]
    model_version: int
    people: tuple[TrackedPerson, ...] = ()


class CameraInput(NamedTuple):
    """One camera's entry in a batch: a frame that its `FramePreprocessor` has sampled.

    Attributes:
        frame: The frame's pixels and people.
        step_count: The number of model steps that the frame stands for. It is over 1 for a slow camera.
        is_restart: Whether the camera's temporal state must be reset first.
        preceding_frames: For a windowed model, earlier frames that enter the window without a prediction.
    """

    frame: SceneInput
    step_count: int = 1
    is_restart: bool = False
    preceding_frames: tuple[Array, ...] = ()


class Recognizer:
    """Recognises actions in videos, and in a live stream of frames. Not thread-safe.

    Create one with `from_pretrained` or `from_labels`.

    Attributes:
        engine: The graph that was loaded first, with its `device`, `precision` and `provider`.
        step_ms: The duration of the latest live step that ran the model, in milliseconds.
    """

    def __init__(
        self,
        model: Model,
        cell_config: CellConfig | None = None,
        *,
        read_options: ReadOptions | None = None,
        camera_count: int = 1,
    ) -> None:
        """Load `model` for up to `camera_count` cameras in a batch.

        `read_options` has the region and the zones of `predict_frame` and `predict_video`. The default is the
        whole frame, with the tracking options of the config's first camera.
        """
        self._model = model
        self._cell_config = cell_config or CellConfig()
        self._read_options = read_options or ReadOptions(
            tracking=self._cell_config.get_tracking_options(self._cell_config.effective_cameras[0])
        )
        self._engines = EnginePool(model, self._cell_config, camera_count, self._cell_config.max_people)
        self._initial_framing = create_framing_classifier(model, self._read_options.tracking).framing
        self.engine = self._engines.get_engine(self._initial_framing)
        self.step_ms = 0.0
        self._latest_prediction: FramePrediction | None = None
        self.reset()

    @classmethod
    def from_pretrained(
        cls,
        path: PathArgument,
        config: Config | PathArgument | None = None,
        *,
        region: str | Sequence[float] | None = None,
        device: str | None = None,
        precision: str | None = None,
        threads: int | None = None,
        unknown_below: float | None = None,
        skip_still: bool | None = None,
    ) -> "Recognizer":
        """Load the model directory at `path`.

        `config` is a config or its path; None is the defaults. Each keyword overrides the setting of that
        name in its `cell` section. If neither gives a region, the one stored with the model applies.

        Raises:
            InvalidArgumentError: An argument has an invalid value.
            ConfigError: The config file is missing or invalid.
            ModelError: The model or its backbone is missing or corrupted, or the model has no usable head.
            DeviceError: The device or precision cannot be used.
        """
        cell_config = override_cell_config(
            parse_config(config).cell,
            device=device,
            precision=precision,
            threads=threads,
            unknown_below=unknown_below,
            skip_still=skip_still,
        )
        model = Model.load(parse_path("path", path))
        read_options = resolve_read_options(cell_config, region=region, model_region=model.manifest.region)
        _require_usable_head(model)
        return cls(model, cell_config, read_options=read_options)

    @classmethod
    def from_labels(
        cls,
        labels: Iterable[str] | None = None,
        config: Config | PathArgument | None = None,
        *,
        region: str | Sequence[float] | None = None,
        device: str | None = None,
        precision: str | None = None,
        threads: int | None = None,
        unknown_below: float | None = None,
        skip_still: bool | None = None,
    ) -> "Recognizer":
        """Create a zero-shot recognizer for the action names `labels`, or for the config's actions if None.

        The other arguments and the errors are those of `from_pretrained`. The config's backbone is
        downloaded on first use.
        """
        resolved_config = parse_config(config)
        cell_config = override_cell_config(
            resolved_config.cell,
            device=device,
            precision=precision,
            threads=threads,
            unknown_below=unknown_below,
            skip_still=skip_still,
        )
        read_options = resolve_read_options(cell_config, region=region)
        model_spec = resolved_config.model_spec
        if labels is not None:
            model_spec = model_spec.model_copy(update={"actions": parse_labels(labels)})
        model = load_or_build_base_model(model_spec)
        _require_usable_head(model)
        return cls(model, cell_config, read_options=read_options)

    @property
    def labels(self) -> list[str]:
        """The names of the actions, in the order of each prediction's `scores`."""
        return list(self._model.label_names)

    def predict_video(
        self, path: PathArgument, *, topic: str | None = None, frame_rate: float | None = None
    ) -> list[FramePrediction]:
        """Return all the predictions of `iter_video` as a list."""
        return list(self.iter_video(path, topic=topic, frame_rate=frame_rate))

    def iter_video(
        self, path: PathArgument, *, topic: str | None = None, frame_rate: float | None = None
    ) -> Iterator[FramePrediction]:
        """Iterate over the predictions for a video, one for each sampling period, in constant memory.

        Each call has its own temporal state, so it affects neither other calls nor `predict_frame`.

        Args:
            path: A video file, an image, a directory of numbered frames or a ROS 2 bag.
            topic: The image topic, for a bag that has several.
            frame_rate: The frames per second of a directory of frames. The default is 30.

        Raises:
            InvalidArgumentError: An argument has an invalid value.
            VideoError: During iteration, if the video cannot be read or has no frames.
        """
        read_options = resolve_read_options(
            self._cell_config, region=self._read_options.region, topic=topic, frame_rate_hz=frame_rate
        )._replace(tracking=self._read_options.tracking)
        source = VideoSource(parse_path("path", path), read_options=read_options)
        timed_predictions = self._create_stream().predict_source(source)
        return (_create_frame_prediction(time_s, prediction) for time_s, prediction in timed_predictions)

    def predict_frame(self, rgb: Array, time_s: float) -> FramePrediction:
        """Take the next frame of a live stream, and return the latest prediction.

        Frames are sampled by `time_s` at the model's sample rate. A frame that is not sampled returns the
        previous prediction, with that prediction's `time_s`. A gap or a backward jump resets the stream.

        Args:
            rgb: uint8 RGB [height, width, 3], of any size and memory layout. It is not retained.
            time_s: The frame's timestamp in seconds, from any origin.

        Raises:
            InvalidArgumentError: `rgb` or `time_s` is invalid. The stream's state is unchanged.
        """
        validate_frame(rgb)
        frame = self._preprocessor.process_frame(parse_time(time_s), lambda: np.ascontiguousarray(rgb))
        if frame is not None:
            scene_input = SceneInput(frame.pixels, frame.scene, self._read_options.region)
            predictions = self.predict_batch(
                {0: CameraInput(scene_input, frame.step_count, frame.is_restart)}
            )
            self._latest_prediction = _create_frame_prediction(frame.time_s, predictions[0])
        assert self._latest_prediction is not None, "The first frame of a stream is always sampled."
        return self._latest_prediction

    def reset(self) -> None:
        """Discard all earlier live frames, so that the next one starts a new stream."""
        self._stream = self._create_stream()
        manifest = self._model.manifest
        options = self._read_options.tracking
        classifier = create_framing_classifier(self._model, options)
        analyzer = create_scene_analyzer(manifest, classifier, options, self._cell_config)
        self._preprocessor = FramePreprocessor(manifest.preprocessing, self._read_options.region, analyzer)
        self._latest_prediction = None

    def predict_batch(self, inputs: Mapping[int, CameraInput]) -> dict[int, Prediction]:
        """Advance any subset of the cameras as one batch, and return the last prediction of each.

        Keys are camera indices. Camera 0 is the stream of `predict_frame`.
        """
        for camera_index, camera_input in inputs.items():
            if camera_input.is_restart:
                self._stream.reset(camera_index)
            if camera_input.preceding_frames:
                self._stream.get_stream("frame").append_to_window(camera_input.preceding_frames, camera_index)
        predictions: dict[int, Prediction] = {}
        for step_index in range(max(camera_input.step_count for camera_input in inputs.values())):
            frames = {
                camera_index: camera_input.frame
                for camera_index, camera_input in inputs.items()
                if step_index < camera_input.step_count
            }
            predictions |= self._run_timed_step(frames)
        return predictions

    def swap_model(self, model: Model) -> None:
        """Change to another version. Each camera switches once `model` has seen a full receptive field.

        Raises:
            ModelError: `model` is incompatible with the engine. The running version is kept.
        """
        self._stream.swap_model(model)
        self._model = model

    def load_engine(self, framing: Framing) -> None:
        """Load the graph for `framing` now, so that no later frame waits for it."""
        self._stream.get_stream(framing)

    def get_model_version(self, camera_index: int = 0) -> int:
        """Return the version of the model that currently predicts for a camera."""
        return self._stream.get_model_version(camera_index)

    def get_skipped_step_count(self, camera_index: int = 0) -> int:
        """Return how many of a camera's predictions needed no step, because its scene was static or empty."""
        return self._stream.skipped_step_counts[camera_index]

    def _create_stream(self) -> SceneRecognizer:
        """Create an empty stream for the newest model, on the shared engines."""
        stream = SceneRecognizer(self._engines, self._model, self._cell_config.unknown_below)
        # A swap checks the new model against the streams that exist.
        stream.get_stream(self._initial_framing)
        return stream

    def _run_timed_step(self, frames: Mapping[int, SceneInput]) -> dict[int, Prediction]:
        """Run one live step, and update `step_ms` unless every camera's scene was static or empty."""
        previous_skipped_count = sum(self._stream.skipped_step_counts)
        start_time_s = time.perf_counter()
        predictions = self._stream.predict_batch(frames)
        if sum(self._stream.skipped_step_counts) - previous_skipped_count < len(frames):
            self.step_ms = 1000 * (time.perf_counter() - start_time_s)
        return predictions


def _require_usable_head(model: Model) -> None:
    """Raise ModelError if `model` is untrained and has no zero-shot head either."""
    if model.is_blank:
        raise ModelError(
            "The model is untrained, and only X-CLIP with the default recipe knows actions by their names.",
            hint="Use those, or give a trained model.",
        )


def _create_frame_prediction(time_s: float, prediction: Prediction) -> FramePrediction:
    """Convert `prediction` to the public type. `scores` is copied, since a static scene reuses it."""
    people = tuple(map(TrackedPerson.from_prediction, prediction.people))
    return FramePrediction(
        time_s, prediction.label, prediction.score, dict(prediction.scores), prediction.model_version, people
    )
