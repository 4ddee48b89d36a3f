"""Resolving read options, and loading a training and a validation set."""

import logging

import pytest

from cefhri.config.cell import CellConfig
from cefhri.datasets import load_train_and_val, resolve_read_options
from edge_models.datasets import DatasetOptions
from edge_models.errors import DatasetError, InvalidArgumentError
from edge_models.roi import FULL_FRAME, Region

LEFT_HALF = Region(0, 0, 0.5, 1)
RIGHT_HALF = Region(0.5, 0, 1, 1)


@pytest.mark.parametrize(
    ("argument", "configured", "expected"),
    [
        (None, None, RIGHT_HALF),
        (None, LEFT_HALF, LEFT_HALF),
        ("whole", LEFT_HALF, FULL_FRAME),
        ([0, 0, 1, 1], LEFT_HALF, FULL_FRAME),
    ],
)
def test_region_comes_from_the_argument_then_the_config_then_the_model(argument, configured, expected):
    options = resolve_read_options(CellConfig(region=configured), region=argument, model_region=RIGHT_HALF)
    assert options.region == expected


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"region": "1,0,0,1"}, "--region must be .* not '1,0,0,1'"),
        ({"region": [0, 0, 1]}, r"--region must be .* not '\[0, 0, 1\]'"),
        ({"frame_rate_hz": 0}, "--frame-rate must be from 1 to 1000, not 0"),
        ({"frame_rate_hz": float("nan")}, "not nan"),
        ({"frame_rate_hz": "30"}, "not '30'"),
    ],
)
def test_invalid_argument_is_named_with_its_value(arguments, expected_message):
    with pytest.raises(InvalidArgumentError, match=expected_message):
        resolve_read_options(CellConfig(), **arguments)


def test_overlap_is_logged_and_disjoint_actions_are_rejected(tmp_path, caplog):
    for name in ("a.mp4", "b.mp4"):
        (tmp_path / name).touch()
    train_path = tmp_path / "train.txt"
    val_path = tmp_path / "val.txt"
    train_path.write_text("a.mp4 wave\nb.mp4 walk")
    val_path.write_text("b.mp4 walk")
    with caplog.at_level(logging.WARNING):
        load_train_and_val(train_path, val_path, DatasetOptions())
    assert f"1 clips of --val are in --train too, such as {tmp_path}/b.mp4." in caplog.text
    val_path.write_text("b.mp4 sit")
    with pytest.raises(DatasetError, match="such as 'walk' and --val such as 'sit'"):
        load_train_and_val(train_path, val_path, DatasetOptions())
