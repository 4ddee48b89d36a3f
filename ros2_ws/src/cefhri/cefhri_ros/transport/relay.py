"""Endpoints with a wider network scope than their node, held by a child process in the user's environment.

A second rclpy context would not suffice. Fast DDS loads one profile for all participants of a process, and
only a profile prevents other machines from reaching the participant that carries the images.
"""

import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NamedTuple

from rclpy.node import Node

from cefhri_ros.runtime.signals import STOP_SIGNALS
from cefhri_ros.runtime.timers import create_steady_timer
from cefhri_ros.transport.endpoints import Endpoints, FlagCallbacks, LocalEndpoints, PublisherSpecs
from cefhri_ros.transport.network import ORIGINAL_ENVIRONMENT

POLL_INTERVAL_S = 0.1
STOP_TIMEOUT_S = 2.0
_RELAY_MODULE = "cefhri_ros.transport.relay_process"


class RelaySetup(NamedTuple):
    """The first item on the pipe, which tells the child what to create. Topic names are fully qualified.

    The child acknowledges it with one item. Every later item, in either direction, is `(topic, message)`.
    """

    node_name: str
    namespace: str
    publisher_specs: PublisherSpecs
    flag_topics: list[str]


def create_endpoints(
    node: Node, ros_network: str, *, publisher_specs: PublisherSpecs, flag_callbacks: FlagCallbacks
) -> Endpoints:
    """Create `RelayEndpoints` if `ros_network` is `decisions`, and otherwise `LocalEndpoints`."""
    endpoints_class = RelayEndpoints if ros_network == "decisions" else LocalEndpoints
    return endpoints_class(node, publisher_specs, flag_callbacks)


class RelayEndpoints:
    """Endpoints on the node `<name>_outward` of a child process, to which messages are relayed by a pipe.

    The constructor blocks until the child has created them. If the child dies, this process exits with an
    error.
    """

    def __init__(self, node: Node, publisher_specs: PublisherSpecs, flag_callbacks: FlagCallbacks) -> None:
        self._node = node
        # Names are resolved here, so that remappings and namespaces that are specific to `node` apply.
        self._resolved_topics = {
            topic: node.resolve_topic_name(topic) for topic in (*publisher_specs, *flag_callbacks)
        }
        self._flag_callbacks = {
            self._resolved_topics[topic]: callback for topic, callback in flag_callbacks.items()
        }
        self._send_lock = threading.Lock()
        self._pipe, child_pipe = Pipe()
        with child_pipe:
            self._process = _start_relay_process(child_pipe.fileno())
        setup = RelaySetup(
            node_name=f"{node.get_name()}_outward",
            namespace=node.get_namespace(),
            publisher_specs={self._resolved_topics[topic]: spec for topic, spec in publisher_specs.items()},
            flag_topics=list(self._flag_callbacks),
        )
        self._send_item(setup)
        self._receive_item()  # The acknowledgement.
        self._timer = create_steady_timer(node, POLL_INTERVAL_S, self._dispatch_flags)

    def publish(self, topic: str, message: Any) -> None:
        """Send `message` to the child, which publishes it on `topic`."""
        self._send_item((self._resolved_topics[topic], message))

    def close(self) -> None:
        """Close the pipe, and kill the child if it has not exited after `STOP_TIMEOUT_S`."""
        self._node.destroy_timer(self._timer)
        with self._send_lock:
            self._pipe.close()
        try:
            self._process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _dispatch_flags(self) -> None:
        """Pass each message that the child has received to the callback of its topic."""
        while self._pipe.poll():
            topic, message = self._receive_item()
            self._flag_callbacks[topic](message)

    def _send_item(self, item: object) -> None:
        """Send `item` to the child. If the child has died, it is dropped: `_receive_item` reports that."""
        with self._send_lock, suppress(ConnectionError):
            self._pipe.send(item)

    def _receive_item(self) -> Any:
        """Wait for the child's next item, or exit with an error if the child has died."""
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            topics = ", ".join(self._resolved_topics.values())
            sys.exit(f"error: The process that holds {topics} stopped with status {self._process.wait()}.")


def _start_relay_process(pipe_descriptor: int) -> subprocess.Popen[bytes]:
    """Start the child with this process's arguments, and with `pipe_descriptor` as its standard input."""
    # The child inherits the signal mask. It therefore exits only when the pipe closes, after it has
    # published the last message.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        command = [sys.executable, "-m", _RELAY_MODULE, *sys.argv[1:]]
        return subprocess.Popen(command, stdin=pipe_descriptor, env=ORIGINAL_ENVIRONMENT)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
