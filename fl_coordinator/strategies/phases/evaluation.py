"""The evaluation phase: clients compare the candidate with the served model, for the promotion gate."""

from collections.abc import Mapping

from fl_coordinator.aggregation.bounds import UpdateWeight
from fl_coordinator.promotion_gate import PairedEvaluation, validate_evaluation
from fl_coordinator.serialization.tensors import PackableTensors, Tensors
from fl_coordinator.strategies.base import Strategy
from fl_coordinator.strategies.phases.base import ClientUpdate, NextStep, ServerPhase


class EvaluationPhase(ServerPhase[Strategy]):
    """Collects each client's paired evaluation on its test clips."""

    name = "score"
    is_evaluation = True
    # Clients hold out few clips or none, so the true median would cap honest clients.
    min_median_clip_count = 20

    def get_broadcast_tensors(self) -> PackableTensors:
        """Return the candidate."""
        return self.strategy.get_candidate_tensors()

    def validate_update(self, clip_count: int, tensors: Tensors) -> None:
        """Raise InvalidUpdateError unless `tensors` are a paired evaluation. `clip_count` may be 0."""
        validate_evaluation(tensors, clip_count)

    def aggregate_updates(
        self, updates: Mapping[str, ClientUpdate], weights: Mapping[str, UpdateWeight]
    ) -> NextStep:
        """Store each client's weighted evaluation in the strategy."""
        self.strategy.evaluations = {
            client_id: PairedEvaluation.from_tensors(update.load_tensors(), weights[client_id].weight)
            for client_id, update in updates.items()
        }
        return NextStep.CONTINUE
