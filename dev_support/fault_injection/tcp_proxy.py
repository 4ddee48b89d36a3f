"""A TCP proxy on loopback that simulates network outages."""

import socket
import threading
import time
from contextlib import suppress

from fl_coordinator.protocol.limits import LOOPBACK_HOST

_BUFFER_BYTES = 1 << 16


class TcpProxy:
    """Forwards the connections that it accepts to `upstream_port`, on background threads.

    Attributes:
        port: The port on which the proxy listens.
    """

    def __init__(self, upstream_port: int) -> None:
        self._upstream_port = upstream_port
        self._listener = socket.create_server((LOOPBACK_HOST, 0))
        self.port: int = self._listener.getsockname()[1]
        self._sockets: list[socket.socket] = []
        self._outage_end_s = 0.0
        self._accept_thread = threading.Thread(target=self._accept_connections, daemon=True)
        self._accept_thread.start()

    def start_outage(self, duration_s: float) -> None:
        """Drop all connections, and refuse new ones for `duration_s`."""
        self._outage_end_s = time.monotonic() + duration_s
        self._drop_connections()

    def close(self) -> None:
        """Stop listening, and drop all connections."""
        # Unlike `close`, `shutdown` wakes the thread that is blocked in `accept`.
        _shut_down_socket(self._listener)
        self._accept_thread.join()
        self._listener.close()
        self._drop_connections()

    def _drop_connections(self) -> None:
        """Shut down both sockets of every connection, which ends its forwarding threads."""
        while self._sockets:
            _shut_down_socket(self._sockets.pop())

    def _accept_connections(self) -> None:
        """Accept connections until the listener is shut down."""
        while True:
            try:
                client_socket, _ = self._listener.accept()
            except OSError:
                return
            upstream_socket = self._connect_upstream()
            if upstream_socket is None:
                client_socket.close()
                continue
            self._sockets += [client_socket, upstream_socket]
            for source, destination in ((client_socket, upstream_socket), (upstream_socket, client_socket)):
                destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_forward_bytes, args=(source, destination), daemon=True).start()

    def _connect_upstream(self) -> socket.socket | None:
        """Connect to the upstream port. Return None during an outage, or if nothing listens there."""
        if time.monotonic() < self._outage_end_s:
            return None
        try:
            return socket.create_connection((LOOPBACK_HOST, self._upstream_port))
        except OSError:
            return None


def _forward_bytes(source: socket.socket, destination: socket.socket) -> None:
    """Copy from `source` to `destination` until either is disconnected, and shut down `destination`."""
    with suppress(OSError):
        while data := source.recv(_BUFFER_BYTES):
            destination.sendall(data)
    _shut_down_socket(destination)


def _shut_down_socket(tcp_socket: socket.socket) -> None:
    """Shut down both directions of `tcp_socket`, which may already be disconnected."""
    with suppress(OSError):
        tcp_socket.shutdown(socket.SHUT_RDWR)
