"""Telling the coordinator why a cell's trainer cannot start, so that the cell is not merely absent."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.federation.credentials import ClientCredentials
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.protocol.messages import ClientStatus
from fl_coordinator.transport.mqtt_connection import MqttConnection

PUBLISH_TIMEOUT_S = 3.0


@contextmanager
def report_startup_failure(credentials: ClientCredentials) -> Iterator[None]:
    """Send an expected error of the block as one faulty status, if the broker answers, and raise it again."""
    try:
        yield
    except EXPECTED_ERRORS as error:
        status = ClientStatus(
            instance_id=secrets.token_hex(8),
            compatibility_hash="",
            clip_count=0,
            labels_digest="",
            installed_tag="",
            is_busy=False,
            certificate_expiry_s=credentials.expiry_s,
            error_message=f"Its trainer cannot start: {format_error(error)}",
            is_faulty=True,
        )
        message = Message(topics.format_uplink_topic(credentials.name, topics.STATUS), status.encode())
        with suppress(*EXPECTED_ERRORS), MqttConnection(credentials.connection_settings, "") as connection:
            connection.probe_publish(message, PUBLISH_TIMEOUT_S)
        raise
