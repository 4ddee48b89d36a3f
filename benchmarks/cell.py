"""Measure a real recognizer process that receives synthetic video on ROS topics. Prints one line of JSON.

Source ros2_ws/install/local_setup.sh first.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from sensor_msgs.msg import Image

from cefhri.config.settings import DEFAULT_CELL, Config
from cefhri.demo import workcell
from cefhri.federation.credentials import initialize_plant
from cefhri.operations.bench import measure_call_ms, render_moving_frames
from cefhri.storage.cell import open_clip_store
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.inference.engine import InferenceEngine
from edge_models.inference.stream import StreamingRecognizer
from edge_models.schema import normalize_label
from edge_models.utils.cpu import describe_cpu
from edge_models.video.encoding import encode_mp4
from edge_models.video.resizing import resize_frame
from ros_harness import CAMERA_RATE_HZ, CellHarness, initialize_ros, make_image_messages

# The `cell` settings with which the model runs on every sampled frame.
NO_SKIPPING = {"skip_still": False}

LATENCY_TURN_COUNT = 4
STEPS_PER_TURN = 20

STILL_TURN_COUNT = 2
STILL_WARMUP_S = 4
NOISY_FRAME_COUNT = 7
SENSOR_NOISE_STD = 3

TRAINING_CLIPS_PER_ACTION = 8
TRAINING_FRAME_SIZE = 224
ROUND_POLL_INTERVAL_S = 0.1

MEMORY_SAMPLE_COUNT = 10
STARTUP_TRIAL_COUNT = 10

Metrics = dict[str, Any]


class RoundRateMeter:
    """A context manager that measures the rate of training rounds, by polling `count_rounds` on a thread."""

    def __init__(self, count_rounds: Callable[[], int]) -> None:
        self._count_rounds = count_rounds
        self._first_seen_s_by_count: dict[int, float] = {}
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_round_count, daemon=True)

    def __enter__(self) -> "RoundRateMeter":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def compute_rate_hz(self) -> float:
        """Return the rounds per second between the first and the last start of a round. Exit without two."""
        # The first entry is the round that was already in progress, whose start was not observed.
        round_starts = list(self._first_seen_s_by_count.items())[1:]
        if len(round_starts) < 2:
            raise SystemExit(f"Only {len(round_starts)} training rounds started; need 2. Increase --seconds.")
        first_count, first_start_s = round_starts[0]
        last_count, last_start_s = round_starts[-1]
        return (last_count - first_count) / (last_start_s - first_start_s)

    def _poll_round_count(self) -> None:
        """Record when each value of the round count is first observed, until the context exits."""
        while not self._stop_event.wait(ROUND_POLL_INTERVAL_S):
            self._first_seen_s_by_count.setdefault(self._count_rounds(), time.monotonic())


@contextmanager
def open_harness(**settings: Any) -> Iterator[CellHarness]:
    """Yield a harness in a temporary directory. `settings` are top-level keys of its config."""
    with (
        tempfile.TemporaryDirectory() as work_directory,
        closing(CellHarness(Path(work_directory), **settings)) as harness,
    ):
        yield harness


def measure_latency(arguments: argparse.Namespace) -> Metrics:
    """Time a frame's path to its prediction, in turns with the model's step alone at the same sample rate."""
    frames = render_moving_frames(arguments.height)
    images = make_image_messages(frames)
    model = load_or_build_base_model(Config().model_spec)
    preprocessing = model.manifest.preprocessing
    recognizer = StreamingRecognizer(InferenceEngine(model), model, skip_still=False)
    model_inputs = [resize_frame(frame, preprocessing.size) for frame in frames[:STEPS_PER_TURN]]
    playbacks = []
    step_times_ms = []
    with open_harness(cell=NO_SKIPPING) as harness:
        harness.start_recognizer(images[0])
        for _ in range(LATENCY_TURN_COUNT):
            playbacks.append(harness.play_images(images, arguments.seconds / LATENCY_TURN_COUNT))
            for pixels in model_inputs:
                time.sleep(1 / preprocessing.sample_rate_hz)
                step_times_ms.append(measure_call_ms(recognizer.predict_step, pixels))
    metrics = sum(playbacks[1:], start=playbacks[0]).to_metrics()
    median_step_ms = statistics.median(step_times_ms)
    return metrics | {
        "step_ms": median_step_ms,
        "step_p99_ms": np.percentile(step_times_ms, 99),
        "p99_steps": metrics["p99_ms"] / median_step_ms,
    }


def measure_static_scene(arguments: argparse.Namespace) -> Metrics:
    """Compare the recognizer's CPU use on a static scene with sensor noise to that on a moving scene."""
    frames = render_moving_frames(arguments.height)
    rng = np.random.default_rng(0)
    noisy_frames = [
        (frames[0] + rng.normal(0, SENSOR_NOISE_STD, frames[0].shape)).clip(0, 255).astype(np.uint8)
        for _ in range(NOISY_FRAME_COUNT)
    ]
    moving_images = make_image_messages(frames)
    static_images = make_image_messages(noisy_frames)
    playback_s = arguments.seconds / (2 * STILL_TURN_COUNT)
    moving_playbacks = []
    static_playbacks = []
    with open_harness() as harness:
        harness.start_recognizer(moving_images[0])
        for _ in range(STILL_TURN_COUNT):
            moving_playbacks.append(harness.play_images(moving_images, playback_s, warmup_s=STILL_WARMUP_S))
            static_playbacks.append(harness.play_images(static_images, playback_s, warmup_s=STILL_WARMUP_S))
        is_movement_detected = check_first_movement(harness, static_images, moving_images[1])
    moving_cpu = statistics.mean(playback.cpu_utilization for playback in moving_playbacks)
    static_cpu = statistics.mean(playback.cpu_utilization for playback in static_playbacks)
    return {
        "cpu_busy": moving_cpu,
        "cpu_still": static_cpu,
        "share": static_cpu / moving_cpu,
        "first_movement_seen": is_movement_detected,
    }


