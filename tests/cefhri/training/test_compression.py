"""Top-k sparsification with error feedback."""

from types import SimpleNamespace

import numpy as np
import pytest

from cefhri.training.compression import ErrorFeedbackCompressor
from fl_coordinator.protocol.messages import LocalTrainingConfig
from fl_coordinator.serialization.tensors import pack_tensors

DELTA = np.random.default_rng(0).normal(size=20_000).astype(np.float32)


def compress_delta(cell_directory, task_number, run_id="first-run", delta=DELTA):
    """Compress `delta` with a new compressor, as a cell does that has just restarted."""
    training = LocalTrainingConfig(trainable_patterns=())
    task = SimpleNamespace(id=str(task_number), run_id=run_id, training=training)
    return ErrorFeedbackCompressor(cell_directory).compress_update({"w": delta}, task)["w"]


def test_an_update_takes_under_two_bits_per_element(tmp_path):
    assert len(pack_tensors({"w": compress_delta(tmp_path, 1)})) * 8 < 2 * DELTA.size


def test_the_residual_is_sent_in_later_rounds_even_across_restarts(tmp_path):
    first_update = compress_delta(tmp_path, 0).values
    zero_delta = np.zeros_like(DELTA)
    later_updates = [compress_delta(tmp_path, number, delta=zero_delta).values for number in range(1, 12)]
    assert np.linalg.norm(first_update - DELTA) > 0.4 * np.linalg.norm(DELTA)
    assert np.linalg.norm(first_update + sum(later_updates) - DELTA) < 0.01 * np.linalg.norm(DELTA)


def test_a_repeated_task_gives_the_same_update(tmp_path):
    compress_delta(tmp_path, 1)
    assert np.array_equal(compress_delta(tmp_path, 2).values, compress_delta(tmp_path, 2).values)


@pytest.mark.parametrize(("run_id", "is_corrupted"), [("second-run", False), ("first-run", True)])
def test_another_run_or_a_corrupted_file_starts_without_a_residual(tmp_path, run_id, is_corrupted):
    first_update = compress_delta(tmp_path, 1)
    if is_corrupted:
        (tmp_path / "unsent.safetensors").write_bytes(b"junk")
    assert np.array_equal(compress_delta(tmp_path, 2, run_id).values, first_update.values)
