"""Measure how many labels each query strategy needs, and what pseudo-labelling adds.

The labels of TRAIN are the oracle, which skips irrelevant clips. Every clip shown costs one label.
The target is the accuracy on VAL after labelling the whole pool, less 3 points. A strategy needs the number
of labels at which its accuracy first reaches the target, interpolated linearly between budgets. Accuracies
are means over the seeds. `label_ratio` is the labels that `default` needs over those that `random` needs.
Prints one line of JSON.
"""

import argparse
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from annotation_simulator import AnnotationSimulator, create_irrelevant_clips, sample_pool
from cefhri.active_learning.label_codes import SKIPPED, UNANNOTATED
from cefhri.active_learning.pseudo_labelling import assign_pseudo_labels
from cefhri.active_learning.query_strategies import QueryStrategy
from cefhri.config.settings import load_config
from edge_models.datasets import load_labelled_directory
from edge_models.schema import Array
from head_solver import HeadSolver

ACCURACY_TOLERANCE = 0.03
PSEUDO_LABELLING_BUDGETS = (20, 30, 40, 60)
BOOTSTRAP_SAMPLE_COUNT = 2000
MAIN_STRATEGIES: tuple[QueryStrategy, ...] = ("default", "random")


class LearningCurves(NamedTuple):
    """One strategy's results, each of shape [seeds, budgets]. The last budget is the whole pool."""

    shown_counts: Array
    relevant_counts: Array
    accuracies: Array

    def select_seeds(self, seed_indices: Array) -> "LearningCurves":
        """Return the rows at `seed_indices`, which may repeat."""
        return LearningCurves(*(values[seed_indices] for values in self))

    def compute_labels_needed(self, *, relevant_only: bool = False) -> float:
        """Return the label count at which the mean accuracy first reaches the target.

        With `relevant_only`, an irrelevant clip costs no label.
        """
        label_counts = self.relevant_counts if relevant_only else self.shown_counts
        mean_counts = label_counts.mean(axis=0)
        mean_accuracies = self.accuracies.mean(axis=0)
        target_accuracy = mean_accuracies[-1] - ACCURACY_TOLERANCE
        crossing_index = int((mean_accuracies >= target_accuracy).argmax())
        interval = slice(max(crossing_index - 1, 0), crossing_index + 1)
        return float(np.interp(target_accuracy, mean_accuracies[interval], mean_counts[interval]))


def create_budgets(pool_size: int) -> list[int]:
    """Return the ascending numbers of shown clips at which to measure accuracy, from 0 to `pool_size`."""
    budgets = (0, *range(15, 60, 5), *range(60, pool_size, 10))
    return [budget for budget in budgets if budget < pool_size] + [pool_size]


def measure_learning_curves(
    simulators: Sequence[AnnotationSimulator], strategy: QueryStrategy, budgets: Sequence[int]
) -> LearningCurves:
    """Annotate each seed's pool with `strategy`, and measure the accuracy at each of `budgets`."""
    relevant_counts = []
    accuracies = []
    for simulator in simulators:
        annotations_by_budget = [simulator.annotate_pool(strategy, budget) for budget in budgets]
        relevant_counts.append([(annotations >= 0).sum() for annotations in annotations_by_budget])
        accuracies.append(
            [simulator.evaluate_annotations(annotations) for annotations in annotations_by_budget]
        )
    shown_counts = np.tile(budgets, (len(simulators), 1))
    return LearningCurves(shown_counts, np.array(relevant_counts), np.array(accuracies))


def compute_label_ratio(
    default_curves: LearningCurves, random_curves: LearningCurves, *, relevant_only: bool = False
) -> float | None:
    """Return the labels that `default` needs over those that `random` needs; None if `random` needs none."""
    default_count = default_curves.compute_labels_needed(relevant_only=relevant_only)
    random_count = random_curves.compute_labels_needed(relevant_only=relevant_only)
    return default_count / random_count if random_count else None


