"""The coordinator's training plan for aimNet. It needs no PyTorch."""

# Registers the strategies that the plan's recipe selects.
import cefhri.grounding.federation.strategies  # noqa: F401
from cefhri.config.grounding_defaults import (
    DEFAULT_BATCHES_PER_TURN,
    DEFAULT_METHOD,
    DEFAULT_ROUND_COUNT,
    FederationMethod,
)
from fl_coordinator.protocol.messages import LocalTrainingConfig
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.strategies.recipe import Recipe

BATCH_SIZE = 16
LEARNING_RATE = 2e-3
SHARED_TENSOR_PATTERN = "shared.*"


def create_plan(
    client_count: int,
    method: FederationMethod = DEFAULT_METHOD,
    round_count: int = DEFAULT_ROUND_COUNT,
    batches_per_turn: int = DEFAULT_BATCHES_PER_TURN,
) -> TrainingPlan:
    """Return a plan that waits for all `client_count` clients, each making one pass over its data a round.

    `batches_per_turn` applies only if `method` is "turns".
    """
    training = LocalTrainingConfig(
        trainable_patterns=(SHARED_TENSOR_PATTERN,),
        head_mode="decoder",
        batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        batches_per_turn=batches_per_turn if method == "turns" else None,
    )
    return TrainingPlan((), Recipe(training, round_count), min_client_count=client_count)
