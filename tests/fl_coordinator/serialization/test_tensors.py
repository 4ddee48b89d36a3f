"""Packing, quantizing and unpacking tensors."""

import pickle

import numpy as np
import pytest
import safetensors.numpy

from fl_coordinator.errors import ProtocolError
from fl_coordinator.serialization.tensors import QuantizedTensor, pack_tensors, unpack_tensors


@pytest.mark.parametrize("seed", range(10))
def test_round_trip_is_exact_for_floats_and_within_half_the_scale_when_quantized(seed):
    rng = np.random.default_rng(seed)
    array = (rng.normal(size=rng.integers(1, 9, 2)) * 10.0 ** rng.integers(-6, 6)).astype(np.float32)
    quantized = QuantizedTensor.from_array(array, min_scale=rng.choice([0, 0.1]))
    tensors = {"exact": array.T, "quantized": quantized, "zeros": QuantizedTensor.from_array(0 * array)}
    unpacked = unpack_tensors(pack_tensors(tensors))
    assert np.array_equal(unpacked["exact"], array.T)
    assert np.array_equal(unpacked["quantized"], quantized.values)
    assert np.abs(unpacked["quantized"] - array).max() <= 0.501 * quantized.scale
    assert not unpacked["zeros"].any()


@pytest.mark.parametrize(
    "arrays",
    [
        pytest.param({"w": np.int64([1])}, id="int64"),
        pytest.param({"w": np.int8([1]), "w/step": np.float32([1, 2])}, id="two scales"),
        pytest.param({"w": np.int8([100]), "w/step": np.float32([3e38])}, id="overflow"),
    ],
)
def test_invalid_tensor_is_rejected_by_name(arrays):
    with pytest.raises(ProtocolError, match="'w'"):
        unpack_tensors(safetensors.numpy.save(arrays))


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(pickle.dumps({"w": np.zeros(2)}), id="pickle"),
        pytest.param(b"", id="empty"),
        pytest.param(pack_tensors({"w": np.float32([np.nan])}), id="nan"),
        pytest.param(pack_tensors({"w": np.int64([1])}), id="int64"),
    ],
)
def test_only_finite_safetensors_are_unpacked(data):
    with pytest.raises(ProtocolError):
        unpack_tensors(data)


def test_blob_that_decompresses_past_the_limit_is_rejected():
    data = pack_tensors({"w": QuantizedTensor.from_array(np.zeros(2 << 20, np.float32))})
    with pytest.raises(ProtocolError, match="up to 1 MiB"):
        unpack_tensors(data, max_bytes=1 << 20)
