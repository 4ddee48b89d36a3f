"""The Mosquitto process that a coordinator runs."""

import subprocess
import sys
from pathlib import Path

import pytest

from dev_support.waiting import wait_until
from fl_coordinator.errors import NetworkError
from fl_coordinator.transport.broker import MosquittoBroker

# As /proc/net/tcp writes them.
LISTEN_STATE = "0A"
LOOPBACK_HEX = "0100007F"

START_BROKER_SCRIPT = """
import sys
from pathlib import Path
from fl_coordinator.pki.authority import CertificateAuthority
from fl_coordinator.transport.broker import MosquittoBroker
MosquittoBroker(CertificateAuthority(Path(sys.argv[1]), "plant"), int(sys.argv[2])).start()
input()
"""


def get_listening_addresses(port):
    """Return the local addresses that listen on `port`, in the hexadecimal form of /proc/net/tcp."""
    addresses = []
    for table_path in Path("/proc/net").glob("tcp*"):
        for line in table_path.read_text().splitlines():
            _, local_address, _, state, *_ = line.split()
            if local_address.endswith(f":{port:04X}") and state == LISTEN_STATE:
                addresses.append(local_address.split(":")[0])
    return addresses


def test_broker_listens_on_loopback_only(broker):
    assert get_listening_addresses(broker.port) == [LOOPBACK_HEX]


def test_only_a_remote_host_makes_the_broker_bind_all_interfaces(plant):
    def get_bind_addresses(host):
        lines = MosquittoBroker(plant.authority, 1, host).format_config().splitlines()
        return [line.split()[2:] for line in lines if "listener" in line]

    assert get_bind_addresses("localhost") == [["127.0.0.1"]]
    assert get_bind_addresses("127.0.0.2") == [["127.0.0.1"], ["127.0.0.2"]]
    assert get_bind_addresses("coordinator.example") == [[]]


def test_reload_renews_the_certificate_but_keeps_the_key(mqtt_plant, config):
    """Otherwise two overlapping reloads could pair a certificate with the wrong key."""
    credentials_path = config.coordinator_directory / "broker" / "own.pem"
    previous_pem = credentials_path.read_text()
    mqtt_plant.broker.reload_config()
    current_pem = credentials_path.read_text()
    assert current_pem != previous_pem
    assert current_pem.partition("CERTIFICATE")[0] == previous_pem.partition("CERTIFICATE")[0]


def test_port_in_use_is_named_in_the_error(broker, plant):
    with pytest.raises(NetworkError, match=f"port {broker.port} .*broker.port"):
        MosquittoBroker(plant.authority, broker.port).start()


def test_broker_exits_when_its_parent_is_killed(plant, config):
    port = config.broker.port
    command = [sys.executable, "-c", START_BROKER_SCRIPT, config.authority_path, str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as parent:
        assert wait_until(lambda: get_listening_addresses(port))
        parent.kill()
    assert wait_until(lambda: not get_listening_addresses(port))
