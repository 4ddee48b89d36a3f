"""Mapping a dataset's labels to the names that a model publishes."""

from edge_models.model_artifact import Model
from edge_models.schema import IDLE, find_action, normalize_label


def resolve_true_label(model: Model, label: str) -> str:
    """Return the name that `model` should publish for a clip that a dataset annotates with `label`.

    A stream can publish `idle` without its head, so that label is valid for every streaming model.

    Raises:
        InvalidArgumentError: `model` cannot publish `label`.
    """
    if model.family.is_streaming and normalize_label(label) == IDLE:
        return model.idle_label
    return find_action(model.manifest.labels, label).name
