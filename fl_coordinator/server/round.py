"""One round of a training run: downloading and validating the participants' updates."""

import functools
import logging
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fl_coordinator.errors import CoordinatorError
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message, Transport
from fl_coordinator.protocol.messages import BlobReference, Task, TaskReply
from fl_coordinator.protocol.transfer import Download
from fl_coordinator.protocol.wire_model import sanitize_text
from fl_coordinator.serialization.tensors import Tensors, unpack_tensors
from fl_coordinator.strategies.phases.base import ClientUpdate, ServerPhase

# With 16 chunks each, far fewer than the 1,000 messages that Mosquitto queues for a client by default.
MAX_ACTIVE_DOWNLOADS = 32
# A download that has received nothing for this long yields its slot to a queued one.
STALL_TIMEOUT_S = 5.0
# Updates beyond this total are read from disk again when they are aggregated.
MAX_CACHED_BYTES = 100_000_000

log = logging.getLogger(__name__)


class Round:
    """Collects the updates for one task. Times are on the monotonic clock.

    Downloads go to `download_directory`, so a new round for the same task resumes them.

    Attributes:
        phase: Validates and measures the updates.
        task: What all participants are asked to do.
        client_ids: The participants.
        pending_ids: The participants that have neither delivered an update nor been excluded.
        failed_ids: The participants that replied with an error.
        notes: For the report: why a client was excluded or bounded, by client id.
    """

    def __init__(
        self,
        phase: ServerPhase[Any],
        task: Task,
        client_ids: Collection[str],
        transport: Transport,
        download_directory: Path,
        deadline_s: float,
    ) -> None:
        self.phase = phase
        self.task = task
        self.client_ids = frozenset(client_ids)
        self.pending_ids = set(client_ids)
        self.failed_ids: set[str] = set()
        self.notes: dict[str, str] = {}
        self._transport = transport
        self._download_directory = download_directory
        self._deadline_s = deadline_s
        self._max_update_bytes: int = phase.strategy.max_update_bytes
        self._queued_downloads: dict[str, Download] = {}
        self._active_downloads: dict[str, Download] = {}
        self._last_progress_s: dict[str, float] = {}
        self._clip_counts: dict[str, int] = {}
        self._updates: dict[str, ClientUpdate] = {}
        self._layout_hashes: dict[str, int] = {}
        self._received_bytes = 0

    def handle_reply(self, client_id: str, reply: TaskReply, now_s: float) -> None:
        """Start downloading the update that `reply` announces, or exclude a client that has none.

        Clients repeat their reply in every status. It counts once, and only in the round that asked for it.
        """
        if reply.task_id != self.task.id or client_id not in self.pending_ids:
            return
        if reply.blob is None:
            self.failed_ids.add(client_id)
            self.exclude_client(client_id, f"it could not do its part: {reply.error_message}")
        elif reply.blob.size_bytes > self._max_update_bytes:
            self.exclude_client(client_id, f"its update is over {self._max_update_bytes >> 20} MiB")
        else:
            self._queue_download(client_id, reply.blob, reply.clip_count, now_s)

    def receive_chunk(self, client_id: str, chunk: bytes, now_s: float) -> None:
        """Add `chunk` to the client's active download, if any. Raise ProtocolError if it is corrupted.

        The last chunk has the update validated, which accepts it or excludes the client, and frees the
        download's slot for a queued one.
        """
        if download := self._active_downloads.get(client_id):
            download.receive_chunk(chunk, now_s)
            self._last_progress_s[client_id] = now_s
            self._accept_if_complete(client_id, download)
            self._start_queued_downloads(now_s)

    def tick(self, now_s: float) -> None:
        """Request overdue chunks again, and give the slots of stalled downloads to queued ones."""
        for client_id, download in list(self._active_downloads.items()):
            if self._queued_downloads and now_s - self._last_progress_s[client_id] > STALL_TIMEOUT_S:
                self._queued_downloads[client_id] = self._active_downloads.pop(client_id)
            else:
                download.tick(now_s)
        self._start_queued_downloads(now_s)

    def reset_backoff(self, client_id: str | None = None) -> None:
        """Request missing chunks at the next tick, after an outage of one client or, with None, of all."""
        for download_client_id, download in self._active_downloads.items():
            if client_id is None or client_id == download_client_id:
                download.reset_backoff()

    def exclude_client(self, client_id: str, reason: str) -> None:
        """Discard the client's download or update, stop waiting for it, and note the clause `reason`."""
        self._queued_downloads.pop(client_id, None)
        self._active_downloads.pop(client_id, None)
        self._updates.pop(client_id, None)
        self.pending_ids.discard(client_id)
        self.add_note(client_id, f"left out, as {reason}")

    def add_note(self, client_id: str, clause: str) -> None:
        """Log and record the sentence "In a <phase> round it was `clause`." about a client."""
        note = sanitize_text(f"In a {self.task.phase} round it was {clause.rstrip('.')}.")
        self.notes[client_id] = note
        log_fields = {"event": "cell_noted", "cell": client_id, "night": self.task.run_id}
        log.warning("%s: %s", client_id, note, extra=log_fields)

    def is_ready_to_close(self, awaited_ids: Collection[str], quorum: int, now_s: float) -> bool:
        """Return whether the round has timed out or has nobody left to wait for.

        A pending client outside `awaited_ids` is waited for only while there are fewer than `quorum` updates.
        """
        if not self.pending_ids or now_s >= self._deadline_s:
            return True
        return self.pending_ids.isdisjoint(awaited_ids) and len(self._updates) >= quorum

    def close(self) -> dict[str, ClientUpdate]:
        """Return the usable updates, sorted by client id so that their arrival order has no effect."""
        for client_id in sorted(self.pending_ids):
            self.add_note(
                client_id, "left out, as it did not answer in time. Check that it is on and not busy"
            )
        self._exclude_minority_layouts()
        return dict(sorted(self._updates.items()))

    def _exclude_minority_layouts(self) -> None:
        """Exclude each update whose tensor names or shapes differ from the most common ones.

        The coordinator has no model of its own, so only the clients can say what the shapes are.
        """
        client_ids = sorted(self._updates)
        if not client_ids:
            return
        layout_counts = Counter(self._layout_hashes[client_id] for client_id in client_ids)
        majority_layout, _ = layout_counts.most_common(1)[0]
        for client_id in client_ids:
            if self._layout_hashes[client_id] != majority_layout:
                self.exclude_client(client_id, "its tensors differ in name or shape from the other cells'")

    def _queue_download(self, client_id: str, blob: BlobReference, clip_count: int, now_s: float) -> None:
        """Queue the download of `blob` unless it is under way. It replaces any other from that client."""
        previous_download = self._active_downloads.get(client_id) or self._queued_downloads.get(client_id)
        if previous_download is not None:
            if previous_download.blob == blob:
                return
            self._active_downloads.pop(client_id, None)
            for stale_path in self._download_directory.glob(f"{client_id}.*"):
                stale_path.unlink()
        self._queued_downloads[client_id] = Download(
            blob,
            self._download_directory / f"{client_id}.{blob.sha256}",
            functools.partial(_send_chunk_request, self._transport, client_id),
            self._transport.chunk_bytes,
        )
        self._clip_counts[client_id] = clip_count
        self._start_queued_downloads(now_s)

    def _start_queued_downloads(self, now_s: float) -> None:
        """Activate queued downloads, oldest first, until `MAX_ACTIVE_DOWNLOADS` are active."""
        while self._queued_downloads and len(self._active_downloads) < MAX_ACTIVE_DOWNLOADS:
            client_id = next(iter(self._queued_downloads))
            download = self._queued_downloads.pop(client_id)
            self._active_downloads[client_id] = download
            self._last_progress_s[client_id] = now_s
            download.reset_backoff()
            download.tick(now_s)
            self._accept_if_complete(client_id, download)

    def _accept_if_complete(self, client_id: str, download: Download) -> None:
        """Validate a finished download, and either store it as the client's update or exclude the client."""
        clip_count = self._clip_counts[client_id]
        try:
            data = download.read_if_complete()
            if data is None:
                return
            tensors = unpack_tensors(data, self._max_update_bytes)
            self.phase.validate_update(clip_count, tensors)
        except CoordinatorError as error:
            cause = error.message.rstrip(".")
            self.exclude_client(
                client_id, f"its update is not usable: {cause}. Check its log and cefhri version"
            )
            return
        self._received_bytes += sum(array.nbytes for array in tensors.values())
        cached_tensors = tensors if self._received_bytes < MAX_CACHED_BYTES else None
        self._updates[client_id] = ClientUpdate(
            clip_count,
            download.blob,
            self.phase.measure_update(tensors),
            functools.partial(_load_update_tensors, download, cached_tensors),
        )
        self._layout_hashes[client_id] = hash(
            frozenset((name, array.shape) for name, array in tensors.items())
        )
        del self._active_downloads[client_id]
        self.pending_ids.remove(client_id)


def _send_chunk_request(transport: Transport, client_id: str, request: bytes) -> None:
    """Send an encoded chunk request to a client.

    A method of `Round` would form a reference cycle, and the updates would wait for the garbage collector.
    """
    transport.send_message(Message(topics.format_downlink_topic(client_id, topics.CHUNK_REQUEST), request))


def _load_update_tensors(download: Download, cached_tensors: Tensors | None) -> Tensors:
    """Return `cached_tensors`, or if there are none, unpack the completed `download` again."""
    return unpack_tensors(download.read_bytes()) if cached_tensors is None else cached_tensors
