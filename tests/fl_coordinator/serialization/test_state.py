"""Serializing dataclasses that hold arrays."""

import json
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import safetensors.numpy
from pydantic import Field

from fl_coordinator.protocol.messages import TaskReply
from fl_coordinator.serialization.state import dump_state, load_state
from fl_coordinator.serialization.tensors import Tensors


@dataclass
class ExampleState:
    parameter_deltas: Annotated[Tensors, Field(alias="offsets")]
    reply: TaskReply


def test_state_is_stored_by_alias_and_loaded_with_its_arrays():
    state = ExampleState({"w": np.float32([[1, 2], [3, 4]]).T}, TaskReply(task_id="run-1", clip_count=3))
    data = dump_state(state)
    stored_fields = json.loads(safetensors.numpy.load(data)["json"].tobytes())
    assert stored_fields == {
        "offsets": {"w": "0"},
        "reply": {"task": "run-1", "clips": 3, "tensors": None, "error": None},
    }
    loaded_state = load_state(ExampleState, data)
    assert loaded_state.reply == state.reply
    assert np.array_equal(loaded_state.parameter_deltas["w"], state.parameter_deltas["w"])