def check_first_movement(harness: CellHarness, static_images: list[Image], moved_image: Image) -> bool:
    """Return whether the score is constant on a static scene, and changes on the first frame that differs."""
    # The recognizer samples every sixth frame. The static frames last until it skips the model, and their
    # number is a multiple of six, so the first moved frame is the last that is sampled.
    images = static_images * 18 + [moved_image] * 6
    harness.play_images(images, duration_s=len(images) / CAMERA_RATE_HZ)
    scores: list[float] = [action.message.score for action in harness.received_actions]
    return scores[-3] == scores[-2] != scores[-1]


def measure_training_interference(arguments: argparse.Namespace) -> Metrics:
    """Measure recognition alone, training alone, and both at once, with a real coordinator and trainer."""
    images = make_image_messages(render_moving_frames(arguments.height))
    run_settings = {"rounds": 500, "settle_s": 0, "window": "any"}
    with open_harness(cell=NO_SKIPPING, actions=list(workcell.MOVING_ACTIONS), night=run_settings) as harness:
        add_training_clips(harness.config)
        harness.start_recognizer(images[0])
        baseline_playback = harness.play_images(images, arguments.seconds / 2)

        initialize_plant(harness.config, [DEFAULT_CELL]).close()
        harness.start_training()
        with RoundRateMeter(harness.count_training_rounds) as baseline_meter:
            time.sleep(arguments.seconds / 2)
        with RoundRateMeter(harness.count_training_rounds) as concurrent_meter:
            concurrent_playback = harness.play_images(images, arguments.seconds)
        harness.stop_training()

        baseline_playback += harness.play_images(images, arguments.seconds / 2)
    baseline_metrics = baseline_playback.to_metrics()
    concurrent_metrics = concurrent_playback.to_metrics()
    return {
        "alone": baseline_metrics,
        "while_training": concurrent_metrics,
        "p99_ratio": concurrent_metrics["p99_ms"] / baseline_metrics["p99_ms"],
        "training_speed_kept": concurrent_meter.compute_rate_hz() / baseline_meter.compute_rate_hz(),
    }


