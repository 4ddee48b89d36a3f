"""Inspecting the UDP sockets of a process through /proc."""

import ipaddress
import os
from pathlib import Path

_LOCAL_ADDRESS_COLUMN = 1
_INODE_COLUMN = 9


def get_bound_udp_addresses(pid):
    """Return the IPv4 addresses to which the process's UDP sockets are bound, except multicast groups."""
    open_files = {os.path.realpath(link).rpartition("/")[2] for link in Path(f"/proc/{pid}/fd").iterdir()}
    addresses = set()
    for line in Path("/proc/net/udp").read_text().splitlines()[1:]:
        columns = line.split()
        # The column has the form `<address>:<port>`, with the address in little-endian hexadecimal.
        address_hex = columns[_LOCAL_ADDRESS_COLUMN].partition(":")[0]
        address = ipaddress.IPv4Address(bytes.fromhex(address_hex)[::-1])
        if f"socket:[{columns[_INODE_COLUMN]}]" in open_files and not address.is_multicast:
            addresses.add(str(address))
    return addresses
