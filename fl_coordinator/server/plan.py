"""The settings of a coordinator."""

from dataclasses import dataclass

from fl_coordinator.protocol.messages import Label
from fl_coordinator.protocol.settings import ModelSettings, SharedSettings
from fl_coordinator.server.schedule import TrainingWindow
from fl_coordinator.strategies.recipe import Recipe


@dataclass(frozen=True)
class TrainingPlan:
    """What a coordinator trains, and when it starts a run."""

    labels: tuple[Label, ...]
    """Empty if each client has its own."""
    recipe: Recipe
    min_client_count: int = 1
    """The clients that a run needs to start, and the usable updates that each round needs."""
    debounce_s: float = 0.0
    """How long the set of clients and their labels must be unchanged before a run starts."""
    round_timeout_s: float = float("inf")
    seed: int = 0
    window: TrainingWindow | None = None
    """None allows a run at any time, and as often as labels change."""
    settings: SharedSettings | None = None
    """What the clients' configs must say. With None, only their compatibility hashes are compared."""

    @property
    def model_settings(self) -> ModelSettings | None:
        """The part of `settings` that determines the base model."""
        return self.settings.model if self.settings else None
