"""Running the demo: a whole plant on this machine, before, during and after one training run."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cefhri.arguments import parse_config
from cefhri.config.plant import ANY_TIME, BrokerConfig, MetricsConfig, PlantPageConfig
from cefhri.config.settings import Config
from cefhri.datasets import resolve_read_options
from cefhri.demo.camera_video import write_clip_sequence, write_synthetic_video
from cefhri.demo.plant import DemoPlant, get_camera_video_path
from cefhri.demo.workcell import ROOM_COUNT, ROOM_PATTERN, list_dataset_clips, write_clip
from cefhri.federation.credentials import initialize_plant
from cefhri.ros_nodes import get_node_command
from cefhri.simulation.partitioning import partition_dataset
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.disclosure import DisclosureControl
from cefhri.storage.importing import populate_cells
from edge_models.datasets import LabelledVideo, SkippedFile, create_actions, load_labelled_directory
from edge_models.errors import DatasetError, InvalidArgumentError
from edge_models.evaluation.evaluator import Evaluator
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.inference.framing_policy import survey_framing
from edge_models.utils.progress import ProgressTracker, track_silently
from fl_coordinator.protocol.limits import MIN_CLIP_COUNT
from fl_coordinator.transport.network import find_free_port

_CELL_COUNT = ROOM_COUNT
_SYNTHETIC_ROUND_COUNT = 2
# Another training run starts this long after the last label that is given on a page.
_DEBOUNCE_S = 30


@dataclass(frozen=True)
class DemoResult:
    """The result of `run_demo`.

    Attributes:
        accuracy_before: The validation accuracy of version 0, which knows only the action names.
        accuracy_after: The validation accuracy of the trained model.
        prediction_count: The number of live predictions that the cells published.
        clip_count: The number of validation clips that were scored.
        model_version: The trained model's version number.
        is_synthetic: Whether the clips were synthetic.
        page_urls: The URLs of the plant's and the cells' pages, which are served while the demo runs.
        skipped: The videos that could not be used.
    """

    accuracy_before: float
    accuracy_after: float
    prediction_count: int
    clip_count: int
    model_version: int
    is_synthetic: bool
    page_urls: dict[str, str]
    skipped: list[SkippedFile]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `cefhri demo --json` prints."""
        return {
            "accuracy_before": self.accuracy_before,
            "accuracy_after": self.accuracy_after,
            "decisions": self.prediction_count,
            "clips": self.clip_count,
            "model_version": self.model_version,
            "synthetic": self.is_synthetic,
            "pages": self.page_urls,
            "skipped": [{"path": str(path), "reason": reason} for path, reason in self.skipped],
        }


def run_demo(
    train_directory: Path | None = None,
    val_directory: Path | None = None,
    output_directory: Path | None = None,
    *,
    round_count: int | None = None,
    config: Config | Path | None = None,
    print_message: Callable[[str], None] = lambda _: None,
    track_progress: ProgressTracker = track_silently,
    on_complete: Callable[[DemoResult, DemoPlant], None] | None = None,
) -> DemoResult:
    """Run a broker, a coordinator and three ROS cells through one training run.

    Args:
        train_directory: Labelled clips to partition among the cells. None renders synthetic ones.
        val_directory: Labelled clips for the cameras to play, and to evaluate on.
        output_directory: A new or empty directory that keeps the plant's data. None is a temporary one.
        round_count: The maximum number of training rounds.
        config: The settings to start from. The demo replaces the addresses, actions and schedule.
        print_message: Receives each line of the demo's narration.
        track_progress: Wraps each long loop, for example in a progress bar.
        on_complete: Called with the result while the plant is still running. It is stopped afterwards.

    Raises:
        InvalidArgumentError: Only one dataset is given, or `output_directory` is not empty.
        DatasetError: A cell has too few usable clips.
        ServiceError: The ROS nodes are not built, or a process has exited.
        SimulationError: No model was promoted, or a cell published too few predictions.
    """
    _validate_directories(train_directory, val_directory, output_directory)
    base_config = parse_config(config)
    # This raises before any slow step if the nodes are not built.
    get_node_command("recognizer")
    is_synthetic = train_directory is None
    with ExitStack() as stack:
        if output_directory is None:
            output_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cefhri-demo-")))
        data_directory = output_directory.absolute()
        if train_directory is None or val_directory is None:
            train_directory, val_directory = _write_synthetic_dataset(data_directory, track_progress)
            round_count = _SYNTHETIC_ROUND_COUNT if round_count is None else round_count
        training_videos = load_labelled_directory(train_directory)
        validation_videos = load_labelled_directory(val_directory)
        demo_config = _create_demo_config(base_config, data_directory, training_videos, round_count)
        training_videos = _apply_read_options(training_videos, demo_config)
        validation_videos = _apply_read_options(validation_videos, demo_config)
        partition_rule = f"group:{ROOM_PATTERN}" if is_synthetic else "iid"
        cell_names, skipped = _create_cells(demo_config, training_videos, partition_rule, track_progress)

        model_store = open_model_store(demo_config, cell_names[0])
        base_model = model_store.base_model
        # Each evaluation has its own evaluator, so that no inference engine stays in memory between them.
        before = Evaluator(validation_videos, demo_config.cell, track_progress).evaluate(base_model)
        clip_noun = "synthetic clips" if is_synthetic else "clips"
        print_message(
            f"From the action names alone: "
            f"{before.accuracy:.1%} of {before.clip_count} {clip_noun} are right."
        )
        unreadable_paths = {path for path, _ in before.skipped}
        playable_paths = [video.path for video in validation_videos if video.path not in unreadable_paths]
        for cell_index, name in enumerate(cell_names):
            video_path = get_camera_video_path(demo_config, name)
            if is_synthetic:
                write_synthetic_video(video_path, cell_index)
            else:
                write_clip_sequence(
                    video_path, playable_paths, demo_config.model_spec.sample_rate_hz, cell_index
                )

        plant = stack.enter_context(closing(DemoPlant(demo_config, cell_names, print_message)))
        plant.start_recognition()
        plant.run_training()
        model = model_store.load_current().model
        after = Evaluator(validation_videos, demo_config.cell, track_progress).evaluate(model)
        plant.resume_recognition(model.manifest.version)

        result = DemoResult(
            accuracy_before=before.accuracy,
            accuracy_after=after.accuracy,
            prediction_count=plant.prediction_count,
            clip_count=after.clip_count,
            model_version=model.manifest.version,
            is_synthetic=is_synthetic,
            page_urls=plant.page_urls,
            skipped=skipped + after.skipped,
        )
        if on_complete:
            on_complete(result, plant)
        return result


