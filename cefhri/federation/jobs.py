"""A client's background jobs. Each downloads a blob of tensors, and then computes something from it."""

import functools
import threading
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from cefhri.errors import EXPECTED_ERRORS
from cefhri.federation.trainer_interface import InterruptCheck
from fl_coordinator.protocol.interfaces import Transport
from fl_coordinator.protocol.messages import BlobReference
from fl_coordinator.protocol.transfer import Download

# The errors that fail a job without stopping the client. Out of memory, PyTorch raises RuntimeError.
JOB_ERRORS = (*EXPECTED_ERRORS, MemoryError, RuntimeError)
PAUSE_POLL_INTERVAL_S = 0.1

_RequestT = TypeVar("_RequestT")
_ResultT = TypeVar("_ResultT")


class Job(Generic[_RequestT, _ResultT]):
    """The state of one download and of the computation that follows it.

    Attributes:
        request: What the job is for: a task to run, or a model version to install.
        future: The computation, once it has been submitted.
        cancelled: Set when the result is no longer needed. The computation stops at its next interrupt check.
    """

    def __init__(self, request: _RequestT, start_download: Callable[[], Download]) -> None:
        self.request = request
        self.future: Future[_ResultT] | None = None
        self.cancelled = threading.Event()
        self._start_download = start_download
        self._download: Download | None = None
        self._is_downloaded = False
        self._write_error: OSError | None = None

    def receive_chunk(self, chunk: bytes, now_s: float) -> None:
        """Pass `chunk` to the download, if one is active. A disk error is deferred to `poll_download`."""
        if self._download:
            try:
                self._download.receive_chunk(chunk, now_s)
            except OSError as error:
                self._write_error = error

    def reset_backoff(self) -> None:
        """Make an active download request its missing chunks at the next poll."""
        if self._download:
            self._download.reset_backoff()

    def poll_download(self, now_s: float) -> bytes | None:
        """Start or advance the download, and return the blob once, in the call that finds it complete.

        Raises:
            OSError: The blob could not be written to disk.
            ProtocolError: The blob repeatedly does not match its checksum.
        """
        if self._write_error:
            raise self._write_error
        if self._is_downloaded:
            return None
        if self._download is None:
            self._download = self._start_download()
        self._download.tick(now_s)
        blob = self._download.read_if_complete()
        if blob:
            self._is_downloaded = True
            self._download = None
        return blob


@dataclass(frozen=True)
class JobContext:
    """The resources that a client's jobs share.

    Attributes:
        download_directory: Has a file for each complete or partial blob, named by its SHA-256.
        executor: Runs the computations.
        transport: Sets the chunk size, and is asked for a tick when a computation ends.
        send_chunk_request: Sends an encoded `ChunkRequest` to the coordinator.
        is_paused: Returns whether computations must wait.
    """

    download_directory: Path
    executor: Executor
    transport: Transport
    send_chunk_request: Callable[[bytes], None]
    is_paused: Callable[[], bool]

    def create_job(self, request: _RequestT, blob: BlobReference) -> Job[_RequestT, Any]:
        """Return a job for `request`, which starts to download `blob` when it is first polled."""
        path = self.download_directory / blob.sha256
        start_download = functools.partial(
            Download, blob, path, self.send_chunk_request, self.transport.chunk_bytes
        )
        return Job(request, start_download)

    def delete_downloads_except(self, blobs: Collection[BlobReference]) -> None:
        """Delete every downloaded file that does not belong to one of `blobs`."""
        retained_names = {blob.sha256 for blob in blobs}
        for path in self.download_directory.glob("*"):
            if path.name not in retained_names:
                path.unlink()

    def submit_computation(
        self, job: Job[Any, _ResultT], compute: Callable[[InterruptCheck], _ResultT]
    ) -> None:
        """Run `compute` on the executor as `job.future`, passing it the job's interrupt check."""

        def check_interrupt() -> None:
            """Block while the client is paused, and raise CancelledError if the job is cancelled."""
            while self.is_paused() and not job.cancelled.is_set():
                job.cancelled.wait(PAUSE_POLL_INTERVAL_S)
            if job.cancelled.is_set():
                raise CancelledError

        job.future = self.executor.submit(functools.partial(compute, check_interrupt))
        job.future.add_done_callback(lambda _: self.transport.request_tick())
