"""Detecting from where a publisher can be reached, by inspecting the UDP sockets of its process."""

import ipaddress
from contextlib import suppress

import psutil

from cefhri.doctor.camera import NetworkScope

# RTPS assigns each domain this many ports, from the base. The first receives the subnet's multicast.
RTPS_BASE_PORT = 7400
RTPS_PORTS_PER_DOMAIN = 250

# Fast DDS starts a GID with two bytes each for the vendor, the host, and the low 16 bits of the process id.
_VENDOR_BYTES = slice(0, 2)
_HOST_BYTES = slice(2, 4)
_PID_BYTES = slice(4, 6)
_PID_MASK = 0xFFFF
_FAST_DDS_VENDOR_ID = b"\x01\x0f"

_SocketAddress = tuple[str, int]


def detect_publisher_scope(publisher_gid: bytes, local_gid: bytes, domain_id: int) -> NetworkScope:
    """Return the network scope of a publisher, which is "unknown" unless both sides use Fast DDS.

    Args:
        publisher_gid: The publisher's endpoint GID.
        local_gid: The GID of any endpoint of this process, which identifies this host.
        domain_id: The ROS domain of both.
    """
    if any(gid[_VENDOR_BYTES] != _FAST_DDS_VENDOR_ID for gid in (publisher_gid, local_gid)):
        return "unknown"
    multicast_port = RTPS_BASE_PORT + RTPS_PORTS_PER_DOMAIN * domain_id
    domain_ports = range(multicast_port, multicast_port + RTPS_PORTS_PER_DOMAIN)
    for pid in _list_matching_pids(publisher_gid):
        with suppress(psutil.Error):
            addresses = _list_participant_addresses(psutil.Process(pid), domain_ports)
            if addresses:
                return _classify_addresses(addresses, multicast_port)
    return "unknown" if publisher_gid[_HOST_BYTES] == local_gid[_HOST_BYTES] else "elsewhere"


def _list_matching_pids(gid: bytes) -> list[int]:
    """Return the ids of the local processes that may have created `gid`."""
    pid_low_bits = int.from_bytes(gid[_PID_BYTES], "little")
    return [pid for pid in psutil.pids() if pid & _PID_MASK == pid_low_bits]


def _list_participant_addresses(process: psutil.Process, domain_ports: range) -> list[_SocketAddress]:
    """Return the addresses with a port in `domain_ports` that `process` itself has bound."""
    # A node inherits the sockets of `ros2 launch`, but never reads them.
    addresses = _get_udp_addresses(process) - _get_udp_addresses(process.parent())
    return [(ip, port) for ip, port in addresses if port in domain_ports]


def _get_udp_addresses(process: psutil.Process | None) -> set[_SocketAddress]:
    """Return the local addresses of the UDP sockets of `process`, or an empty set if access is denied."""
    if process is None:
        return set()
    try:
        return {connection.laddr for connection in process.net_connections("udp") if connection.laddr}
    except psutil.AccessDenied:
        return set()


def _classify_addresses(addresses: list[_SocketAddress], multicast_port: int) -> NetworkScope:
    """Return the scope of a participant whose sockets are bound to `addresses`."""
    exposed_ports = {port for ip, port in addresses if not _is_local_binding(ip)}
    if multicast_port in exposed_ports:
        return "subnet"
    return "interfaces" if exposed_ports else "loopback"


def _is_local_binding(ip: str) -> bool:
    """Return whether a participant that is restricted to loopback binds sockets to `ip`.

    Such a participant binds the multicast group's address, where an unrestricted one binds the wildcard.
    """
    address = ipaddress.ip_address(ip)
    return address.is_loopback or address.is_multicast
