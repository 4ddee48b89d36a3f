"""Evaluation of a saved model on a dataset: the use case of `cefhri grounding evaluate`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.grounding.data.loader import load_dataset
from cefhri.grounding.data.samples import GroundingDataset, ImageSample
from cefhri.grounding.metrics import evaluate_network
from cefhri.grounding.model_artifact import load_network
from cefhri.grounding.nn.feature_cache import ImageFeatureCache
from cefhri.grounding.nn.image_encoder import ImageEncoder
from edge_models.datasets import SkippedFile
from edge_models.errors import DatasetError
from edge_models.nn.factory import select_device
from edge_models.utils.progress import ProgressTracker, track_silently


class EmptySubsetError(DatasetError):
    """The subset to evaluate on has no usable image. `skipped` lists the dataset's unusable images."""

    def __init__(self, dataset: GroundingDataset, subset: str) -> None:
        super().__init__(
            f"{dataset.source} has no usable images in the subset {subset!r}.",
            hint="Check the split files beside it, or --subset.",
        )
        self.skipped = dataset.skipped


@dataclass(frozen=True)
class GroundingEvaluation:
    """The `metrics` of `evaluate_network` on `image_count` images, and the images that were unusable."""

    metrics: dict[str, float]
    image_count: int
    skipped: list[SkippedFile]


def evaluate_model(
    source: Path,
    model_directory: Path,
    config: Config,
    *,
    subset: str | None = None,
    image_directory: Path | None = None,
    cache_directory: Path | None = None,
    track_progress: ProgressTracker = track_silently,
) -> GroundingEvaluation:
    """Score the model in `model_directory` on the dataset at `source`.

    The default `subset` is "test", or all images if the dataset is not split. Image features are kept in
    `cache_directory`, if given.

    Raises:
        DatasetError: The dataset cannot be read. `EmptySubsetError` if `subset` has no usable image.
        ModelError: There is no usable model for the dataset's task.
    """
    dataset = load_dataset(source, image_directory)
    if subset is None:
        subset = "all" if "all" in dataset.subsets else "test"
    network = load_network(model_directory, dataset.task, select_device(config.cell))
    with tempfile.TemporaryDirectory() as temporary_directory:
        encoder = ImageEncoder(network.card.backbone_manifest, network.device)
        feature_cache = ImageFeatureCache(encoder, cache_directory or Path(temporary_directory))
        samples = encode_samples(dataset.subsets.get(subset, []), dataset, feature_cache, track_progress)
        if not samples:
            raise EmptySubsetError(dataset, subset)
        metrics = evaluate_network(network, feature_cache, samples)
    return GroundingEvaluation(metrics, len(samples), dataset.skipped)


def encode_samples(
    samples: list[ImageSample],
    dataset: GroundingDataset,
    feature_cache: ImageFeatureCache,
    track_progress: ProgressTracker,
) -> list[ImageSample]:
    """Add `samples` to `feature_cache`, and return the readable ones. The rest join `dataset.skipped`."""
    error_messages = feature_cache.add_images([sample.path for sample in samples], track_progress)
    dataset.skipped.extend(SkippedFile(path, message) for path, message in error_messages.items())
    return [sample for sample in samples if sample.path not in error_messages]
