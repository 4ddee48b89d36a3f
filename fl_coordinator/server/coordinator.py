"""The coordinator's side of the protocol: client statuses come in; tasks, versions and chunks go out."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from fl_coordinator.errors import CoordinatorError, ProtocolError, RegistryError
from fl_coordinator.pki.authority import CertificateAuthority
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message, Transport
from fl_coordinator.protocol.limits import HEARTBEAT_INTERVAL_S, MAX_STATUS_BYTES
from fl_coordinator.protocol.messages import ClientStatus, ServerMessage, TaskReply, parse_version_number
from fl_coordinator.protocol.transfer import ChunkRequest, encode_chunks
from fl_coordinator.server.client_manager import ClientManager, InvalidStatus
from fl_coordinator.server.observer import RunObserver
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.server.run_controller import RunContext
from fl_coordinator.server.run_manager import RunManager
from fl_coordinator.server.status import ClientSnapshot, CoordinatorStatus
from fl_coordinator.storage.registry import ModelRegistry, StoredVersion, VersionSelection
from fl_coordinator.storage.reports import RunReport

# Work that is linear in the number of clients is done at this interval, and not for each message.
MAINTENANCE_INTERVAL_S = 0.25
RENEWAL_INTERVAL_S = 3600.0
DISK_RETRY_INTERVAL_S = 30.0
MAX_CHUNK_REQUESTS_PER_TICK = 4
# A client whose version is further ahead of the registry is wrong, and must not use up the numbers.
MAX_VERSION_NUMBER_GAP = 100_000

_UPLINK_TOPIC_FILTER = topics.format_uplink_topic(topics.ANY, topics.ANY)

log = logging.getLogger(__name__)


class Coordinator:
    """The server's state machine, a `MessageHandler`. `now_s` is always on the monotonic clock.

    Args:
        plan: What to train, and when.
        registry: Stores model versions, reports and the checkpoint.
        authority: Lists the enrolled clients, and signs the messages to them.
        transport: Sends the messages.
        clock: Returns Unix time, for the training window, certificates and reports.
        on_members_changed: Called when the members change, and hourly. It is called again if it raises.
        observers: Notified of runs and rounds.

    Attributes:
        disk_error: Set while the coordinator cannot write to its disk.
    """

    topics: tuple[str, ...] = (_UPLINK_TOPIC_FILTER,)

    def __init__(
        self,
        plan: TrainingPlan,
        registry: ModelRegistry,
        authority: CertificateAuthority,
        transport: Transport,
        *,
        clock: Callable[[], float] = time.time,
        on_members_changed: Callable[[], None] = lambda: None,
        observers: Iterable[RunObserver] = (),
    ) -> None:
        self.plan = plan
        self.registry = registry
        self.disk_error: RegistryError | None = None
        self.client_manager = ClientManager()
        self._observers = list(observers)
        context = RunContext(plan, registry, self.client_manager, transport, self._observers)
        self.run_manager = RunManager(context, clock)
        self._authority = authority
        self._transport = transport
        self._clock = clock
        self._on_members_changed = on_members_changed
        self._members = authority.get_members()
        self._are_members_stale = False
        # By client id and the blob's SHA-256, so that a repeated request replaces the earlier one.
        self._chunk_requests: dict[tuple[str, str], ChunkRequest] = {}
        self._signed_messages: dict[str, tuple[ServerMessage, bytes]] = {}
        self._config_errors: dict[str, str] = {}
        self._last_logged_errors: dict[str, str] = {}
        self._announced_state: tuple[VersionSelection, str | None] | None = None
        self._next_maintenance_s = float("-inf")
        self._next_announcement_s = float("-inf")
        self._next_renewal_s = float("-inf")
        self._last_disk_error_s = float("-inf")

    @property
    def last_report(self) -> RunReport | None:
        """The report of the latest run that has ended or was skipped."""
        return self.run_manager.last_report

    @property
    def served_model(self) -> StoredVersion | None:
        """The version that clients are to serve, or None for version 0."""
        return self.run_manager.served_model

    @property
    def is_training(self) -> bool:
        """Whether a run is in progress."""
        return self.run_manager.controller is not None

    def add_observer(self, observer: RunObserver) -> None:
        """Notify `observer` of all further events."""
        self._observers.append(observer)

    def remove_observer(self, observer: RunObserver) -> None:
        """Stop notifying `observer`. Raise ValueError if it was not added."""
        self._observers.remove(observer)

    def get_status(self, now_s: float) -> CoordinatorStatus:
        """Return a snapshot of the clients, the run in progress and the served version."""
        run_manager = self.run_manager
        clients = {
            client_id: ClientSnapshot(
                record.status,
                is_online=record.is_online(now_s),
                has_duplicate_identity=record.has_duplicate_identity(now_s),
            )
            for client_id, record in sorted(self.client_manager.records.items())
        }
        return CoordinatorStatus(
            assessments=run_manager.assess_plant(now_s).clients,
            enrolled_ids=frozenset(self.client_manager.enrolled_ids),
            clients=clients,
            active_run=run_manager.controller.get_progress() if run_manager.controller else None,
            last_report=run_manager.last_report,
            served_model=run_manager.served_model,
            served_version_number=run_manager.selection.number,
            is_pinned=run_manager.selection.is_pinned,
            blocked_reason=run_manager.scheduler.blocked_reason,
            disk_error=self.disk_error,
        )

    def is_model_delivered(self, now_s: float) -> bool:
        """Return whether every compatible online client has installed or rejected the served version."""
        if self.served_model is None:
            return True
        version = self.served_model.version
        tag = version.tag
        return all(
            tag in (status.installed_tag, status.rejected_tag)
            for status in self.client_manager.get_online_clients(now_s).values()
            if status.compatibility_hash == version.weights.compatibility_hash
        )

    def handle_connect(self, now_s: float) -> None:
        """Ask all clients for their status, and repeat whatever the outage may have lost."""
        self.client_manager.reset_timeouts(now_s)
        self._transport.send_message(Message(topics.CALL, b""))
        self._next_announcement_s = now_s
        if open_round := self.run_manager.open_round:
            open_round.reset_backoff()

    def handle_message(self, message: Message, now_s: float) -> None:
        """Process an enrolled client's status, chunk request or chunk. Log and ignore an invalid one."""
        client_id = topics.parse_client_id(message.topic)
        # The broker's ACL enforces this too, but an external broker's may be outdated.
        if client_id not in self.client_manager.enrolled_ids:
            return
        kind = topics.parse_kind(message.topic)
        try:
            with self._suspend_on_disk_error(now_s):
                if kind == topics.STATUS:
                    self._handle_status(client_id, message.payload, now_s)
                elif kind == topics.CHUNK_REQUEST:
                    self._queue_chunk_request(client_id, message.payload)
                elif kind == topics.CHUNK and (open_round := self.run_manager.open_round):
                    open_round.receive_chunk(client_id, message.payload, now_s)
        except CoordinatorError as error:
            self._log_ignored_message(client_id, str(error))

    def tick(self, now_s: float) -> None:
        """Do the periodic work: advance the run, announce its state, and send requested chunks."""
        open_round = self.run_manager.open_round
        if now_s >= self._next_maintenance_s or (open_round and not open_round.pending_ids):
            self._next_maintenance_s = now_s + MAINTENANCE_INTERVAL_S
            self._run_maintenance(now_s)
        self._announce_state(now_s)
        self._send_requested_chunks()

    def _run_maintenance(self, now_s: float) -> None:
        """Refresh the members, tick the run manager, and clear a disk error that has not recurred."""
        if not self._transport.is_connected:
            self.client_manager.reset_timeouts(now_s)
        with self._suspend_on_disk_error(now_s):
            self._refresh_members(now_s)
            self.run_manager.tick(now_s)
            has_disk_recovered = now_s > self._last_disk_error_s + 2 * DISK_RETRY_INTERVAL_S
            if has_disk_recovered or not self.registry.has_active_run():
                self.disk_error = None

    def _announce_state(self, now_s: float) -> None:
        """Message every online client, once a heartbeat and whenever the served version or task changes."""
        open_round = self.run_manager.open_round
        current_state = (self.run_manager.selection, open_round.task.id if open_round else None)
        if now_s >= self._next_announcement_s or current_state != self._announced_state:
            self._announced_state = current_state
            self._next_announcement_s = now_s + HEARTBEAT_INTERVAL_S
            self._refresh_config_errors(now_s)
            for client_id in self.client_manager.get_online_clients(now_s):
                self._send_server_message(client_id, now_s)

    def _refresh_config_errors(self, now_s: float) -> None:
        """Note how each client's config differs from the plant's, and log each new difference."""
        assessments = self.run_manager.assess_plant(now_s).clients
        previous_errors = self._config_errors
        self._config_errors = {
            client_id: client.config_error for client_id, client in assessments.items() if client.config_error
        }
        for client_id, config_error in self._config_errors.items() - previous_errors.items():
            subject = f"{client_id} is left out" if assessments[client_id].model_mismatch else client_id
            log.warning("%s: %s", subject, config_error, extra={"event": "cell_noted", "cell": client_id})

    def _queue_chunk_request(self, client_id: str, payload: bytes) -> None:
        """Queue an encoded chunk request, unless it is for a blob that is no longer offered."""
        request = ChunkRequest.decode(payload)
        if request.sha256 in self.run_manager.get_blobs():
            self._chunk_requests[client_id, request.sha256] = request

    def _send_requested_chunks(self) -> None:
        """Answer the oldest few chunk requests, and ask for another tick if more remain."""
        for client_id, sha256 in list(self._chunk_requests)[:MAX_CHUNK_REQUESTS_PER_TICK]:
            request = self._chunk_requests.pop((client_id, sha256))
            topic = topics.format_downlink_topic(client_id, topics.CHUNK)
            for chunk in encode_chunks(request, self.run_manager.get_blobs(), self._transport.chunk_bytes):
                self._transport.send_message(Message(topic, chunk))
        if self._chunk_requests:
            self._transport.request_tick()

    def _handle_status(self, client_id: str, payload: bytes, now_s: float) -> None:
        """Record an encoded status, answer a new instance at once, and pass its reply to the open round."""
        try:
            if len(payload) > MAX_STATUS_BYTES:
                raise ProtocolError(f"The status is over {MAX_STATUS_BYTES} bytes.")
            status = ClientStatus.decode(payload)
        except ProtocolError as error:
            self.client_manager.invalid_statuses[client_id] = InvalidStatus(str(error), now_s)
            raise
        is_new_instance = self.client_manager.update_status(client_id, status, now_s)
        if is_new_instance:
            self._reserve_version_numbers(status)
            self._send_server_message(client_id, now_s)
        open_round = self.run_manager.open_round
        if open_round is None or self.client_manager.records[client_id].has_duplicate_identity(now_s):
            return
        if is_new_instance:
            open_round.reset_backoff(client_id)
        if status.reply:
            open_round.handle_reply(client_id, status.reply, now_s)
        elif status.is_faulty:
            # A client that cannot start receives no task, so the round would wait for it until its deadline.
            failure = TaskReply(task_id=open_round.task.id, error_message=status.error_message)
            open_round.handle_reply(client_id, failure, now_s)

    def _reserve_version_numbers(self, status: ClientStatus) -> None:
        """Reserve the number of a client's version, which a lost or restored registry may not know."""
        number = parse_version_number(status.installed_tag) or 0
        if 0 <= number - self.registry.get_next_version_number() < MAX_VERSION_NUMBER_GAP:
            self.registry.reserve_version_number(number)

    def _create_server_message(self, client_id: str, now_s: float) -> ServerMessage:
        """Return all that one client needs to know: its version, its task, and any renewed certificate."""
        record = self.client_manager.records[client_id]
        has_duplicate_identity = record.has_duplicate_identity(now_s)
        open_round = self.run_manager.open_round
        task = None
        if open_round and client_id in open_round.client_ids and not has_duplicate_identity:
            task = open_round.phase.configure_task(open_round.task, client_id)
        member = self._members[client_id]
        has_newer_certificate = member.expiry_s > record.status.certificate_expiry_s
        return ServerMessage(
            instance_id=record.status.instance_id,
            version=self.served_model.version if self.served_model else None,
            is_forced=self.run_manager.selection.is_manual,
            task=task,
            has_duplicate_identity=has_duplicate_identity,
            renewed_certificate=member.certificate if has_newer_certificate else None,
            config_error=self._config_errors.get(client_id),
        )

    def _send_server_message(self, client_id: str, now_s: float) -> None:
        """Send a client its signed message. The signature is reused while the message is unchanged."""
        message = self._create_server_message(client_id, now_s)
        previous_message, payload = self._signed_messages.get(client_id, (None, b""))
        if message != previous_message:
            payload = self._authority.sign_message(message.encode())
            self._signed_messages[client_id] = (message, payload)
        topic = topics.format_downlink_topic(client_id, topics.SERVER_MESSAGE)
        self._transport.send_message(Message(topic, payload))

    def _log_ignored_message(self, client_id: str, reason: str) -> None:
        """Log why a client's message was ignored, unless that is the reason last logged for it."""
        if self._last_logged_errors.get(client_id) != reason:
            self._last_logged_errors[client_id] = reason
            log_fields = {"event": "ignored", "cell": client_id}
            log.warning("A message from %s was ignored: %s", client_id, reason, extra=log_fields)

    def _refresh_members(self, now_s: float) -> None:
        """Renew certificates and apply enrolments and revocations, hourly or when the authority changes."""
        if self._authority.poll_external_changes() or now_s >= self._next_renewal_s:
            self._are_members_stale = True
        if not self._are_members_stale:
            return
        # A full disk may delay a renewal, but not a revocation.
        with suppress(sqlite3.OperationalError):
            self._authority.renew_certificates(self._clock())
        previous_members = self._members
        self._members = self._authority.get_members()
        self.client_manager.enrolled_ids = {
            name for name, member in self._members.items() if member.role == "cell"
        }
        for name, previous_member in previous_members.items():
            member = self._members.get(name)
            if member is None or member.key_fingerprint != previous_member.key_fingerprint:
                self._handle_revocation(name)
        self._on_members_changed()
        self._are_members_stale = False
        self._next_renewal_s = now_s + RENEWAL_INTERVAL_S

    def _handle_revocation(self, client_id: str) -> None:
        """Delete the record of a member whose key was revoked, and exclude it from the open round."""
        self.client_manager.remove_client(client_id)
        log.info("%s's key is revoked.", client_id, extra={"event": "revoked", "cell": client_id})
        open_round = self.run_manager.open_round
        if open_round and client_id in open_round.client_ids:
            open_round.exclude_client(client_id, "its key was revoked")

    @contextmanager
    def _suspend_on_disk_error(self, now_s: float) -> Iterator[None]:
        """Catch a failed write, set `disk_error`, and suspend the run for `DISK_RETRY_INTERVAL_S`."""
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            self.run_manager.suspend_run(now_s + DISK_RETRY_INTERVAL_S)
            self._last_disk_error_s = now_s
            disk_error = RegistryError(
                f"{self.registry.path.parent} cannot be written ({error}).",
                hint="Free some space on its disk.",
            )
            if str(disk_error) != str(self.disk_error):
                log.warning("%s", disk_error, extra={"event": "disk"})
            self.disk_error = disk_error