def _validate_directories(
    train_directory: Path | None, val_directory: Path | None, output_directory: Path | None
) -> None:
    """Require both datasets or neither, and an output directory that is new or empty."""
    if (train_directory is None) != (val_directory is None):
        raise InvalidArgumentError(
            "--train and --val go together.", hint="Give both, or neither for synthetic video."
        )
    if output_directory and output_directory.exists() and any(output_directory.iterdir()):
        raise InvalidArgumentError(f"{output_directory} is not empty.", hint="Give a new directory to --out.")


def _write_synthetic_dataset(directory: Path, track_progress: ProgressTracker) -> tuple[Path, Path]:
    """Render the synthetic clips under `directory`, and return the training and validation directories."""
    train_directory = directory / "train"
    val_directory = directory / "val"
    clips = list_dataset_clips(train_directory, val_directory)
    for seed, (path, action) in enumerate(track_progress(clips, "Rendering synthetic video")):
        write_clip(path, action, seed)
    return train_directory, val_directory


def _create_demo_config(
    base_config: Config, data_directory: Path, videos: Sequence[LabelledVideo], round_count: int | None
) -> Config:
    """Adapt `base_config` to a plant on loopback, with free ports and the labels of `videos` as actions."""
    config = base_config.with_overrides(
        plant="demo",
        actions=create_actions(video.label for video in videos),
        data_dir=data_directory,
        log_format="text",
        night={
            "rounds": round_count,
            "min_cells": _CELL_COUNT,
            "settle_s": _DEBOUNCE_S,
            "window": ANY_TIME,
            "heads": "shared",
        },
        cell={"ros_network": "localhost", "page": {}, "cameras": ()},
    )
    # These sections are replaced whole, whereas `with_overrides` would merge them.
    return config.model_copy(
        update={
            # No node of the demo publishes detections.
            "cell": config.cell.model_copy(update={"detections_topic": None}),
            "broker": BrokerConfig(port=find_free_port()),
            "metrics": MetricsConfig(),
            "page": PlantPageConfig(port=find_free_port()),
        }
    )


def _apply_read_options(videos: Sequence[LabelledVideo], config: Config) -> list[LabelledVideo]:
    """Return `videos` with the region, framing and detector that the cells' cameras use."""
    read_options = resolve_read_options(config.cell)
    return [video._replace(read_options=read_options) for video in videos]


def _create_cells(
    config: Config, videos: Sequence[LabelledVideo], partition_rule: str, track_progress: ProgressTracker
) -> tuple[list[str], list[SkippedFile]]:
    """Partition `videos` among new, enrolled cells. Return the cells' names and the skipped videos.

    Raises:
        DatasetError: A cell gets too few usable clips to take part in a training run.
    """
    partitions = partition_dataset(videos, _CELL_COUNT, partition_rule, seed=0)
    if partition_rule != "iid":
        # File names start with the room, so each cell trains on the room that its camera shows.
        partitions.sort(key=lambda partition: partition[0].path.name)
    manifest = load_or_build_base_model(config.model_spec).manifest
    framing = survey_framing([video.source for video in videos], manifest, config.cell)
    tracked_partitions = [track_progress(partition, "Giving a cell its clips") for partition in partitions]
    cell_names, skipped = populate_cells(config, tracked_partitions, framing)
    for name in cell_names:
        _require_enough_clips(config, name)
    initialize_plant(config, cell_names)
    return cell_names, skipped


def _require_enough_clips(config: Config, cell_name: str) -> None:
    """Raise DatasetError if the cell has too few usable clips, since the coordinator would wait forever."""
    clip_store = open_clip_store(config, cell_name)
    action_ids = {action.id for action in config.actions}
    disclosure_control = DisclosureControl(clip_store.directory)
    usable_clips = disclosure_control.select_disclosable_clips(clip_store.list_clips(), action_ids)
    if len(usable_clips) < MIN_CLIP_COUNT:
        raise DatasetError(
            f"{cell_name} has {len(usable_clips)} usable clips, and needs {MIN_CLIP_COUNT}.",
            hint=f"Give --train more, with at least {2 * _CELL_COUNT} readable ones for each action.",
        )
