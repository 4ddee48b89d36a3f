"""The latency of one prediction, from a camera's frame to its scores, compared with the baselines."""

import importlib.util
import itertools
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from cefhri.config.cell import CellConfig
from cefhri.recognition.recognizer import CameraInput, Recognizer
from edge_models.backbones.checkpoint import locate_checkpoint
from edge_models.inference.scene_recognizer import SceneInput
from edge_models.model_artifact import Model
from edge_models.schema import WINDOW_LENGTH, Array, Precision
from edge_models.tensor_names import HEAD_WEIGHT
from edge_models.video.preprocessing import FramePreprocessor
from inference_baselines import (
    VideoEncoder,
    create_onnxruntime_encoder,
    create_openvino_encoder,
    create_transformers_encoder,
)

# The pause before each prediction, in which the previous predictor's threads stop spinning. A cell is also
# idle between its frames.
PAUSE_S = 0.1
# The predictions for this many first frames only fill the window, and are excluded from the results.
WARMUP_FRAME_COUNT = WINDOW_LENGTH


class _Predictor(Protocol):
    """One of the implementations that are compared."""

    def predict_scores(self, rgb: Array) -> Array:
        """Take the stream's next frame, uint8 RGB [height, width, 3], and return the scores [labels]."""


class _StreamingPredictor:
    """The product's recognizer on the CPU. No frame is dropped by sampling or skipped as static."""

    def __init__(self, model: Model, precision: Precision | Literal["auto"], thread_count: int) -> None:
        cell_config = CellConfig(
            device="cpu", precision=precision, threads=thread_count, skip_still=False, framing="frame"
        )
        self.recognizer = Recognizer(model, cell_config)
        self._preprocessor = FramePreprocessor(model.manifest.preprocessing)

    def predict_scores(self, rgb: Array) -> Array:
        """Resize `rgb`, run one step of the model, and return the scores [labels]."""
        camera_input = CameraInput(SceneInput(self._preprocessor.transform_image(rgb)))
        prediction = self.recognizer.predict_batch({0: camera_input})[0]
        return np.array(list(prediction.scores.values()))


class _SlidingWindowPredictor:
    """A baseline's encoder with the product's resizing and head. It normalises each frame only once."""

    def __init__(self, model: Model, encoder: VideoEncoder) -> None:
        preprocessing = model.manifest.preprocessing
        self._model = model
        self._encoder = encoder
        self._preprocessor = FramePreprocessor(preprocessing)
        self._pixel_mean = 255 * np.array(preprocessing.mean, np.float32)[:, None, None]
        self._pixel_std = 255 * np.array(preprocessing.std, np.float32)[:, None, None]
        self._window: deque[Array] = deque(maxlen=WINDOW_LENGTH)

    def predict_scores(self, rgb: Array) -> Array:
        """Append `rgb` to the window, encode the whole window, and return the scores [labels]."""
        resized = self._preprocessor.transform_image(rgb)
        channels_first = np.ascontiguousarray(resized.transpose(2, 0, 1), np.float32)
        normalized = (channels_first - self._pixel_mean) / self._pixel_std
        # The first frame fills the whole window.
        repeat_count = 1 if self._window else WINDOW_LENGTH
        self._window.extend([normalized] * repeat_count)
        embedding = self._encoder(np.stack(self._window)[None])
        # The embedding is the descriptor's first feature group. The other groups are filled with zeros.
        padding_dim = self._model.tensors[HEAD_WEIGHT].shape[1] - embedding.shape[1]
        descriptors = np.pad(embedding / np.linalg.norm(embedding), ((0, 0), (0, padding_dim)))
        scores: Array = self._model.head.compute_scores(descriptors)[0]
        return scores


def compare_inference_speed(
    base_model: Model, frames: Sequence[Array], trial_count: int, thread_count: int
) -> dict[str, Any]:
    """Time the product and every baseline on `frames`, which repeat if necessary; return the JSON results."""
    checkpoint_directory = locate_checkpoint(base_model.manifest.backbone.source)
    image_size = base_model.manifest.preprocessing.size
    exported_encoders = _create_exported_encoders(checkpoint_directory, image_size, thread_count)
    default_predictor = _StreamingPredictor(base_model, "auto", thread_count)
    predictors: dict[str, _Predictor] = {
        "cefhri": default_predictor,
        "cefhri_fp32": _StreamingPredictor(base_model, "fp32", thread_count),
        "transformers": _SlidingWindowPredictor(
            base_model, create_transformers_encoder(checkpoint_directory)
        ),
    }
    for name, encoder in exported_encoders.items():
        predictors[name] = _SlidingWindowPredictor(base_model, encoder)

    median_ms, scores = _run_trials(predictors, frames, trial_count)
    fp32_reference_names = {"cefhri": "cefhri_fp32"} | dict.fromkeys(exported_encoders, "transformers")
    best_export = min(exported_encoders, key=lambda name: median_ms[name])
    return {
        "vs_transformers": median_ms["transformers"] / median_ms["cefhri"],
        "vs_best_export": median_ms[best_export] / median_ms["cefhri"],
        "best_export": best_export,
        "decision_ms": median_ms,
        "score_moved_from_fp32": {
            name: _compute_mean_total_variation(scores[name], scores[reference_name])
            for name, reference_name in fp32_reference_names.items()
        },
        "precision": default_predictor.recognizer.engine.precision,
    }


def _create_exported_encoders(
    checkpoint_directory: Path, image_size: int, thread_count: int
) -> dict[str, VideoEncoder]:
    """Create the baselines that run an ONNX export, by name. OpenVINO's is omitted if it is not installed."""
    encoder_factories = {"onnxruntime_int8": create_onnxruntime_encoder}
    if importlib.util.find_spec("openvino"):
        encoder_factories["openvino_bf16"] = create_openvino_encoder
    else:
        print("OpenVINO is not installed, so the openvino_bf16 baseline is skipped.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as export_directory:
        return {
            name: create_encoder(checkpoint_directory, image_size, thread_count, Path(export_directory))
            for name, create_encoder in encoder_factories.items()
        }


def _run_trials(
    predictors: Mapping[str, _Predictor], frames: Sequence[Array], trial_count: int
) -> tuple[dict[str, float], dict[str, Array]]:
    """Return each predictor's median latency in milliseconds, and its scores [trial_count, labels].

    Each trial gives the same new frame to every predictor, so a drift in the machine's speed affects all.
    """
    latencies_ms: dict[str, list[float]] = {name: [] for name in predictors}
    scores: dict[str, list[Array]] = {name: [] for name in predictors}
    stream = itertools.islice(itertools.cycle(frames), WARMUP_FRAME_COUNT + trial_count)
    for frame_index, rgb in enumerate(stream):
        for name, predictor in predictors.items():
            time.sleep(PAUSE_S)
            start_time_s = time.perf_counter()
            frame_scores = predictor.predict_scores(rgb)
            latency_ms = 1000 * (time.perf_counter() - start_time_s)
            if frame_index >= WARMUP_FRAME_COUNT:
                latencies_ms[name].append(latency_ms)
                scores[name].append(frame_scores)
    median_ms = {name: statistics.median(latencies_ms[name]) for name in predictors}
    return median_ms, {name: np.stack(scores[name]) for name in predictors}


def _compute_mean_total_variation(scores: Array, reference_scores: Array) -> float:
    """Return the mean total variation distance between the rows of two arrays [trials, labels].

    That is the fraction of the probability mass that has moved to other labels.
    """
    distances = np.abs(scores - reference_scores).sum(axis=1) / 2
    return float(distances.mean())