def add_training_clips(config: Config) -> None:
    """Store labelled clips of each of the demo's moving actions in the default cell."""
    clip_store = open_clip_store(config, DEFAULT_CELL)
    for seed, action in enumerate(workcell.MOVING_ACTIONS * TRAINING_CLIPS_PER_ACTION):
        frames = [
            resize_frame(frame, TRAINING_FRAME_SIZE)
            for frame in workcell.render_frames(action, workcell.CLIP_FRAME_COUNT, seed)
        ]
        clip_store.add_clip(
            encode_mp4(frames, workcell.FRAME_RATE_HZ),
            duration_s=len(frames) / workcell.FRAME_RATE_HZ,
            label=normalize_label(action),
        )


def measure_memory(arguments: argparse.Namespace) -> Metrics:
    """Track the recognizer's memory while its clip buffer fills and evicts.

    Every frame is due for sampling, and is published as soon as the previous one has its prediction. The
    scene moves for a third of the frames.
    """
    moving_images = make_image_messages(render_moving_frames(arguments.height)) * 3
    static_images = [moving_images[0]] * (2 * len(moving_images))
    images = itertools.islice(itertools.cycle(moving_images + static_images), arguments.frames)
    frames_per_sample = arguments.frames // MEMORY_SAMPLE_COUNT
    resident_mb_by_frame = {}
    with open_harness(cell={"buffer_mb": 100}) as harness:
        harness.advertise_clock()
        harness.start_recognizer(moving_images[0])
        harness.spin_for(1)
        # The timestamps continue from real time, because the first frame after a jump gets no prediction.
        start_s = time.time()
        monitor = harness.recognizer_monitor
        sample_rate_hz = harness.config.model_spec.sample_rate_hz
        for frame_number, image in enumerate(images, start=1):
            harness.publish_and_wait(image, timestamp_s=start_s + frame_number / sample_rate_hz)
            if frame_number % frames_per_sample == 0:
                resident_mb_by_frame[frame_number] = monitor.read_resident_mb()
                print(f"{frame_number} frames: {resident_mb_by_frame[frame_number]} MB", file=sys.stderr)
        return {
            "resident_mb": resident_mb_by_frame,
            "peak_mb": monitor.read_peak_resident_mb(),
            "torch_loaded": monitor.has_loaded_library("libtorch"),
        }


def measure_startup(arguments: argparse.Namespace) -> Metrics:
    """Time from starting the executable to its first prediction, with the camera already publishing."""
    (image,) = make_image_messages(render_moving_frames(arguments.height)[:1])
    startup_times_s = []
    with open_harness() as harness:
        # The first start is a warm-up, which may have to build the model.
        harness.start_recognizer(image)
        for _ in range(STARTUP_TRIAL_COUNT):
            harness.stop_recognizer()
            startup_times_s.append(harness.start_recognizer(image))
    return {"median_s": statistics.median(startup_times_s), "worst_s": max(startup_times_s)}


def measure_multiple_cameras(arguments: argparse.Namespace) -> Metrics:
    """Measure latency and memory with several cameras, whose frames are due at the same time."""
    images = make_image_messages(render_moving_frames(arguments.height))
    camera_names = [f"camera{index}" for index in range(arguments.cameras)]
    with open_harness(cell=NO_SKIPPING | {"cameras": camera_names}) as harness:
        harness.start_recognizer(images[0])
        playback = harness.play_images(images, arguments.seconds, rate_hz=arguments.camera_hz)
        return playback.to_metrics() | {"resident_mb": harness.recognizer_monitor.read_resident_mb()}


BENCHMARKS = {
    "latency": measure_latency,
    "still": measure_static_scene,
    "training": measure_training_interference,
    "memory": measure_memory,
    "start": measure_startup,
    "cameras": measure_multiple_cameras,
}


def main() -> None:
    """Run the selected benchmark, and print its metrics with the processor's name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--height", type=int, default=1080, help="the frames' height in pixels")
    parser.add_argument("--seconds", type=float, default=120, help="the duration of the measured playback")
    parser.add_argument("--frames", type=int, default=100_000, help="memory: the number of frames")
    parser.add_argument("--cameras", type=int, default=4, help="cameras: the number of cameras")
    parser.add_argument("--camera-hz", type=float, default=CAMERA_RATE_HZ, help="cameras: their frame rate")
    arguments = parser.parse_args()
    initialize_ros()
    metrics = BENCHMARKS[arguments.benchmark](arguments)
    print(json.dumps(metrics | {"processor": describe_cpu()}))


if __name__ == "__main__":
    main()