def bootstrap_label_ratio(
    default_curves: LearningCurves, random_curves: LearningCurves
) -> list[float] | None:
    """Return the label ratio's 90% bootstrap interval over seeds, or None if no resample has a ratio."""
    seed_count = len(default_curves.accuracies)
    resamples = np.random.default_rng(0).choice(seed_count, (BOOTSTRAP_SAMPLE_COUNT, seed_count))
    ratios = []
    for indices in resamples:
        ratio = compute_label_ratio(default_curves.select_seeds(indices), random_curves.select_seeds(indices))
        if ratio is not None:
            ratios.append(ratio)
    if not ratios:
        return None
    return [float(bound) for bound in np.percentile(ratios, [5, 95])]


def measure_pseudo_labelling(
    simulators: Sequence[AnnotationSimulator], strategy: QueryStrategy, budget: int
) -> dict[str, float | None]:
    """Compare accuracy with and without pseudo-labels, after `strategy` has queried `budget` clips."""
    accuracies_without = []
    accuracies_with = []
    pseudo_label_count = 0
    correct_count = 0
    accepted_irrelevant_count = 0
    unannotated_irrelevant_count = 0
    for simulator in simulators:
        true_labels = simulator.true_labels
        annotations = simulator.annotate_pool(strategy, budget)
        pseudo_labels = assign_pseudo_labels(simulator.embeddings, simulator.group_dims, annotations)
        row_indices = np.array(list(pseudo_labels), int)
        label_indices = np.array(list(pseudo_labels.values()), int)

        pseudo_label_count += len(pseudo_labels)
        correct_count += int((true_labels[row_indices] == label_indices).sum())
        accepted_irrelevant_count += int((true_labels[row_indices] == SKIPPED).sum())
        unannotated_irrelevant_count += int((true_labels[annotations == UNANNOTATED] == SKIPPED).sum())

        accuracies_without.append(simulator.evaluate_annotations(annotations))
        annotations[row_indices] = label_indices
        accuracies_with.append(simulator.evaluate_annotations(annotations))

    gains = np.subtract(accuracies_with, accuracies_without)
    return {
        "accuracy_without": float(np.mean(accuracies_without)),
        "accuracy_with": float(np.mean(accuracies_with)),
        "gain_standard_error": float(gains.std(ddof=1) / len(gains) ** 0.5) if len(gains) > 1 else None,
        "model_labelled": pseudo_label_count / len(simulators),
        "right": correct_count / pseudo_label_count if pseudo_label_count else None,
        "irrelevant_let_in": (
            accepted_irrelevant_count / unannotated_irrelevant_count if unannotated_irrelevant_count else None
        ),
    }


def compare_strategies(
    simulators: Sequence[AnnotationSimulator], strategies: Sequence[QueryStrategy]
) -> dict[str, Any]:
    """Return the benchmark's results, given a simulator a seed. `strategies` includes `MAIN_STRATEGIES`."""
    pool_sizes = [len(simulator.true_labels) for simulator in simulators]
    irrelevant_fractions = [np.mean(simulator.true_labels == SKIPPED) for simulator in simulators]
    budgets = create_budgets(max(pool_sizes))
    curves_by_strategy = {
        strategy: measure_learning_curves(simulators, strategy, budgets) for strategy in strategies
    }
    default_curves = curves_by_strategy["default"]
    random_curves = curves_by_strategy["random"]
    return {
        "label_ratio": compute_label_ratio(default_curves, random_curves),
        "label_ratio_90_percent_interval": bootstrap_label_ratio(default_curves, random_curves),
        "label_ratio_relevant_only": compute_label_ratio(default_curves, random_curves, relevant_only=True),
        "seeds": len(simulators),
        "pool": float(np.mean(pool_sizes)),
        "irrelevant_share": float(np.mean(irrelevant_fractions)),
        "accuracy_labelling_everything": float(random_curves.accuracies[:, -1].mean()),
        "budgets": budgets,
        "strategies": {
            strategy: {
                "labels_needed": curves.compute_labels_needed(),
                "relevant_labels_needed": curves.compute_labels_needed(relevant_only=True),
                "accuracy": curves.accuracies.mean(axis=0).round(4).tolist(),
            }
            for strategy, curves in curves_by_strategy.items()
        },
        "auto_label": {
            strategy: {
                budget: measure_pseudo_labelling(simulators, strategy, budget)
                for budget in PSEUDO_LABELLING_BUDGETS
            }
            for strategy in MAIN_STRATEGIES
        },
    }


