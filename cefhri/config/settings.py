"""The top level of plant.yaml, the one config file that the coordinator and every cell share."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from cefhri.config.cell import CellConfig
from cefhri.config.plant import ANY_TIME, BrokerConfig, MetricsConfig, PlantPageConfig, TrainingRunConfig
from cefhri.config.recipes import RECIPES, RecipePreset
from cefhri.config.yaml_file import (
    expand_home_directory,
    read_yaml,
    resolve_checkpoint_source,
    resolve_config_path,
    validate_settings,
)
from edge_models.datasets import create_actions
from edge_models.errors import ConfigError, InvalidArgumentError
from edge_models.schema import (
    DEFAULT_BACKBONE,
    IDLE,
    MAX_ACTIONS,
    UNKNOWN,
    Action,
    FrozenModel,
    ModelSpec,
    normalize_label,
)
from edge_models.utils.text import CONTROL_CHARACTER
from fl_coordinator.protocol.limits import MAX_LABELS_BYTES, NAME_PATTERN
from fl_coordinator.protocol.messages import Label
from fl_coordinator.server.plan import TrainingPlan

# A dataset with more actions gets short ids. COIN's labels would exceed MAX_LABELS_BYTES if each id
# repeated its name.
MAX_ACTIONS_WITH_FULL_IDS = 200
DEFAULT_CELL = "cell"
DEFAULT_ACTIONS = (
    "picking up a part",
    "placing a part",
    "using a screwdriver",
    "using a power drill",
    "carrying a box",
    "walking",
    "waving a hand",
)
_NAME_RULE = "must start with a letter and hold only letters, digits, - and _, up to 64 in all"


class ModelConfig(FrozenModel):
    """The `model` section: the backbone and its input."""

    backbone: str = Field(DEFAULT_BACKBONE, min_length=1)
    sample_rate_hz: float | None = Field(None, ge=0.5, le=30)
    image_size: int | None = Field(None, ge=16, le=1024, multiple_of=2)

    @field_validator("backbone")
    @classmethod
    def _resolve_backbone_path(cls, backbone: str, info: ValidationInfo) -> str:
        """Make a local backbone's path absolute."""
        return resolve_checkpoint_source(backbone, info)


