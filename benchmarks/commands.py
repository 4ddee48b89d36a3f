"""Measure the wall time and peak memory of `cefhri` commands on synthetic inputs. Prints one line of JSON.

At scale 1 the inputs are 6 minutes of 1080p video, 1,000 stored clips and 30 labelled videos.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from cefhri.config.settings import DEFAULT_CELL
from cefhri.demo import workcell
from cefhri.operations.bench import render_moving_frames
from cefhri.storage.cell import open_clip_store
from command_inputs import write_base_model, write_config, write_looped_video
from command_profiler import profile_command
from edge_models.datasets.records import LabelledVideo
from edge_models.schema import Array, normalize_label
from edge_models.utils.cpu import describe_cpu

# `--scale` multiplies these three.
RECORDING_DURATION_S = 360
LABELLED_VIDEO_COUNT = 30
STORED_CLIP_COUNT = 1000

FRAME_HEIGHT = 1080
FRAME_RATE_HZ = 30
BIT_RATE = "4M"
LOOP_FRAME_COUNT = 300
# Each rendered frame is shown for this many frames of the recording, with different noise in each.
FRAME_REPEAT_COUNT = 3
NOISE_IMAGE_COUNT = 7
MAX_NOISE_LEVEL = 5

HELP_TRIAL_COUNT = 11


def main() -> None:
    """Profile the commands, and print the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="the factor for the size of every input")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        results = profile_data_commands(Path(work_directory), arguments.scale)
    print(json.dumps(results | {"--help": profile_help(), "cpu": describe_cpu()}))


def profile_data_commands(work_directory: Path, scale: int) -> dict[str, dict[str, float]]:
    """Write the inputs to `work_directory`, and return the profile of each command on them, by its name."""
    config_path = work_directory / "plant.yaml"
    model_directory = work_directory / "model"
    recording_path = work_directory / "recording.mp4"
    dataset_directory = work_directory / "data"

    config = write_config(config_path)
    write_base_model(model_directory, config)
    write_looped_video(
        recording_path, _render_noisy_frames(), FRAME_RATE_HZ, RECORDING_DURATION_S * scale, {"b": BIT_RATE}
    )
    last_video = _write_dataset(dataset_directory, LABELLED_VIDEO_COUNT * scale)[-1]
    # Every stored clip is a copy of one video.
    mp4 = last_video.path.read_bytes()
    clip_store = open_clip_store(config, DEFAULT_CELL)
    clip_ids = [clip_store.add_clip(mp4, duration_s=2) for _ in range(STORED_CLIP_COUNT * scale)]

    run_options = ("--cells", 1, "--rounds", 1, "--out", work_directory / "out")
    arguments_by_command: dict[str, tuple[object, ...]] = {
        "recognize": (recording_path, "--model", model_directory),
        "evaluate": (dataset_directory, "--model", model_directory),
        "simulate": ("--train", dataset_directory, "--val", dataset_directory, *run_options),
        "clips label": (normalize_label(last_video.label), *clip_ids),
        "clips list": (),
        "clips import": (dataset_directory,),
    }
    return {
        command: profile_command(*command.split(), *arguments, "--config", config_path)
        for command, arguments in arguments_by_command.items()
    }


def profile_help() -> dict[str, float]:
    """Run `cefhri --help` several times, and return the profile of the run with the median wall time."""
    profiles = [profile_command("--help") for _ in range(HELP_TRIAL_COUNT)]
    profiles.sort(key=lambda profile: profile["seconds"])
    return profiles[HELP_TRIAL_COUNT // 2]


def _render_noisy_frames() -> Iterator[Array]:
    """Yield one loop of the recording: moving uint8 RGB frames with sensor noise."""
    clean_frames = render_moving_frames(FRAME_HEIGHT)
    rng = np.random.default_rng(0)
    noise_images = [
        rng.integers(0, MAX_NOISE_LEVEL + 1, clean_frames[0].shape, np.uint8)
        for _ in range(NOISE_IMAGE_COUNT)
    ]
    for frame_index in range(LOOP_FRAME_COUNT):
        clean_frame = clean_frames[(frame_index // FRAME_REPEAT_COUNT) % len(clean_frames)]
        yield cv2.add(clean_frame, noise_images[frame_index % NOISE_IMAGE_COUNT]).astype(np.uint8)


def _write_dataset(dataset_directory: Path, video_count: int) -> list[LabelledVideo]:
    """Write `video_count` videos that cycle through the moving actions, in one directory for each action."""
    videos = []
    for seed, action in zip(range(video_count), itertools.cycle(workcell.MOVING_ACTIONS)):
        path = dataset_directory / action / f"{seed}.mp4"
        workcell.write_clip(path, action, seed)
        videos.append(LabelledVideo(path, action))
    return videos


if __name__ == "__main__":
    main()
