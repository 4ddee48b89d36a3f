"""The `cefhri reproduce` command."""

import json

import numpy as np

from cefhri.reproduction.markdown import format_table
from dev_support.cli import run_cli


def test_reproduce_reports_the_formula_cost_and_the_sent_bytes(videomae, train_dir, val_dir, tmp_path):
    options = ("--train", train_dir, "--val", val_dir, "--out", tmp_path, "--backbone", videomae)
    options += ("--cells", 2, "--rounds", 2, "--epochs", 2, "--share", 1, "--seeds", 2)
    result = run_cli("reproduce", 3, *options, "--json")

    assert result.stderr.count("does not allow commercial use") == 1
    unsupported_row, row = json.loads(result.stdout)["rows"]
    assert (unsupported_row["method"], unsupported_row["outcome"]) == ("X3D-S", "not run")
    assert row["paper_accuracy"] == {"COIN": 0.451, "InHARD": 0.813, "HRI30": 0.812}
    # Five adapters, the final norm, and a head with a row for each of the three labels.
    parameter_count = 5 * (32 * 64 + 64 + 3 * 64 + 64 + 64 * 32 + 32) + 2 * 32 + 33 * 3
    assert (row["trained_parameters"], row["cost_bytes"]) == (parameter_count, 2 * parameter_count * 2 * 4)
    assert 0.3 < row["sent_bytes"] / row["cost_bytes"] < 1.1
    assert row["accuracy"] == np.mean(row["accuracies"]) > 0.6
    assert "45.1% / 81.3% / 81.2%" in format_table("III", [unsupported_row, row])
