"""The `cefhri simulate` command."""

import pytest

from dev_support.cli import invoke_cli_json, run_cli, run_cli_json
from dev_support.model_assertions import assert_tensors_equal
from dev_support.synthetic import write_config
from edge_models.model_artifact import Model


def test_simulate_writes_a_model_that_evaluate_scores_identically(
    config_path, train_dir, val_dir, base_model, tmp_path
):
    output_directory = tmp_path / "run"
    command = ("simulate", "--train", train_dir, "--val", val_dir, "--out", output_directory)
    command += ("--config", config_path)
    (result,) = invoke_cli_json(*command, "--cells", 2, "--split", r"group:s\d+", "--rounds", 1, "--compare")

    assert (result["accuracy"], result["clips_per_cell"]) == (1, [18, 18])
    assert result["trained_parameters"] == sum(array.size for array in base_model.tensors.values())
    assert (result["f1"], result["comparison"]["pooled_f1"], result["comparison"]["alone"]) == (1, 1, [1, 1])
    assert [point["rounds"] for point in result["curve"]] == [0, 0, 1]
    _, head_point, trained_point = result["curve"]
    assert 0 < head_point["upload_bytes"] < trained_point["upload_bytes"] < result["upload_bytes_max"]
    assert sorted(path.name for path in output_directory.iterdir()) == ["model", "report.html"]
    assert "All clips pooled in one cell<td>100.0%" in (output_directory / "report.html").read_text()

    evaluation = run_cli_json("evaluate", val_dir, "--model", output_directory / "model")
    assert (evaluation["accuracy"], evaluation["clips"], evaluation["skipped"]) == (1, 12, [])
    for key in ("decision_accuracy", "unknown_fraction", "decisions", "segments"):
        assert evaluation[key] == result[key]
    assert "already holds a model" in run_cli(*command).stderr


@pytest.mark.slow
def test_ray_gives_the_same_model_and_curve_as_one_process(
    backbone, train_dir, val_dir, tmp_path, base_model, engine
):
    """It uses the default recipe, whose cells keep the most state between rounds."""
    config_path = write_config(tmp_path, backbone, cell={"threads": 1}, night={"rounds": 2})
    command = ("simulate", "--train", train_dir, "--val", val_dir, "--config", config_path)
    local_result = run_cli_json(*command, "--out", tmp_path / "local")
    ray_result = run_cli_json(*command, "--out", tmp_path / "ray", "--ray", "local")

    assert_tensors_equal(Model.load(tmp_path / "ray" / "model"), Model.load(tmp_path / "local" / "model"))
    assert ray_result["curve"] == local_result["curve"]
