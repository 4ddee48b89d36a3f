"""What the robot is told: a prediction for each person in a frame, and one for the frame."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from edge_models.heads import find_idle_index
from edge_models.inference.engine_pool import EnginePool
from edge_models.inference.framing_policy import create_framing_classifier, create_scene_analyzer
from edge_models.inference.stream import PersonPrediction, Prediction, StreamingRecognizer
from edge_models.model_artifact import Model
from edge_models.roi import FULL_FRAME, Region
from edge_models.schema import IDLE, UNKNOWN, WINDOW_LENGTH, Array, Framing
from edge_models.tensor_names import HEAD_LEARNED_MASK
from edge_models.tracking.scene import Person, PersonCrop, Scene
from edge_models.video.empty_scene import EmptySceneDetector, SceneState
from edge_models.video.reader import prefetch_frames, sample_frames
from edge_models.video.source import VideoSource, is_image_file
from edge_models.video.static_scene import StaticSceneDetector

WHOLE_FRAME_TRACK_ID = 0
"""The track id of the one entry that stands for a camera's whole frame."""


class SceneInput(NamedTuple):
    """One camera's step.

    Attributes:
        pixels: The whole region, uint8 RGB [size, size, 3].
        scene: The people and their crops, or None if the model receives `pixels`.
        region: The part of the camera's frame that `pixels` show.
        is_still_image: Whether the input is a photograph, which is recognised although nothing moves.
    """

    pixels: Array
    scene: Scene | None = None
    region: Region = FULL_FRAME
    is_still_image: bool = False


class _PersonSlot:
    """The stream that holds one track's temporal state."""

    def __init__(self, stream_index: int) -> None:
        self.stream_index = stream_index
        self._static_scene_detector = StaticSceneDetector()
        self._frame_count = 0

    def detect_freeze(self, pixels: Array) -> bool:
        """Add the next crop, and return whether nothing has moved in a window, or since the first crop."""
        self._frame_count += 1
        return self._static_scene_detector.count_static_frames(pixels) >= min(
            self._frame_count, WINDOW_LENGTH
        )


