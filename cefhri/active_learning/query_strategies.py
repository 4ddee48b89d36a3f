"""The query strategies, and the acquisition functions of uncertainty sampling and query by committee.

The clip with the highest acquisition score is queried first.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

from edge_models.schema import Array

QueryStrategy = Literal[
    "default",
    "random",
    "least_confidence",
    "margin",
    "entropy",
    "vote_entropy",
    "consensus_entropy",
    "max_disagreement",
]
AcquisitionFunction = Callable[[Array], Array]


def compute_least_confidence(probabilities: Array) -> Array:
    """Return 1 minus the highest class probability of each clip."""
    uncertainty: Array = 1 - probabilities.max(axis=-1)
    return uncertainty


def compute_margin_uncertainty(probabilities: Array) -> Array:
    """Return 1 minus the margin between the two highest class probabilities of each clip."""
    is_best = np.arange(probabilities.shape[-1]) == probabilities.argmax(axis=-1)[..., None]
    second_best = np.where(is_best, 0, probabilities).max(axis=-1)
    uncertainty: Array = compute_least_confidence(probabilities) + second_best
    return uncertainty


def compute_entropy(probabilities: Array) -> Array:
    """Return the entropy of each clip's class probabilities, in nats."""
    entropy: Array = -(probabilities * _compute_finite_log(probabilities)).sum(axis=-1)
    return entropy


def compute_vote_entropy(member_probabilities: Array) -> Array:
    """Return the entropy of the committee's votes on each clip, in nats."""
    votes = member_probabilities.argmax(axis=-1)
    # Summed over members rather than classes, of which there may be a thousand.
    agreeing_fractions = (votes[:, None] == votes).mean(axis=0)
    entropy: Array = -np.log(agreeing_fractions).mean(axis=0)
    return entropy


def compute_consensus_entropy(member_probabilities: Array) -> Array:
    """Return the entropy of the committee's mean probabilities for each clip, in nats."""
    return compute_entropy(member_probabilities.mean(axis=0))


def compute_max_disagreement(member_probabilities: Array) -> Array:
    """Return each clip's largest Kullback-Leibler divergence of a member from the committee's mean."""
    consensus = member_probabilities.mean(axis=0)
    log_ratios = _compute_finite_log(member_probabilities) - _compute_finite_log(consensus)
    divergence: Array = (member_probabilities * log_ratios).sum(axis=-1).max(axis=0)
    return divergence


def _compute_finite_log(probabilities: Array) -> Array:
    """Return the natural logarithm, with 0 clamped to the smallest normal number."""
    logarithms: Array = np.log(np.maximum(probabilities, np.finfo(probabilities.dtype).tiny))
    return logarithms


UNCERTAINTY_FUNCTIONS: dict[str, AcquisitionFunction] = {
    "least_confidence": compute_least_confidence,
    "margin": compute_margin_uncertainty,
    "entropy": compute_entropy,
}
"""By strategy. Each takes one classifier's probabilities [clips, classes], with rows that sum to 1."""

COMMITTEE_FUNCTIONS: dict[str, AcquisitionFunction] = {
    "vote_entropy": compute_vote_entropy,
    "consensus_entropy": compute_consensus_entropy,
    "max_disagreement": compute_max_disagreement,
}
"""By strategy. Each takes a committee's probabilities [members, clips, classes]."""
