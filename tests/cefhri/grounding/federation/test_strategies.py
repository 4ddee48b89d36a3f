"""The registration of the grounding strategies, and their stored names."""

import pytest

from cefhri.grounding.federation.plan import create_plan
from cefhri.grounding.federation.strategies import SequentialTrainingStrategy
from fl_coordinator.serialization.state import dump_state
from fl_coordinator.strategies.registry import get_strategy_type, select_strategy_type


@pytest.mark.parametrize(("method", "stored_kind"), [("fedavg", "decoders"), ("turns", "turns")])
def test_plan_selects_the_strategy_that_its_checkpoint_restores(method, stored_kind):
    assert select_strategy_type(create_plan(2, method).recipe) is get_strategy_type(stored_kind)


def test_turn_counts_are_stored_under_their_released_key():
    strategy = SequentialTrainingStrategy.create(create_plan(2, "turns").recipe, (), {})
    strategy.turn_counts = {"north": 3}
    assert b'"taken":{"north":3}' in dump_state(strategy)
