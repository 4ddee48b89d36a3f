"""The use case of `cefhri bench`: measuring the latency of recognition on this machine."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from cefhri.config.settings import Config
from cefhri.demo.workcell import MOVING_ACTIONS, render_frames
from cefhri.recognition.recognizer import CameraInput, Recognizer
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.inference.scene_recognizer import SceneInput
from edge_models.schema import WINDOW_LENGTH, Array
from edge_models.utils.cpu import describe_cpu
from edge_models.utils.progress import ProgressTracker, track_silently
from edge_models.video.preprocessing import FramePreprocessor


@dataclass(frozen=True)
class LatencyResult:
    """The result of `measure_latency`. The field names are the keys of `cefhri bench --json`.

    Attributes:
        decision_ms: The median time from a whole frame of every camera to their labels.
        decision_p99_ms: The 99th percentile of that time.
        cameras: The number of cameras in a batch.
        load: The fraction of the time for which the model runs, at the config's sample rate.
        device: The engine's device.
        provider: The engine's execution provider.
        precision: The engine's precision.
        cpu: A description of the CPU.
    """

    decision_ms: float
    decision_p99_ms: float
    cameras: int
    load: float
    device: str
    provider: str
    precision: str
    cpu: str


def measure_latency(
    config: Config,
    camera_count: int,
    frame_height: int,
    batch_count: int,
    track_progress: ProgressTracker = track_silently,
) -> LatencyResult:
    """Time the preprocessing and recognition of `batch_count` batches of moving synthetic frames.

    It runs the config's base model, which is built if it is not cached, on whole frames and without the
    person detector. No frame is dropped by sampling or skipped as static.
    """
    model = load_or_build_base_model(config.model_spec)
    cell_config = config.cell.model_copy(update={"skip_still": False, "framing": "frame", "cameras": ()})
    recognizer = Recognizer(model, cell_config, camera_count=camera_count)
    preprocessor = FramePreprocessor(model.manifest.preprocessing)

    def recognize_batch(batch: Sequence[Array]) -> None:
        inputs = [CameraInput(SceneInput(preprocessor.transform_image(rgb))) for rgb in batch]
        recognizer.predict_batch(dict(enumerate(inputs)))

    frames = itertools.cycle(render_moving_frames(frame_height))
    latencies_ms = [
        measure_call_ms(recognize_batch, list(itertools.islice(frames, camera_count)))
        for _ in track_progress(range(batch_count), "Timing")
    ]
    median_ms = statistics.median(latencies_ms)
    return LatencyResult(
        decision_ms=median_ms,
        decision_p99_ms=float(np.percentile(latencies_ms, 99)),
        cameras=camera_count,
        load=median_ms / 1000 * model.manifest.preprocessing.sample_rate_hz,
        device=recognizer.engine.device,
        provider=recognizer.engine.provider,
        precision=recognizer.engine.precision,
        cpu=describe_cpu(),
    )


def render_moving_frames(height: int) -> list[Array]:
    """Render one window of each of the demo's moving actions, as 16:9 RGB frames of `height` pixels."""
    width = height * 16 // 9
    clips = [render_frames(action, WINDOW_LENGTH, seed) for seed, action in enumerate(MOVING_ACTIONS)]
    return [cv2.resize(frame, (width, height)) for clip in clips for frame in clip]


def measure_call_ms(function: Callable[..., object], *arguments: object) -> float:
    """Call `function(*arguments)`, and return the elapsed wall time in milliseconds."""
    start_time_s = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - start_time_s)
