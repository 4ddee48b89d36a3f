"""A connection with `max_delay_s`, when the broker stalls or a reader reconnects."""

import signal
import socket
import ssl
import time
from contextlib import contextmanager

import pytest
from paho.mqtt import client as mqtt

from cefhri.federation.credentials import ClientCredentials, initialize_plant
from dev_support.waiting import wait_until
from fl_coordinator.pki import certificates
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.transport.broker import MosquittoBroker
from fl_coordinator.transport.mqtt_connection import MqttConnection

MAX_DELAY_S = 1
HEARTBEAT_TOPIC = "out/press/heartbeat"
ACTION_TOPIC = "out/press/action"


@pytest.fixture
def running_broker(config, tmp_path):
    """A broker for the cell `press`, and for a reader whose credentials are in reader.pem."""
    authority = initialize_plant(config, ["press"])
    key = certificates.generate_key()
    request = certificates.create_signing_request(key, config.plant, "plc")
    member = authority.sign_request(certificates.encode_pem(request), role="reader")
    (tmp_path / "reader.pem").write_bytes(certificates.encode_pem(key) + member.certificate.encode())
    with MosquittoBroker(authority, config.broker.port) as broker:
        yield broker


@pytest.fixture
def connection(config, running_broker):
    with MqttConnection(
        ClientCredentials(config, "press").connection_settings, "", None, MAX_DELAY_S
    ) as connection:
        wait_until(lambda: connection.is_connected)
        yield connection


@contextmanager
def connect_reader(port, credentials_path):
    """Subscribe with a persistent session and QoS 1, and yield the list of received payloads."""
    tls_context = ssl.create_default_context(cafile=credentials_path)
    tls_context.load_cert_chain(credentials_path)
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "plc", clean_session=False)
    client.tls_set_context(tls_context)
    payloads, subscriptions = [], []
    client.on_message = lambda _client, _userdata, message: payloads.append(message.payload)
    client.on_subscribe = lambda *arguments: subscriptions.append(arguments)
    client.connect("127.0.0.1", port)
    client.subscribe("cefhri/plant/out/#", qos=1)
    client.loop_start()
    try:
        wait_until(lambda: subscriptions)
        yield payloads
    finally:
        client.disconnect()
        client.loop_stop()


def test_a_reader_with_a_persistent_session_gets_no_old_heartbeat(connection, running_broker, tmp_path):
    with connect_reader(running_broker.port, tmp_path / "reader.pem"):
        pass
    connection.probe_publish(Message(HEARTBEAT_TOPIC, b"old"), timeout_s=30)
    # Mosquitto counts whole seconds.
    time.sleep(MAX_DELAY_S + 1.2)
    with connect_reader(running_broker.port, tmp_path / "reader.pem") as payloads:
        connection.send_message(Message(ACTION_TOPIC, b"new"))
        wait_until(lambda: b"new" in payloads)
    assert payloads == [b"new"]


def test_nothing_queues_behind_an_overdue_heartbeat(connection, running_broker, tmp_path):
    with connect_reader(running_broker.port, tmp_path / "reader.pem") as payloads:
        running_broker._process.send_signal(signal.SIGSTOP)
        try:
            connection.send_message(Message(HEARTBEAT_TOPIC, b"unacknowledged"))
            for topic in (HEARTBEAT_TOPIC, ACTION_TOPIC):
                time.sleep(0.6 * MAX_DELAY_S)
                connection.send_message(Message(topic, b"late"))
            assert "does not answer" in connection.error_message
        finally:
            running_broker._process.send_signal(signal.SIGCONT)
        wait_until(lambda: connection.send_message(Message(ACTION_TOPIC, b"new")) or b"new" in payloads)
    assert b"late" not in payloads
    assert connection.error is None


def test_the_kernel_retransmits_for_at_most_the_delay(connection):
    timeout_ms = connection._client.socket().getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
    assert timeout_ms == 1000 * MAX_DELAY_S
