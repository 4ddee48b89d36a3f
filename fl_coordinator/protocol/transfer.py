"""Transfer of a blob in checksummed chunks. The receiver requests them, and repeats lost requests.

A chunk message is a CRC-32 of the rest, the blob's SHA-256, the chunk's index, and the chunk's data.
"""

import itertools
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pydantic import Field

from fl_coordinator.errors import ProtocolError
from fl_coordinator.protocol.limits import CHUNK_BYTES
from fl_coordinator.protocol.messages import BlobReference
from fl_coordinator.protocol.wire_model import Count, Sha256, WireModel

MAX_CHUNKS_PER_REQUEST = 16
# Exponential backoff, so that a sender with a long queue does not get ever more requests.
INITIAL_RETRY_DELAY_S = 2.0
MAX_RETRY_DELAY_S = 16.0

_CRC = struct.Struct(">I")
_HEADER = struct.Struct(">32sI")
_RECEIVED_FLAG = b"\1"


class ChunkRequest(WireModel):
    """A request for some chunks of the blob that has the checksum `sha256`."""

    sha256: Sha256
    chunk_indices: tuple[Count, ...] = Field(max_length=MAX_CHUNKS_PER_REQUEST, alias="chunks")


def encode_chunks(
    request: ChunkRequest, blobs: Mapping[str, bytes], chunk_bytes: int = CHUNK_BYTES
) -> Iterator[bytes]:
    """Yield the payload of each requested chunk that exists in `blobs`, which is keyed by SHA-256."""
    blob_data = memoryview(blobs.get(request.sha256, b""))
    for index in request.chunk_indices:
        chunk_data = blob_data[index * chunk_bytes : (index + 1) * chunk_bytes]
        if chunk_data:
            header = _HEADER.pack(bytes.fromhex(request.sha256), index)
            crc = zlib.crc32(chunk_data, zlib.crc32(header))
            yield b"".join([_CRC.pack(crc), header, chunk_data])


def _decode_chunk(chunk: bytes) -> tuple[str, int, memoryview]:
    """Verify a chunk's CRC, and return its blob's SHA-256, its index and its data."""
    content = memoryview(chunk)[_CRC.size :]
    if len(content) <= _HEADER.size or _CRC.unpack_from(chunk) != (zlib.crc32(content),):
        raise ProtocolError(
            "A chunk is damaged (its CRC does not match), and will be requested again.",
            hint="If this persists, check the network connection.",
        )
    digest, index = _HEADER.unpack_from(content)
    return digest.hex(), index, content[_HEADER.size :]


class Download:
    """A resumable download of one blob into the file at `path`.

    The file holds the blob, followed by one flag byte for each chunk that has been received. A new download
    of the same blob to the same path requests only the missing chunks. `send_request` is called with each
    encoded `ChunkRequest`.
    """

    def __init__(
        self,
        blob: BlobReference,
        path: Path,
        send_request: Callable[[bytes], None],
        chunk_bytes: int = CHUNK_BYTES,
    ) -> None:
        self.blob = blob
        self._path = path
        self._send_request = send_request
        self._chunk_bytes = chunk_bytes
        self._requested_indices: set[int] = set()
        self._has_failed_checksum = False
        self.reset_backoff()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(blob.size_bytes)
            self._missing_indices = self._find_missing_indices(file.read())

    def reset_backoff(self) -> None:
        """Make the next tick send a request, as after an outage."""
        self._next_request_s = float("-inf")
        self._retry_delay_s = INITIAL_RETRY_DELAY_S

    def receive_chunk(self, chunk: bytes, now_s: float) -> None:
        """Store `chunk` if it is a missing chunk of this blob, and request more once a batch is complete.

        Raises:
            ProtocolError: If the chunk's CRC or length is wrong.
        """
        sha256, index, chunk_data = _decode_chunk(chunk)
        if sha256 != self.blob.sha256 or index not in self._missing_indices:
            return
        expected_bytes = min(self._chunk_bytes, self.blob.size_bytes - index * self._chunk_bytes)
        if len(chunk_data) != expected_bytes:
            raise ProtocolError(
                f"A chunk has the wrong length: {len(chunk_data)} bytes, expected {expected_bytes}.",
                hint="Run the same cefhri on every machine.",
            )
        self._write_chunk(index, chunk_data)
        del self._missing_indices[index]
        self._requested_indices.discard(index)
        self._retry_delay_s = INITIAL_RETRY_DELAY_S
        self._next_request_s = now_s + INITIAL_RETRY_DELAY_S if self._requested_indices else now_s
        self.tick(now_s)

    def tick(self, now_s: float) -> None:
        """Request the next batch of missing chunks, if a request is due."""
        if not self._missing_indices or now_s < self._next_request_s:
            return
        indices = tuple(itertools.islice(self._missing_indices, MAX_CHUNKS_PER_REQUEST))
        self._requested_indices = set(indices)
        self._next_request_s = now_s + self._retry_delay_s
        self._retry_delay_s = min(2 * self._retry_delay_s, MAX_RETRY_DELAY_S)
        self._send_request(ChunkRequest(sha256=self.blob.sha256, chunk_indices=indices).encode())

    def read_bytes(self) -> bytes:
        """Read the blob from the file, without verifying it."""
        with self._path.open("rb") as file:
            return file.read(self.blob.size_bytes)

    def read_if_complete(self) -> bytes | None:
        """Return the blob if it is complete and matches its checksum, otherwise None.

        A power failure can corrupt the file, so the first mismatch only restarts the download.

        Raises:
            ProtocolError: If the checksum does not match for the second time.
        """
        if self._missing_indices:
            return None
        data = self.read_bytes()
        if BlobReference.from_bytes(data) == self.blob:
            return data
        self._path.write_bytes(b"")
        self._missing_indices = self._find_missing_indices(b"")
        self.reset_backoff()
        if self._has_failed_checksum:
            raise ProtocolError("The downloaded blob does not match its SHA-256 checksum.")
        self._has_failed_checksum = True
        return None

    def _write_chunk(self, index: int, chunk_data: memoryview) -> None:
        """Write a chunk's data to the file, and only then set its flag."""
        with self._path.open("r+b") as file:
            file.seek(index * self._chunk_bytes)
            file.write(chunk_data)
            file.flush()
            os.pwrite(file.fileno(), _RECEIVED_FLAG, self.blob.size_bytes + index)

    def _find_missing_indices(self, flags: bytes) -> dict[int, None]:
        """Return the indices of the chunks whose flag is not set, as an ordered set."""
        chunk_count = math.ceil(self.blob.size_bytes / self._chunk_bytes)
        return {index: None for index in range(chunk_count) if flags[index : index + 1] != _RECEIVED_FLAG}
