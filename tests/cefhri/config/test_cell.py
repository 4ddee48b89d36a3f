"""The numeric bounds and the capture settings of the `cell` section."""

import pytest

from cefhri.config.settings import load_config
from edge_models.errors import ConfigError

NUMERIC_SETTINGS = [
    *(
        "buffer_mb: @",
        "keep_unlabelled_days: @",
        "keep_labelled_days: @",
        "max_people: @",
        "unknown_below: @",
    ),
    *("threads: @", "page: {port: @}", "region: [0, 0, @, 1]", "masks: [[[0, 0], [@, 0], [1, 1]]]"),
    *("capture: {frame_rate: @}", "capture: {timeout_s: @}", "capture: {size: @x720}"),
]


def load_cell_config(directory, settings):
    path = directory / "plant.yaml"
    path.write_text(f"cell: {{{settings}}}")
    return load_config(path).cell


@pytest.mark.parametrize("setting", NUMERIC_SETTINGS)
def test_extreme_number_is_rejected_with_its_key(setting, tmp_path):
    for value in ("1e308", "1e999", "inf", "nan", "-1", "9" * 400):
        with pytest.raises(ConfigError, match=f"`cell.{setting.partition(':')[0]}"):
            load_cell_config(tmp_path, setting.replace("@", value))


def test_camera_overrides_single_keys_of_the_capture_section(tmp_path):
    cell = load_cell_config(
        tmp_path,
        "capture: {size: 640x480, format: MJPG}, "
        "cameras: [a, {name: b, capture: {format: yuyv422, certificate: b.pem}}]",
    )
    assert [
        (capture.size, capture.format, capture.certificate) for capture in map(cell.get_capture, cell.cameras)
    ] == [
        ("640x480", "mjpeg", None),
        ("640x480", "yuyv422", tmp_path / "b.pem"),
    ]
    with pytest.raises(ConfigError, match="must be one of MJPG"):
        load_cell_config(tmp_path, "capture: {format: RG10}")
