"""Saving and loading a model directory."""

import numpy as np
import pytest

from edge_models.artifact_io import WEIGHTS_FILENAME, ArtifactFormat, CorruptedModelError, report_corruption
from edge_models.errors import ModelError
from edge_models.schema import FrozenModel


class Metadata(FrozenModel):
    format_version: int = 1
    name: str


FORMAT = ArtifactFormat(Metadata, "metadata.json", format_version=1, json_indent=1)


@pytest.fixture
def model_directory(tmp_path):
    FORMAT.save(tmp_path / "model", Metadata(name="sample"), {"weight": np.arange(3.0)})
    return tmp_path / "model"


def test_saved_model_loads_unchanged(model_directory):
    metadata, tensors = FORMAT.load(model_directory)
    assert metadata == FORMAT.load_metadata(model_directory) == Metadata(name="sample")
    assert tensors["weight"].tolist() == FORMAT.load_tensors(model_directory)["weight"].tolist() == [0, 1, 2]
    assert (model_directory / "metadata.json").read_text() == '{\n "format_version": 1,\n "name": "sample"\n}'


def test_failed_save_leaves_no_files(tmp_path):
    with pytest.raises(AttributeError):
        FORMAT.save(tmp_path / "model", None, {"weight": np.arange(3.0)})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        (WEIGHTS_FILENAME, "junk"),
        ("metadata.json", "{"),
        ("metadata.json", "3"),
        ("metadata.json", '{"format_version": "one"}'),
        ("metadata.json", '{"format_version": 1}'),
    ],
)
def test_corrupted_file_is_reported_under_the_given_path(model_directory, filename, content):
    (model_directory / filename).write_text(content)
    link = model_directory.with_name("current")
    link.symlink_to(model_directory)
    with pytest.raises(CorruptedModelError, match=r"current is damaged \(.+\). Copy it again"):
        FORMAT.load(link)


def test_newer_format_is_reported_before_its_unknown_fields(model_directory):
    (model_directory / "metadata.json").write_text('{"format_version": 2, "new_field": 0}')
    with pytest.raises(ModelError, match="has model format 2") as raised:
        FORMAT.load(model_directory)
    assert raised.value.hint == "Upgrade cefhri."


def test_nested_blocks_report_corruption_once(model_directory):
    (model_directory / WEIGHTS_FILENAME).unlink()
    with pytest.raises(CorruptedModelError) as raised, report_corruption(model_directory):
        FORMAT.load_tensors(model_directory)
    assert str(raised.value).count("is damaged") == 1
