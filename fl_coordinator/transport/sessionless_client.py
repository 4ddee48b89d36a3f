"""A paho client that carries no message over from one connection to the next."""

import secrets

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion

# Every broker must accept an id of up to 23 alphanumeric characters.
_CLIENT_ID_BYTES = 11


class SessionlessClient(mqtt.Client):
    """An MQTT 5 client with a random id.

    The id is the same for each reconnection, so the broker closes a half-open predecessor at once, and does
    not publish its will while the new connection is up.
    """

    def __init__(self) -> None:
        client_id = secrets.token_hex(_CLIENT_ID_BYTES)
        super().__init__(CallbackAPIVersion.VERSION2, client_id, protocol=MQTTProtocolVersion.MQTTv5)

    def discard_unacknowledged_messages(self) -> None:
        """Drop the QoS 1 messages of the last connection. Call it from `on_pre_connect`.

        paho would resend them even after a Clean Start, and has no public method that prevents it.
        """
        with self._out_message_mutex:
            for message in self._out_messages.values():
                message.info.rc = MQTTErrorCode.MQTT_ERR_CONN_LOST
            self._out_messages.clear()


def is_in_flight(publication: mqtt.MQTTMessageInfo | None) -> bool:
    """Return whether `publication` has been neither acknowledged nor dropped."""
    try:
        return publication is not None and not publication.is_published()
    except (RuntimeError, ValueError):
        return False
