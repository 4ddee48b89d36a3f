"""Trainers with the real coordinator, on the in-memory broker and on Mosquitto."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from paho.mqtt.client import Client as MqttClient

from cefhri.federation.credentials import ClientCredentials, initialize_plant
from cefhri.grounding.data.loader import load_dataset
from cefhri.grounding.federation import runners
from cefhri.grounding.federation.coordinator import run_coordinator
from cefhri.grounding.federation.plan import create_plan
from cefhri.grounding.federation.runners import join_coordinator, train_in_process
from cefhri.grounding.metrics import evaluate_network
from cefhri.grounding.model_artifact import load_network
from dev_support.grounding_data import create_trainer, write_daquar, write_flickr
from edge_models.errors import ModelError
from fl_coordinator.errors import QuorumError
from fl_coordinator.serialization.tensors import unpack_tensors

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no CUDA GPU")


@pytest.fixture
def sources(tmp_path):
    """A captioning dataset with 70 training images, and a question answering one with 30."""
    return write_flickr(tmp_path / "flickr", 76), write_daquar(tmp_path / "daquar")


@pytest.fixture
def single_pass_rounds(monkeypatch):
    monkeypatch.setattr("cefhri.grounding.federation.trainer.MIN_SAMPLES_PER_ROUND", 1)


@pytest.fixture
def create_trainers(sources, backbone, tmp_path):
    """A factory of one trainer for each source. Calls with the same `run_name` share their checkpoints."""

    def create(run_name="run", device="cpu"):
        return [
            create_trainer(source, backbone, tmp_path / run_name / source.name, device) for source in sources
        ]

    return create


def load_saved_tensors(trainer):
    network = load_network(trainer.model_directory, trainer.network.card.task, torch.device("cpu"))
    return network.get_parameter_arrays(network.state_dict())


def reassemble_blobs(messages):
    """Return the topic and content of each blob in the chunks among the MQTT `messages`."""
    chunks_by_blob = {}
    for topic, payload in messages:
        if topic.endswith("/chunk"):
            sha256, position, data = payload[4:36], payload[36:40], payload[40:]
            chunks_by_blob.setdefault((topic, sha256), {})[position] = data
    return [
        (topic, b"".join(data for _, data in sorted(chunks.items())))
        for (topic, _), chunks in chunks_by_blob.items()
    ]


@pytest.mark.parametrize(
    ("method", "device"),
    [("fedavg", "cpu"), ("turns", "cpu"), pytest.param("turns", "cuda", marks=requires_cuda)],
)
def test_clients_learn_their_tasks_and_end_with_equal_shared_modules(
    create_trainers, sources, method, device, tmp_path
):
    trainers = create_trainers(device=device)
    train_in_process(trainers, create_plan(2, method, round_count=5, batches_per_turn=12), tmp_path)
    caption_metrics, answer_metrics = (
        evaluate_network(trainer.network, trainer.feature_cache, load_dataset(source).subsets["test"])
        for trainer, source in zip(trainers, sources, strict=True)
    )
    assert (caption_metrics["bleu4"], answer_metrics["accuracy"]) == pytest.approx((1, 1))
    captioner_tensors, answerer_tensors = map(load_saved_tensors, trainers)
    for name in captioner_tensors.keys() & answerer_tensors.keys():
        assert np.array_equal(captioner_tensors[name], answerer_tensors[name]) == name.startswith(
            "shared."
        ), name


@pytest.mark.usefixtures("single_pass_rounds")
def test_turns_are_interleaved_and_cover_each_image_once_a_round(create_trainers, tmp_path):
    trainers = create_trainers()
    batches = []

    def record_batches(client_index, network):
        compute_loss = network.compute_loss

        def compute_recorded_loss(patches, samples):
            batches.append((client_index, [sample.path for sample in samples]))
            return compute_loss(patches, samples)

        network.compute_loss = compute_recorded_loss

    for client_index, trainer in enumerate(trainers):
        record_batches(client_index, trainer.network)
    train_in_process(trainers, create_plan(2, "turns", round_count=2, batches_per_turn=1), tmp_path)

    second_round = batches[7:]
    assert [client_index for client_index, _ in second_round] == [0, 1, 0, 0, 0, 1, 0]
    for client_index, image_count in enumerate((70, 30)):
        paths = [path for index, batch in second_round if index == client_index for path in batch]
        assert len(paths) == len(set(paths)) == image_count


@pytest.mark.parametrize("method", ["fedavg", "turns"])
@pytest.mark.usefixtures("single_pass_rounds")
def test_interrupted_training_resumes_to_the_same_model(create_trainers, method, tmp_path):
    plan = create_plan(2, method, round_count=3, batches_per_turn=2)
    reference_trainers = create_trainers("reference")
    train_in_process(reference_trainers, plan, tmp_path / "reference")

    def interrupt_training(fraction):
        if fraction > 0.6:
            raise KeyboardInterrupt

    interrupted_trainers = create_trainers()
    interrupted_trainers[1].on_progress = interrupt_training
    with pytest.raises(KeyboardInterrupt):
        train_in_process(interrupted_trainers, plan, tmp_path / "run")

    fractions = []
    resumed_trainers = create_trainers()
    resumed_trainers[1].on_progress = fractions.append
    train_in_process(resumed_trainers, plan, tmp_path / "run")
    assert min(fractions) > 0.3
    for resumed, reference in zip(resumed_trainers, reference_trainers, strict=True):
        np.testing.assert_equal(load_saved_tensors(resumed), load_saved_tensors(reference))


@pytest.mark.parametrize("method", ["fedavg", "turns"])
@pytest.mark.usefixtures("single_pass_rounds")
def test_only_the_shared_modules_cross_the_broker(create_trainers, method, config, monkeypatch):
    messages = []
    publish = MqttClient.publish

    def record_and_publish(self, topic, payload, *args, **kwargs):
        messages.append((topic, payload))
        return publish(self, topic, payload, *args, **kwargs)

    monkeypatch.setattr(MqttClient, "publish", record_and_publish)
    monkeypatch.setattr(runners, "HEARTBEAT_INTERVAL_S", 0.5)
    trainers = create_trainers()
    client_ids = ["north", "south"]
    initialize_plant(config, client_ids)
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(join_coordinator, trainer, ClientCredentials(config, client_id))
            for trainer, client_id in zip(trainers, client_ids, strict=True)
        ]
        report = run_coordinator(config, create_plan(2, method, round_count=2, batches_per_turn=3))
        for future in futures:
            future.result()
    assert report.contributors == {"north": 70, "south": 30}

    for topic, payload in messages:
        if topic.endswith(("/status", "/notice")):
            # A notice starts with a 64-byte signature.
            text = json.dumps(json.loads(payload[64:] if "notice" in topic else payload))
            assert not [word for word in ("square", "colour", "green", "image", "wanders") if word in text]
        else:
            assert topic.endswith(("/chunk", "/want", "/call"))
    shared_names = {name for name in load_saved_tensors(trainers[0]) if name.startswith("shared.")}
    module_names = {name.split(".")[1] for name in shared_names}
    assert module_names == {"project", "norm", "detect", "aligning", "integrating"}
    transfers = [(topic, set(unpack_tensors(blob))) for topic, blob in reassemble_blobs(messages)]
    assert all(tensor_names in (shared_names, set()) for _, tensor_names in transfers)
    assert {topic.split("/", 2)[2] for topic, tensor_names in transfers if tensor_names} == {
        f"{direction}/{client_id}/chunk" for direction in ("up", "down") for client_id in client_ids
    }
    assert not config.registry_path.exists()


@pytest.mark.usefixtures("single_pass_rounds")
def test_client_failure_leaves_no_partly_trained_model(create_trainers, tmp_path):
    def fail_halfway(fraction):
        if fraction > 0.5:
            raise ModelError("The client's training diverged.")

    trainers = create_trainers()
    trainers[1].on_progress = fail_halfway
    with pytest.raises(ModelError, match=r"No model was made.*diverged"):
        train_in_process(trainers, create_plan(2, round_count=3), tmp_path)
    assert not any(trainer.model_directory.exists() for trainer in trainers)


@pytest.mark.usefixtures("single_pass_rounds")
def test_lost_checkpoint_is_reported_by_client_and_coordinator(create_trainers, config, monkeypatch):
    monkeypatch.setattr(runners, "HEARTBEAT_INTERVAL_S", 2.5)
    trainer = create_trainers()[1]
    monkeypatch.setattr(trainer, "_find_latest_checkpoint", lambda: None)
    initialize_plant(config, ["north"])
    with ThreadPoolExecutor() as executor:
        future = executor.submit(join_coordinator, trainer, ClientCredentials(config, "north"))
        with pytest.raises(QuorumError, match="No model was made for north"):
            run_coordinator(config, create_plan(1, round_count=1))
        with pytest.raises(ModelError, match="Restart all clients"):
            future.result()
