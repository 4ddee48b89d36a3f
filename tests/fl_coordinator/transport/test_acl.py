"""Who can connect to a real Mosquitto, and which messages each member receives."""

import socket
import ssl
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest

from cefhri.federation.credentials import ClientCredentials, enroll_local_cell, initialize_plant
from fl_coordinator.pki import certificates
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.protocol.limits import MAX_MESSAGE_BYTES
from fl_coordinator.transport.mqtt_connection import MqttConnection

MQTT_CONNECT_PACKET = b"\x10\x0c\x00\x04MQTT\x04\x02\x00\x3c\x00\x00"
MQTT_ACCEPTED_PACKET = b"\x20\x02\x00\x00"


class Subscriber:
    """A message handler that subscribes to every topic, and records the topics that it receives."""

    topics = ("#",)

    def __init__(self, plant, connection):
        self.connection = connection
        self.received_topics = []
        self._plant = plant

    def handle_connect(self, now_s):
        pass

    def handle_message(self, message, now_s):
        self.received_topics.append(message.topic)

    def tick(self, now_s):
        pass

    def wait_until(self, condition):
        """Step the plant and this subscriber until `condition()` is true."""

        def poll_condition():
            self.connection.process_events(self, timeout_s=0)
            return condition()

        self._plant.wait_until(poll_condition)


@pytest.fixture
def connect_subscriber(mqtt_plant):
    """A function that starts a Subscriber, and returns it one second after it has connected or failed."""

    def connect(settings):
        connection = exit_stack.enter_context(MqttConnection(settings, "Give up."))
        subscriber = Subscriber(mqtt_plant, connection)
        subscriber.wait_until(lambda: connection.is_connected or connection.error_message)
        end_s = mqtt_plant.bus.now_s + 1
        subscriber.wait_until(lambda: mqtt_plant.bus.now_s > end_s)
        return subscriber

    with ExitStack() as exit_stack:
        yield connect


def is_accepted_without_certificate(address, tls_context):
    """Return whether the broker accepts a CONNECT over plain TCP or, with `tls_context`, over TLS."""
    with suppress(OSError), ExitStack() as exit_stack:
        connection = exit_stack.enter_context(socket.create_connection(address, timeout=5))
        if tls_context:
            tls_connection = tls_context.wrap_socket(connection, server_hostname="127.0.0.1")
            connection = exit_stack.enter_context(tls_connection)
        connection.sendall(MQTT_CONNECT_PACKET)
        return connection.recv(len(MQTT_ACCEPTED_PACKET)) == MQTT_ACCEPTED_PACKET
    return False


def test_cell_can_neither_read_nor_write_another_cells_topics(mqtt_plant, connect_subscriber, config):
    enroll_local_cell(config, mqtt_plant.authority, "other")
    trainer = mqtt_plant.add_client("press")
    trainer.stalled_phases = ("head",)
    other_cell = connect_subscriber(ClientCredentials(config, "other").connection_settings)
    for topic in ("up/press/status", "down/press/notice", "out/press/status", "call"):
        other_cell.connection.send_message(Message(topic, b"forged"))
    other_cell.wait_until(lambda: other_cell.connection.error_message)
    assert "Not authorized" in other_cell.connection.error_message
    mqtt_plant.restart_coordinator()
    trainer.stalled_phases = ()
    other_cell.wait_until(lambda: mqtt_plant.reports)
    assert set(other_cell.received_topics) == {"call"}
    assert b"forged" not in [message.payload for _, message in mqtt_plant.received_messages]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_revoked_key_receives_nothing_on_its_open_connection(mqtt_plant, config, is_replaced):
    revoked_trainer = mqtt_plant.add_client("press", delta=9)
    other_trainer = mqtt_plant.add_client("lathe")
    revoked_trainer.stalled_phases = other_trainer.stalled_phases = ("head",)
    mqtt_plant.wait_until(lambda: revoked_trainer.client.active_task)
    if is_replaced:
        enroll_local_cell(config, mqtt_plant.authority, "press", replace=True)
    else:
        mqtt_plant.authority.revoke_member("press")
    connection = mqtt_plant.connections["press"]
    mqtt_plant.wait_until(lambda: connection.error_message)
    assert "revoked" in connection.error_message
    mqtt_plant.received_messages.clear()
    revoked_trainer.stalled_phases = other_trainer.stalled_phases = ()
    assert mqtt_plant.run_training().contributors == {"lathe": 10}
    assert mqtt_plant.served_weight == 1
    assert connection.is_connected
    for receiver, message in mqtt_plant.received_messages:
        assert receiver != "press"
        assert "/press/" not in message.topic


def test_failed_acl_write_is_retried_immediately(plant):
    call_times_s = []

    def write_acl():
        call_times_s.append(plant.bus.now_s)
        if len(call_times_s) == 1:
            raise OSError("full")

    plant._on_members_changed = write_acl
    plant.restart_coordinator()
    plant.run_for(10)
    assert len(call_times_s) == 2
    assert plant.coordinator.disk_error is None


def test_client_without_a_certificate_of_this_plant_cannot_connect(
    mqtt_plant, connect_subscriber, config, tmp_path
):
    mqtt_plant.add_client("press")
    other_config = config.with_overrides(data_dir=tmp_path / "other")
    initialize_plant(other_config, ["press"])
    other_settings = ClientCredentials(other_config, "press").connection_settings
    ca_path = ClientCredentials(config, "press").path
    assert "is not trusted" in connect_subscriber(other_settings).connection.error_message
    assert not connect_subscriber(replace(other_settings, ca_path=ca_path)).connection.is_connected
    for tls_context in (None, ssl.create_default_context(cafile=ca_path)):
        assert not is_accepted_without_certificate(config.broker.address, tls_context)


def test_reader_receives_predictions_and_nothing_else(mqtt_plant, connect_subscriber, config, tmp_path):
    key = certificates.generate_key()
    request_pem = certificates.encode_pem(certificates.create_signing_request(key, "plant", "plc"))
    member = mqtt_plant.authority.sign_request(request_pem, "reader")
    credentials_path = tmp_path / "plc.pem"
    credentials_path.write_bytes(certificates.encode_pem(key) + member.certificate.encode())
    mqtt_plant.add_client("press")
    cell_settings = ClientCredentials(config, "press").connection_settings
    reader = connect_subscriber(replace(cell_settings, credentials_path=credentials_path))
    reader.connection.send_message(Message("up/plc/status", b"{}"))
    mqtt_plant.connections["press"].send_message(Message("out/press/action", b"{}"))
    reader.wait_until(lambda: mqtt_plant.reports and reader.connection.error_message)
    assert reader.received_topics == ["out/press/action"]


def test_oversized_message_is_delivered_to_nobody(mqtt_plant):
    mqtt_plant.add_client("press")
    mqtt_plant.wait_for_phase("head")
    mqtt_plant.connections["press"].send_message(Message("up/press/chunk", bytes(2 * MAX_MESSAGE_BYTES)))
    assert mqtt_plant.run_training().outcome == "promoted"
    assert max(len(message.payload) for _, message in mqtt_plant.received_messages) < MAX_MESSAGE_BYTES
