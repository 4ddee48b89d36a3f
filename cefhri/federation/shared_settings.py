"""Extracting the settings that a cell and its coordinator compare from their configs."""

from cefhri.config.recipes import RECIPES
from cefhri.config.settings import Config
from fl_coordinator.protocol.settings import ModelSettings, SharedSettings

# The ids are part of every status, so a longer list is omitted.
MAX_ACTION_IDS_BYTES = 1000


def build_shared_settings(config: Config, default_image_size: int | None = None) -> SharedSettings:
    """Return the settings of `config` that all machines share. A cell gives its backbone's own image size."""
    spec = config.model_spec
    recipe_names = [name for name, preset in RECIPES.items() if preset.architecture == spec.architecture]
    action_ids = tuple(action.id for action in config.actions)
    may_send_ids = (
        config.night.heads == "shared" and len(",".join(action_ids).encode()) <= MAX_ACTION_IDS_BYTES
    )
    return SharedSettings(
        model=ModelSettings(
            backbone=spec.backbone,
            sample_rate_hz=spec.sample_rate_hz,
            image_size=spec.image_size,
            recipe=" or ".join(recipe_names),
            default_image_size=default_image_size,
        ),
        heads=config.night.heads,
        action_ids=action_ids if may_send_ids else None,
    )
