"""`cefhri demo`, which runs a coordinator and the ROS nodes of several cells."""

import pytest

from dev_support.cli import run_cli, run_cli_json
from dev_support.synthetic import write_dataset
from edge_models.model_artifact import Model


@pytest.mark.slow
def test_the_demo_federates_three_ros_cells(config_path, train_dir, val_dir, engine, tmp_path):
    output_directory = tmp_path / "demo"
    result = run_cli_json(
        "demo", "--train", train_dir, "--val", val_dir, "--config", config_path, "--out", output_directory
    )
    assert result["accuracy_before"] < result["accuracy_after"] == 1
    assert result["decisions"] >= 180
    assert result["pages"]["cell2"] in (output_directory / "logs" / "cell2-page.log").read_text()
    assert result["pages"]["plant"] in (output_directory / "logs" / "coordinator.log").read_text()
    model_paths = output_directory.glob("demo/cells/*/models/current")
    assert [Model.load(path).manifest.version for path in model_paths] == [1, 1, 1]


def test_the_demo_rejects_a_dataset_that_is_too_small_for_a_training_run(config_path, val_dir, tmp_path):
    train_directory = write_dataset(tmp_path / "train", clips_per_label=10, first_seed=0)
    (train_directory / "red" / "s00_1.mp4").write_bytes(b"junk")
    result = run_cli("demo", "--train", train_directory, "--val", val_dir, "--config", config_path)
    assert result.returncode == 1
    assert "has 9 usable clips" in result.stderr
