"""Visual features of an image: the frozen backbone's patch tokens, pooled to a grid."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch.nn import functional

from cefhri.grounding.schema import GRID_SIZE
from edge_models.backbones.loading import load_backbone
from edge_models.backbones.vit import VisionTransformer
from edge_models.nn.factory import create_base_manifest, get_fastest_dtype
from edge_models.schema import Architecture, Array, Manifest, ModelSpec
from edge_models.video.preprocessing import FramePreprocessor


def create_backbone_manifest(backbone: str, image_size: int | None = None) -> Manifest:
    """Return the manifest of `backbone` alone, with no adapters and no actions."""
    architecture = Architecture(adapter_blocks=0)
    spec = ModelSpec(actions=(), backbone=backbone, image_size=image_size, architecture=architecture)
    return create_base_manifest(spec)


class ImageEncoder:
    """Computes patch features with the backbone of `manifest`, which it loads on first use."""

    def __init__(self, manifest: Manifest, device: torch.device) -> None:
        self.manifest = manifest
        self.device = device
        self.preprocessor = FramePreprocessor(manifest.preprocessing)

    @cached_property
    def _backbone(self) -> VisionTransformer:
        return load_backbone(self.manifest).to(self.device).requires_grad_(False)

    def encode_images(self, images: Sequence[Array]) -> Array:
        """Return float16 features [images, FEATURE_COUNT, patch width] of RGB images of any size."""
        backbone = self._backbone
        pixels = np.stack([self.preprocessor.transform_image(rgb) for rgb in images])
        dtype = get_fastest_dtype(self.device)
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            tokens = backbone.embedding(torch.tensor(pixels, device=self.device)[:, None])
            for block in backbone.blocks[:-1]:
                tokens = block(tokens)
        # Take the last block's normalized input: X-CLIP's training never used the patch tokens of its output.
        patches = backbone.blocks[-1].get_submodule("norm1")(tokens[:, 0, 1:].float())
        feature_maps = patches.transpose(1, 2).unflatten(2, (backbone.embedding.grid, -1))
        pooled = functional.adaptive_avg_pool2d(feature_maps, GRID_SIZE)
        return pooled.flatten(2).transpose(1, 2).half().cpu().numpy()
