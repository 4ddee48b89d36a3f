"""Assembling a complete model from a cell's base model and the tensors that the coordinator sends."""

from collections.abc import Sequence

import numpy as np

from cefhri.storage.clip import Clip
from edge_models.errors import ModelError
from edge_models.model_artifact import Model
from edge_models.schema import Action, Tensors
from edge_models.tensor_names import is_head_tensor, is_lstm_tensor
from fl_coordinator.protocol.messages import Label


def assemble_model(
    base_model: Model, labels: Sequence[Label], tensors: Tensors, version_number: int = 0
) -> Model:
    """Return the model with `labels` that results from applying `tensors` to `base_model`.

    Args:
        base_model: The cell's version 0.
        labels: The model's labels, which may differ from those of `base_model`.
        tensors: The head's tensors as values, if there is a head. The head's LSTM layers and all other
            tensors are deltas from `base_model`.
        version_number: For the manifest.

    Raises:
        ModelError: A delta does not fit `base_model`, or the head is invalid.
    """
    head = {
        name: array for name, array in tensors.items() if is_head_tensor(name) and not is_lstm_tensor(name)
    }
    deltas = {name: array for name, array in tensors.items() if name not in head}
    parameters = _apply_deltas(base_model.adapter_tensors | base_model.lstm_tensors, deltas)

    actions = tuple(Action(id=label.id, name=label.name) for label in labels)
    manifest = base_model.manifest.model_copy(update={"version": version_number, "labels": actions})
    base_head = _select_base_head_rows(base_model, actions)
    # Beside a closed-form head, the linear head is always the zero-shot one, whatever the coordinator sends.
    # For a head that is trained in rounds, the base model's zeros are only the initial value.
    merged_head = head | base_head if manifest.family.has_closed_form_head else base_head | head
    model = Model(manifest, base_model.tensors | parameters | merged_head)
    if head:
        try:
            model.validate_head()
        except ValueError as error:
            raise ModelError(f"The received model is invalid: {error}.") from error
    return model


def get_label_indices(model: Model, clips: Sequence[Clip]) -> list[int]:
    """Return the index of each clip's label in the labels of `model`, which must include all of them."""
    index_by_label = {action.id: index for index, action in enumerate(model.manifest.labels)}
    return [index_by_label[str(clip.label)] for clip in clips]


def _apply_deltas(base_tensors: Tensors, deltas: Tensors) -> Tensors:
    """Return `base_tensors` plus `deltas`, or raise ModelError for a delta of unknown name or shape."""
    for name, delta in deltas.items():
        if name not in base_tensors or base_tensors[name].shape != delta.shape:
            raise ModelError(f"Tensor {name!r} of shape {delta.shape} does not fit this cell's model.")
    return base_tensors | {name: base_tensors[name] + delta for name, delta in deltas.items()}


def _select_base_head_rows(base_model: Model, actions: Sequence[Action]) -> Tensors:
    """Return the linear head of `base_model` with one row for each of `actions`.

    An action that the cell's config lacks gets a row of zeros, so it is recognized from its clips alone.
    """
    base_ids = [action.id for action in base_model.manifest.labels]
    zero_row_index = len(base_ids)
    row_indices = [
        base_ids.index(action.id) if action.id in base_ids else zero_row_index for action in actions
    ]
    return {
        name: np.append(array, 0 * array[:1], axis=0)[row_indices]
        for name, array in base_model.linear_head_tensors.items()
    }
