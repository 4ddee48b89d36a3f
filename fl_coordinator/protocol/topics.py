"""The MQTT topics. Except for `get_topic_prefix`, all are relative to the plant's prefix.

| Topic                      | Direction                                                |
|----------------------------|----------------------------------------------------------|
| `call`                     | The coordinator asks every client to send its status.    |
| `up/<client>/<kind>`       | From a client to the coordinator.                        |
| `down/<client>/<kind>`     | From the coordinator to a client.                        |
| `out/<client>/<subtopic>`  | A cell's predictions, for readers such as a PLC.         |
"""

CALL = "call"

# The kinds of message. A kind is the last level of its topic.
STATUS = "status"
SERVER_MESSAGE = "notice"
CHUNK_REQUEST = "want"
CHUNK = "chunk"
HEARTBEAT = "heartbeat"

# MQTT's wildcards for one level, and for all remaining levels.
ANY = "+"
ANY_SUBTREE = "#"

ALL_OUTPUTS = f"out/{ANY_SUBTREE}"


def get_topic_prefix(plant: str) -> str:
    """Return the prefix of all topics of `plant`, with a trailing slash."""
    return f"cefhri/{plant}/"


def format_uplink_topic(client_id: str, kind: str) -> str:
    """Return the topic on which a client sends messages of `kind` to the coordinator."""
    return f"up/{client_id}/{kind}"


def format_downlink_topic(client_id: str, kind: str) -> str:
    """Return the topic on which the coordinator sends messages of `kind` to a client."""
    return f"down/{client_id}/{kind}"


def format_output_topic(client_id: str, subtopic: str) -> str:
    """Return the topic on which a cell publishes `subtopic` to readers."""
    return f"out/{client_id}/{subtopic}"


def parse_client_id(topic: str) -> str:
    """Return the client id in an uplink, downlink or output topic."""
    return topic.split("/")[1]


def parse_kind(topic: str) -> str:
    """Return the kind of message that `topic` carries, which is its last level."""
    return topic.rpartition("/")[2]
