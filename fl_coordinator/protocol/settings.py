"""The settings of plant.yaml that a client and its coordinator must share, and their comparison."""

import json
from pathlib import PurePosixPath

from pydantic import Field

from fl_coordinator.protocol.wire_model import Count, Text, WireModel

BACKBONE_KEY = "model.backbone"
_IMAGE_SIZE_KEY = "model.image_size"


class ModelSettings(WireModel):
    """The settings from which a base model is built. The aliases are their keys in plant.yaml.

    The coordinator has no backbone, and so cannot compute a compatibility hash. These settings tell it which
    of its clients' hashes is the plant's.
    """

    backbone: Text = Field(alias=BACKBONE_KEY)
    """A name or a path, which may differ between machines that have the same weights."""
    sample_rate_hz: float = Field(alias="model.sample_rate_hz")
    image_size: Count | None = Field(None, alias=_IMAGE_SIZE_KEY)
    recipe: Text = Field(alias="night.recipe")
    """The names of all recipes that have the model's architecture."""
    default_image_size: Count | None = None
    """The backbone's own size, which an unset `image_size` stands for. Only a client knows it."""

    @property
    def backbone_name(self) -> str:
        """The last component of `backbone`, without a revision."""
        return PurePosixPath(self.backbone).name.partition("@")[0]

    def list_differing_keys(self, other: "ModelSettings") -> list[str]:
        """Return the config keys whose values differ in `other`."""
        default_size = self.default_image_size or other.default_image_size
        values, other_values = (
            settings.model_dump(exclude={"default_image_size"})
            | {_IMAGE_SIZE_KEY: settings.image_size or default_size}
            for settings in (self, other)
        )
        return [key for key, value in values.items() if value != other_values[key]]

    def format_value(self, key: str) -> str:
        """Return the value of the config key `key`, for a message."""
        value = self.model_dump()[key]
        return "not set" if value is None else json.dumps(value, ensure_ascii=False)


class SharedSettings(WireModel):
    """What a client reports of its config, and what the coordinator expects."""

    model: ModelSettings
    heads: Text
    """The value of `night.heads`."""
    action_ids: tuple[Text, ...] | None = Field(None, alias="actions")
    """None with private heads, or if the ids are too long to be repeated in every status."""
