"""The configuration and metadata of a captioning or question answering model."""

from typing import Literal

from pydantic import ConfigDict, Field

from cefhri.config.grounding_defaults import (
    ATTENTION_HEAD_COUNT,
    DEFAULT_MODULES,
    DEFAULT_SEED,
    DEFAULT_WIDTH,
    MAX_SEED,
    MAX_WIDTH,
    AimNetModules,
)
from edge_models.schema import FrozenModel, Manifest

FORMAT_VERSION = 1
GRID_SIZE = 6
"""The backbone's patches are pooled to a grid with this many cells along a side."""
FEATURE_COUNT = GRID_SIZE**2
"""The number of visual features of an image, and of textual features."""

GroundingTask = Literal["captions", "questions"]


class AimNetConfig(FrozenModel):
    """aimNet's hyperparameters. Clients with equal ones and one backbone start from equal shared modules."""

    modules: AimNetModules = DEFAULT_MODULES
    width: int = Field(DEFAULT_WIDTH, ge=ATTENTION_HEAD_COUNT, le=MAX_WIDTH, multiple_of=ATTENTION_HEAD_COUNT)
    feed_forward: int = Field(2048, ge=1, description="the hidden width of the feed-forward layers")
    seed: int = Field(DEFAULT_SEED, ge=0, le=MAX_SEED)


class GroundingManifest(FrozenModel):
    """All of a model but its weights. The aliases are the keys of card.json."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    format_version: int = FORMAT_VERSION
    task: GroundingTask
    aimnet_config: AimNetConfig = Field(alias="shape")
    backbone_manifest: Manifest = Field(alias="sight", description="the backbone and its preprocessing")
    patch_width: int = Field(ge=1)
    words: tuple[str, ...] = Field(min_length=3, description="special tokens, then concepts, then the rest")
    concept_count: int = Field(alias="concepts", ge=1)
    answers: tuple[str, ...] = ()

    @property
    def compatibility_hash(self) -> str:
        """A string that is equal for clients whose shared tensors can be averaged."""
        return f"{self.backbone_manifest.compatibility_hash}-{self.aimnet_config.compute_fingerprint()}"
