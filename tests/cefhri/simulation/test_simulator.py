"""The paper's recipe in a simulated plant."""

from dataclasses import replace

import numpy as np
import pytest

from cefhri.recognition.camera_pipeline import CameraPipeline
from cefhri.recognition.inference_worker import InferenceWorker
from cefhri.recognition.recorder import ClipRecorder
from cefhri.simulation.partitioning import partition_dataset
from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.importing import populate_cells
from dev_support.models import load_network
from dev_support.prediction_listener import RecordingListener
from dev_support.synthetic import make_frames
from dev_support.waiting import wait_until
from edge_models.datasets import load_labelled_directory
from edge_models.schema import WINDOW_LENGTH


@pytest.mark.slow
def test_a_trained_windowed_model_gets_complete_windows_when_inference_lags(paper_config, train_dir):
    partitions = partition_dataset(load_labelled_directory(train_dir), 2, "iid", 0)
    cell_names, _ = populate_cells(paper_config, partitions)
    model_store = open_model_store(paper_config, cell_names[0])
    listener = RecordingListener()
    recorder = ClipRecorder(open_clip_store(paper_config, cell_names[0]), model_store.base_model.manifest)
    pipeline = CameraPipeline(
        model_store.base_model.manifest,
        recorder,
        listener,
        paper_config.cell,
        paper_config.cell.effective_cameras[0],
    )
    worker = InferenceWorker(model_store, paper_config.cell, [pipeline])
    frames = [*make_frames("red", 12), *make_frames("blue", 12)]

    def submit_frames(indices):
        for index in indices:
            pipeline.submit_frame(1 + index / 7.5, lambda index=index: (frames[index], index))

    try:
        report = SimulatedPlant(paper_config, paper_config.build_plan(), cell_names).run_training()
        assert report.outcome == "promoted"
        wait_until(lambda: worker.recognizer.get_model_version() == 1)
        listener.may_continue.clear()
        submit_frames([0])
        wait_until(lambda: listener.predictions)
        submit_frames(range(1, 15))
        listener.may_continue.set()
        wait_until(lambda: 14 in listener.predictions)
        submit_frames(range(15, 24))
        wait_until(lambda: 23 in listener.predictions)
    finally:
        listener.may_continue.set()
        worker.close()
        recorder.close()

    assert list(listener.predictions)[:2] == [0, 14]
    # Nothing has moved by a stream's first frame.
    assert listener.predictions.pop(0).label == "unknown"
    scores = listener.predictions[23].scores
    assert max(scores, key=scores.get) == "blue"

    network = load_network(model_store.load_current().model)
    errors = {}
    shifted_errors = {}
    for last_index, prediction in listener.predictions.items():
        window = np.take(frames, range(last_index + 1 - WINDOW_LENGTH, last_index + 1), axis=0, mode="clip")
        expected, shifted = network.compute_window_descriptors(np.stack([window, np.roll(window, 1, axis=0)]))
        errors[last_index] = np.linalg.norm(prediction.descriptor - expected)
        shifted_errors[last_index] = np.linalg.norm(prediction.descriptor - shifted)
    assert max(errors.values()) < 0.05 * np.linalg.norm(expected)
    # The colour changes within the window that ends at frame 14, so a wrong frame order is detectable there.
    assert errors[14] < shifted_errors[14] / 2


def test_a_cell_rejects_the_tasks_of_another_recipe(config, paper_config, train_dir, caplog):
    cell_names, _ = populate_cells(paper_config, [load_labelled_directory(train_dir)])
    mismatched_plan = replace(paper_config.build_plan(), recipe=config.build_plan().recipe)
    assert SimulatedPlant(paper_config, mismatched_plan, cell_names).run_training().outcome == "failed"
    assert "`night.recipe` or `night.heads` is not the coordinator's" in caplog.text


def test_a_label_with_one_clip_does_not_exclude_its_cell(paper_config, train_dir):
    videos = load_labelled_directory(train_dir)[3:13]
    cell_names, _ = populate_cells(paper_config, [videos])
    assert [video.label for video in videos].count("green") == 1
    report = SimulatedPlant(paper_config, paper_config.build_plan(), cell_names).run_training()
    assert report.trained_label_ids == ("blue", "green")
