"""The tensor names that have a meaning in the protocol.

They are stored in model versions too. `edge_models`, which this package may not import, reads the head's
tensors by the same names.
"""

from fl_coordinator.serialization.tensors import Tensors

HEAD_PREFIX = "head."

# Of a closed-form head: 1 for each class that had training clips, otherwise 0.
HEAD_LEARNED_MASK = "head.learnt"
# The fraction of its clips that were crops of a person. It is absent if none were.
HEAD_CROP_FRACTION = "head.crop_fraction"
# The weight of each feature group's logits, followed by that of the zero-shot logits.
HEAD_FUSION_WEIGHTS = "head.trust"
# The mean and covariance of the feature groups' out-of-distribution scores on validation clips.
HEAD_OOD_MEAN = "head.usual"
HEAD_OOD_COVARIANCE = "head.usual_covariance"

# With a head that is trained by SGD, an update also holds the first two moments of the head's input,
HEAD_MOMENTS = ("head.mean", "head.square")
# and a mask of the classes that the client has clips of.
CLASS_PRESENCE = "labelled"

# Marks the pooled sufficient statistics among the tensors of a cross-validation task.
POOLED_STATISTICS_PREFIX = "sums."


def get_lda_tensor_name(group: str, name: str) -> str:
    """Return the full name of the LDA head's tensor `name` for the feature group `group`."""
    return f"{HEAD_PREFIX}{group}.{name}"


def remove_head_tensors(tensors: Tensors) -> Tensors:
    """Return a copy of `tensors` without those of the head."""
    return {name: array for name, array in tensors.items() if not name.startswith(HEAD_PREFIX)}
