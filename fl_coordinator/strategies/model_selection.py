"""Model selection and early stopping by validation loss, for the closed-form head strategy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fl_coordinator.lda.calibration import Calibration
from fl_coordinator.serialization.tensors import Array, QuantizedTensor

# Training continues only if it has lowered the best validation Brier score by more than this.
EARLY_STOPPING_MIN_DELTA = 0.01


@dataclass(frozen=True)
class ValidatedModel:
    """A complete model and its cross-validation. The aliases are checkpoint keys."""

    training_round_count: Annotated[int, Field(alias="rounds")]
    """How many of this run's training rounds preceded it."""
    tensors: dict[str, QuantizedTensor | Array]
    trained_label_ids: Annotated[set[str], Field(alias="learnt")]
    calibration: Annotated[Calibration, Field(alias="verdict")]
    contributors: Annotated[dict[str, int], Field(alias="summed")]
    """The clip count of each client whose statistics are in the head."""
    validator_ids: Annotated[tuple[str, ...], Field(alias="checkers")]
    """The clients that cross-validated it."""


@dataclass(frozen=True)
class ModelSelection:
    """The decision after one cross-validation."""

    selected_index: int | None
    """The index of the best model. None until the served adapters have been validated."""
    should_continue: bool
    """Whether further phases may still improve on it."""
    should_discard_adapters: bool = False
    """Whether training restarts from the untrained model in place of the served adapters."""


def select_model(
    models: Sequence[ValidatedModel], selected_index: int | None, *, has_served_adapters: bool
) -> ModelSelection:
    """Choose between the newest of `models` and the best so far, and decide whether to continue.

    Args:
        models: The run's models in order: the untrained one, then the one with the served adapters if there
            are any, then one after each interval of training rounds.
        selected_index: The result of the previous call.
        has_served_adapters: Whether the run continues from a served version's adapters.
    """
    if len(models) == 1:
        return _select_untrained_model(models[0], has_served_adapters=has_served_adapters)
    if selected_index is None:
        return _select_starting_model(models)
    return _select_trained_model(models, selected_index)


def _select_untrained_model(model: ValidatedModel, *, has_served_adapters: bool) -> ModelSelection:
    """Decide after the first validation: train only if it can be measured and would not learn the room."""
    calibration = model.calibration
    should_continue = calibration.validation_loss is not None and not calibration.has_domain_shortcut
    # This model must not replace the served adapters before they have been validated too.
    is_selection_deferred = should_continue and has_served_adapters
    return ModelSelection(None if is_selection_deferred else 0, should_continue)


def _select_starting_model(models: Sequence[ValidatedModel]) -> ModelSelection:
    """Start training from the served adapters, unless they are clearly worse than no adapters."""
    served_index = len(models) - 1
    served_model = models[served_index]
    improvement = _compute_loss_improvement(models[0], served_model)
    if improvement is None:
        has_validation_clips = served_model.calibration.validation_loss is not None
        return ModelSelection(served_index, should_continue=has_validation_clips)
    if improvement > -EARLY_STOPPING_MIN_DELTA:
        return ModelSelection(served_index, should_continue=True)
    return ModelSelection(0, should_continue=True, should_discard_adapters=True)


def _select_trained_model(models: Sequence[ValidatedModel], best_index: int) -> ModelSelection:
    """Select the newest model if its loss is the lowest, and stop once the improvement is small."""
    newest_index = len(models) - 1
    improvement = _compute_loss_improvement(models[best_index], models[newest_index])
    if improvement is None:
        return ModelSelection(best_index, should_continue=False)
    return ModelSelection(
        newest_index if improvement > 0 else best_index,
        should_continue=improvement > EARLY_STOPPING_MIN_DELTA,
    )


def _compute_loss_improvement(old_model: ValidatedModel, new_model: ValidatedModel) -> float | None:
    """Return the decrease in validation loss, or None if the two losses cannot be compared.

    Other clients or labels make another task, so a difference would then say nothing about training.
    """
    old_loss = old_model.calibration.validation_loss
    new_loss = new_model.calibration.validation_loss
    is_same_task = (
        new_model.contributors.keys() == old_model.contributors.keys()
        and new_model.validator_ids == old_model.validator_ids
        and new_model.trained_label_ids == old_model.trained_label_ids
    )
    if old_loss is None or new_loss is None or not is_same_task:
        return None
    return old_loss - new_loss
