"""`cefhri.evaluate`: evaluating a stored model on a labelled dataset."""

from collections.abc import Sequence
from dataclasses import replace

from cefhri.arguments import PathArgument, parse_config, parse_path
from cefhri.config.backbone_source import resolve_backbone
from cefhri.config.settings import Config
from cefhri.datasets import resolve_read_options
from edge_models.datasets import DatasetOptions, load_dataset
from edge_models.evaluation.evaluator import Evaluator
from edge_models.evaluation.results import EvaluationResult
from edge_models.model_artifact import Model
from edge_models.utils.progress import ProgressTracker, track_silently


def evaluate(
    model: PathArgument,
    data: PathArgument,
    *,
    backbone: PathArgument | None = None,
    region: str | Sequence[float] | None = None,
    topic: str | None = None,
    frame_rate: float | None = None,
    videos: PathArgument | None = None,
    label_column: str | None = None,
    config: Config | PathArgument | None = None,
    track_progress: ProgressTracker = track_silently,
) -> EvaluationResult:
    """Evaluate a model on labelled videos, as `cefhri evaluate` does.

    Args:
        model: A model directory.
        data: A dataset: a directory with one subdirectory for each action, a list, a CSV or COIN's JSON.
        backbone: For a model trained on a distilled backbone, the full backbone to evaluate its adapters in.
        region: The part of each frame to use. The default is the config's, or else the model's.
        topic: The image topic, for bags that have several.
        frame_rate: The frames per second of frame directories. The default is 30.
        videos: The directory of a list's videos, if they are not beside the list.
        label_column: The CSV column or COIN field that has the labels.
        config: A config or its path, for the device, precision, threads, region and `unknown_below`. None is
            the defaults.
        track_progress: Called as `track_progress(items, description)`, and must iterate over `items`.

    Returns:
        The metrics, and the files that were unreadable or have a label that the model lacks.

    Raises:
        InvalidArgumentError: An argument has an invalid value.
        ConfigError: The config file is missing or invalid.
        ModelError: The model or its backbone is missing, corrupted or incompatible.
        DatasetError: The dataset cannot be parsed, or none of its videos can be scored.
        DeviceError: The configured device or precision cannot be used.
    """
    data_path = parse_path("data", data)
    video_directory = None if videos is None else parse_path("videos", videos)
    if backbone:
        # Only validated: a Hugging Face name must stay a str.
        parse_path("backbone", backbone)
    loaded_model = Model.load(parse_path("model", model))
    cell_config = parse_config(config).cell
    read_options = resolve_read_options(
        cell_config,
        region=region,
        topic=topic,
        frame_rate_hz=frame_rate,
        model_region=loaded_model.manifest.region,
    )
    dataset = load_dataset(data_path, DatasetOptions(read_options, video_directory, label_column), "val")
    if teacher_source := resolve_backbone(backbone):
        # Imported here because it loads PyTorch, which a streaming model does not need.
        from edge_models.training.distillation import transfer_to_teacher

        loaded_model = transfer_to_teacher(loaded_model, teacher_source)
    evaluator = Evaluator(
        dataset.videos, cell_config, track_progress, unknown_below=cell_config.unknown_below
    )
    result = evaluator.evaluate_recordings(loaded_model, dataset.excluded)
    return replace(result, skipped=dataset.skipped + result.skipped)
