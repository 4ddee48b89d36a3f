"""Measure aimNet on Flickr8k and DAQUAR: an ablation of its modules, and each federated setting.

Each experiment's metrics are stored in --work, so the benchmark resumes after an interrupt, and several
processes can share the directory. Prints one line of JSON.
"""

import argparse
import json
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from cefhri.cli.output import track_progress
from cefhri.config.grounding_defaults import DEFAULT_ROUND_COUNT, AimNetModules, FederationMethod
from cefhri.grounding.data.loader import load_dataset
from cefhri.grounding.data.samples import ImageSample, TextAnnotation
from cefhri.grounding.federation.plan import create_plan
from cefhri.grounding.federation.runners import train_in_process
from cefhri.grounding.federation.trainer import GroundingTrainer
from cefhri.grounding.metrics import evaluate_network
from cefhri.grounding.nn.feature_cache import ImageFeatureCache
from cefhri.grounding.nn.image_encoder import ImageEncoder, create_backbone_manifest
from cefhri.grounding.schema import AimNetConfig, GroundingTask
from edge_models.nn.factory import select_device
from edge_models.schema import DEFAULT_BACKBONE, RuntimeConfig
from edge_models.utils.allocator import configure_allocator

# The two Flickr8k clients have disjoint training images.
SMALL_CLIENT_IMAGE_COUNT = 1000
LARGE_CLIENT_IMAGE_COUNT = 4000
# With --dev, this many of DAQUAR's training images are held out for choosing hyperparameters.
DAQUAR_DEV_IMAGE_COUNT = 200
MODULES_BY_ABLATION: dict[str, AimNetModules] = {
    "baseline": "none",
    "aligning": "aligning",
    "integrating": "integrating",
    "alone": "both",
}
ABLATIONS_BY_CLIENT = {
    "small": tuple(MODULES_BY_ABLATION),
    "vqa": tuple(MODULES_BY_ABLATION),
    "large": ("baseline", "alone"),
    "derived": ("baseline", "alone"),
}
CLIENTS_BY_FEDERATED_SETTING = {
    "horizontal": ("small", "large"),
    "vertical": ("vqa", "derived"),
    "transfer": ("vqa", "small"),
}
# A question whose answer is an object. The group is the phrase that follows the object in a caption.
OBJECT_QUESTION_PATTERN = re.compile(r"what (?:is|are) (?!the colou?r)(.+)")


class ClientDataset(NamedTuple):
    """One client's task, and the samples that it is trained and evaluated on."""

    task: GroundingTask
    training_samples: list[ImageSample]
    evaluation_samples: list[ImageSample]


class Experiment(NamedTuple):
    """One training run, which is a row of the results. A single client trains alone."""

    client_names: tuple[str, ...]
    modules: AimNetModules = "both"
    method: FederationMethod = "fedavg"


def create_experiments() -> dict[str, Experiment]:
    """Return every experiment by its name in --rows: `<client>-<ablation>` or `<setting>-<method>`."""
    experiments = {}
    for client_name, ablations in ABLATIONS_BY_CLIENT.items():
        for ablation in ablations:
            modules = MODULES_BY_ABLATION[ablation]
            experiments[f"{client_name}-{ablation}"] = Experiment((client_name,), modules)
    for setting, client_names in CLIENTS_BY_FEDERATED_SETTING.items():
        experiments[f"{setting}-fedavg"] = Experiment(client_names, method="fedavg")
        experiments[f"{setting}-turns"] = Experiment(client_names, method="turns")
    return experiments


def derive_captions(question_samples: Sequence[ImageSample]) -> list[ImageSample]:
    """Convert questions to captions by rule, and omit the images for which no question matches.

    For example, "what is on the table" with the answer "book" becomes "book on the table".
    """
    caption_samples = []
    for sample in question_samples:
        captions = []
        for question in sample.annotations:
            if match := OBJECT_QUESTION_PATTERN.match(question.text):
                captions.append(TextAnnotation(f"{question.answers[0]} {match[1]}"))
        if captions:
            caption_samples.append(ImageSample(sample.path, tuple(captions)))
    return caption_samples


def load_client_datasets(
    flickr8k_path: Path, daquar_path: Path, *, use_dev_split: bool
) -> dict[str, ClientDataset]:
    """Return each client's dataset by name, to be evaluated on the test split or on the dev split."""
    flickr8k = load_dataset(flickr8k_path)
    daquar = load_dataset(daquar_path)
    rng = np.random.RandomState(0)

    def shuffle_samples(samples: Sequence[ImageSample]) -> list[ImageSample]:
        return [samples[index] for index in rng.permutation(len(samples))]

    training_captions = shuffle_samples(flickr8k.training_samples)
    training_questions = shuffle_samples(daquar.training_samples)
    if use_dev_split:
        evaluation_captions = flickr8k.subsets["dev"]
        evaluation_questions = training_questions[:DAQUAR_DEV_IMAGE_COUNT]
        training_questions = training_questions[DAQUAR_DEV_IMAGE_COUNT:]
    else:
        evaluation_captions = flickr8k.subsets["test"]
        evaluation_questions = daquar.subsets["test"]
    small_client_captions = training_captions[:SMALL_CLIENT_IMAGE_COUNT]
    large_client_captions = training_captions[SMALL_CLIENT_IMAGE_COUNT:][:LARGE_CLIENT_IMAGE_COUNT]
    return {
        "small": ClientDataset("captions", small_client_captions, evaluation_captions),
        "large": ClientDataset("captions", large_client_captions, evaluation_captions),
        "vqa": ClientDataset("questions", training_questions, evaluation_questions),
        "derived": ClientDataset(
            "captions", derive_captions(training_questions), derive_captions(evaluation_questions)
        ),
    }


