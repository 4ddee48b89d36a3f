"""The FedAvg workload that both of Flower's runtimes execute, and the verification of its result."""

import itertools
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Arrays = list[NDArray[np.float32]]

# [arrays, parameters in each array]
MODEL_SHAPE = (12, 100_000)
RESULT_FILENAME = "round_s.json"


def create_initial_arrays() -> Arrays:
    """Return the model from which the first round starts, which is all zeros."""
    return list(np.zeros(MODEL_SHAPE, np.float32))


def generate_update(client_index: int) -> Arrays:
    """Generate the random arrays that a client adds to the model in every round, in place of training."""
    return list(np.random.default_rng(client_index).standard_normal(MODEL_SHAPE, np.float32))


def apply_update(arrays: Arrays, update: Arrays) -> Arrays:
    """Return the elementwise sum of `arrays` and `update`."""
    return [array + delta for array, delta in zip(arrays, update, strict=True)]


def get_example_count(client_index: int) -> int:
    """Return the client's weight in FedAvg."""
    return 20 + client_index


def verify_arrays(final_arrays: Arrays, client_count: int, round_count: int) -> None:
    """Raise AssertionError unless `final_arrays` are `round_count` times the weighted mean update.

    Flower continues when a client fails, so this also proves that every client took part in every round.
    """
    weights = [get_example_count(index) for index in range(client_count)]
    updates = [generate_update(index) for index in range(client_count)]
    mean_update = np.average(updates, axis=0, weights=weights)
    np.testing.assert_allclose(np.stack(final_arrays), round_count * mean_update, rtol=1e-4, atol=1e-4)


def write_round_durations(output_directory: Path, round_end_times_s: list[float]) -> None:
    """Write the duration of each round except the first, which is a warm-up, to `RESULT_FILENAME`."""
    durations_s = [end_s - start_s for start_s, end_s in itertools.pairwise(round_end_times_s)]
    (output_directory / RESULT_FILENAME).write_text(json.dumps(durations_s))
