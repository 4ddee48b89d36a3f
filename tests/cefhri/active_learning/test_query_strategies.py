"""The acquisition functions, against modAL's."""

from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest

from cefhri.active_learning.query_strategies import COMMITTEE_FUNCTIONS, UNCERTAINTY_FUNCTIONS, QueryStrategy


def compute_modal_scores(member_probabilities):
    """Return modAL's scores by strategy. Uncertainty sampling uses the first member alone."""
    from modAL import disagreement, uncertainty

    class FakeCommittee(list):
        classes_ = np.arange(member_probabilities.shape[2])
        vote = staticmethod(lambda _: member_probabilities.argmax(axis=2).T)
        vote_proba = staticmethod(lambda _: member_probabilities.swapaxes(0, 1))
        predict_proba = staticmethod(lambda _: member_probabilities.mean(axis=0))

    classifier = SimpleNamespace(predict_proba=lambda _: member_probabilities[0])
    committee = FakeCommittee(member_probabilities)
    inputs = member_probabilities[0]
    return {
        "least_confidence": uncertainty.classifier_uncertainty(classifier, inputs),
        "margin": 1 - uncertainty.classifier_margin(classifier, inputs),
        "entropy": uncertainty.classifier_entropy(classifier, inputs),
        "vote_entropy": disagreement.vote_entropy(committee, inputs),
        "consensus_entropy": disagreement.consensus_entropy(committee, inputs),
        "max_disagreement": disagreement.KL_max_disagreement(committee, inputs),
    }


@pytest.mark.parametrize("class_count", [2, 9])
def test_acquisition_scores_match_modal(class_count):
    member_probabilities = np.random.default_rng(class_count).dirichlet(np.full(class_count, 0.3), (5, 200))
    member_probabilities[:, 0] = np.eye(class_count)[0]

    expected = compute_modal_scores(member_probabilities)
    actual = {name: function(member_probabilities[0]) for name, function in UNCERTAINTY_FUNCTIONS.items()}
    actual |= {name: function(member_probabilities) for name, function in COMMITTEE_FUNCTIONS.items()}

    assert set(actual) == set(expected) == set(get_args(QueryStrategy)) - {"default", "random"}
    for name, scores in actual.items():
        np.testing.assert_allclose(scores, expected[name], atol=1e-9, err_msg=name)
