"""Helpers for local addresses and ports."""

import ipaddress
import socket

from fl_coordinator.protocol.limits import LOOPBACK_HOST


def find_free_port() -> int:
    """Return a TCP port that is unused on loopback at the time of the call."""
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost". No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
