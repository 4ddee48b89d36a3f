"""The LDA statistics phase: clients send sufficient statistics, and the server solves the head."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from fl_coordinator.aggregation.bounds import UpdateMagnitude, UpdateWeight
from fl_coordinator.errors import QuorumError
from fl_coordinator.lda.solver import solve_lda
from fl_coordinator.lda.statistics import SufficientStatistics, summarize_features, validate_statistics
from fl_coordinator.serialization.tensors import PackableTensors, Tensors
from fl_coordinator.strategies.phases.base import ClientUpdate, NextStep, ServerPhase

if TYPE_CHECKING:
    from fl_coordinator.strategies.closed_form_head import ClosedFormHeadStrategy  # noqa: F401


class LdaStatisticsPhase(ServerPhase["ClosedFormHeadStrategy"]):
    """Pools the clients' statistics, and solves an uncalibrated LDA head from them."""

    name = "head"

    def get_broadcast_tensors(self) -> PackableTensors:
        """Return the adapters with which clients compute their descriptors."""
        return self.strategy.get_adapter_tensors()

    def validate_update(self, clip_count: int, tensors: Tensors) -> None:
        """Raise InvalidUpdateError unless `tensors` are the encoded statistics of `clip_count` clips."""
        super().validate_update(clip_count, tensors)
        validate_statistics(tensors, len(self.strategy.labels), clip_count)

    def measure_update(self, tensors: Tensors) -> UpdateMagnitude:
        """Return the mean and variance of each of the client's feature groups."""
        return UpdateMagnitude(feature_summaries=summarize_features(tensors))

    def aggregate_updates(
        self, updates: Mapping[str, ClientUpdate], weights: Mapping[str, UpdateWeight]
    ) -> NextStep:
        """Sum the weighted statistics and solve the head. Raise QuorumError if only one class has clips."""
        strategy = self.strategy
        strategy.head_clip_counts = {client_id: update.clip_count for client_id, update in updates.items()}
        strategy.statistics_weights = {
            client_id: weights[client_id].weight / update.clip_count for client_id, update in updates.items()
        }
        strategy.pooled_statistics = SufficientStatistics.from_sum(
            SufficientStatistics.decode(update.load_tensors()).scale(strategy.statistics_weights[client_id])
            for client_id, update in updates.items()
        )
        if np.count_nonzero(strategy.pooled_statistics.class_clip_counts) < 2:
            raise QuorumError("Only one action has labelled clips.", hint="Label at least two actions.")
        strategy.head_tensors = solve_lda(strategy.pooled_statistics)
        return NextStep.CONTINUE
