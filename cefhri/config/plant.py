"""The network and training sections of plant.yaml. docs/configuration.md describes each key."""

import re
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, ValidationInfo, field_validator

from cefhri.config.recipes import MAX_EPOCHS, MAX_ROUNDS, RECIPES
from cefhri.config.yaml_file import resolve_config_path
from edge_models.schema import FrozenModel
from fl_coordinator.aggregation.aggregators import AggregatorName
from fl_coordinator.protocol.limits import LOOPBACK_HOST
from fl_coordinator.server.schedule import TrainingWindow

ANY_TIME = "any"
"""The value of `night.window` that lets a training run start at any time."""

_EXTERNAL_BROKER_PORT = 8883
# Not a standard MQTT port, because installing Mosquitto on Debian or Ubuntu starts a service.
_MANAGED_BROKER_PORT = 18830
_HOST_NAME_PATTERN = r"([\w-]{1,63}\.)*[\w-]{1,63}\.?"
# Far above any useful value. Larger numbers overflow timers, dates and 64-bit integers.
_MAX_SECONDS = 10**9
_MAX_CELL_COUNT = 10**6
_IPV6_PATTERN = r"[\da-fA-F:]*:[\da-fA-F]*:[\da-fA-F]*"


class _EndpointConfig(FrozenModel):
    """The host and TCP port of a server."""

    host: str = Field(LOOPBACK_HOST, min_length=1)
    port: int | None = Field(None, ge=1, le=65535)

    @field_validator("host")
    @classmethod
    def _validate_host(cls, host: str) -> str:
        """Require a host name, an IPv4 address or an IPv6 address."""
        if not re.fullmatch(f"{_HOST_NAME_PATTERN}|{_IPV6_PATTERN}", host, re.ASCII):
            raise ValueError("must be a host name or an address, without a scheme or a port")
        return host


class MetricsConfig(_EndpointConfig):
    """The `metrics` section: the Prometheus endpoint, which is disabled if `port` is None."""


class PlantPageConfig(_EndpointConfig):
    """The `page` section: the coordinator's web page."""

    enabled: bool = True
    port: int = Field(18840, ge=0, le=65535)
    """0 selects any free port."""
    certificate: Path | None = None

    @field_validator("certificate")
    @classmethod
    def _resolve_certificate(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        """Make the certificate's path absolute."""
        return resolve_config_path(path, info) if path else None


class CellPageConfig(PlantPageConfig):
    """The `cell.page` section: the operator's labelling page."""

    port: int = Field(18850, ge=0, le=65535)


class BrokerConfig(_EndpointConfig):
    """The `broker` section: the MQTT broker, which the coordinator starts unless it is `external`."""

    external: bool = False
    ca_file: Path | None = None

    @field_validator("ca_file")
    @classmethod
    def _resolve_ca_file(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        """Make the CA file's path absolute, and reject it unless the broker is external."""
        if path is None:
            return None
        if not info.data.get("external"):
            raise ValueError("is only for a broker with `external: true`")
        return resolve_config_path(path, info)

    @property
    def address(self) -> tuple[str, int]:
        """The broker's host and port, with the default port if none is set."""
        default_port = _EXTERNAL_BROKER_PORT if self.external else _MANAGED_BROKER_PORT
        return self.host, self.port or default_port


class TrainingRunConfig(FrozenModel):
    """The `night` section: when a training run starts, and what it trains."""

    window: str = "22:00-06:00"
    time_zone: str | None = None
    recipe: str = "default"
    heads: Literal["shared", "private"] = "shared"
    rounds: int | None = Field(None, ge=0, le=MAX_ROUNDS)
    epochs: int | None = Field(None, ge=1, le=MAX_EPOCHS)
    aggregator: AggregatorName = "fedavg"
    bounds: bool = True
    held_out: float | None = Field(None, ge=0, le=0.5)
    min_cells: int = Field(1, ge=1, le=_MAX_CELL_COUNT)
    cells_per_round: int | None = Field(None, ge=1, le=_MAX_CELL_COUNT)
    settle_s: float = Field(60, ge=0, le=_MAX_SECONDS)
    round_deadline_s: float = Field(3600, gt=0, le=_MAX_SECONDS)

    @field_validator("window")
    @classmethod
    def _validate_window(cls, window: str) -> str:
        """Require `any` or a time range such as 22:00-06:00, and convert it to lower case."""
        if window.lower() != ANY_TIME:
            TrainingWindow.parse(window)
        return window.lower()

    @field_validator("time_zone")
    @classmethod
    def _validate_time_zone(cls, time_zone: str | None) -> str | None:
        """Require a key of the IANA time zone database."""
        if not time_zone:
            return time_zone
        try:
            return ZoneInfo(time_zone).key
        except (ZoneInfoNotFoundError, ValueError, OSError) as error:
            raise ValueError("must be a time zone's name, such as Europe/Berlin or UTC") from error

    @field_validator("recipe")
    @classmethod
    def _validate_recipe(cls, recipe: str) -> str:
        """Require a key of `RECIPES`."""
        if recipe not in RECIPES:
            raise ValueError(f"must be one of {', '.join(RECIPES)}")
        return recipe

    @field_validator("heads")
    @classmethod
    def _validate_heads(cls, heads: str, info: ValidationInfo) -> str:
        """Allow private heads only if the recipe's head has a closed form."""
        family = RECIPES[info.data.get("recipe", "default")].architecture.family
        if heads == "private" and not family.has_closed_form_head:
            raise ValueError("can be private only with the recipe default or head")
        return heads

    @field_validator("rounds")
    @classmethod
    def _validate_rounds(cls, round_count: int | None, info: ValidationInfo) -> int | None:
        """Reject zero rounds unless the recipe's head has a closed form, since it would stay untrained."""
        recipe = info.data.get("recipe", "default")
        if round_count == 0 and not RECIPES[recipe].architecture.family.has_closed_form_head:
            raise ValueError(f"must be at least 1, since the recipe {recipe} trains its head in rounds")
        return round_count

    @field_validator("cells_per_round")
    @classmethod
    def _validate_cells_per_round(cls, cell_count: int | None, info: ValidationInfo) -> int | None:
        """Require that a round samples enough cells to reach the quorum, `min_cells`."""
        if cell_count is not None and cell_count < info.data.get("min_cells", 1):
            raise ValueError("must not be below `min_cells`, or no round could reach its quorum")
        return cell_count

    @property
    def tzinfo(self) -> ZoneInfo | None:
        """The plant's time zone, or None for the machine's local time."""
        return ZoneInfo(self.time_zone) if self.time_zone else None

    @property
    def training_window(self) -> TrainingWindow | None:
        """The parsed `window`, or None if a training run may start at any time."""
        return None if self.window == ANY_TIME else TrainingWindow.parse(self.window, self.tzinfo)
