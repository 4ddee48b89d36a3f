"""Serialization of tensors as a safetensors file, with optional int8 quantization and gzip."""

import zlib
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from fl_coordinator.errors import ProtocolError
from fl_coordinator.serialization.state import ArrayReference

MAX_BLOB_BYTES = 1 << 30
MAX_QUANTIZED_LEVEL = 127

# A quantized tensor's scale is stored under the tensor's name plus this suffix.
_SCALE_SUFFIX = "/step"
# No safetensors file starts with these bytes, since the length of its header is a multiple of 8.
_GZIP_MAGIC = b"\x1f\x8b"
# Selects zlib's gzip container, with the largest window.
_GZIP_WBITS = 31

Array = Annotated[NDArray[Any], ArrayReference]
Tensors = dict[str, Array]


class QuantizedTensor(NamedTuple):
    """A tensor as int8 `levels` times one `scale`. A larger scale compresses better."""

    levels: Array
    scale: float

    @classmethod
    def from_array(cls, array: Array, min_scale: float = 0.0) -> "QuantizedTensor":
        """Quantize `array` with `min_scale`, or with a larger scale if its largest magnitude needs one."""
        required_scale = np.abs(array).max(initial=1e-30) / MAX_QUANTIZED_LEVEL
        scale = float(np.float32(max(min_scale, required_scale)))
        return cls(np.rint(array / scale).astype(np.int8), scale)

    @property
    def values(self) -> Array:
        """The dequantized tensor, as float32."""
        return self.levels * np.float32(self.scale)


PackableTensors = Mapping[str, QuantizedTensor | Array]


def dequantize_tensors(tensors: PackableTensors) -> Tensors:
    """Convert `tensors` to the float32 arrays that a receiver gets from `unpack_tensors`."""
    return {
        name: tensor.values if isinstance(tensor, QuantizedTensor) else tensor.astype(np.float32, copy=False)
        for name, tensor in tensors.items()
    }


def pack_tensors(tensors: PackableTensors) -> bytes:
    """Serialize `tensors` as a safetensors file, which is gzipped if any of them is quantized."""
    arrays = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedTensor):
            arrays[name] = tensor.levels
            arrays[name + _SCALE_SUFFIX] = np.array([tensor.scale], np.float32)
        else:
            arrays[name] = tensor
    data = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    if not any(isinstance(tensor, QuantizedTensor) for tensor in tensors.values()):
        # Compressing float32 tensors takes longer than sending them.
        return data
    # Quantized values are noise with few repeated sequences. Z_RLE leaves them to the Huffman coder.
    compressor = zlib.compressobj(wbits=_GZIP_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(data) + compressor.flush()


def unpack_tensors(data: bytes, max_bytes: int = MAX_BLOB_BYTES) -> Tensors:
    """Deserialize the untrusted output of `pack_tensors` into finite float32 arrays, sorted by name.

    Raises:
        ProtocolError: If `data` is malformed, decompresses to over `max_bytes`, or holds a tensor that has
            an unsupported dtype or a value that is not finite.
    """
    arrays = _load_arrays(data, max_bytes)
    tensors = {}
    for name in sorted(arrays):
        scale = arrays.get(name + _SCALE_SUFFIX)
        _validate_encoding(name, arrays[name], scale)
        if not name.endswith(_SCALE_SUFFIX):
            tensors[name] = _decode_tensor(name, arrays[name], scale)
    return tensors


def _load_arrays(data: bytes, max_bytes: int) -> Tensors:
    """Parse a safetensors file. If it is gzipped, decompress at most `max_bytes` of it first."""
    try:
        if data.startswith(_GZIP_MAGIC):
            data = zlib.decompressobj(wbits=_GZIP_WBITS).decompress(data, max_bytes)
        return safetensors.numpy.load(data)
    except (zlib.error, SafetensorError, KeyError, ValueError) as error:
        raise ProtocolError(
            f"The blob is not a safetensors file of NumPy dtypes, of up to {max_bytes >> 20} MiB ({error})."
        ) from error


def _validate_encoding(name: str, array: Array, scale: Array | None) -> None:
    """Raise ProtocolError if `array` has an unsupported dtype, or `scale` is not a single number."""
    if array.dtype not in (np.float32, np.float16, np.int8):
        raise ProtocolError(f"Tensor {name!r} has dtype {array.dtype}; expected float32, float16 or int8.")
    if scale is not None and scale.shape != (1,):
        raise ProtocolError(f"The scale of tensor {name!r} has shape {scale.shape}; expected (1,).")


def _decode_tensor(name: str, array: Array, scale: Array | None) -> Array:
    """Convert `array` to float32 and apply its `scale`. Raise ProtocolError unless the result is finite."""
    tensor = array.astype(np.float32, copy=False)
    if scale is not None:
        # The scale's own dtype is validated later, so it may be complex here.
        with np.errstate(over="ignore", invalid="ignore"):
            tensor = tensor * scale.real.astype(np.float32)[0]
    if not np.isfinite(tensor).all():
        raise ProtocolError(f"Tensor {name!r} has values that are not finite.")
    return tensor
