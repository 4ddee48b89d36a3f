"""Simulated training runs on a dataset, memoized on disk so that no completed run is repeated."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.simulation.ray_cluster import RayCluster, connect_cluster
from cefhri.simulation.records import RunResult, compute_result_key, load_record, save_record
from cefhri.simulation.resumable_run import ResumableRun
from cefhri.storage.process_lock import acquire_process_lock
from edge_models.datasets import LabelledVideo
from edge_models.evaluation.evaluator import Evaluator
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.inference.backend_factory import create_default_backend
from edge_models.inference.framing_policy import survey_framing
from edge_models.model_artifact import Model
from edge_models.utils.progress import ProgressTracker, track_silently

_RESULT_FILENAME = "run"
_MODEL_DIRECTORY_NAME = "model"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExperimentRunner:
    """Runs the simulations of one experiment, and stores each result under a hash of its inputs.

    Attributes:
        work_directory: Has a subdirectory for each training run.
        cache_directory: Where the cells share their frozen features.
        evaluator: Scores models on the validation videos.
        cluster: Where the cells' tasks run. None is this process.
    """

    work_directory: Path
    cache_directory: Path
    evaluator: Evaluator
    cluster: RayCluster | None

    def run_training(
        self,
        config: Config,
        seed: int,
        partitions: Sequence[Sequence[LabelledVideo]],
        *,
        record_curve: bool = False,
    ) -> RunResult:
        """Simulate a training run with a new cell for each partition, or return its stored result.

        With `record_curve`, each intermediate model is scored too.

        Raises:
            NoModelError: The training run did not start, or failed.
        """
        base_model = load_or_build_base_model(config.model_spec)
        key = self._compute_run_key(config, seed, partitions, base_model)
        run_directory = self.work_directory / key
        stored_result = load_record(RunResult, run_directory / _RESULT_FILENAME)
        if stored_result and (stored_result.curve or not record_curve):
            log.info("That night was run before, and is read from %s.", run_directory)
            return stored_result

        if base_model.family.is_streaming:
            # Evaluation comes last, so an unusable inference device is rejected now, before any training.
            create_default_backend().select_device(config.cell)
        # A checkpoint that was saved without a curve lacks the earlier points, so it is not resumed.
        plant_directory = run_directory / ("plant-with-curve" if record_curve else "plant")
        # One survey of all training videos decides for every cell.
        sources = [video.source for videos in partitions for video in videos]
        framing = survey_framing(sources, base_model.manifest, config.cell)
        log.info("The model receives %s.", "a crop of each person" if framing == "people" else "whole frames")
        self.evaluator.framing = framing
        cell_config = config.cell.model_copy(update={"framing": framing, "cameras": ()})
        result, model = ResumableRun(
            config.model_copy(update={"data_dir": plant_directory, "cell": cell_config}),
            seed,
            partitions,
            base_model=base_model,
            evaluator=self.evaluator,
            cache_directory=self.cache_directory,
            cluster=self.cluster,
            record_curve=record_curve,
        ).train_model(key)
        shutil.rmtree(run_directory / _MODEL_DIRECTORY_NAME, ignore_errors=True)
        model.save(run_directory / _MODEL_DIRECTORY_NAME)
        save_record(result, run_directory / _RESULT_FILENAME)
        shutil.rmtree(plant_directory)
        return result

    def load_model(self, result: RunResult) -> Model:
        """Load the model that the plant served after the training run of `result`."""
        return Model.load(self.work_directory / result.key / _MODEL_DIRECTORY_NAME)

    def _compute_run_key(
        self, config: Config, seed: int, partitions: Sequence[Sequence[LabelledVideo]], base_model: Model
    ) -> str:
        """Hash the inputs of a run: the model, the plan, the evaluation settings and all videos."""
        video_fingerprints = [
            [(video.source.get_fingerprint(), video.label) for video in videos]
            for videos in (*partitions, self.evaluator.videos)
        ]
        evaluation_settings = config.cell.precision, config.cell.skip_still, self.evaluator.unknown_below
        return compute_result_key(
            base_model.manifest.compatibility_hash,
            config.build_plan(seed),
            evaluation_settings,
            video_fingerprints,
        )


@contextmanager
def open_experiment_runner(
    work_directory: Path,
    validation_videos: Sequence[LabelledVideo],
    config: Config,
    track_progress: ProgressTracker = track_silently,
    ray_address: str | None = None,
    cache_directory: Path | None = None,
) -> Iterator[ExperimentRunner]:
    """Lock `work_directory`, connect to Ray if `ray_address` is given, and yield a runner.

    Without a `cache_directory`, the frozen features are kept in `work_directory`.

    Raises:
        StorageError: Another process is using `work_directory`.
    """
    # Only the owner may read it, because its clips show workers.
    work_directory.mkdir(0o700, parents=True, exist_ok=True)
    window_cache_directory = work_directory / "windows"
    with ExitStack() as stack:
        stack.enter_context(
            acquire_process_lock(work_directory / "bench", f"A run in {work_directory.parent}")
        )
        cluster = stack.enter_context(connect_cluster(ray_address, config.cell)) if ray_address else None
        stack.callback(shutil.rmtree, window_cache_directory, ignore_errors=True)
        yield ExperimentRunner(
            work_directory=work_directory,
            cache_directory=(cache_directory or work_directory / "features").absolute(),
            evaluator=Evaluator(
                validation_videos,
                config.cell,
                track_progress,
                window_cache_directory,
                config.cell.unknown_below,
            ),
            cluster=cluster,
        )
