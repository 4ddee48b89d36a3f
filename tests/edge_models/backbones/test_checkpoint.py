"""Locating a backbone's revision, and packing it for a plant with no internet."""

import pytest
from huggingface_hub import constants

from edge_models.backbones import checkpoint
from edge_models.errors import ModelError

SOURCE = "facebook/dinov2-small"
PINNED_REVISION = checkpoint.PINNED_REVISIONS[SOURCE]
NEWER_REVISION = "f" * 40


def test_packed_backbone_is_found_by_name_and_nothing_is_downloaded(tmp_path, monkeypatch):
    expected_sha256 = checkpoint.compute_weights_sha256(checkpoint.locate_checkpoint(SOURCE))
    checkpoint.pack_checkpoint(SOURCE, tmp_path / "packed")
    packed_root = (tmp_path / "packed").rename(tmp_path / "moved")
    downloaded_sources = []
    monkeypatch.setenv(checkpoint.PACKED_BACKBONES_VARIABLE, str(packed_root))
    monkeypatch.setattr(checkpoint, "_download_checkpoint", downloaded_sources.append)

    assert checkpoint.locate_checkpoint(SOURCE) == packed_root / SOURCE
    assert checkpoint.compute_weights_sha256(packed_root / SOURCE) == expected_sha256
    assert not any(path.is_symlink() for path in packed_root.rglob("*"))
    with pytest.raises(ModelError, match="cefhri pack"):
        checkpoint.locate_checkpoint("microsoft/xclip-base-patch32")
    assert not downloaded_sources


@pytest.mark.parametrize(("suffix", "expected_revision"), [("", PINNED_REVISION), ("@main", NEWER_REVISION)])
def test_a_newer_revision_in_the_hub_cache_is_used_only_on_request(
    tmp_path, monkeypatch, suffix, expected_revision
):
    repository = tmp_path / f"models--{SOURCE.replace('/', '--')}"
    for revision in (PINNED_REVISION, NEWER_REVISION):
        (repository / "snapshots" / revision).mkdir(parents=True)
        for filename in checkpoint.CHECKPOINT_FILENAMES:
            (repository / "snapshots" / revision / filename).touch()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(NEWER_REVISION)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert checkpoint.locate_checkpoint(SOURCE + suffix).name == expected_revision
