"""Serialization of a dataclass that holds arrays: a safetensors file, with JSON for all other fields.

The JSON uses field aliases, so a stored field can be renamed with `Annotated[T, Field(alias="stored_key")]`.
"""

from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter
from pydantic_core import CoreSchema, core_schema

_JSON_TENSOR_NAME = "json"
_State = TypeVar("_State")


class ArrayReference:
    """An annotation that makes pydantic store an array in its context, and the array's key in the JSON."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        return core_schema.with_info_after_validator_function(
            _look_up_array,
            core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(_register_array, info_arg=True),
        )


def dump_state(state: object) -> bytes:
    """Serialize the dataclass instance `state`, including its arrays."""
    arrays: dict[str, Any] = {}
    json_bytes = TypeAdapter(type(state)).dump_json(state, by_alias=True, context=arrays, warnings="error")
    return safetensors.numpy.save(arrays | {_JSON_TENSOR_NAME: np.frombuffer(json_bytes, np.uint8)})


def load_state(state_type: type[_State], data: bytes) -> _State:
    """Deserialize the output of `dump_state` as an instance of `state_type`.

    Raises:
        ValueError, KeyError or SafetensorError: If `data` is not a dump of that type.
    """
    arrays = safetensors.numpy.load(data)
    json_bytes = arrays[_JSON_TENSOR_NAME].tobytes()
    return TypeAdapter(state_type).validate_json(json_bytes, by_alias=True, context=arrays)


def _register_array(array: Any, info: core_schema.SerializationInfo) -> str:
    """Add `array` to the serialization context under the next free key, and return that key."""
    arrays: Any = info.context
    key = str(len(arrays))
    arrays[key] = np.asarray(array, order="C")
    return key


def _look_up_array(key: str, info: core_schema.ValidationInfo) -> Any:
    """Return the array that the validation context holds under `key`."""
    arrays: Any = info.context
    return arrays[key]