class Config(FrozenModel):
    """The validated contents of plant.yaml. docs/configuration.md describes each key."""

    plant: str = "plant"
    actions: tuple[Action, ...] = Field(
        tuple(map(Action.from_name, DEFAULT_ACTIONS)),
        min_length=1,
        max_length=MAX_ACTIONS,
        validate_default=True,
    )
    data_dir: Path = Field(Path("~/.local/share/cefhri"), validate_default=True)
    broker: BrokerConfig = BrokerConfig()
    model: ModelConfig = ModelConfig()
    cell: CellConfig = CellConfig()
    night: TrainingRunConfig = TrainingRunConfig()
    page: PlantPageConfig = PlantPageConfig()
    metrics: MetricsConfig = MetricsConfig()
    log_format: Literal["text", "json"] = "text"

    @field_validator("plant")
    @classmethod
    def _validate_plant_name(cls, name: str) -> str:
        """Require a name that is valid in an MQTT topic and as a directory name."""
        if not re.fullmatch(NAME_PATTERN, name):
            raise ValueError(_NAME_RULE)
        return name

    @field_validator("actions", mode="before")
    @classmethod
    def _expand_action_names(cls, entries: Any) -> Any:
        """Expand each entry that is only a name into a mapping with an id.

        Of names that differ only in case or spacing, the first is kept.
        """
        if not isinstance(entries, list):
            return entries
        expanded_entries = []
        seen_ids = set()
        for entry in entries:
            if not isinstance(entry, str):
                expanded_entries.append(entry)
                continue
            action_id = normalize_label(entry)
            if action_id not in seen_ids:
                seen_ids.add(action_id)
                expanded_entries.append({"id": action_id, "name": entry})
        return expanded_entries

    @field_validator("actions")
    @classmethod
    def _validate_actions(cls, actions: tuple[Action, ...]) -> tuple[Action, ...]:
        """Reject reserved, duplicate, unprintable or oversized actions, and append a missing `idle`."""
        seen_keys: set[str] = set()
        for action in actions:
            for text in (action.name, action.id):
                if CONTROL_CHARACTER.search(text):
                    raise ValueError(f"must not hold a control character, as {text!r} does")
            keys = {normalize_label(action.id), normalize_label(action.name)}
            if UNKNOWN in keys:
                raise ValueError(f"must not hold {UNKNOWN!r}, which is the label of an uncertain decision")
            if keys & seen_keys:
                raise ValueError(f"must not hold {min(keys & seen_keys)!r} twice")
            seen_keys |= keys
        # In a message, each action is followed by a comma.
        encoded_bytes = sum(len(action.model_dump_json().encode()) + 1 for action in actions)
        if encoded_bytes > MAX_LABELS_BYTES:
            raise ValueError(f"must fit in {MAX_LABELS_BYTES // 1000} KB. Shorten the ids and names")
        return actions if IDLE in seen_keys else (*actions, Action.from_name(IDLE))

    @field_validator("data_dir")
    @classmethod
    def _resolve_data_dir(cls, directory: Path, info: ValidationInfo) -> Path:
        """Make the data directory's path absolute."""
        return resolve_config_path(directory, info)

    @property
    def recipe_preset(self) -> RecipePreset:
        """The preset that `night.recipe` selects, without the overrides in `night`."""
        return RECIPES[self.night.recipe]

    @property
    def model_spec(self) -> ModelSpec:
        """The specification from which the base model, version 0, is built."""
        return ModelSpec(
            actions=self.actions,
            backbone=self.model.backbone,
            sample_rate_hz=self.model.sample_rate_hz or self.recipe_preset.sample_rate_hz,
            image_size=self.model.image_size,
            architecture=self.recipe_preset.architecture,
        )

    @property
    def coordinator_directory(self) -> Path:
        """The directory of the coordinator's stored data."""
        return self.data_dir / self.plant / "coordinator"

    @property
    def registry_path(self) -> Path:
        """The database of model versions and training runs."""
        return self.coordinator_directory / "registry.db"

    @property
    def authority_path(self) -> Path:
        """The certificate authority's database."""
        return self.coordinator_directory / "authority.db"

    def get_cell_directory(self, cell_name: str) -> Path:
        """Return the directory of a cell's stored data.

        Raises:
            InvalidArgumentError: `cell_name` is not a valid name. It could point outside `data_dir`.
        """
        if not re.fullmatch(NAME_PATTERN, cell_name):
            raise InvalidArgumentError(f"The cell name {cell_name!r} {_NAME_RULE}.")
        return self.data_dir / self.plant / "cells" / cell_name

    def with_overrides(self, **overrides: Any) -> "Config":
        """Return a validated copy with the top-level keys in `overrides` replaced.

        A dict is merged into its section, and its None values leave their keys unchanged.

        Raises:
            ConfigError: The resulting config is invalid.
        """
        settings = self.model_dump()
        for key, override in overrides.items():
            if isinstance(override, dict):
                settings[key] |= {name: value for name, value in override.items() if value is not None}
            else:
                settings[key] = override
        return validate_settings(Config, settings, "Invalid option")

    def adapt_to_dataset(self, labels: Iterable[str], **overrides: dict[str, Any]) -> "Config":
        """Return a copy for simulating one training run, without delay, with `labels` as its actions.

        A recipe that trains its head in rounds is set up as in the paper: the head has no row for `idle`
        unless `labels` has it, no clips are held out for the promotion gate, and updates are not bounded.

        Args:
            labels: The labels of the dataset's clips. They may repeat.
            **overrides: Sections to merge, as in `with_overrides`.

        Raises:
            ConfigError: `night.heads` is private, or an override is invalid.
        """
        if self.night.heads == "private":
            raise ConfigError(
                "With `night.heads: private` there is no one model to score.",
                hint="Remove that line from the config.",
            )
        actions = create_actions(labels)
        if len(actions) > MAX_ACTIONS_WITH_FULL_IDS:
            actions = tuple(Action(id=f"#{index}", name=action.name) for index, action in enumerate(actions))
        config = self.with_overrides(night={"min_cells": 1, "settle_s": 0, "window": ANY_TIME})
        config = config.with_overrides(actions=actions, **overrides)
        if config.recipe_preset.architecture.family.has_closed_form_head:
            return config
        config = config.with_overrides(night={"held_out": 0, "bounds": False})
        # `model_copy` skips the validator that appends `idle`.
        return config.model_copy(update={"actions": actions})

    def build_plan(self, seed: int = 0) -> TrainingPlan:
        """Build the coordinator's training plan from `actions` and the `night` section."""
        personalize_heads = self.night.heads == "private"
        recipe = self.recipe_preset.recipe.with_overrides(
            self.night.rounds,
            aggregator=self.night.aggregator,
            epoch_count=self.night.epochs,
            clients_per_round=self.night.cells_per_round,
            holdout_fraction=self.night.held_out,
            bound_updates=self.night.bounds,
            personalize_heads=personalize_heads,
        )
        return TrainingPlan(
            labels=() if personalize_heads else build_labels(self.actions),
            recipe=recipe,
            min_client_count=self.night.min_cells,
            debounce_s=self.night.settle_s,
            round_timeout_s=self.night.round_deadline_s,
            seed=seed,
            window=self.night.training_window,
        )


def build_labels(actions: Iterable[Action]) -> tuple[Label, ...]:
    """Convert `actions` to the labels of the wire protocol."""
    return tuple(Label(id=action.id, name=action.name) for action in actions)


def load_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Load and validate the config file at `path`, or return the defaults if `path` is None.

    Raises:
        ConfigError: The file is missing, is not valid YAML, or has an invalid setting.
    """
    if path is None:
        return Config()
    config_path = expand_home_directory(Path(path))
    return validate_settings(
        Config, read_yaml(config_path), str(config_path), base_directory=config_path.absolute().parent
    )
