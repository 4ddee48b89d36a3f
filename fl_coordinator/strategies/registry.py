"""The strategy registry, through which a recipe selects a strategy and a checkpoint restores one."""

from typing import TypeVar

from fl_coordinator.strategies.base import Strategy
from fl_coordinator.strategies.closed_form_head import ClosedFormHeadStrategy
from fl_coordinator.strategies.personalized_head import PersonalizedHeadStrategy
from fl_coordinator.strategies.recipe import Recipe
from fl_coordinator.strategies.trained_head import TrainedHeadStrategy

_StrategyT = TypeVar("_StrategyT", bound=Strategy)

_strategy_types: dict[str, type[Strategy]] = {
    ClosedFormHeadStrategy.kind: ClosedFormHeadStrategy,
    TrainedHeadStrategy.kind: TrainedHeadStrategy,
    PersonalizedHeadStrategy.kind: PersonalizedHeadStrategy,
}


def register_strategy(strategy_type: type[_StrategyT]) -> type[_StrategyT]:
    """Register a strategy from another package. Use it as a class decorator.

    The class's module must be imported before a coordinator starts or resumes one of its runs.

    Raises:
        ValueError: Another class is registered with the same `kind`.
    """
    registered_type = _strategy_types.setdefault(strategy_type.kind, strategy_type)
    if registered_type is not strategy_type:
        raise ValueError(f"Strategy kind={strategy_type.kind!r} belongs to {registered_type.__name__}.")
    return strategy_type


def get_strategy_type(kind: str) -> type[Strategy]:
    """Return the strategy class with this `kind`. Raise ValueError if none is registered."""
    if kind not in _strategy_types:
        raise ValueError(f"Strategy kind={kind!r} is not one of {sorted(_strategy_types)}.")
    return _strategy_types[kind]


def select_strategy_type(recipe: Recipe) -> type[Strategy]:
    """Return the most recently registered strategy class that supports `recipe`.

    Raises:
        ValueError: None supports it.
    """
    for strategy_type in reversed(_strategy_types.values()):
        if strategy_type.supports_recipe(recipe):
            return strategy_type
    raise ValueError(f"No registered strategy supports head_mode={recipe.training.head_mode!r}.")
