"""Loading a model directory whose files are invalid."""

import json

import pytest

from edge_models.errors import ModelError
from edge_models.model_artifact import Model


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("weights.safetensors", "junk", "damaged"),
        ("manifest.json", "{", "damaged"),
        ("manifest.json", json.dumps({"format_version": 99}), "Upgrade cefhri"),
    ],
)
def test_unloadable_model_reports_the_cause(base_model, tmp_path, file_name, content, expected_message):
    base_model.save(tmp_path / "model")
    (tmp_path / "model" / file_name).write_text(content)
    with pytest.raises(ModelError, match=expected_message):
        Model.load(tmp_path / "model")
