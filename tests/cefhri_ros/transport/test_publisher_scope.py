"""Detecting a publisher's network scope. The sockets imitate a participant's, and send nothing."""

import os
import socket
import subprocess

import pytest

from cefhri_ros.transport.publisher_scope import detect_publisher_scope


def make_fast_dds_gid(pid, host_id=b"hh"):
    return b"\x01\x0f" + host_id + (pid & 0xFFFF).to_bytes(2, "little")


def get_multicast_port(domain_id):
    return 7400 + 250 * domain_id


@pytest.mark.parametrize(
    ("address", "port_offset", "expected_scope"),
    [("", 0, "subnet"), ("", 10, "interfaces"), ("127.0.0.1", 10, "loopback")],
)
def test_the_scope_follows_from_the_bound_sockets(address, port_offset, expected_scope):
    domain_id = 230  # No other test uses it.
    gid = make_fast_dds_gid(os.getpid())
    with socket.socket(type=socket.SOCK_DGRAM) as participant_socket:
        participant_socket.bind((address, get_multicast_port(domain_id) + port_offset))
        assert detect_publisher_scope(gid, gid, domain_id) == expected_scope
    assert detect_publisher_scope(gid, gid, domain_id) == "unknown"
    other_host_gid = make_fast_dds_gid(os.getpid(), host_id=b"zz")
    assert detect_publisher_scope(gid, other_host_gid, domain_id) == "elsewhere"


def test_a_socket_that_a_publisher_has_inherited_is_ignored():
    domain_id = 231
    with socket.socket(type=socket.SOCK_DGRAM) as launcher_socket:
        launcher_socket.bind(("127.0.0.1", get_multicast_port(domain_id)))
        with subprocess.Popen("cat", stdin=subprocess.PIPE, pass_fds=[launcher_socket.fileno()]) as child:
            gid = make_fast_dds_gid(child.pid)
            assert detect_publisher_scope(gid, gid, domain_id) == "unknown"
