"""The hints for an external broker's certificate, which OpenSSL's command issues."""

import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pytest

from cefhri.federation.credentials import ClientCredentials, initialize_plant
from dev_support.waiting import wait_until
from fl_coordinator.transport.mqtt_connection import MqttConnection

KEY_OPTIONS = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
CA_KEY_USAGE = "-addext keyUsage=critical,keyCertSign"
BROKER_EXTENSIONS = "subjectAltName=IP:127.0.0.1\nauthorityKeyIdentifier=keyid"
needs_strict_checks = pytest.mark.skipif(sys.version_info < (3, 13), reason="needs VERIFY_X509_STRICT")


@pytest.mark.parametrize(
    ("ca_options", "broker_extensions", "expected_text"),
    [
        pytest.param("", BROKER_EXTENSIONS, "keyUsage=critical,keyCertSign", marks=needs_strict_checks),
        pytest.param(
            CA_KEY_USAGE, BROKER_EXTENSIONS.replace("keyid", "none"), "RFC 5280", marks=needs_strict_checks
        ),
        (CA_KEY_USAGE, "authorityKeyIdentifier=keyid", "subjectAltName"),
        # The handshake succeeds.
        (CA_KEY_USAGE, BROKER_EXTENSIONS, "closed the connection"),
    ],
)
def test_a_refused_certificate_is_explained(config, tmp_path, ca_options, broker_extensions, expected_text):
    (tmp_path / "extensions").write_text(broker_extensions)
    for command in (
        f"req -x509 -extensions v3_ca {KEY_OPTIONS} {ca_options} -subj /CN=ca -keyout ca.key -out ca.crt",
        f"req -new {KEY_OPTIONS} -subj /CN=broker -keyout broker.key -out broker.csr",
        "x509 -req -in broker.csr -CA ca.crt -CAkey ca.key -extfile extensions -out broker.crt",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, capture_output=True, check=True)
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(tmp_path / "broker.crt", tmp_path / "broker.key")
    initialize_plant(config, ["press"])
    settings = replace(ClientCredentials(config, "press").connection_settings, ca_path=tmp_path / "ca.crt")
    with (
        socket.create_server(("127.0.0.1", settings.port)) as listener,
        MqttConnection(settings, "") as connection,
    ):
        with (
            suppress(OSError),
            server_context.wrap_socket(listener.accept()[0], server_side=True) as tls_socket,
        ):
            tls_socket.recv(1024)
        assert expected_text in wait_until(lambda: connection.error_message)
