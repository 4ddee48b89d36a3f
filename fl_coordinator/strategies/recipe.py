"""The hyperparameters of a training run."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from fl_coordinator.aggregation.aggregators import AGGREGATORS, AggregatorName
from fl_coordinator.protocol.messages import LocalTrainingConfig


@dataclass(frozen=True)
class Recipe:
    """What a run trains, for how long, and how it aggregates. The aliases are checkpoint keys."""

    training: LocalTrainingConfig
    round_count: Annotated[int, Field(alias="rounds")]
    """The number of training rounds. With a closed-form head, early stopping may end training sooner."""
    validation_interval: Annotated[int, Field(alias="rounds_between_checks")] = 3
    """With a closed-form head, the number of training rounds between two cross-validations."""
    aggregator: AggregatorName = "fedavg"
    clients_per_round: Annotated[int | None, Field(alias="cells_per_round")] = None
    """How many clients are sampled for each training round. None is all of them."""
    domain_invariant_groups: Annotated[tuple[str, ...], Field(alias="portable")] = ("flow",)
    """The feature groups that do not show the room."""
    bound_updates: Annotated[bool, Field(alias="bounded")] = True
    """Whether a client's weight is bounded by comparing its update with the others."""

    def with_overrides(
        self,
        round_count: int | None,
        *,
        aggregator: AggregatorName = "fedavg",
        epoch_count: int | None = None,
        clients_per_round: int | None = None,
        holdout_fraction: float | None = None,
        bound_updates: bool = True,
        personalize_heads: bool = False,
    ) -> "Recipe":
        """Return a copy with these settings, and with the local training that `aggregator` requires.

        None keeps this recipe's `round_count`, `epoch_count` or `holdout_fraction`.
        """
        aggregation_rule = AGGREGATORS[aggregator]
        overrides = {
            "head_mode": "private" if personalize_heads else None,
            "proximal_mu": aggregation_rule.proximal_mu,
            "epochs": epoch_count or None,
            "sparsify_updates": aggregation_rule.supports_sparse_updates,
            "holdout_fraction": holdout_fraction,
        }
        training = self.training.model_copy(
            update={name: value for name, value in overrides.items() if value is not None}
        )
        return replace(
            self,
            training=training,
            round_count=self.round_count if round_count is None else round_count,
            aggregator=aggregator,
            clients_per_round=clients_per_round,
            bound_updates=bound_updates,
        )
