"""What a connection sends after a reconnection, to a minimal MQTT server that acknowledges nothing."""

import socket
import ssl
from contextlib import contextmanager

from cefhri.federation.credentials import ClientCredentials, initialize_plant
from dev_support.waiting import wait_until
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.transport.mqtt_connection import MqttConnection

CONNACK = b"\x20\x03\x00\x00\x00"
CLEAN_START_FLAG = 0x02
# Offsets in an MQTT 5 CONNECT packet of under 128 bytes, without properties.
CONNECT_FLAGS_OFFSET = 9
CLIENT_ID_OFFSET = 15


def test_a_reconnection_has_clean_start_and_the_same_id_and_resends_nothing(config, tmp_path):
    (tmp_path / "broker.pem").write_bytes(
        initialize_plant(config, ["press"]).issue_credentials(["127.0.0.1"])
    )
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(tmp_path / "broker.pem")

    @contextmanager
    def accept_connection():
        tcp_socket, _ = listener.accept()
        tcp_socket.settimeout(30)
        with server_context.wrap_socket(tcp_socket, server_side=True) as tls_socket:
            connect_packets.append(tls_socket.recv(1024))
            tls_socket.sendall(CONNACK)
            wait_until(lambda: connection.is_connected)
            yield tls_socket
        wait_until(lambda: not connection.is_connected)

    connect_packets = []
    with (
        socket.create_server(("127.0.0.1", config.broker.port)) as listener,
        MqttConnection(ClientCredentials(config, "press").connection_settings, "") as connection,
    ):
        listener.settimeout(30)
        for payload in (b"first", b"second"):
            with accept_connection() as tls_socket:
                connection.send_message(Message("out/press/heartbeat", payload))
                assert tls_socket.recv(1024).endswith(payload)
    first_packet, second_packet = connect_packets
    assert second_packet == first_packet
    assert second_packet[CONNECT_FLAGS_OFFSET] & CLEAN_START_FLAG
    assert second_packet[CLIENT_ID_OFFSET:].isalnum()
