"""Compare two groups of cells with different actions, trained together with private heads and separately.

Prints one line of JSON.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefhri.config.settings import Config
from cefhri.simulation.local_plant import LocalPlant
from cefhri.simulation.partitioning import partition_dataset
from cefhri.simulation.shared_cache import SharedFeatureCache
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.importing import import_videos
from cefhri.training.factory import create_trainer
from cefhri.training.local_trainer import LocalTrainer
from edge_models.datasets import LabelledVideo, load_labelled_directory
from edge_models.evaluation.evaluator import Evaluator
from edge_models.utils.allocator import configure_allocator


class Scenario(NamedTuple):
    """One row of the comparison."""

    run_settings: dict[str, object]
    """The config's `night` section."""
    is_joint: bool
    """Whether both groups are in one plant. Otherwise each group has its own."""


SCENARIOS = {
    "no_adapters": Scenario({"heads": "private", "rounds": 0}, is_joint=True),
    "each_group_alone": Scenario({"heads": "private"}, is_joint=False),
    "together": Scenario({"heads": "private"}, is_joint=True),
    "each_group_alone_with_one_head": Scenario({}, is_joint=False),
}


class CellGroup(NamedTuple):
    """Cells that have the same actions, with the training videos and an evaluator for those actions."""

    actions: list[str]
    cell_count: int
    train_videos: list[LabelledVideo]
    evaluator: Evaluator


def filter_videos(videos: Sequence[LabelledVideo], actions: Sequence[str]) -> list[LabelledVideo]:
    """Return the videos whose label is one of `actions`."""
    return [video for video in videos if video.label in actions]


def create_groups(config: Config, train_path: Path, val_path: Path, cells_per_group: int) -> list[CellGroup]:
    """Load both datasets, and give each of two groups one half of the sorted actions."""
    train_videos = load_labelled_directory(train_path)
    val_videos = load_labelled_directory(val_path)
    all_actions = sorted({video.label for video in train_videos})
    midpoint = len(all_actions) // 2
    groups = []
    for actions in (all_actions[:midpoint], all_actions[midpoint:]):
        evaluator = Evaluator(filter_videos(val_videos, actions), config.cell, framing="frame")
        groups.append(CellGroup(actions, cells_per_group, filter_videos(train_videos, actions), evaluator))
    return groups


def create_group_trainers(
    plant_config: Config, group: CellGroup, seed: int, cache_directory: Path
) -> dict[str, LocalTrainer]:
    """Partition the group's videos among its cells and import them. Return each cell's trainer, by name."""
    config = plant_config.with_overrides(actions=group.actions)
    trainers = {}
    for index, videos in enumerate(partition_dataset(group.train_videos, group.cell_count, "iid", seed)):
        # A cell's name seeds its training, so it must not depend on which other cells are in the plant.
        cell = f"{group.actions[0].replace('_', '-')}-{index}"
        clip_store = open_clip_store(config, cell)
        import_videos(clip_store, videos, open_model_store(config, cell).base_model.manifest)
        trainers[cell] = create_trainer(config, cell, SharedFeatureCache(cache_directory, clip_store))
    return trainers


def measure_plant(
    config: Config, groups: Sequence[CellGroup], seed: int, cache_directory: Path
) -> list[float]:
    """Train a plant of `groups` once. Return for each group the mean accuracy of its cells' models."""
    trainers_by_group = [create_group_trainers(config, group, seed, cache_directory) for group in groups]
    all_trainers = {cell: trainer for trainers in trainers_by_group for cell, trainer in trainers.items()}
    # The plant's actions matter only for a shared head, and such a plant has one group.
    coordinator_config = config.with_overrides(actions=groups[-1].actions)
    LocalPlant(coordinator_config, coordinator_config.build_plan(seed), all_trainers).run_training()

    mean_accuracies = []
    for group, trainers in zip(groups, trainers_by_group, strict=True):
        models = [trainer.model_store.load_current().model for trainer in trainers.values()]
        mean_accuracies.append(float(np.mean([group.evaluator.evaluate(model).accuracy for model in models])))
    return mean_accuracies


def measure_scenario(
    base_config: Config, scenario_name: str, groups: Sequence[CellGroup], seed: int, work_directory: Path
) -> list[float]:
    """Train the plants of one of `SCENARIOS`, and return the mean accuracy of each group."""
    scenario = SCENARIOS[scenario_name]
    groups_by_plant = [groups] if scenario.is_joint else [[group] for group in groups]
    accuracies = []
    for plant_index, plant_groups in enumerate(groups_by_plant):
        config = base_config.with_overrides(
            data_dir=work_directory / f"{scenario_name}-{seed}-{plant_index}",
            night={"settle_s": 0, **scenario.run_settings},
        )
        accuracies += measure_plant(config, plant_groups, seed, work_directory / "features")
    return accuracies


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="training videos, in one directory for each action")
    parser.add_argument("val", type=Path, help="validation videos, in one directory for each action")
    parser.add_argument("--cells", type=int, default=2, help="the number of cells in each group")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    parser.add_argument("--threads", type=int, default=0, help="the value of `cell.threads`")
    return parser.parse_args()


def main() -> None:
    """Measure every scenario with every seed, and print the accuracies."""
    arguments = parse_arguments()
    configure_allocator()
    config = Config().with_overrides(cell={"threads": arguments.threads, "framing": "frame"})
    groups = create_groups(config, arguments.train, arguments.val, arguments.cells)
    accuracies: dict[str, list[list[float]]] = {name: [] for name in SCENARIOS}
    with tempfile.TemporaryDirectory() as work_directory:
        for seed in range(arguments.seeds):
            for name in SCENARIOS:
                accuracies[name].append(measure_scenario(config, name, groups, seed, Path(work_directory)))
    metrics = {
        "accuracy": {name: float(np.mean(values)) for name, values in accuracies.items()},
        "groups": [group.actions for group in groups],
        "by_seed_and_group": accuracies,
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
