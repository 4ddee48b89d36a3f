"""Simulated training runs that are interrupted or repeated."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
import torch

from cefhri.errors import SimulationError
from cefhri.simulation.experiment import open_experiment_runner
from cefhri.simulation.partitioning import partition_dataset
from cefhri.training.local_trainer import LocalTrainer
from dev_support.model_assertions import assert_tensors_equal
from edge_models.datasets import load_labelled_directory

CELL_COUNT = 3


@dataclass
class TaskRecorder:
    """The tasks that the cells have completed. `error_type` is raised when their count is in `fail_after`."""

    tasks: list = field(default_factory=list)
    fail_after: tuple = ()
    error_type: type = KeyboardInterrupt


@pytest.fixture
def run_training(train_dir, val_dir, tmp_path, rectangle_detector):
    """A function that simulates a run in the named work directory, and returns its result and model."""

    def run_in_directory(config, work_directory_name, validation_directory=val_dir):
        partitions = partition_dataset(load_labelled_directory(train_dir), CELL_COUNT, "iid", 0)
        validation_videos = load_labelled_directory(validation_directory)
        with open_experiment_runner(tmp_path / work_directory_name, validation_videos, config) as runner:
            result = runner.run_training(config, 0, partitions, record_curve=True)
            return result, runner.load_model(result)

    return run_in_directory


@pytest.fixture
def task_recorder(monkeypatch):
    recorder = TaskRecorder()
    run_task = LocalTrainer.run_task

    def run_and_record_task(trainer, task, *args, **kwargs):
        result = run_task(trainer, task, *args, **kwargs)
        recorder.tasks.append(task)
        if len(recorder.tasks) in recorder.fail_after:
            raise recorder.error_type
        return result

    monkeypatch.setattr(LocalTrainer, "run_task", run_and_record_task)
    return recorder


@pytest.mark.parametrize(
    ("config_fixture", "fail_after"), [("config", (5, 13, 24)), ("paper_config", (5, 10))]
)
def test_an_interrupted_run_repeats_one_round_and_gives_the_same_model(
    config_fixture, fail_after, run_training, task_recorder, request
):
    base_config = request.getfixturevalue(config_fixture)
    config = base_config.with_overrides(night={"rounds": 3, "aggregator": "fedadam"})
    expected_result, expected_model = run_training(config, "uninterrupted")
    uninterrupted_task_count = len(task_recorder.tasks)

    task_recorder.tasks.clear()
    task_recorder.fail_after = fail_after
    for _ in fail_after:
        with pytest.raises(KeyboardInterrupt):
            run_training(config, "interrupted")
    result, model = run_training(config, "interrupted")

    assert_tensors_equal(model, expected_model)
    repeated_task_count = len(task_recorder.tasks) - uninterrupted_task_count
    assert 0 < repeated_task_count <= CELL_COUNT * len(fail_after)
    assert [point.accuracy for point in result.curve] == [point.accuracy for point in expected_result.curve]
    assert result.uploaded_bytes == pytest.approx(expected_result.uploaded_bytes, rel=0.02)


def test_a_finished_run_is_repeated_only_if_a_setting_differs(paper_config, run_training, task_recorder):
    first_result, _ = run_training(paper_config, "work")
    task_recorder.tasks.clear()

    stored_result, _ = run_training(paper_config, "work")
    assert (stored_result, task_recorder.tasks) == (first_result, [])

    run_training(paper_config.with_overrides(night={"epochs": 1}), "work")
    assert task_recorder.tasks


def test_an_out_of_memory_error_stops_the_run_instead_of_dropping_the_cell(
    paper_config, run_training, task_recorder
):
    task_recorder.fail_after = (5,)
    task_recorder.error_type = torch.OutOfMemoryError
    with pytest.raises(SimulationError, match="same command again to resume"):
        run_training(paper_config, "work")
    run_training(paper_config, "work")
    assert [task.round_index for task in task_recorder.tasks] == [0, 0, 0, 1, 1, 1, 1, 1]


def test_a_corrupted_video_whose_name_is_not_utf8_is_skipped(paper_config, run_training, val_dir, tmp_path):
    validation_directory = shutil.copytree(val_dir, tmp_path / "val")
    (validation_directory / "red" / os.fsdecode(b"caf\xe9.mp4")).write_bytes(b"junk")
    result, _ = run_training(paper_config, "work", validation_directory)
    assert (result.evaluation.clip_count, len(result.evaluation.skipped)) == (12, 1)


def test_a_corrupted_checkpoint_restarts_the_run(paper_config, run_training, task_recorder, tmp_path, caplog):
    task_recorder.fail_after = (4,)
    with suppress(KeyboardInterrupt):
        run_training(paper_config, "work")
    (checkpoint_path,) = tmp_path.glob("work/*/*/progress")
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:100])

    result, _ = run_training(paper_config, "work")
    assert result.evaluation.accuracy == 1
    assert "run again" in caplog.text
