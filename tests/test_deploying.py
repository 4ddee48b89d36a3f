"""The scripts and files of containers and services, as far as they work without Docker or systemd."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from typer.testing import CliRunner

from cefhri.cli import app
from cefhri.config.settings import load_config
from cefhri.storage.cell import open_clip_store
from cefhri.storage.process_lock import acquire_process_lock

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

REPOSITORY_ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_cell(tmp_path):
    """A function that runs run-cell.sh, installed beside a fake `ros2` that prints its arguments."""
    (tmp_path / "setup.sh").write_text(f'export PATH="{tmp_path}:$PATH"')
    (tmp_path / "ros2").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "ros2").chmod(0o755)
    script_path = shutil.copy(REPOSITORY_ROOT / "scripts" / "run-cell.sh", tmp_path / "run-cell")

    def run_script(*command, **variables):
        environment = {"PATH": "/usr/bin:/bin", **variables}
        return subprocess.run(
            [script_path, *command], env=environment, capture_output=True, text=True, check=False
        )

    return run_script


def test_a_service_launches_the_cell_that_its_variables_name(run_cell):
    variables = {"CEFHRI_CELL": "press", "CEFHRI_SOURCE": "rtsp://user:secret@camera/live"}
    assert run_cell(**variables).stdout.split()[-2:] == ["cell.launch.py", "cell:=press"]
    assert run_cell(**variables, CEFHRI_IMAGE_TOPIC="/camera").stdout.split()[-1] == "image_topic:=/camera"
    assert run_cell(**variables, CEFHRI_PAGE_PORT="18851").stdout.split()[-1] == "page_port:=18851"
    assert run_cell("ros2", "a b").stdout == "a b\n"
    assert "name of this cell" in run_cell().stderr


@pytest.mark.parametrize(
    ("installed_runtime", "installed_extra", "conflicting_arguments"),
    [("onnxruntime", "cell", ["cell-gpu"]), ("onnxruntime_gpu", "cell-gpu", [])],
)
def test_an_install_never_gets_both_builds_of_onnx_runtime(
    installed_runtime, installed_extra, conflicting_arguments, tmp_path
):
    prefix = tmp_path / "my cell"
    (prefix / f"venv/lib/python3.12/site-packages/{installed_runtime}-1.32.0.dist-info").mkdir(parents=True)

    def get_install_error(*arguments):
        command = [REPOSITORY_ROOT / "scripts" / "install-cell.sh", prefix, *arguments]
        # With this interpreter the check for rclpy fails, so nothing is installed.
        environment = os.environ | {"PYTHON": "false"}
        return subprocess.run(command, env=environment, capture_output=True, text=True).stderr

    assert f"was installed with {installed_extra}." in get_install_error(*conflicting_arguments)
    assert "finds no rclpy" in get_install_error(installed_extra)


def test_a_cells_health_check_passes_only_while_its_recognizer_runs(config, config_path):
    def run_health_check():
        return CliRunner().invoke(app, ["status", "--cell", "press", "--config", str(config_path)]).exit_code

    cell_directory = open_clip_store(config, "press").directory
    with acquire_process_lock(cell_directory / "recognizer", "A recognizer"):
        assert run_health_check() == 0
    assert run_health_check() == 1


def test_the_compose_file_agrees_with_its_config():
    services = yaml.safe_load((REPOSITORY_ROOT / "docker" / "compose.yaml").read_text())["services"]
    config = load_config(REPOSITORY_ROOT / "docker" / "plant.yaml")
    for service_name, service in services.items():
        page_config = config.page if service_name == config.broker.host else config.cell.page
        (port_mapping,) = service["ports"]
        host_address, _, container_port = port_mapping.split(":")
        assert (host_address, container_port) == ("127.0.0.1", str(page_config.port))
        assert (REPOSITORY_ROOT / service["build"]["dockerfile"]).is_file()


@pytest.mark.parametrize("image_name", ["cell", "coordinator"])
def test_the_build_context_includes_each_script_that_a_dockerfile_runs(image_name):
    include_patterns = re.findall(r"^!(.+)", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.MULTILINE)
    included_paths = {path for pattern in include_patterns for path in REPOSITORY_ROOT.glob(pattern)}
    dockerfile = (REPOSITORY_ROOT / "docker" / f"{image_name}.Dockerfile").read_text()
    script_paths = [REPOSITORY_ROOT / name for name in re.findall(r"/src/(\S+\.sh)", dockerfile)]
    assert script_paths
    for script_path in script_paths:
        assert script_path in included_paths or script_path.parent in included_paths, script_path
        assert os.access(script_path, os.X_OK), script_path


def get_gpu_requirement(package_name, python_version, machine):
    """Return the extras and the version range that `cell-gpu` requires of `package_name` on a platform."""
    extras = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    environment = {"python_version": python_version, "platform_machine": machine}
    requirements = [
        requirement
        for requirement in map(Requirement, extras["cell-gpu"] + extras["video"])
        if requirement.name == package_name
        and (not requirement.marker or requirement.marker.evaluate(environment))
    ]
    assert requirements
    return (
        {extra for requirement in requirements for extra in requirement.extras},
        SpecifierSet(",".join(str(requirement.specifier) for requirement in requirements)),
    )


@pytest.mark.parametrize(
    ("python_version", "machine", "allowed_versions", "excluded_versions"),
    [
        # On PyPI, PyTorch has CUDA 13 from 2.11, and CUDA 13.2, which Orin needs, from 2.15.
        ("3.10", "x86_64", {"onnxruntime-gpu": "1.23.2", "torch": "2.10.0"}, {"torch": "2.11.0"}),
        *(
            (
                python_version,
                machine,
                {"onnxruntime-gpu": "1.32.0", "torch": "2.16.0"},
                {"onnxruntime-gpu": "1.31.1", "torch": "2.14.1"},
            )
            for python_version in ("3.11", "3.12", "3.14")
            for machine in ("x86_64", "aarch64")
        ),
    ],
)
def test_cell_gpu_installs_the_libraries_of_one_cuda_version(
    python_version, machine, allowed_versions, excluded_versions
):
    assert get_gpu_requirement("onnxruntime-gpu", python_version, machine)[0] == {"cuda", "cudnn"}
    for package_name, version in allowed_versions.items():
        assert version in get_gpu_requirement(package_name, python_version, machine)[1]
    for package_name, version in excluded_versions.items():
        assert version not in get_gpu_requirement(package_name, python_version, machine)[1]


def test_jetpack6_wheels_satisfy_cell_gpu_and_another_file_of_the_same_name_is_refused(tmp_path):
    requirements_path = REPOSITORY_ROOT / "scripts" / "wheels-jetpack6.txt"
    pinned_versions = dict(re.findall(r"^([\w-]+)==(\S+)", requirements_path.read_text(), re.MULTILINE))
    assert pinned_versions.keys() == {"onnxruntime-gpu", "torch"}
    for package_name, version in pinned_versions.items():
        extras, version_range = get_gpu_requirement(package_name, "3.10", "aarch64")
        assert not extras
        assert version in version_range
        stem = f"{package_name.replace('-', '_')}-{version}"
        zipfile.ZipFile(tmp_path / f"{stem}-py3-none-any.whl", "w").close()

    command = [sys.executable, "-m", "pip", "--isolated", "download", "--no-deps", "--no-index"]
    command += ["--find-links", tmp_path, "--dest", tmp_path / "wheels", "--requirement", requirements_path]
    assert "DO NOT MATCH THE HASHES" in subprocess.run(command, capture_output=True, text=True).stderr


def test_each_platform_of_the_cell_image_has_its_wheel_index():
    dockerfile = (REPOSITORY_ROOT / "docker" / "cell.Dockerfile").read_text()
    index_names = {
        platform: re.findall(
            r"^--index-url \S+/(\w+)$",
            (REPOSITORY_ROOT / "scripts" / f"wheels-{platform}.txt").read_text(),
            re.MULTILINE,
        )
        for platform in re.findall(r"^FROM \S+ AS (\w+)", dockerfile, re.MULTILINE)
    }
    assert index_names == {"cpu": ["cpu"], "jetpack6": ["cu126"], "jetpack7": ["cu132"]}
