"""Assertions on trained models."""

import numpy as np


def assert_tensors_equal(actual_model, expected_model):
    """Assert that both models have the same tensor names and exactly equal values."""
    assert actual_model.tensors.keys() == expected_model.tensors.keys()
    for name, array in actual_model.tensors.items():
        np.testing.assert_array_equal(array, expected_model.tensors[name], name)
