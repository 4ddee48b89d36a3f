"""The cross-validation phase: clients validate the LDA head, and the server calibrates it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fl_coordinator.aggregation.aggregators import compute_weighted_sum
from fl_coordinator.aggregation.bounds import UpdateWeight
from fl_coordinator.lda.calibration import fit_calibration, validate_cross_validation_result
from fl_coordinator.lda.statistics import SufficientStatistics
from fl_coordinator.protocol.messages import Task
from fl_coordinator.protocol.tensor_names import POOLED_STATISTICS_PREFIX
from fl_coordinator.serialization.tensors import MAX_QUANTIZED_LEVEL, PackableTensors, Tensors
from fl_coordinator.strategies.phases.base import ClientUpdate, NextStep, ServerPhase

if TYPE_CHECKING:
    from fl_coordinator.strategies.closed_form_head import ClosedFormHeadStrategy  # noqa: F401


class CrossValidationPhase(ServerPhase["ClosedFormHeadStrategy"]):
    """Follows each `LdaStatisticsPhase`, and turns its head into a complete, validated model.

    Each client subtracts some of its clips from the pooled statistics, solves a head, and scores those clips.
    """

    name = "check"

    def sample_clients(
        self, client_ids: Sequence[str], available_ids: Sequence[str], seed: int
    ) -> tuple[str, ...]:
        """Return the clients whose statistics were pooled, since only they can subtract their clips."""
        return tuple(self.strategy.head_clip_counts)

    def get_broadcast_tensors(self) -> PackableTensors:
        """Return the adapters, and the pooled statistics at the finest int8 quantization."""
        encoded_statistics = self._pooled_statistics.encode(correlation_scale=1 / MAX_QUANTIZED_LEVEL)
        return self.strategy.get_adapter_tensors() | {
            POOLED_STATISTICS_PREFIX + name: tensor for name, tensor in encoded_statistics.items()
        }

    def configure_task(self, task: Task, client_id: str) -> Task:
        """Tell the client the factor with which its statistics were pooled."""
        statistics_weight = self.strategy.statistics_weights.get(client_id, 1)
        return task.model_copy(update={"statistics_weight": statistics_weight})

    def validate_update(self, clip_count: int, tensors: Tensors) -> None:
        """Raise InvalidUpdateError unless `tensors` are the cross-validation result of `clip_count` clips."""
        super().validate_update(clip_count, tensors)
        validate_cross_validation_result(tensors, len(self._pooled_statistics.groups), clip_count)

    def aggregate_updates(
        self, updates: Mapping[str, ClientUpdate], weights: Mapping[str, UpdateWeight]
    ) -> NextStep:
        """Calibrate the head, and let the strategy select its best model and decide whether to train on."""
        strategy = self.strategy
        # A client counts no more here than it does in the pooled statistics.
        factors = {
            client_id: min(
                strategy.statistics_weights[client_id], weights[client_id].weight / update.clip_count
            )
            for client_id, update in updates.items()
        }
        results = compute_weighted_sum(
            (update.load_tensors(), factors[client_id]) for client_id, update in updates.items()
        )
        invariant_groups = strategy.recipe.domain_invariant_groups
        is_domain_invariant = [group in invariant_groups for group in self._pooled_statistics.groups]
        initial_calibration = strategy.validated_models[0].calibration if strategy.validated_models else None
        calibration = fit_calibration(results, is_domain_invariant, initial_calibration)
        return strategy.add_validated_model(calibration, validator_ids=tuple(updates))

    @property
    def _pooled_statistics(self) -> SufficientStatistics:
        """The statistics that the preceding phase pooled."""
        statistics = self.strategy.pooled_statistics
        assert statistics is not None, "A cross-validation phase must follow an LDA statistics phase."
        return statistics
