"""The names of a model's tensors.

These strings are keys in stored models and in the messages between cells and the coordinator, so they
never change. `fl_coordinator`, which cannot import this package, repeats those that it writes.
"""

ADAPTER_PREFIX = "adapters."
PROMPT_PREFIX = "prompts."
BACKBONE_PREFIX = "tower."
HEAD_PREFIX = "head."
LSTM_PREFIX = "head.lstm."

HEAD_WEIGHT = "head.weight"
"""The weight of the head's linear layer, [labels, inputs]."""
HEAD_BIAS = "head.bias"
"""The bias of the head's linear layer, [labels]."""

HEAD_MEAN = "head.mean"
"""The mean of each feature, for a head that standardises its input."""
HEAD_MEAN_SQUARE = "head.square"
"""The mean square of each feature, for a head that standardises its input."""

HEAD_LEARNED_MASK = "head.learnt"
"""1 for each label that an LDA head had clips of and 0 for the others, [labels]."""
HEAD_FUSION_WEIGHTS = "head.trust"
"""The weights of each feature group's logits and, last, of the zero-shot logits, [groups + 1]."""
HEAD_OOD_MEAN = "head.usual"
"""The mean out-of-distribution score of held-out clips, [groups]."""
HEAD_OOD_COVARIANCE = "head.usual_covariance"
"""The covariance of the out-of-distribution scores of held-out clips, [groups, groups]."""
HEAD_CROP_FRACTION = "head.crop_fraction"
"""The fraction of an LDA head's clips that were crops of a person, [1]. It is absent if none were."""


def is_head_tensor(name: str) -> bool:
    """Return whether the tensor `name` belongs to the head, LSTM layers included."""
    return name.startswith(HEAD_PREFIX)


def is_lstm_tensor(name: str) -> bool:
    """Return whether the tensor `name` belongs to one of the head's LSTM layers."""
    return name.startswith(LSTM_PREFIX)


def get_lda_tensor_name(group: str, key: str) -> str:
    """Return the name of a feature group's LDA tensor; `key` is "means", "axes" or "deviation"."""
    return f"{HEAD_PREFIX}{group}.{key}"
