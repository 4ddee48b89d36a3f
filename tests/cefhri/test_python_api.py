"""The package's exports, and the page that documents them."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cefhri
from dev_support.synthetic import make_frames, write_config, write_video

API_PAGE_PATH = Path(__file__).parents[2] / "docs" / "python-api.md"


def run_python(code, *arguments, working_directory=None):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def test_importing_the_package_loads_no_heavy_module():
    code = "import sys, cefhri; dir(cefhri); cefhri.CefhriError; print(*sys.modules)"
    assert not set(run_python(code).stdout.split()) & {"av", "cv2", "numpy", "onnxruntime", "torch"}


def test_the_recognizer_neither_loads_torch_nor_prints(base_model, config_path, tmp_path):
    base_model.save(tmp_path / "model")
    video_path = write_video(tmp_path / "clip.mp4", make_frames("red"))
    code = """
import sys, numpy, cefhri
model_directory, config_path, video_path = sys.argv[1:]
cefhri.Recognizer.from_labels(config=config_path).predict_video(video_path)
recognizer = cefhri.Recognizer.from_pretrained(model_directory, config_path)
recognizer.predict_frame(numpy.zeros((9, 9, 3), "uint8"), 0)
assert "torch" not in sys.modules
"""
    process = run_python(code, tmp_path / "model", config_path, video_path)
    assert (process.stdout, process.stderr) == ("", "")


@pytest.mark.parametrize("name", cefhri.__all__)
def test_each_export_resolves_and_is_documented(name):
    assert getattr(cefhri, name).__name__ == name
    assert name in dir(cefhri)
    assert re.search(rf"`(cefhri\.)?{name}\b", API_PAGE_PATH.read_text())


def test_the_imports_for_type_checkers_match_the_lazy_exports():
    tree = ast.parse(Path(cefhri.__file__).read_text())
    imported_modules = {
        alias.name: node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module != "typing"
        for alias in node.names
    }
    assert imported_modules == cefhri._MODULE_BY_EXPORT
    assert sorted(imported_modules) == sorted(cefhri.__all__)


def test_an_unknown_attribute_raises_attribute_error():
    with pytest.raises(AttributeError, match="Recogniser"):
        _ = cefhri.Recogniser


def test_the_example_on_the_page_runs(backbone, train_dir, val_dir, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", API_PAGE_PATH.read_text(), re.DOTALL)
    write_config(tmp_path, backbone)
    shutil.copytree(train_dir, tmp_path / "train")
    shutil.copytree(val_dir, tmp_path / "val")
    write_video(tmp_path / "shift.mp4", make_frames("blue", 30), rate_hz=15)

    lines = run_python(example, working_directory=tmp_path).stdout.splitlines()

    assert lines[0] == "Accuracy 100% on 12 clips"
    # One line for each sampled frame from predict_video, and then the same from predict_frame.
    assert len(lines) == 1 + 10 + 10
    assert lines[1:11] == lines[11:]
    assert " blue " in lines[-1]