class SceneRecognizer:
    """Predicts on the scenes of a file, or of each of an engine pool's cameras. Not thread-safe.

    Attributes:
        skipped_step_counts: For each camera, the number of predictions for which the ViT did not run.
    """

    def __init__(self, engines: EnginePool, model: Model, unknown_below: float | None = None) -> None:
        """`unknown_below` is the score below which the label is `unknown`. None uses the head's threshold."""
        self.skipped_step_counts = [0] * engines.camera_count
        self._engines = engines
        self._model = model
        self._unknown_below = unknown_below
        self._streams: dict[Framing, StreamingRecognizer] = {}
        sample_rate_hz = model.manifest.preprocessing.sample_rate_hz
        self._empty_scene_detectors = [
            EmptySceneDetector(sample_rate_hz) for _ in range(engines.camera_count)
        ]
        self._slots: list[dict[int, _PersonSlot]] = [{} for _ in range(engines.camera_count)]
        self._framings: dict[int, Framing] = {}
        self._serving_versions: dict[int, int] = {}

    def get_stream(self, framing: Framing) -> StreamingRecognizer:
        """Return the stream for `framing`, and load its engine on first use."""
        if framing not in self._streams:
            self._streams[framing] = StreamingRecognizer(
                self._engines.get_engine(framing),
                self._model,
                self._unknown_below,
                self._engines.runtime.skip_still,
            )
        return self._streams[framing]

    def get_model_version(self, camera_index: int = 0) -> int:
        """Return the version that predicts for a camera, the old one during a swap. It is thread-safe."""
        return self._serving_versions.get(camera_index, self._model.manifest.version)

    def reset(self, camera_index: int = 0) -> None:
        """Discard a camera's temporal state."""
        self._framings.pop(camera_index, None)
        self._serving_versions.pop(camera_index, None)
        self._slots[camera_index].clear()
        self._empty_scene_detectors[camera_index].restart()
        if "frame" in self._streams:
            self._streams["frame"].reset(camera_index)

    def swap_model(self, model: Model) -> None:
        """Start the change to `model`, as `StreamingRecognizer.swap_model` does."""
        for stream in self._streams.values():
            stream.swap_model(model)
        self._model = model

    def predict_batch(self, inputs: Mapping[int, SceneInput]) -> dict[int, Prediction]:
        """Predict for the next frame of any subset of the cameras. Keys are camera indices."""
        for camera_index, camera_input in inputs.items():
            framing: Framing = "frame" if camera_input.scene is None else "people"
            if self._framings.get(camera_index, framing) != framing:
                self.reset(camera_index)
            self._framings[camera_index] = framing
        frame_inputs = {
            index: camera_input for index, camera_input in inputs.items() if camera_input.scene is None
        }
        people_inputs = {
            index: camera_input for index, camera_input in inputs.items() if index not in frame_inputs
        }
        predictions = self._predict_frames(frame_inputs) | self._predict_people(people_inputs)
        self._serving_versions |= {
            index: prediction.model_version for index, prediction in predictions.items()
        }
        return predictions

    def predict_source(
        self, source: VideoSource, framing: Framing | None = None
    ) -> Iterator[tuple[float, Prediction]]:
        """Yield the time in seconds and the prediction for each sampled frame of `source`, as camera 0.

        `framing` replaces the setting in the read options of `source`.

        Raises:
            VideoError: `source` cannot be read, or has no frames.
            ModelError: The person detector is needed, and cannot be loaded.
        """
        manifest = self._model.manifest
        options = source.read_options
        tracking = options.tracking._replace(framing=framing or options.tracking.framing)
        classifier = create_framing_classifier(self._model, tracking)
        analyzer = create_scene_analyzer(manifest, classifier, tracking, self._engines.runtime)
        self._empty_scene_detectors[0] = EmptySceneDetector(manifest.preprocessing.sample_rate_hz)
        is_still_image = is_image_file(source.path)
        for sample in prefetch_frames(sample_frames(source, manifest.preprocessing, analyzer)):
            if sample.is_restart:
                self.reset()
            camera_input = SceneInput(sample.pixels, sample.scene, options.region, is_still_image)
            yield sample.time_s, self.predict_batch({0: camera_input})[0]

    def _predict_frames(self, inputs: Mapping[int, SceneInput]) -> dict[int, Prediction]:
        """Predict on whole frames, and overrule the model where the scene is empty or frozen."""
        if not inputs:
            return {}
        stream = self.get_stream("frame")
        previous_counts = list(stream.skipped_step_counts)
        predictions = stream.predict_batch(
            {index: camera_input.pixels for index, camera_input in inputs.items()}
        )
        for index, camera_input in inputs.items():
            self.skipped_step_counts[index] += stream.skipped_step_counts[index] - previous_counts[index]
            prediction = predictions[index]
            state = self._empty_scene_detectors[index].classify_frame(camera_input.pixels)
            if state is SceneState.EMPTY:
                predictions[index] = self._create_fixed_prediction(IDLE, prediction.model_version)
                continue
            is_frozen = state is SceneState.FROZEN and not camera_input.is_still_image
            if is_frozen and not prediction.is_idle:
                prediction = self._create_fixed_prediction(UNKNOWN, prediction.model_version)
            entry = PersonPrediction(WHOLE_FRAME_TRACK_ID, camera_input.region, "", prediction)
            predictions[index] = replace(prediction, people=(entry,))
        return predictions

    def _predict_people(self, inputs: Mapping[int, SceneInput]) -> dict[int, Prediction]:
        """Predict on the crops of all cameras as one batch. Without any crop, the ViT does not run."""
        scenes = {index: camera_input.scene or Scene() for index, camera_input in inputs.items()}
        crops: dict[int, PersonCrop] = {}
        for camera_index, scene in scenes.items():
            slots = self._assign_slots(camera_index, scene)
            camera_crops = {
                slots[person.track_id].stream_index: person.crop for person in scene.people if person.crop
            }
            self.skipped_step_counts[camera_index] += not camera_crops
            crops |= camera_crops
        crop_predictions = {}
        if crops:
            crop_predictions = self.get_stream("people").predict_batch(
                {index: crop.pixels for index, crop in crops.items()},
                {index: crop.window for index, crop in crops.items()},
            )

        predictions = {}
        for camera_index, scene in scenes.items():
            people = tuple(
                self._create_person_prediction(person, camera_index, crop_predictions, inputs[camera_index])
                for person in scene.people
            )
            if people:
                predictions[camera_index] = replace(people[0].prediction, people=people)
            else:
                predictions[camera_index] = self._create_fixed_prediction(IDLE if scene.is_known else UNKNOWN)
        return predictions

    def _assign_slots(self, camera_index: int, scene: Scene) -> dict[int, _PersonSlot]:
        """Give each person with a crop one of the camera's streams. A lost track keeps its own if it can."""
        slots = self._slots[camera_index]
        cropped_ids = [person.track_id for person in scene.people if person.crop]
        lost_ids = [person.track_id for person in scene.people if person.is_lost and person.track_id in slots]
        max_people = self._engines.max_people
        for track_id in set(slots).difference((cropped_ids + lost_ids)[:max_people]):
            del slots[track_id]
        for track_id in cropped_ids:
            if track_id not in slots:
                camera_streams = set(range(camera_index * max_people, (camera_index + 1) * max_people))
                stream_index = min(camera_streams - {slot.stream_index for slot in slots.values()})
                self.get_stream("people").reset(stream_index)
                slots[track_id] = _PersonSlot(stream_index)
        return slots

    def _create_person_prediction(
        self,
        person: Person,
        camera_index: int,
        crop_predictions: Mapping[int, Prediction],
        camera_input: SceneInput,
    ) -> PersonPrediction:
        """Return the model's prediction for `person`, or `unknown` if it cannot be trusted."""
        if person.crop is None:
            return PersonPrediction(
                person.track_id, person.box, person.zone, self._create_fixed_prediction(UNKNOWN)
            )
        slot = self._slots[camera_index][person.track_id]
        prediction = crop_predictions[slot.stream_index]
        serving_model = self.get_stream("people").get_serving_model(slot.stream_index)
        is_frozen = slot.detect_freeze(person.crop.pixels) and not camera_input.is_still_image
        # A robot may speed up on `idle`, so somebody who is there gets it only if the plant has labelled it.
        is_trusted = _has_learned_idle(serving_model) if prediction.is_idle else not is_frozen
        published = (
            prediction if is_trusted else self._create_fixed_prediction(UNKNOWN, prediction.model_version)
        )
        return PersonPrediction(person.track_id, person.box, person.zone, published, prediction.descriptor)

    def _create_fixed_prediction(self, label: str, model_version: int | None = None) -> Prediction:
        """Create a prediction that no head computed: `IDLE` with the score 1, or `UNKNOWN` with 0."""
        is_idle = label == IDLE
        name = self._model.idle_label if is_idle else label
        scores = {action: float(action == name) for action in self._model.label_names}
        version = self._model.manifest.version if model_version is None else model_version
        return Prediction(name, float(is_idle), scores, version, descriptor=None, is_idle=is_idle)


def _has_learned_idle(model: Model) -> bool:
    """Return whether the idle action of `model` has had clips."""
    idle_index = find_idle_index(model.manifest.labels)
    learned_mask = model.tensors.get(HEAD_LEARNED_MASK)
    return idle_index is not None and learned_mask is not None and bool(learned_mask[idle_index])
