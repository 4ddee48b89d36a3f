"""Probing a broker through an MQTT connection."""

import pytest

from cefhri.federation.credentials import ClientCredentials, initialize_plant
from fl_coordinator.errors import NetworkError
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.transport.broker import MosquittoBroker
from fl_coordinator.transport.mqtt_connection import MqttConnection


@pytest.fixture
def authority(config):
    return initialize_plant(config, ["press"])


def probe_topic(config, topic):
    """Connect as the cell `press`, and probe the broker with an empty message on `topic`."""
    with MqttConnection(ClientCredentials(config, "press").connection_settings, "Start it.") as connection:
        connection.probe_publish(Message(topic, b""), timeout_s=30)


def test_probe_raises_only_for_a_topic_outside_the_acl(authority, config):
    with MosquittoBroker(authority, config.broker.port):
        probe_topic(config, "out/press/heartbeat")
        with pytest.raises(NetworkError, match="refused a message") as error_info:
            probe_topic(config, "out/lathe/heartbeat")
    assert "ACL" in error_info.value.hint


def test_probe_of_a_stopped_broker_raises_with_the_connections_hint(authority, config):
    with pytest.raises(NetworkError) as error_info:
        probe_topic(config, "out/press/heartbeat")
    expected_message = f"The MQTT broker at 127.0.0.1:{config.broker.port} cannot be reached."
    assert error_info.value.message == expected_message
    assert error_info.value.hint == "Start it."
