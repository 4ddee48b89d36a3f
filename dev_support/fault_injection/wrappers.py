"""Wrappers of a transport, a message handler and the system clock, which inject faults into a process."""

import ctypes
import multiprocessing
import os
import signal
import time

from dev_support.fault_injection.faults import CHUNK_FAULTS, FaultKind
from fl_coordinator.protocol import topics
from fl_coordinator.protocol.interfaces import Message, MessageHandler, Transport

# With the default size, each update of a tiny model would fit in one chunk.
SMALL_CHUNK_BYTES = 1024
_NO_FAULT = -1


class SmallChunkTransport:
    """A `Transport` that forwards to `wrapped`, and makes its user split blobs into small chunks."""

    chunk_bytes = SMALL_CHUNK_BYTES

    def __init__(self, wrapped: Transport) -> None:
        self._wrapped = wrapped

    @property
    def is_connected(self) -> bool:
        """Whether the wrapped transport is connected."""
        return self._wrapped.is_connected

    def send_message(self, message: Message) -> None:
        """Send `message` through the wrapped transport."""
        self._wrapped.send_message(message)

    def request_tick(self) -> None:
        """Request a tick from the wrapped transport."""
        self._wrapped.request_tick()


class PendingChunkFault:
    """Shared memory through which the supervisor passes one of `CHUNK_FAULTS` to a worker process.

    It has no lock, because a worker can be killed at any time and would never release one.
    """

    def __init__(self) -> None:
        self._fault_index = multiprocessing.RawValue(ctypes.c_int, _NO_FAULT)

    @property
    def is_set(self) -> bool:
        """Whether a fault is waiting for the worker's next chunk."""
        return self._fault_index.value != _NO_FAULT

    def set_fault(self, kind: FaultKind) -> None:
        """Have the worker apply `kind` to the next chunk that it receives."""
        self._fault_index.value = CHUNK_FAULTS.index(kind)

    def pop_fault(self) -> FaultKind | None:
        """Clear and return the pending fault, or return None if there is none."""
        fault_index = self._fault_index.value
        if fault_index == _NO_FAULT:
            return None
        self._fault_index.value = _NO_FAULT
        return CHUNK_FAULTS[fault_index]


class AdjustableClock:
    """The system clock of one worker process, which the supervisor can set through shared memory."""

    def __init__(self) -> None:
        self._offset_s = multiprocessing.RawValue(ctypes.c_double, 0)

    def set_offset(self, offset_s: float) -> None:
        """Make the clock differ from the real one by `offset_s`."""
        self._offset_s.value = offset_s

    def read_time(self) -> float:
        """Return the clock's Unix time, as a replacement for `time.time`."""
        return time.time_ns() / 1e9 + self._offset_s.value


class ChunkFaultHandler:
    """A `MessageHandler` that forwards to `wrapped`, and applies `pending_fault` to the next chunk."""

    def __init__(self, wrapped: MessageHandler, pending_fault: PendingChunkFault) -> None:
        self.topics = wrapped.topics
        self._wrapped = wrapped
        self._pending_fault = pending_fault

    def handle_connect(self, now_s: float) -> None:
        """Forward the connection event."""
        self._wrapped.handle_connect(now_s)

    def handle_message(self, message: Message, now_s: float) -> None:
        """Forward `message`. A pending fault drops, corrupts or duplicates a chunk, or kills this process."""
        is_chunk = topics.parse_kind(message.topic) == topics.CHUNK
        fault = self._pending_fault.pop_fault() if is_chunk else None
        if fault is FaultKind.CHUNK_DROPPED:
            return
        if fault is FaultKind.CHUNK_CORRUPTED:
            message = _flip_last_bit(message)
        self._wrapped.handle_message(message, now_s)
        if fault is FaultKind.CHUNK_DUPLICATED:
            self._wrapped.handle_message(message, now_s)
        elif fault is FaultKind.KILLED_IN_TRANSFER:
            os.kill(os.getpid(), signal.SIGKILL)

    def tick(self, now_s: float) -> None:
        """Forward the tick."""
        self._wrapped.tick(now_s)


def _flip_last_bit(message: Message) -> Message:
    """Return `message` with the lowest bit of its payload's last byte inverted."""
    payload = bytearray(message.payload)
    payload[-1] ^= 1
    return Message(message.topic, bytes(payload))
