"""Checking the certificates and the connection to the MQTT broker."""

import stat
import time

from cefhri.config.settings import Config
from cefhri.doctor.findings import Finding, Findings
from cefhri.federation.coordinator_service import open_authority, read_live_overview
from cefhri.federation.credentials import ClientCredentials, get_credentials_path
from cefhri.storage.retention_clock import SECONDS_PER_DAY
from fl_coordinator.pki.certificates import compute_fingerprint
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.transport.mosquitto_installation import find_mosquitto
from fl_coordinator.transport.mqtt_connection import MqttConnection
from fl_coordinator.transport.network import is_loopback

PROBE_TIMEOUT_S = 4.0
# A running plant renews a certificate long before this few days remain.
EXPIRY_WARNING_DAYS = 60


def check_authority(config: Config) -> Findings:
    """Check that the plant's certificate authority opens, and has enrolled at least one cell."""
    members = open_authority(config).get_members()
    cells = [name for name, member in members.items() if member.role == "cell"]
    if cells:
        yield Finding("ok", f"The plant's authority opens, and has enrolled {', '.join(cells)}.")
    else:
        yield Finding("warn", "No cell is enrolled.", "Run `cefhri enroll NAME` on each cell.")


def check_cell_certificate(config: Config, cell: str) -> Findings:
    """Check that `cell` is enrolled, that its key is private, and that its certificate is not near expiry."""
    if not get_credentials_path(config, cell).exists():
        yield Finding(
            "fail", f"{cell} is not enrolled, so it takes part in no night.", f"Run `cefhri enroll {cell}`."
        )
        return
    credentials = ClientCredentials(config, cell)
    if credentials.path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        yield Finding(
            "fail", f"Other users may read the key of {cell}.", f"Run `chmod 600 {credentials.path}`."
        )
    remaining_days = (credentials.expiry_s - time.time()) // SECONDS_PER_DAY
    if remaining_days < 0:
        hint = f"If the clock is right, run `cefhri enroll {cell} --replace`."
        yield Finding("fail", f"The certificate of {cell} has expired.", hint)
    elif remaining_days < EXPIRY_WARNING_DAYS:
        hint = "Run the cell and the coordinator, which renews it."
        yield Finding("warn", f"The certificate of {cell} expires in {remaining_days:.0f} days.", hint)
    else:
        fingerprint = compute_fingerprint(credentials.ca_certificate.public_key())
        yield Finding(
            "ok", f"{cell} is enrolled for {remaining_days:.0f} more days, in the plant {fingerprint}."
        )


def check_coordinator(config: Config) -> Findings:
    """Check that the coordinator is running and reports no error.

    Raises:
        NetworkError: The config has no external broker, and Mosquitto is not installed.
    """
    if not config.broker.external:
        find_mosquitto()
    overview = read_live_overview(config)
    if overview is None:
        yield Finding("fail", "The coordinator is not running.", "Start `cefhri coordinator`.")
    elif overview.error_message:
        hint = overview.error_hint or ""
        yield Finding("fail", overview.error_message.removesuffix(hint).rstrip(), hint)
    else:
        message = f"The coordinator is running, with the broker at {_format_broker_address(config)}"
        if is_loopback(config.broker.host):
            message += ", for cells on this machine only"
        yield Finding("ok", f"{message}.")


def check_broker_access(config: Config, cell: str) -> Findings:
    """Check that the broker accepts a message from `cell`. There is no finding if it is not enrolled.

    Raises:
        NetworkError: The broker is unreachable, or refuses the connection or the message.
    """
    if not get_credentials_path(config, cell).exists():
        return
    hint = "Start `cefhri coordinator`, and check `broker.host` and the firewall on that port."
    with MqttConnection(ClientCredentials(config, cell).connection_settings, hint) as connection:
        # The coordinator ignores this topic, but the broker's reply shows whether the ACL allows it.
        probe = Message(topics.format_uplink_topic(cell, topics.CALL), b"")
        connection.probe_publish(probe, PROBE_TIMEOUT_S)
    yield Finding("ok", f"The broker at {_format_broker_address(config)} admits {cell}.")


def _format_broker_address(config: Config) -> str:
    """Return the broker's address as `host:port`."""
    host, port = config.broker.address
    return f"{host}:{port}"
