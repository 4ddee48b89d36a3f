"""The `lstm` recipe, and training on image files."""

import cv2
import numpy as np
import pytest
import torch

from cefhri.simulation.experiment import open_experiment_runner
from cefhri.simulation.partitioning import partition_dataset
from dev_support.models import load_network, make_base_model, make_network_inputs, randomize_model
from dev_support.synthetic import COLORS, make_frames
from edge_models.datasets import load_labelled_directory
from edge_models.inference.engine import InferenceEngine
from edge_models.inference.stream import StreamingRecognizer
from edge_models.nn.network import Network
from edge_models.nn.recurrent import LstmClassifier
from edge_models.schema import WINDOW_LENGTH
from edge_models.tensor_names import HEAD_MEAN, HEAD_MEAN_SQUARE, HEAD_PREFIX


def run_training(config, train_dir, val_dir, work_directory, cache_directory=None, split="iid"):
    """Simulate a training run on three cells, and return its result and its model."""
    partitions = partition_dataset(load_labelled_directory(train_dir), 3, split, 0)
    validation_videos = load_labelled_directory(val_dir)
    with open_experiment_runner(
        work_directory, validation_videos, config, cache_directory=cache_directory
    ) as runner:
        result = runner.run_training(config, 0, partitions)
        return result, runner.load_model(result)


@pytest.fixture
def lstm_config(config):
    return config.adapt_to_dataset(COLORS, night={"recipe": "lstm", "rounds": 8, "epochs": 5})


@pytest.fixture(scope="module")
def image_dataset(tmp_path_factory):
    """A directory with the subsets `train` and `val`, of JPEG and PNG files."""
    root = tmp_path_factory.mktemp("images")
    for color_index, color in enumerate(COLORS):
        for subset, seeds in (("train", range(12)), ("val", range(50, 53))):
            directory = root / subset / color
            directory.mkdir(parents=True)
            for seed in seeds:
                (rgb,) = make_frames(color, 1, 100 * color_index + seed, size=45)
                suffix = "png" if seed % 2 else "JPG"
                cv2.imwrite(str(directory / f"{seed}.{suffix}"), rgb[..., ::-1])
    return root


def test_the_served_lstm_head_gives_the_logits_of_the_trained_one(backbone):
    model = randomize_model(make_base_model(backbone, "lstm"), 1)
    model.tensors[HEAD_MEAN_SQUARE] = model.tensors[HEAD_MEAN] ** 2 + 2
    classifier = LstmClassifier(model.descriptor_dim // WINDOW_LENGTH, (100, 20), len(COLORS))
    classifier.load_state_dict(
        {name.removeprefix(HEAD_PREFIX): torch.tensor(array) for name, array in model.tensors.items()}
    )
    descriptors = np.random.default_rng(0).normal(size=(5, model.descriptor_dim)).astype(np.float32)
    expected = classifier(torch.tensor(descriptors)).detach()
    np.testing.assert_allclose(model.head.compute_logits(descriptors), expected, atol=1e-4)


@pytest.mark.slow
def test_cells_with_one_action_each_train_an_lstm_model_that_streams(
    lstm_config, train_dir, val_dir, tmp_path, monkeypatch
):
    run_stages = Network.run_stages
    frame_counts = []

    def run_and_count_stages(self, inputs, start_stage, stop_stage, cache):
        if start_stage < stop_stage:
            frame_counts.append(inputs.shape[1])
        return run_stages(self, inputs, start_stage, stop_stage, cache)

    monkeypatch.setattr(Network, "run_stages", run_and_count_stages)
    options = {"cache_directory": tmp_path / "cache", "split": "group:^[a-z]+/"}
    result, model = run_training(lstm_config, train_dir, val_dir, tmp_path / "first", **options)
    _, repeated_model = run_training(lstm_config, train_dir, val_dir, tmp_path / "second", **options)
    assert sum(frame_counts) == 36 * 10
    assert all(np.array_equal(repeated_model.tensors[name], array) for name, array in model.tensors.items())
    assert result.evaluation.accuracy == 1
    feature_dim = model.descriptor_dim // WINDOW_LENGTH
    assert result.trained_parameters == 400 * (feature_dim + 102) + 80 * 122 + 21 * len(model.label_names)
    base_tensors = make_base_model(lstm_config.model.backbone, "lstm").tensors
    assert not any(np.array_equal(base_tensors[name], array) for name, array in model.lstm_tensors.items())

    frames = np.concatenate([make_frames("red"), make_frames("blue")])
    recognizer = StreamingRecognizer(InferenceEngine(model), model)
    predictions = [recognizer.predict_step(frame) for frame in frames]
    top_labels = [max(prediction.scores, key=prediction.scores.get) for prediction in predictions]
    assert (top_labels[9], top_labels[-1]) == ("red", "blue")
    network = load_network(model)
    expected = network.compute_descriptors(*make_network_inputs(network, frames))[0].numpy()
    streamed = np.array([prediction.descriptor for prediction in predictions])
    assert np.linalg.norm(streamed - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("config_fixture", [pytest.param("lstm_config", marks=pytest.mark.slow), "config"])
@pytest.mark.usefixtures("rectangle_detector")
def test_a_run_learns_from_image_files(config_fixture, image_dataset, tmp_path, request):
    config = request.getfixturevalue(config_fixture)
    result, _ = run_training(config, image_dataset / "train", image_dataset / "val", tmp_path / "work")
    assert (result.evaluation.accuracy, result.evaluation.clip_count, result.skipped) == (1, 9, [])
