"""The client side of the protocol: running the coordinator's tasks and following the served model version."""

import functools
import logging
import secrets
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.federation.credentials import ClientCredentials
from cefhri.federation.jobs import JOB_ERRORS, Job, JobContext
from cefhri.federation.model_updater import ModelUpdater
from cefhri.federation.outbox import Outbox
from cefhri.federation.status_throttle import StatusThrottle
from cefhri.federation.trainer_interface import InterruptCheck, Inventory, Trainer
from cefhri.storage import paths
from fl_coordinator.pki.certificates import verify_message
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message, Transport
from fl_coordinator.protocol.limits import HEARTBEAT_INTERVAL_S, OFFLINE_TIMEOUT_S
from fl_coordinator.protocol.messages import (
    BlobReference,
    ClientStatus,
    ServerMessage,
    Task,
    TaskReply,
    hash_label_id,
)
from fl_coordinator.protocol.transfer import ChunkRequest, encode_chunks
from fl_coordinator.serialization.tensors import pack_tensors, unpack_tensors

_EMPTY_INVENTORY = Inventory(clip_count=0, labels_digest="", label_counts={})

log = logging.getLogger(__name__)


class FederatedClient:
    """A cell's `MessageHandler`: a state machine that is given messages and a monotonic time.

    The trainer computes on `executor`, so the client keeps responding while it trains.

    Attributes:
        topics: The topics to subscribe to.
        is_busy: Pauses computation while true. Any thread may set it.
        last_contact_s: The monotonic time of the last valid message from the coordinator.
    """

    def __init__(
        self, credentials: ClientCredentials, trainer: Trainer, transport: Transport, executor: Executor
    ) -> None:
        self.topics: tuple[str, ...] = (
            topics.CALL,
            topics.format_downlink_topic(credentials.name, topics.ANY),
        )
        self.is_busy = False
        self.last_contact_s = float("-inf")
        self._credentials = credentials
        self._trainer = trainer
        self._transport = transport
        self._instance_id = secrets.token_hex(8)
        self._job_context = JobContext(
            download_directory=trainer.state_directory / paths.DOWNLOAD_DIRECTORY,
            executor=executor,
            transport=transport,
            send_chunk_request=functools.partial(self._send_message, topics.CHUNK_REQUEST),
            is_paused=lambda: self.is_paused,
        )
        self._model_updater = ModelUpdater(trainer, self._job_context)

        self._server_message = ServerMessage(instance_id="")
        self._signed_server_message = b""
        self._is_coordinator_offline = False

        self._task_job: Job[Task, Outbox] | None = None
        self._outbox: Outbox | None = None
        self._outbox_path = trainer.state_directory / paths.OUTBOX_FILE

        self._inventory = _EMPTY_INVENTORY
        self._last_failure: str | None = None
        self._logged_errors: set[str] = set()
        self._status_throttle = StatusThrottle()
        self._next_status_s = float("-inf")

    @property
    def is_paused(self) -> bool:
        """Whether computation waits, because the robot is busy or the coordinator is offline."""
        return self.is_busy or self._is_coordinator_offline

    @property
    def active_task(self) -> Task | None:
        """The current task, until its reply is ready."""
        return self._task_job.request if self._task_job and not self._outbox else None

    @property
    def rejected_tag(self) -> str | None:
        """The tag of the served version, if this client has evaluated and rejected it."""
        return self._model_updater.rejected_tag

    @property
    def error_message(self) -> str | None:
        """How the config differs from the plant's, or else the cell's most serious error."""
        return self._server_message.config_error or self._get_local_error()

    def handle_connect(self, now_s: float) -> None:
        """Repeat whatever the outage may have lost."""
        self._repeat_messages(now_s)

    def handle_message(self, message: Message, now_s: float) -> None:
        """Dispatch a message from the coordinator. An invalid one is ignored, and reported in the status."""
        kind = topics.parse_kind(message.topic)
        try:
            if kind == topics.CALL:
                self._repeat_messages(now_s)
            elif kind == topics.SERVER_MESSAGE:
                self._handle_server_message(message.payload, now_s)
            elif kind == topics.CHUNK_REQUEST:
                self._send_requested_chunks(message.payload)
            elif kind == topics.CHUNK:
                for job in self._list_jobs():
                    job.receive_chunk(message.payload, now_s)
        except EXPECTED_ERRORS as error:
            self._last_failure = f"A message from the coordinator was ignored: {format_error(error)}"

    def tick(self, now_s: float) -> None:
        """Advance the model update and the task, and send the status if it is due."""
        # Without a coordinator to end the round, training would continue into production hours.
        self._is_coordinator_offline = now_s - self.last_contact_s > OFFLINE_TIMEOUT_S
        self._advance_model_update(now_s)
        if self._task_job and not self._outbox:
            self._advance_task(self._task_job, now_s)
        if now_s >= self._next_status_s:
            self._next_status_s = now_s + HEARTBEAT_INTERVAL_S
            self._send_status(now_s)
        self._log_new_errors()

    def close(self) -> None:
        """Cancel the running computations, which stop at their next interrupt check."""
        for job in self._list_jobs():
            job.cancelled.set()

    def _repeat_messages(self, now_s: float) -> None:
        """Make the next tick send the status, and repeat any chunk request."""
        self._next_status_s = now_s
        self._status_throttle.reset()
        for job in self._list_jobs():
            job.reset_backoff()

    def _handle_server_message(self, signed_payload: bytes, now_s: float) -> None:
        """Verify a signed `ServerMessage`, and adopt its task, model version and renewed certificate."""
        is_repeat = bool(signed_payload) and signed_payload == self._signed_server_message
        if not is_repeat:
            message = ServerMessage.decode(verify_message(self._credentials.ca_certificate, signed_payload))
            # A message for another instance is stale or replayed.
            if message.instance_id != self._instance_id:
                return
            self._store_server_message(message, signed_payload)
        self.last_contact_s = now_s
        message = self._server_message
        task = message.task
        is_compatible = task and task.weights.compatibility_hash == self._trainer.compatibility_hash
        self._set_task(task if is_compatible else None)
        self._model_updater.set_target(message.version, now_s, is_forced=message.is_forced)
        if message.renewed_certificate:
            self._credentials.renew_certificate(message.renewed_certificate)

    def _store_server_message(self, message: ServerMessage, signed_payload: bytes) -> None:
        """Make the verified `message` the current one, and delete the downloads that it does not refer to."""
        if message.task or message.version != self._server_message.version:
            self._last_failure = None
        self._server_message = message
        self._signed_server_message = signed_payload
        # A promoted version has the blob of the candidate that was just evaluated, which is thus reused.
        blobs = [request.weights.blob for request in (message.version, message.task) if request]
        self._job_context.delete_downloads_except(blobs)

    def _set_task(self, task: Task | None) -> None:
        """Make `task` the current task, cancelling any other, and reuse a saved reply to it."""
        if self._task_job and self._task_job.request != task:
            self._task_job.cancelled.set()
            self._task_job = None
            self._outbox = None
        if task and self._task_job is None:
            self._outbox = Outbox.load(self._outbox_path, task.id)
            self._task_job = self._job_context.create_job(task, task.weights.blob)
            if self._outbox:
                self._next_status_s = float("-inf")

    def _advance_model_update(self, now_s: float) -> None:
        """Tick the model updater, and make the status due if its update has ended."""
        was_updating = self._model_updater.job is not None
        self._model_updater.tick(now_s)
        if was_updating and self._model_updater.job is None:
            self._next_status_s = now_s

    def _advance_task(self, job: Job[Task, Outbox], now_s: float) -> None:
        """Move `job` from download to computation, or put its result or failure into the outbox."""
        task = job.request
        try:
            # A candidate is compared with the served version, so a pending model update comes first.
            packed_tensors = None if self._model_updater.job else job.poll_download(now_s)
            if packed_tensors:
                compute = functools.partial(self._compute_reply, task, packed_tensors)
                self._job_context.submit_computation(job, compute)
            elif job.future and job.future.done():
                self._outbox = job.future.result()
                self._outbox.save(self._outbox_path)
                self._last_failure = None
                self._next_status_s = now_s
        except JOB_ERRORS as error:
            cause = format_error(error)
            self._outbox = Outbox(TaskReply(task_id=task.id, error_message=cause))
            self._last_failure = f"The {task.phase} round failed on this cell: {cause}"
            self._next_status_s = now_s

    def _compute_reply(self, task: Task, packed_tensors: bytes, check_interrupt: InterruptCheck) -> Outbox:
        """Run `task` on the trainer and pack its result. This runs on the executor."""
        check_interrupt()
        result = self._trainer.run_task(task, unpack_tensors(packed_tensors), check_interrupt)
        packed_result = pack_tensors(result.tensors)
        blob = BlobReference.from_bytes(packed_result)
        return Outbox(TaskReply(task_id=task.id, clip_count=result.clip_count, blob=blob), packed_result)

    def _send_requested_chunks(self, payload: bytes) -> None:
        """Send the chunks of the outbox that the encoded `ChunkRequest` in `payload` lists."""
        if self._outbox:
            request = ChunkRequest.decode(payload)
            for chunk in encode_chunks(request, self._outbox.blobs, self._transport.chunk_bytes):
                self._send_message(topics.CHUNK, chunk)

    def _get_local_error(self) -> str | None:
        """Return why the cell cannot train, install the served version, do its task or use some clips."""
        if self._server_message.has_duplicate_identity:
            return (
                f"Another cell is {self._credentials.name} too, so neither trains. "
                "Enrol one under another name."
            )
        inventory = self._inventory
        return inventory.fault or self._model_updater.error_message or self._last_failure or inventory.warning

    def _refresh_inventory(self) -> None:
        """Read the trainer's inventory. If that fails, the error becomes the fault of an empty one."""
        try:
            self._inventory = self._trainer.get_inventory()
        except EXPECTED_ERRORS as error:
            self._inventory = _EMPTY_INVENTORY._replace(fault=format_error(error))

    def _send_status(self, now_s: float) -> None:
        """Send the client's complete state, unless it is unchanged during a round and throttled."""
        self._model_updater.verify_installed_version()
        self._refresh_inventory()
        inventory = self._inventory
        status = ClientStatus(
            instance_id=self._instance_id,
            compatibility_hash=self._trainer.compatibility_hash,
            clip_count=inventory.clip_count,
            labels_digest=inventory.labels_digest,
            class_clip_counts=_hash_keys(inventory.label_counts),
            installed_tag=self._model_updater.installed_tag,
            is_busy=self.is_busy,
            certificate_expiry_s=self._credentials.expiry_s,
            rejected_tag=self.rejected_tag,
            error_message=self._get_local_error(),
            reply=self._outbox.reply if self._outbox else None,
            settings=inventory.settings,
            withheld_clip_counts=_hash_keys(inventory.withheld_counts) or None,
            is_faulty=True if inventory.fault else None,
            forgotten_count=inventory.forgotten_count or None,
            stale_run_id=inventory.stale_run_id,
        ).encode()
        if self._status_throttle.admit_status(status, now_s, use_backoff=self._task_job is not None):
            self._send_message(topics.STATUS, status)

    def _log_new_errors(self) -> None:
        """Log each current error once, when it first appears."""
        current_errors = {text for text in (self.error_message, self._last_failure) if text is not None}
        for text in current_errors - self._logged_errors:
            log.warning("%s", text, extra={"event": "trouble"})
        self._logged_errors = current_errors

    def _list_jobs(self) -> list[Job[Any, Any]]:
        """Return the current model update job and task job, where they exist."""
        return [job for job in (self._model_updater.job, self._task_job) if job]

    def _send_message(self, kind: str, payload: bytes) -> None:
        """Publish `payload` on this client's uplink topic of the given `kind`."""
        self._transport.send_message(
            Message(topics.format_uplink_topic(self._credentials.name, kind), payload)
        )


def _hash_keys(counts: Mapping[str, int]) -> dict[str, int]:
    """Return `counts` keyed by `hash_label_id` of each action id."""
    return {hash_label_id(label_id): count for label_id, count in counts.items()}
