"""Measure how often the promotion gate promotes a worse model or rejects a better one.

Heads are solved from random subsets of TRAIN, some with label noise. Each ordered pair of heads is a
candidate and a baseline. The gate compares them on clips of TRAIN that no head was trained on, and their
accuracy on VAL is the ground truth. Prints one line of JSON.
"""

import argparse
import itertools
import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cefhri.config.settings import load_config
from cefhri.training.cross_validation import ClipDescriptors
from edge_models.datasets import load_labelled_directory
from fl_coordinator.promotion_gate import ClipScore, PairedEvaluation, decide_promotion
from head_solver import HeadSolver, compute_accuracy, score_clips

HOLDOUT_SIZES = (5, 10, 20, 40)
SEED_COUNT = 3
HEADS_PER_SEED = 20
# Each head draws one value of each, uniformly. A repeated value is more likely.
SUBSET_FRACTIONS = (0.4, 0.6, 0.8, 1)
LABEL_NOISE_RATES = (0, 0, 0, 0.05, 0.1, 0.2, 0.3)


class HeadEvaluation(NamedTuple):
    """One head's score on each held-out clip, and its accuracy on VAL."""

    holdout_scores: list[ClipScore]
    validation_accuracy_percent: float


def sample_noisy_subset(clips: Sequence[ClipDescriptors], rng: np.random.Generator) -> list[ClipDescriptors]:
    """Draw a subset of `clips`, in which some clips take the label of a random clip."""
    subset_fraction = rng.choice(SUBSET_FRACTIONS)
    noise_rate = rng.choice(LABEL_NOISE_RATES)
    subset = []
    for clip in clips:
        if rng.random() >= subset_fraction:
            continue
        label_source = clips[int(rng.integers(len(clips)))] if rng.random() < noise_rate else clip
        subset.append(clip._replace(label_index=label_source.label_index))
    return subset


def evaluate_random_heads(
    solver: HeadSolver,
    training_clips: Sequence[ClipDescriptors],
    validation_clips: Sequence[ClipDescriptors],
    rng: np.random.Generator,
) -> list[HeadEvaluation]:
    """Hold out some of `training_clips`, and evaluate heads solved from noisy subsets of the others."""
    shuffled_clips = [training_clips[index] for index in rng.permutation(len(training_clips)).tolist()]
    holdout_clips = shuffled_clips[: max(HOLDOUT_SIZES)]
    remaining_clips = shuffled_clips[max(HOLDOUT_SIZES) :]
    evaluations = []
    for _ in range(HEADS_PER_SEED):
        head = solver.solve_head(sample_noisy_subset(remaining_clips, rng))
        accuracy_percent = 100 * compute_accuracy(head, validation_clips)
        evaluations.append(HeadEvaluation(score_clips(head, holdout_clips), accuracy_percent))
    return evaluations


def simulate_promotion(
    candidate: HeadEvaluation, baseline: HeadEvaluation, holdout_size: int, rng: np.random.Generator
) -> bool:
    """Return whether the gate promotes `candidate` on `holdout_size` randomly drawn held-out clips."""
    indices = rng.permutation(len(candidate.holdout_scores))[:holdout_size]
    evaluation = PairedEvaluation.from_clip_scores(
        [candidate.holdout_scores[index] for index in indices],
        [baseline.holdout_scores[index] for index in indices],
    )
    return decide_promotion({"plant": evaluation}).is_promoted


def get_bin_name(difference_points: float) -> str:
    """Return the bin of a candidate's accuracy minus its baseline's, in percentage points."""
    magnitude = abs(difference_points)
    direction = "better" if difference_points > 0 else "worse"
    if magnitude <= 2:
        return "within 2"
    if magnitude <= 5:
        return f"2 to 5 {direction}"
    if magnitude <= 10:
        return f"5 to 10 {direction}"
    return f"over 10 {direction}"


def measure_promotion_rates(
    solver: HeadSolver, training_clips: Sequence[ClipDescriptors], validation_clips: Sequence[ClipDescriptors]
) -> dict[str, Any]:
    """Return, for each bin of accuracy difference, its pair count and its promotion rate by holdout size."""
    decisions_by_bin: dict[str, dict[int, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        evaluations = evaluate_random_heads(solver, training_clips, validation_clips, rng)
        for candidate, baseline in itertools.permutations(evaluations, 2):
            difference_points = candidate.validation_accuracy_percent - baseline.validation_accuracy_percent
            decisions_by_size = decisions_by_bin[get_bin_name(difference_points)]
            for size in HOLDOUT_SIZES:
                decisions_by_size[size].append(simulate_promotion(candidate, baseline, size, rng))
    return {
        bin_name: {
            "pairs": len(decisions_by_size[HOLDOUT_SIZES[0]]),
            "promoted": {size: np.mean(decisions) for size, decisions in decisions_by_size.items()},
        }
        for bin_name, decisions_by_size in sorted(decisions_by_bin.items())
    }


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="training videos, in a directory for each action")
    parser.add_argument("val", type=Path, help="validation videos, in a directory for each action")
    parser.add_argument("--config", type=Path, help="a configuration file")
    parser.add_argument("--cache", type=Path, help="the feature cache directory, as for `cefhri simulate`")
    return parser.parse_args()


def main() -> None:
    """Run the benchmark and print its results."""
    arguments = parse_arguments()
    training_videos = load_labelled_directory(arguments.train)
    config = load_config(arguments.config).adapt_to_dataset(video.label for video in training_videos)
    with tempfile.TemporaryDirectory() as data_directory:
        solver = HeadSolver(config.with_overrides(data_dir=data_directory), arguments.cache)
        training_clips = solver.compute_descriptors("train", training_videos)
        validation_clips = solver.compute_descriptors("val", load_labelled_directory(arguments.val))
    print(json.dumps(measure_promotion_rates(solver, training_clips, validation_clips)))


if __name__ == "__main__":
    main()