def run_experiment(
    experiment: Experiment,
    datasets: Mapping[str, ClientDataset],
    feature_cache: ImageFeatureCache,
    seed: int,
    round_count: int,
) -> dict[str, dict[str, float]]:
    """Train the clients of `experiment` together, and return each one's metrics by its name."""
    aimnet_config = AimNetConfig(modules=experiment.modules, seed=seed)
    start_s = time.monotonic()
    with tempfile.TemporaryDirectory() as work_directory:
        trainers = {
            name: GroundingTrainer(
                datasets[name].task,
                datasets[name].training_samples,
                feature_cache,
                aimnet_config,
                state_directory=Path(work_directory, name),
                model_directory=Path(work_directory, "out", name),
            )
            for name in experiment.client_names
        }
        plan = create_plan(len(trainers), experiment.method, round_count)
        uploaded_bytes = train_in_process(list(trainers.values()), plan, Path(work_directory))
    wall_time_s = time.monotonic() - start_s

    metrics_by_client = {}
    for (name, trainer), byte_count in zip(trainers.items(), uploaded_bytes, strict=True):
        metrics = evaluate_network(trainer.network, feature_cache, datasets[name].evaluation_samples)
        metrics_by_client[name] = metrics | {"upload_mb": byte_count / 1e6, "seconds": wall_time_s}
    return metrics_by_client


def load_results(results_directory: Path) -> dict[str, dict[str, list[float]]]:
    """Return the stored values, one a seed, by `<experiment>/<client>` and then by metric."""
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(results_directory.glob("*.json")):
        experiment_name = path.name.partition(".")[0]
        for client_name, metrics in json.loads(path.read_text()).items():
            for metric, value in metrics.items():
                results[f"{experiment_name}/{client_name}"][metric].append(round(value, 4))
    return results


def summarize_results(results: Mapping[str, Mapping[str, Sequence[float]]]) -> dict[str, Any]:
    """Return `results` with the relative gains of FedAvg over training alone, between means over seeds."""

    def compute_gain(metric: str, client_name: str, setting: str, ablation: str) -> float | None:
        """Return a client's gain in `setting` over its `ablation`, or None if either has not run."""
        federated = results.get(f"{setting}-fedavg/{client_name}")
        reference = results.get(f"{client_name}-{ablation}/{client_name}")
        if not federated or not reference:
            return None
        return float(np.mean(federated[metric]) / np.mean(reference[metric]) - 1)

    return {
        "cider_gain": compute_gain("cider", "small", "horizontal", "baseline"),
        "cider_gain_from_federation": compute_gain("cider", "small", "horizontal", "alone"),
        "vqa_gain": compute_gain("accuracy", "vqa", "transfer", "baseline"),
        "vqa_gain_from_federation": compute_gain("accuracy", "vqa", "transfer", "alone"),
        "rows": results,
    }


def parse_arguments(experiment_names: list[str]) -> argparse.Namespace:
    """Parse the command line, whose --rows selects from `experiment_names`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flickr8k", type=Path, help="the Flickr8k directory")
    parser.add_argument("daquar", type=Path, help="the DAQUAR directory")
    parser.add_argument(
        "--work", type=Path, default=Path("grounding-benchmark"), help="the directory for the results"
    )
    parser.add_argument("--cache", type=Path, help="the feature cache directory (default: WORK)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="the seeds to run")
    parser.add_argument(
        "--rows",
        nargs="*",
        default=experiment_names,
        choices=experiment_names,
        metavar="ROW",
        help="the experiments to run, of: %(choices)s (default: all)",
    )
    parser.add_argument("--rounds", type=int, default=DEFAULT_ROUND_COUNT, help="the number of rounds")
    parser.add_argument("--dev", action="store_true", help="evaluate on the dev split, not the test split")
    parser.add_argument("--threads", type=int, default=0, help="the thread count, as `cell.threads`")
    return parser.parse_args()


def main() -> None:
    """Run the selected experiments that have no stored result, and print all stored results."""
    experiments = create_experiments()
    arguments = parse_arguments(list(experiments))
    configure_allocator()
    device = select_device(RuntimeConfig(threads=arguments.threads))
    encoder = ImageEncoder(create_backbone_manifest(DEFAULT_BACKBONE), device)
    feature_cache = ImageFeatureCache(encoder, arguments.cache or arguments.work)
    datasets = load_client_datasets(arguments.flickr8k, arguments.daquar, use_dev_split=arguments.dev)
    image_paths = [
        sample.path
        for dataset in datasets.values()
        for sample in dataset.training_samples + dataset.evaluation_samples
    ]
    feature_cache.add_images(image_paths, track_progress)

    split_name = "dev" if arguments.dev else "test"
    results_directory = arguments.work / f"{split_name}-{arguments.rounds}"
    for seed in arguments.seeds:
        for name in arguments.rows:
            result_path = results_directory / f"{name}.{seed}.json"
            # If the lock is held, another process is running this experiment, and this one skips it.
            with suppress(Timeout), FileLock(result_path.with_suffix(".lock"), timeout=0):
                if result_path.exists():
                    continue
                metrics = run_experiment(experiments[name], datasets, feature_cache, seed, arguments.rounds)
                result_path.write_text(json.dumps(metrics))
    print(json.dumps(summarize_results(load_results(results_directory))))


if __name__ == "__main__":
    main()
