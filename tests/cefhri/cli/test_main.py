"""The `cefhri` entry point, run in a child process as a user runs it."""

import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from cefhri.federation.credentials import initialize_plant
from cefhri.storage.cell import open_clip_store
from dev_support.cli import invoke_cli_json, run_cli, run_cli_json
from dev_support.synthetic import write_config


def test_version_matches_both_ros_packages(pytestconfig):
    manifest_paths = pytestconfig.rootpath.glob("ros2_ws/src/*/package.xml")
    ros_versions = [f"cefhri {ElementTree.parse(path).findtext('version')}\n" for path in manifest_paths]
    assert ros_versions == [run_cli("--version").stdout] * 2


def test_importing_the_cli_loads_no_optional_dependency():
    script = "import json, sys, cefhri.cli; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert {"av", "cv2", "onnxruntime", "ray", "torch"}.isdisjoint(modules)


def test_recognize_accepts_labels_instead_of_a_model(config_path, val_dir):
    clip_path = next(val_dir.glob("*/*.mp4"))
    records = invoke_cli_json("recognize", clip_path, "--labels", "[bold]a, b c,", "--config", config_path)
    scored_labels = [list(record["scores"]) for record in records]
    assert scored_labels == [["[bold]a", "b c"]] * 10


def test_bench_reports_the_load_of_the_cameras(config_path, engine):
    result = run_cli_json("bench", "--turns", 2, "--cameras", 3, "--config", config_path)
    assert (result["cameras"], result["precision"]) == (3, engine.precision)
    assert result["load"] == pytest.approx(result["decision_ms"] / 200)


def test_clips_are_imported_once_listed_and_relabelled(config_path, val_dir):
    config_option = ("--config", config_path)
    for _ in range(2):
        assert run_cli_json("clips", "import", val_dir, "--cell", "press", *config_option)["imported"] == 12
    assert run_cli("clips", "unlabel", 1, 2, 3, *config_option).returncode == 0
    assert run_cli("clips", "label", "IDLE", 2, *config_option).returncode == 0

    labels = [clip["label"] for clip in run_cli_json("clips", "list", *config_option)["clips"]]
    assert labels == [None, "idle", None, "blue", *["green"] * 4, *["red"] * 4]
    unlabelled_clips = run_cli_json("clips", "list", "--unlabelled", *config_option)["clips"]
    assert [clip["id"] for clip in unlabelled_clips] == [1, 3]


def test_coordinator_rejects_a_second_instance_and_exits_cleanly_on_sigterm(config, config_path):
    initialize_plant(config, [])
    command = [sys.executable, "-m", "cefhri", "coordinator", "--config", config_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline().startswith("Coordinating")
            assert "page is at http://127.0.0.1:" in process.stderr.readline()
            assert "already running" in run_cli("coordinator", "--config", config_path).stderr
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("recognize nothing.mp4 --labels a,b", "no file at nothing.mp4"),
        ("recognize plant.yaml --labels a,b", "cannot be read as video"),
        ("recognize nothing.mp4 --labels a", "fewer than two"),
        ("evaluate . --model nothing", "nothing is not a model"),
        ("simulate --train nothing --val . --out run", "nothing at nothing"),
        ("reproduce VI --train . --val .", "Use one of: I, II, III, IV, V, scratch"),
        ("reproduce I --train nothing --val .", "nothing at nothing"),
        ("distill nothing --drop 1 --out small", "not a directory with videos"),
        ("distill . --drop 1 --out .", "is not empty"),
        ("demo --train .", "go together"),
        ("coordinator --config nothing.yaml", "no config file"),
        ("coordinator --config ~no-such-user/plant.yaml", "home directory"),
        ("coordinator --config misspelt.yaml", "Did you mean `broker`?"),
        ("coordinator --config plant.yaml", "Run `cefhri init`"),
        ("models rollback --config plant.yaml", "Run `cefhri init`"),
        ("enroll --certificate plant.yaml --config plant.yaml", "not a cell's certificate"),
        ("enroll ../press --config plant.yaml", "must start with a letter"),
        ("restore plant.yaml --config plant.yaml", "not a whole backup"),
        ("clips list --config plant.yaml --cell typo", "Use one of: press"),
        ("clips label purple 1 --config plant.yaml", "Use one of: red, green, blue, idle"),
        ("clips label red 1 --config plant.yaml", "no clip 1"),
    ],
)
def test_invalid_input_prints_one_error_line(
    command, expected_message, config, backbone, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    open_clip_store(config, "press")
    write_config(tmp_path, backbone)
    (tmp_path / "misspelt.yaml").write_text("borker: {}")
    result = run_cli(*command.split())
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert expected_message in line
