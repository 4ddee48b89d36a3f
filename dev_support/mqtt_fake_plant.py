"""The test plant on a real Mosquitto, with message loss and clock skew."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from dev_support.fake_plant import FakePlant
from fl_coordinator.transport.broker import MosquittoBroker
from fl_coordinator.transport.mqtt_connection import ConnectionSettings, MqttConnection


class _SimulatedTimeHandler:
    """Wraps a node's handler: substitutes the plant's clock, records its messages, and drops some."""

    def __init__(self, plant, name):
        self._plant = plant
        self._name = name
        self._handler = plant.bus.handlers[name]
        self.topics = self._handler.topics

    @property
    def _now_s(self):
        """The plant's monotonic time, plus this node's clock skew."""
        return self._plant.bus.now_s + self._plant.clock_skew_s.get(self._name, 0)

    def handle_connect(self, _real_now_s):
        self._handler.handle_connect(self._now_s)

    def handle_message(self, message, _real_now_s):
        self._plant.received_messages.append((self._name, message))
        if not self._plant.should_drop(self._name, message):
            self._handler.handle_message(message, self._now_s)

    def tick(self, _real_now_s):
        self._handler.tick(self._now_s)


class MqttFakePlant(FakePlant):
    """A plant on a real Mosquitto, under TLS. Its clock runs fast, and stops while a connection is down.

    Attributes:
        broker: The Mosquitto process, which the caller starts.
        connections: Each running node's MQTT connection, by name.
        received_messages: Every (receiver's name, message) so far, including the dropped ones.
        should_drop: Called with the same two values, and returns whether the message is lost.
        clock_skew_s: The offset of a node's monotonic clock, by name.
    """

    def __init__(self, config):
        super().__init__(config)
        self.broker = MosquittoBroker(self.authority, config.broker.port)
        self.connections = {}
        self.received_messages = []
        self.should_drop = lambda name, message: False
        self.clock_skew_s = {}
        self._exit_stacks = {}

    def close(self):
        """Disconnect all nodes in parallel, and stop the broker."""
        with ThreadPoolExecutor(len(self.connections)) as pool:
            pool.map(self.stop_node, list(self.connections))
        self.broker.stop()

    def stop_node(self, name):
        """Kill a node and close its connection, if it is running."""
        super().stop_node(name)
        if self.connections.pop(name, None):
            self._exit_stacks.pop(name).close()

    def _start_node(self, name, create_handler, connection_settings=None):
        """Open an MQTT connection for a new handler. Without settings, it is the coordinator's."""
        if connection_settings is None:
            credentials_path = self.config.coordinator_directory / "test-credentials.pem"
            credentials_path.write_bytes(self.authority.issue_credentials())
            host, port = self.config.broker.address
            connection_settings = ConnectionSettings(
                host, port, self.config.plant, credentials_path, ca_path=credentials_path
            )
        self.broker.reload_config()
        self._exit_stacks[name] = ExitStack()
        connection = self._exit_stacks[name].enter_context(MqttConnection(connection_settings, "Start it."))
        self.connections[name] = connection
        self.bus.handlers[name] = create_handler(connection)
        return self.bus.handlers[name]

    def _deliver_messages(self):
        """Process each connection's events, and advance the clock if all are connected."""
        for name, connection in self.connections.items():
            connection.process_events(
                _SimulatedTimeHandler(self, name), timeout_s=0.004 / len(self.connections)
            )
        if all(connection.is_connected for connection in self.connections.values()):
            self.bus.now_s += 0.1

    def _on_members_changed(self):
        """Reload the broker's ACL."""
        self.broker.reload_config()
