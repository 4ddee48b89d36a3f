"""Corrupted messages and updates cause a one-line error, and never a crash or a value that is not finite."""

import gzip
import json
import random
from contextlib import suppress

import numpy as np
import pytest

from cefhri.federation.trainer_interface import TaskResult
from dev_support.fake_plant import BASE_MODEL_TAG
from fl_coordinator.errors import ProtocolError
from fl_coordinator.monitoring.overview import PlantOverview
from fl_coordinator.pki.certificates import SIGNATURE_BYTES
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.serialization.tensors import (
    QuantizedTensor,
    dequantize_tensors,
    pack_tensors,
    unpack_tensors,
)

EDGE_CASE_VALUES = [
    None,
    -1,
    0,
    2**63,
    1e999,
    0.5,
    "",
    "../x",
    "\x1b[2J\n",
    "9" * 70_000,
    [],
    [[]],
    {},
    True,
    "BF16",
    "U64",
    [0],
    [2**40, 0],
]
# A safetensors file starts with the length of its JSON header, as an integer of this size.
HEADER_LENGTH_BYTES = 8


def mutate_bytes(data, rng):
    """Return `data` with a random span deleted, overwritten or duplicated."""
    mutated = bytearray(data)
    start = rng.randrange(len(data) + 1)
    span = slice(start, start + rng.choice([0, 1, 4, len(data)]))
    mutated[span] = rng.choice([b"", rng.randbytes(rng.choice([1, 4])), b"\xff" * 8, mutated[span] * 2])
    return bytes(mutated)


def mutate_json(json_bytes, rng):
    """Return valid JSON in which one random value is replaced with one of `EDGE_CASE_VALUES`."""
    document = json.loads(json_bytes)
    container = document
    while True:
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
        child = container[key]
        should_descend = isinstance(child, dict | list) and child and rng.random() < 0.8
        if not should_descend:
            container[key] = rng.choice(EDGE_CASE_VALUES)
            return json.dumps(document).encode()
        container = child


def mutate_header(safetensors_data, rng):
    """Return a safetensors file whose header has been through `mutate_json`."""
    header_end = HEADER_LENGTH_BYTES + int.from_bytes(safetensors_data[:HEADER_LENGTH_BYTES], "little")
    header = mutate_json(safetensors_data[HEADER_LENGTH_BYTES:header_end], rng)
    return len(header).to_bytes(HEADER_LENGTH_BYTES, "little") + header + safetensors_data[header_end:]


def mutate_result(result, rng):
    """Return a TaskResult that may have an extreme value, a wrong shape or a wrong clip count."""
    tensors = {name: array.copy() for name, array in dequantize_tensors(result.tensors).items()}
    if rng.random() < 0.6:
        name = rng.choice(list(tensors))
        array = tensors[name]
        array.flat[rng.randrange(array.size)] = rng.choice([0, -1, 1e-40, 9999, -9999, 3e38])
        with suppress(IndexError):
            tensors[name] = rng.choice([array, array, array, 0 * array, array[None], array[:0], array[0]])
    return TaskResult(rng.choice([result.clip_count] * 5 + [0, 1, 10**6]), tensors)


@pytest.mark.parametrize("seed", range(4))
def test_corrupted_blob_is_rejected_or_finite(seed):
    rng = random.Random(seed)
    quantized = QuantizedTensor.from_array(np.ones((2, 3)))
    compressed = pack_tensors({"a": quantized, "b": np.ones(2, np.float16), "c": np.ones(1, np.float32)})
    uncompressed = gzip.decompress(compressed)
    rejected_count = 0
    for _ in range(500):
        blobs = [
            mutate_header(uncompressed, rng),
            mutate_bytes(compressed, rng),
            mutate_bytes(uncompressed, rng),
        ]
        for data in blobs:
            try:
                tensors = unpack_tensors(data)
            except ProtocolError:
                rejected_count += 1
                continue
            assert all(array.dtype == np.float32 and np.isfinite(array).all() for array in tensors.values())
    assert 1000 < rejected_count < 1500


@pytest.mark.parametrize("seed", range(6))
def test_corrupted_messages_stop_neither_side(plant, seed, caplog):
    rng = random.Random(seed)
    publish = plant.bus.publish

    def publish_mutations(sender, topic, payload):
        publish(sender, Message(topic, mutate_bytes(payload, rng)))
        if topic.endswith(("status", "want")):
            publish(sender, Message(topic, mutate_json(payload, rng)))
        elif topic.endswith("notice"):
            mutated_payload = mutate_json(payload[SIGNATURE_BYTES:], rng)
            publish(sender, Message(topic, plant.authority.sign_message(mutated_payload)))

    def publish_with_noise(sender, message):
        if "/noisy/" in message.topic:
            for _ in range(3):
                publish_mutations(sender, message.topic, message.payload)
        publish(sender, message)

    plant.bus.publish = publish_with_noise
    plant.restart_coordinator(round_timeout_s=10)
    plant.add_client("noisy")
    healthy_trainer = plant.add_client("healthy")
    for _ in range(300):
        plant.step()
        PlantOverview.from_status(plant.status, plant.coordinator.plan.labels, None).encode()
    plant.bus.publish = publish
    plant.wait_until(lambda: healthy_trainer.installed_tag != BASE_MODEL_TAG, 5000)
    assert all(line.isprintable() and len(line) < 2000 for line in caplog.messages)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_update_with_extreme_values_or_wrong_shapes_corrupts_no_model(plant, seed):
    rng = random.Random(seed)
    plant.restart_coordinator(bound_updates=True, aggregator=rng.choice(["fedavg", "median"]))
    client_count = rng.choice([1, 2, 4])
    trainers = [plant.add_client(f"cell{index}", delta=0.01) for index in range(client_count)]
    run_task = trainers[0].run_task
    trainers[0].run_task = lambda *arguments: mutate_result(run_task(*arguments), rng)
    report = plant.run_training()
    assert report.version or client_count < 4 or report.outcome == "dropped"
    assert report.version is None or plant.served_tensors
