"""Real cells and the real coordinator, on Mosquitto."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from paho.mqtt.client import Client

from cefhri.federation.client import FederatedClient
from cefhri.federation.coordinator_service import start_coordinator_service
from cefhri.federation.credentials import ClientCredentials, initialize_plant
from cefhri.federation.trainer_interface import TrainerWrapper
from cefhri.simulation.partitioning import partition_dataset
from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage.cell import open_model_store
from cefhri.storage.importing import populate_cells
from cefhri.training.factory import create_trainer
from dev_support.waiting import wait_until
from edge_models.datasets import load_labelled_directory
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.transport.mqtt_connection import MqttConnection, compute_packet_size


class MqttPlant:
    """A coordinator and a client for each of `trainers`, on a real broker. `exit_stack` closes them."""

    def __init__(self, exit_stack, config, trainers):
        initialize_plant(config, trainers)
        plan = replace(config.build_plan(), min_client_count=len(trainers))
        self.service = exit_stack.enter_context(start_coordinator_service(config, plan))
        self.coordinator = self.service.coordinator
        self.connections = {self.coordinator: self.service.connection}
        self.clients = []
        # The cells in one process share a network, so they must compute on one thread.
        executor = exit_stack.enter_context(ThreadPoolExecutor(1))
        for cell, trainer in trainers.items():
            credentials = ClientCredentials(config, cell)
            connection = exit_stack.enter_context(
                MqttConnection(credentials.connection_settings, "Start it.")
            )
            client = FederatedClient(credentials, trainer, connection, executor)
            exit_stack.enter_context(closing(client))
            self.clients.append(client)
            self.connections[client] = connection

    def process_events(self):
        for handler, connection in self.connections.items():
            connection.process_events(handler, timeout_s=0.002)

    def run_until(self, condition):
        wait_until(condition, timeout_s=120, on_poll=self.process_events)

    def run_until_delivered(self):
        """Run until a training run has ended and every client has installed its model."""
        coordinator = self.coordinator
        self.run_until(lambda: coordinator.last_report and coordinator.is_model_delivered(time.monotonic()))


class ObservedTrainer(TrainerWrapper):
    """Calls `on_check_passed` whenever a task continues after an interrupt check."""

    def __init__(self, wrapped, on_check_passed):
        super().__init__(wrapped)
        self._on_check_passed = on_check_passed

    def run_task(self, task, tensors, check_interrupt):
        def check_and_notify():
            check_interrupt()
            self._on_check_passed()

        return super().run_task(task, tensors, check_and_notify)


@pytest.fixture
def partitions(train_dir):
    return partition_dataset(load_labelled_directory(train_dir), 3, "iid", 0)


@pytest.fixture
def cells(config, partitions):
    cells, _ = populate_cells(config, partitions)
    return cells


def load_served_model(config):
    return open_model_store(config, "cell1").load_current().model


def test_mosquitto_gives_the_simulators_model_even_if_it_restarts_during_training(
    config, cells, partitions, tmp_path
):
    with ExitStack() as exit_stack:
        plant = MqttPlant(exit_stack, config, {cell: create_trainer(config, cell) for cell in cells})
        client = plant.clients[-1]
        plant.run_until(lambda: client.active_task and client.active_task.phase == "train")
        plant.service.broker.stop()
        plant.run_until(lambda: all(connection.error_message for connection in plant.connections.values()))
        plant.service.broker.start()
        plant.run_until_delivered()

    simulated_config = config.with_overrides(data_dir=tmp_path / "simulated")
    simulated_cells, _ = populate_cells(simulated_config, partitions)
    SimulatedPlant(simulated_config, simulated_config.build_plan(), simulated_cells).run_training()
    model = load_served_model(config)
    assert model.manifest.version == 1
    for name, expected in load_served_model(simulated_config).tensors.items():
        np.testing.assert_allclose(model.tensors[name], expected, atol=1e-5)


def test_the_simulator_counts_the_bytes_that_an_mqtt_client_writes(config, broker, monkeypatch):
    send_to_socket = Client._sock_send
    byte_counts = []

    def send_and_count(client, data):
        byte_count = send_to_socket(client, data)
        byte_counts.append(byte_count)
        return byte_count

    messages = [
        Message(topics.format_uplink_topic("cell1", kind), bytes(size))
        for kind in (topics.CHUNK, topics.STATUS)
        for size in (0, 96, 97, 98, 20_000, 98_344)
    ]
    expected_bytes = sum(compute_packet_size(config.plant, message) for message in messages)
    initialize_plant(config, ["cell1"])
    with MqttConnection(ClientCredentials(config, "cell1").connection_settings, "Start it.") as connection:
        wait_until(lambda: connection.is_connected)
        monkeypatch.setattr(Client, "_sock_send", send_and_count)
        for message in messages:
            connection.send_message(message)
        wait_until(lambda: sum(byte_counts) == expected_bytes, timeout_s=10)


def test_a_busy_client_pauses_between_two_clips(config, cells):
    check_times_s = []

    def become_busy_at_third_check():
        check_times_s.append(time.monotonic())
        client.is_busy = len(check_times_s) == 3

    trainer = ObservedTrainer(create_trainer(config, "cell1"), become_busy_at_third_check)
    with ExitStack() as exit_stack:
        plant = MqttPlant(exit_stack, config, {"cell1": trainer})
        (client,) = plant.clients
        plant.run_until(lambda: client.is_busy and time.monotonic() > check_times_s[-1] + 1)
        assert len(check_times_s) == 3
        client.is_busy = False
        plant.run_until_delivered()
    assert load_served_model(config).manifest.version == 1
