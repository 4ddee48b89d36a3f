"""The `simulate` function of the Python API."""

import sqlite3
import subprocess
import sys

import numpy as np
import pytest

from cefhri.errors import SimulationError
from cefhri.simulation.experiment import ExperimentRunner
from cefhri.simulation.simulate import simulate
from edge_models.errors import ConfigError, InvalidArgumentError, StorageError
from edge_models.model_artifact import Model
from fl_coordinator.errors import RegistryError


def test_simulate_accepts_strings_and_a_config_object_and_prints_nothing(
    config, train_dir, val_dir, engine, tmp_path, capsys
):
    result = simulate(
        str(train_dir),
        str(val_dir),
        str(tmp_path / "run"),
        cells=np.int64(2),
        recipe="head",
        rounds=0,
        config=config,
    )

    assert capsys.readouterr() == ("", "")
    assert (result.accuracy, result.clip_count, result.clips_per_cell) == (1, 12, [18, 18])
    assert [(point.name, point.served) for point in result.curve] == [
        ("Names alone", False),
        ("Closed-form head", True),
    ]
    assert (result.outcome, result.comparison, result.skipped) == ("promoted", None, [])
    assert Model.load(result.model_path).manifest.version == 1
    assert result.report_path.is_file()


@pytest.mark.parametrize(
    ("options", "error_type", "expected_message"),
    [
        ({"cells": 0}, InvalidArgumentError, "`cells` must be an integer of at least 1, not 0"),
        ({"cells": 2.5}, InvalidArgumentError, "`cells` must be an integer"),
        ({"seed": -1}, InvalidArgumentError, "`seed` must be an integer of at least 0"),
        ({"rounds": 501}, InvalidArgumentError, "`rounds` must be an integer from 0 to 500"),
        ({"epochs": 0}, InvalidArgumentError, "`epochs` must be an integer from 1 to 100"),
        ({"cells_per_round": 0}, InvalidArgumentError, "`cells_per_round` must be an integer"),
        ({"frame_rate": 0.5}, InvalidArgumentError, "from 1 to 1000"),
        ({"split": "random"}, InvalidArgumentError, "Use iid"),
        ({"recipe": "best"}, ConfigError, "must be one of default"),
        ({"config": "missing.yaml"}, ConfigError, "no config file"),
        ({"config": 3}, InvalidArgumentError, "config=3 is not a path"),
        ({"cache": ""}, InvalidArgumentError, "cache=.. is not a path"),
    ],
)
def test_an_invalid_argument_raises_before_anything_is_written(
    options, error_type, expected_message, train_dir, val_dir, tmp_path
):
    with pytest.raises(error_type, match=expected_message):
        simulate(train_dir, val_dir, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_invalid_recipe_is_rejected_before_pytorch_is_imported(train_dir, val_dir, tmp_path):
    """The recipe is the last argument to be validated."""
    script = """
import sys
from cefhri.simulation.simulate import simulate
from edge_models.errors import ConfigError
try:
    simulate(*sys.argv[1:], recipe="best")
except ConfigError:
    print("torch" in sys.modules)
"""
    command = [sys.executable, "-c", script, train_dir, val_dir, tmp_path / "run"]
    assert subprocess.check_output(command, text=True) == "False\n"


@pytest.mark.parametrize(
    ("internal_error", "error_type", "expected_message"),
    [
        (
            RegistryError("It is corrupted.", hint="Delete it."),
            SimulationError,
            "It is corrupted. Delete it.",
        ),
        (sqlite3.OperationalError("disk I/O error"), StorageError, "disk I/O error"),
    ],
)
def test_coordinator_and_sqlite_errors_are_raised_as_api_errors(
    internal_error, error_type, expected_message, config, train_dir, val_dir, tmp_path, monkeypatch
):
    def raise_internal_error(*args, **kwargs):
        raise internal_error

    monkeypatch.setattr(ExperimentRunner, "run_training", raise_internal_error)
    with pytest.raises(error_type, match=expected_message):
        simulate(train_dir, val_dir, tmp_path / "run", config=config)
