"""Compare the speed of recognition and training with their baselines, on the CPU. Prints one line of JSON.

OpenVINO is among the baselines if it is installed: pip install ".[bench]"
"""

import argparse
import itertools
import json
from pathlib import Path

import torch

from cefhri.config.settings import load_config
from cefhri.operations.bench import render_moving_frames
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.schema import Array
from edge_models.utils.allocator import configure_allocator
from edge_models.utils.cpu import count_cores, describe_cpu
from edge_models.video.decoding import convert_to_rgb, decode_frames
from inference_speed import WARMUP_FRAME_COUNT, compare_inference_speed
from training_speed import compare_training_speed

SYNTHETIC_FRAME_HEIGHT = 720
# An epoch takes much longer than a prediction, so training gets one trial for this many of inference.
INFERENCE_TRIALS_PER_TRAINING_TRIAL = 12


def main() -> None:
    """Run both comparisons on the config's base model, and print the results."""
    arguments = _parse_arguments()
    configure_allocator()
    config = load_config(arguments.config)
    thread_count = config.cell.threads or count_cores()
    torch.set_num_threads(thread_count)
    base_model = load_or_build_base_model(config.model_spec)
    inference_trial_count = arguments.turns
    training_trial_count = max(1, inference_trial_count // INFERENCE_TRIALS_PER_TRAINING_TRIAL)
    if arguments.video:
        frames = _decode_first_frames(arguments.video, WARMUP_FRAME_COUNT + inference_trial_count)
    else:
        frames = render_moving_frames(SYNTHETIC_FRAME_HEIGHT)
    results = compare_inference_speed(base_model, frames, inference_trial_count, thread_count)
    results |= compare_training_speed(base_model, frames, training_trial_count)
    print(json.dumps(results | {"threads": thread_count, "cpu": describe_cpu()}))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", type=Path, help="a video whose frames replace the synthetic 720p ones")
    parser.add_argument("--turns", type=int, default=60, help="the number of timed predictions")
    parser.add_argument("--config", type=Path, help="a config that sets the model and cell.threads")
    return parser.parse_args()


def _decode_first_frames(video_path: Path, max_frame_count: int) -> list[Array]:
    """Decode up to `max_frame_count` consecutive frames as uint8 RGB, without sampling or resizing."""
    timed_frames = itertools.islice(decode_frames(video_path), max_frame_count)
    return [convert_to_rgb(frame) for _, frame in timed_frames]


if __name__ == "__main__":
    main()
