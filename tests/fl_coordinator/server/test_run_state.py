"""Resuming from checkpoints that the first release wrote. Never regenerate the files in checkpoints/.

Each is from a `FakePlant` with the settings of `start_plant`, as the second of two training rounds opened.
"""

import json
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import safetensors.numpy

from dev_support.fake_plant import NOON
from fl_coordinator.serialization.state import dump_state, load_state
from fl_coordinator.server.run_state import RunState
from fl_coordinator.server.schedule import TrainingWindow

CHECKPOINT_DIRECTORY = Path(__file__).parent / "checkpoints"
DAY_S = 86_400


def read_checkpoint(head):
    return (CHECKPOINT_DIRECTORY / f"{head}.safetensors").read_bytes()


def start_plant(plant, head):
    """Restart `plant` as the one that wrote the checkpoint, and return its only trainer."""
    plant.epoch = NOON
    window = TrainingWindow.parse("11:00-15:00", ZoneInfo("UTC"))
    plant.restart_coordinator(round_count=2, head=head, aggregator="fedadam", window=window)
    trainer = plant.add_client("one", delta=1)
    trainer.validation_losses = [0.4]
    if head == "trained":
        auxiliary_values = {"head.mean": [1], "head.square": [2], "labelled": [1, 1, 0]}
        trainer.results["train"] |= {name: np.float32(values) for name, values in auxiliary_values.items()}
    return trainer


def list_key_paths(value, prefix=""):
    """Return the path of every key in the JSON value `value`."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix}
    return {prefix}.union(*(list_key_paths(item, f"{prefix}/{key}") for key, item in value.items()))


def list_checkpoint_keys(checkpoint):
    return list_key_paths(json.loads(safetensors.numpy.load(checkpoint)["json"].tobytes()))


@pytest.mark.parametrize(
    ("head", "remaining_phases"),
    [
        ("solved", ["train", "head", "check", "score"]),
        ("trained", ["train"]),
        ("private", ["train", "score"]),
    ],
)
def test_a_released_checkpoint_resumes_to_the_released_result(plant, head, remaining_phases):
    plant.registry.save_checkpoint(read_checkpoint(head))
    trainer = start_plant(plant, head)
    assert plant.run_training().outcome == "promoted"
    assert trainer.phases == remaining_phases
    # Two FedAdam steps, the second of which depends on the checkpoint's moments.
    assert plant.served_weight == 0.0233


@pytest.mark.parametrize("head", ["solved", "trained", "private"])
def test_the_released_input_digests_start_no_extra_run(plant, head):
    plant.registry.save_checkpoint(read_checkpoint(head))
    start_plant(plant, head)
    plant.run_training()
    plant.epoch += DAY_S
    assert plant.run_for() == []
    assert plant.status.blocked_reason == "no cell that is free has new labels"


@pytest.mark.parametrize("head", ["solved", "trained", "private"])
def test_a_checkpoint_is_written_with_the_released_keys(head):
    released_checkpoint = read_checkpoint(head)
    rewritten_checkpoint = dump_state(load_state(RunState, released_checkpoint))
    added_keys = {"/start/notes", "/start/settings", "/forgotten", "/warm", "/restarts"}
    added_keys |= {"/night/pooled/crops"} if head == "solved" else set()
    assert (
        list_checkpoint_keys(rewritten_checkpoint) == list_checkpoint_keys(released_checkpoint) | added_keys
    )


@pytest.mark.parametrize("json_bytes", [b"{}", b'{"night": 1}', b'{"night": {"kind": "solving"}}', b"\xff"])
def test_an_unreadable_checkpoint_fails_its_run_and_the_next_starts(plant, json_bytes):
    plant.registry.save_checkpoint(safetensors.numpy.save({"json": np.frombuffer(json_bytes, np.uint8)}))
    plant.restart_coordinator()
    plant.add_client("one")
    assert plant.run_for() == ["failed", "promoted"]