def plot_learning_curves(results: Mapping[str, Any], output_path: Path) -> None:
    """Plot each strategy's accuracy against the budget, from the `results` of `compare_strategies`."""
    # matplotlib is optional: only --plot needs it.
    from matplotlib.figure import Figure

    figure = Figure((8, 4.6), dpi=100, layout="constrained")
    axes = figure.subplots()
    main_line_styles: dict[str, dict[str, Any]] = {
        "default": {"color": "tab:blue", "linewidth": 3, "zorder": 3},
        "random": {"color": "black", "linewidth": 2, "zorder": 3},
    }
    axes.set_prop_cycle(color=[f"tab:{hue}" for hue in ("orange", "green", "red", "purple", "brown", "cyan")])
    for strategy, strategy_results in results["strategies"].items():
        legend_label = f"{strategy}: {strategy_results['labels_needed']:.0f}"
        accuracies_percent = 100 * np.array(strategy_results["accuracy"])
        line_style = main_line_styles.get(strategy, {"linewidth": 1})
        axes.plot(results["budgets"], accuracies_percent, label=legend_label, **line_style)
    target_percent = 100 * (results["accuracy_labelling_everything"] - ACCURACY_TOLERANCE)
    axes.axhline(
        target_percent, color="grey", linestyle="--", linewidth=1, label="goal: everything, less 3 points"
    )
    axes.set(xlabel="Clips shown, irrelevant ones included", xlim=(0, results["budgets"][-1]), ylim=(0, 100))
    axes.set_ylabel(f"Accuracy on val, % (mean of {results['seeds']} seeds)")
    axes.legend(title="Labels needed", loc="lower right")
    axes.grid(alpha=0.25)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path)


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="training videos, in a directory for each action")
    parser.add_argument("val", type=Path, help="validation videos, in a directory for each action")
    parser.add_argument("--other", type=Path, required=True, help="directories of videos of other actions")
    parser.add_argument("--config", type=Path, help="a configuration file")
    parser.add_argument("--cache", type=Path, help="the feature cache directory, as for `cefhri simulate`")
    parser.add_argument("--plot", type=Path, help="an image file for the learning curves; needs matplotlib")
    parser.add_argument("--seeds", type=int, default=10, help="the number of seeds, each with its own pool")
    parser.add_argument("--quick", action="store_true", help="measure only `default` and `random`")
    return parser.parse_args()


def main() -> None:
    """Run the benchmark, print its results, and plot them if --plot is given."""
    arguments = parse_arguments()
    training_videos = load_labelled_directory(arguments.train)
    config = load_config(arguments.config).adapt_to_dataset(video.label for video in training_videos)
    with tempfile.TemporaryDirectory() as data_directory:
        config = config.with_overrides(data_dir=data_directory, cell={"threads": 1})
        solver = HeadSolver(config, arguments.cache)
        training_clips = solver.compute_descriptors("train", training_videos)
        validation_clips = solver.compute_descriptors("val", load_labelled_directory(arguments.val))
        irrelevant_clips = create_irrelevant_clips(
            solver, training_videos, load_labelled_directory(arguments.other), Path(data_directory)
        )
    simulators = []
    for seed in range(arguments.seeds):
        pool = sample_pool(training_clips, irrelevant_clips, seed)
        simulators.append(AnnotationSimulator(solver, pool, validation_clips, seed))
    results = compare_strategies(simulators, MAIN_STRATEGIES if arguments.quick else get_args(QueryStrategy))
    print(json.dumps(results), flush=True)
    if arguments.plot:
        plot_learning_curves(results, arguments.plot)


if __name__ == "__main__":
    main()
