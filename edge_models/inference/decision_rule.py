"""The rule that turns a head's scores into a published label."""

from edge_models.model_artifact import Model
from edge_models.schema import UNKNOWN, Array


def select_label(model: Model, class_scores: Array, unknown_below: float | None) -> str:
    """Return the name of the top-scoring action, or `unknown` if its score is below the threshold.

    Args:
        model: The model whose head computed `class_scores`.
        class_scores: The scores of one window, [labels].
        unknown_below: The threshold. None uses the head's.
    """
    threshold = model.head.unknown_threshold if unknown_below is None else unknown_below
    top_index = int(class_scores.argmax())
    return model.label_names[top_index] if float(class_scores[top_index]) >= threshold else UNKNOWN
