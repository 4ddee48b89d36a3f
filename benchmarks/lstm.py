"""Measure the `lstm` recipe, federated and pooled, on the active-learning paper's two baselines.

In the second baseline, 37.5% of the training clips are irrelevant and have random labels. Half of those are
videos from `--other`, and half are single frames of training clips, which show no action.
Prints one line of JSON for each training run.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from cefhri.config.settings import Config, load_config
from cefhri.simulation.experiment import ExperimentRunner, open_experiment_runner
from cefhri.simulation.partitioning import partition_dataset
from edge_models.datasets import LabelledVideo, load_labelled_directory, load_unlabelled_directory
from edge_models.video.decoding import convert_to_rgb, decode_frames
from edge_models.video.source import VideoSource

# Federated training, then pooled training.
CELL_COUNTS = (6, 1)
IRRELEVANT_FRACTION = 0.375


def save_random_frame(video_path: Path, image_path: Path, rng: np.random.Generator) -> None:
    """Write one uniformly drawn frame of the video at `video_path` to `image_path`."""
    frames = [frame for _, frame in decode_frames(video_path)]
    rgb = convert_to_rgb(frames[rng.integers(len(frames))])
    cv2.imwrite(str(image_path), cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))


def create_irrelevant_videos(
    training_videos: Sequence[LabelledVideo],
    unrelated_sources: Sequence[VideoSource],
    output_directory: Path,
    seed: int,
) -> list[LabelledVideo]:
    """Return the randomly labelled videos that the second baseline adds to `training_videos`.

    Up to half are from `unrelated_sources`. The others are single frames, written to `output_directory`.
    """
    rng = np.random.default_rng(seed)
    irrelevant_count = round(len(training_videos) * IRRELEVANT_FRACTION / (1 - IRRELEVANT_FRACTION))
    unrelated_indices = rng.permutation(len(unrelated_sources))[: irrelevant_count // 2].tolist()
    paths = [unrelated_sources[index].path for index in unrelated_indices]
    image_count = irrelevant_count - len(paths)
    for index in rng.permutation(len(training_videos))[:image_count].tolist():
        image_path = output_directory / f"frozen-{seed}-{index}.png"
        save_random_frame(training_videos[index].path, image_path, rng)
        paths.append(image_path)
    labels = sorted({video.label for video in training_videos})
    return [LabelledVideo(path, labels[rng.integers(len(labels))]) for path in paths]


def measure_training_run(
    runner: ExperimentRunner, config: Config, videos: Sequence[LabelledVideo], cell_count: int, seed: int
) -> dict[str, float]:
    """Train on an IID partition of `videos`, and return the validation metrics, upload size and CPU time."""
    start_cpu_s = time.process_time()
    result = runner.run_training(config, seed, partition_dataset(videos, cell_count, "iid", seed))
    return {
        "cells": cell_count,
        "seed": seed,
        "clips": len(videos),
        "accuracy": result.evaluation.accuracy,
        **result.evaluation.weighted_metrics._asdict(),
        "upload_bytes_max": max(result.uploaded_bytes),
        "cpu_s": round(time.process_time() - start_cpu_s),
    }


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="training videos, in a directory for each action")
    parser.add_argument("val", type=Path, help="validation videos, in a directory for each action")
    parser.add_argument("--other", type=Path, required=True, help="videos that show none of the actions")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the seeds to run")
    parser.add_argument(
        "--config", type=Path, help="a configuration file, for `cell.threads`, `night.epochs` and the model"
    )
    parser.add_argument("--cache", type=Path, help="the feature cache directory, as for `cefhri simulate`")
    return parser.parse_args()


def main() -> None:
    """Run the benchmark, and print the results of each training run as it ends."""
    arguments = parse_arguments()
    training_videos = load_labelled_directory(arguments.train)
    validation_videos = load_labelled_directory(arguments.val)
    unrelated_sources = load_unlabelled_directory(arguments.other)
    labels = (video.label for video in training_videos)
    config = load_config(arguments.config).adapt_to_dataset(labels, night={"recipe": "lstm"})
    with (
        tempfile.TemporaryDirectory() as work_directory,
        open_experiment_runner(
            Path(work_directory), validation_videos, config, cache_directory=arguments.cache
        ) as runner,
    ):
        for seed in arguments.seeds:
            irrelevant_videos = create_irrelevant_videos(
                training_videos, unrelated_sources, Path(work_directory), seed
            )
            videos_by_baseline = {"labelled": training_videos, "mixed": training_videos + irrelevant_videos}
            for baseline, cell_count in itertools.product(videos_by_baseline, CELL_COUNTS):
                metrics = measure_training_run(runner, config, videos_by_baseline[baseline], cell_count, seed)
                print(json.dumps({"baseline": baseline, **metrics}), flush=True)


if __name__ == "__main__":
    main()
