"""Patch features, and their cache."""

import pytest
import torch

from cefhri.grounding.nn.feature_cache import ImageFeatureCache
from cefhri.grounding.nn.image_encoder import ImageEncoder, create_backbone_manifest
from dev_support.grounding_data import write_images
from dev_support.synthetic import make_frames
from edge_models.errors import StorageError


def create_encoder(backbone):
    return ImageEncoder(create_backbone_manifest(str(backbone)), torch.device("cpu"))


@pytest.mark.parametrize("backbone_fixture", ["backbone", "dinov2"])
def test_image_of_any_size_has_36_features(backbone_fixture, request):
    encoder = create_encoder(request.getfixturevalue(backbone_fixture))
    features = encoder.encode_images([make_frames("red", size=size)[0] for size in (8, 32, 100)])
    assert features.shape == (3, 36, 32)


def test_cache_encodes_an_image_once_and_reports_a_deleted_entry(backbone, tmp_path, monkeypatch):
    paths = [tmp_path / f"{name}.png" for name in write_images(tmp_path, 2)]
    encoder = create_encoder(backbone)
    ImageFeatureCache(encoder, tmp_path / "cache").add_images(paths)

    monkeypatch.setattr(encoder, "encode_images", lambda _: pytest.fail("The images were encoded again."))
    cache = ImageFeatureCache(encoder, tmp_path / "cache")
    assert cache.add_images(paths) == {}
    assert cache.load_features(paths).shape == (2, 36, 32)

    next((tmp_path / "cache").glob("*/*.npy")).unlink()
    with pytest.raises(StorageError, match="missing or corrupted"):
        cache.load_features(paths)
