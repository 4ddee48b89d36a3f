"""The child process of `RelayEndpoints`. Its standard input is a duplex pipe to the parent."""

import functools
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import Parameter

from cefhri_ros.transport.endpoints import LocalEndpoints
from cefhri_ros.transport.relay import RelaySetup

SPIN_TIMEOUT_S = 0.1


def main() -> None:
    """Relay messages until the parent closes the pipe."""
    # These are the parent's arguments, so that its security enclave and log levels apply.
    rclpy.init(args=sys.argv, signal_handler_options=rclpy.SignalHandlerOptions.NO)
    try:
        with suppress(EOFError, ConnectionError):
            _relay_messages()
    finally:
        rclpy.try_shutdown()


def _relay_messages() -> None:
    """Create the endpoints that the parent requests, and copy messages between them and the pipe."""
    pipe = Connection(sys.stdin.fileno())
    setup: RelaySetup = pipe.recv()

    def forward_message(topic: str, message: object) -> None:
        pipe.send((topic, message))

    node = _create_minimal_node(setup.node_name, setup.namespace)
    flag_callbacks = {topic: functools.partial(forward_message, topic) for topic in setup.flag_topics}
    endpoints = LocalEndpoints(node, setup.publisher_specs, flag_callbacks)
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    pipe.send("ready")
    # Without subscriptions there is nothing to spin, so the loop blocks on the pipe.
    poll_timeout_s = 0 if setup.flag_topics else None
    while True:
        if pipe.poll(poll_timeout_s):
            topic, message = pipe.recv()
            endpoints.publish(topic, message)
        else:
            executor.spin_once(timeout_sec=SPIN_TIMEOUT_S)


def _create_minimal_node(name: str, namespace: str) -> Node:
    """Create a node without any of the default topics and services, which the network would reach too."""
    node = Node(
        name,
        namespace=namespace,
        use_global_arguments=False,
        enable_rosout=False,
        start_parameter_services=False,
        parameter_overrides=[Parameter("start_type_description_service", value=False)],
    )
    # No option disables /parameter_events.
    for publisher in list(node.publishers):
        node.destroy_publisher(publisher)
    return node


if __name__ == "__main__":
    main()
