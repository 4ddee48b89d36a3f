"""The `pack` command, with a mock of the model hub."""

import pytest
from typer.testing import CliRunner

from cefhri.cli import app
from dev_support.synthetic import write_config
from edge_models.backbones import checkpoint
from edge_models.errors import InvalidArgumentError, ModelError

BACKBONE = "example/backbone"
DETECTOR = "example/detector"


@pytest.fixture(autouse=True)
def downloaded_sources(tmp_path, monkeypatch):
    """The sources that were requested from the mock hub."""
    sources = []

    def download_checkpoint(source, _role):
        sources.append(source)
        directory = tmp_path / "hub" / source
        directory.mkdir(parents=True, exist_ok=True)
        for filename in checkpoint.CHECKPOINT_FILENAMES:
            (directory / filename).write_text(source)
        return directory

    monkeypatch.delenv(checkpoint.PACKED_BACKBONES_VARIABLE, raising=False)
    monkeypatch.setattr(checkpoint, "_download_checkpoint", download_checkpoint)
    return sources


def run_pack(directory, backbone=BACKBONE, detector=DETECTOR, framing="auto"):
    """Pack into `directory / "packed"`, and return the output."""
    config_path = write_config(directory, backbone, cell={"detector": str(detector), "framing": framing})
    arguments = ["pack", str(directory / "packed"), "--config", str(config_path)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_packed_backbone_and_detector_need_no_download(tmp_path, monkeypatch, downloaded_sources):
    assert run_pack(tmp_path).count("SHA-256") == 2
    downloaded_sources.clear()
    monkeypatch.setenv(checkpoint.PACKED_BACKBONES_VARIABLE, str(tmp_path / "packed"))
    for source in (BACKBONE, DETECTOR):
        assert (checkpoint.locate_checkpoint(source) / checkpoint.WEIGHTS_FILENAME).read_text() == source
    assert not downloaded_sources


@pytest.mark.parametrize(("local_role", "packed_source"), [("backbone", DETECTOR), ("detector", BACKBONE)])
def test_local_directory_is_reported_and_not_packed(tmp_path, downloaded_sources, local_role, packed_source):
    assert f"The {local_role} is the directory {tmp_path}" in run_pack(tmp_path, **{local_role: tmp_path})
    assert downloaded_sources == [packed_source]


def test_only_local_directories_are_an_error(tmp_path):
    with pytest.raises(InvalidArgumentError, match="nothing to download"):
        run_pack(tmp_path, backbone=tmp_path, detector=tmp_path)


def test_pack_without_the_detector_gives_an_error_with_a_hint(tmp_path, monkeypatch, downloaded_sources):
    assert "The detector is not needed" in run_pack(tmp_path, framing="frame")
    monkeypatch.setenv(checkpoint.PACKED_BACKBONES_VARIABLE, str(tmp_path / "packed"))
    with pytest.raises(ModelError, match=f"does not hold the detector {DETECTOR}.*`cefhri pack DIR`"):
        checkpoint.locate_checkpoint(DETECTOR, "detector")
    assert downloaded_sources == [BACKBONE]
