"""Injecting faults into a coordinator service, and observing its rounds, without patching it."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from cefhri.config.settings import Config
from cefhri.federation.client import FederatedClient
from cefhri.federation.coordinator_service import ServiceHooks, start_coordinator_service
from cefhri.federation.credentials import ClientCredentials, initialize_plant
from dev_support.fake_plant import FakeTrainer
from fl_coordinator.protocol import topics
from fl_coordinator.server.observer import RunObserver
from fl_coordinator.transport.mqtt_connection import MqttConnection
from fl_coordinator.transport.network import find_free_port

SMALL_CHUNK_BYTES = 64


class SmallChunkTransport:
    """Forwards to a transport, but makes its user split blobs into chunks of `SMALL_CHUNK_BYTES`."""

    chunk_bytes = SMALL_CHUNK_BYTES

    def __init__(self, transport):
        self._transport = transport

    def __getattr__(self, name):
        return getattr(self._transport, name)


class FaultyHandler:
    """Forwards to a handler, but drops the first chunk, duplicates the second and corrupts the third."""

    def __init__(self, handler, chunk_sizes):
        self._handler = handler
        self._chunk_sizes = chunk_sizes

    def __getattr__(self, name):
        return getattr(self._handler, name)

    def handle_message(self, message, now_s):
        deliveries = [message]
        if topics.parse_kind(message.topic) == topics.CHUNK:
            corrupted_message = message._replace(payload=message.payload[:-1])
            faults = {0: [], 1: [message, message], 2: [corrupted_message]}
            deliveries = faults.get(len(self._chunk_sizes), deliveries)
            self._chunk_sizes.append(len(message.payload))
        for delivery in deliveries:
            self._handler.handle_message(delivery, now_s)


class PhaseCounter(RunObserver):
    """Counts the completed rounds of each phase."""

    def __init__(self):
        self.counts = Counter()

    def on_round_completed(self, state, result):
        self.counts[result.task.phase] += 1


def test_run_survives_injected_chunk_faults_and_is_observed(tmp_path, caplog):
    night = {"rounds": 0, "settle_s": 0, "window": "any"}
    config = Config(data_dir=tmp_path, actions=["a", "b"], broker={"port": find_free_port()}, night=night)
    initialize_plant(config, ["press"]).close()
    credentials = ClientCredentials(config, "press")
    trainer = FakeTrainer(config.get_cell_directory("press"))
    observer = PhaseCounter()
    chunk_sizes = []
    hooks = ServiceHooks(
        wrap_transport=SmallChunkTransport,
        wrap_handler=lambda handler: FaultyHandler(handler, chunk_sizes),
        observers=[observer],
    )
    deadline_s = time.monotonic() + 60
    with (
        start_coordinator_service(config, hooks=hooks) as service,
        MqttConnection(credentials.connection_settings, "") as connection,
        ThreadPoolExecutor(1) as executor,
        closing(FederatedClient(credentials, trainer, SmallChunkTransport(connection), executor)) as client,
    ):

        def has_client_installed_version():
            assert time.monotonic() < deadline_s
            connection.process_events(client, timeout_s=0.01)
            return trainer.installed_tag.startswith("v0001")

        service.run_until(has_client_installed_version)
    assert observer.counts == {"head": 1, "check": 1, "score": 1}
    assert len(chunk_sizes) > 3
    assert max(chunk_sizes) < 2 * SMALL_CHUNK_BYTES
    assert "damaged" in caplog.text
