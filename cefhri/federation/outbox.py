"""A client's reply to its current task, saved on disk so that a restart does not repeat the computation."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from fl_coordinator.errors import CoordinatorError
from fl_coordinator.protocol.messages import BlobReference, TaskReply


@dataclass(frozen=True)
class Outbox:
    """A task reply, and the packed tensors that it refers to. The reply to a failed task has none."""

    reply: TaskReply
    packed_tensors: bytes = b""

    @property
    def blobs(self) -> dict[str, bytes]:
        """The blobs that the coordinator may request, by SHA-256."""
        return {self.reply.blob.sha256: self.packed_tensors} if self.reply.blob else {}

    def save(self, path: Path) -> None:
        """Write the reply as one line, then the tensors. The file is a cache, so errors are ignored."""
        with contextlib.suppress(OSError), path.open("wb") as file:
            file.writelines([self.reply.encode(), b"\n", self.packed_tensors])

    @classmethod
    def load(cls, path: Path, task_id: str) -> "Outbox | None":
        """Read the saved reply to `task_id`. Return None if it is missing, corrupted or for another task."""
        with contextlib.suppress(OSError, CoordinatorError), path.open("rb") as file:
            reply = TaskReply.decode(file.readline())
            if reply.task_id != task_id:
                return None
            packed_tensors = file.read()
            if packed_tensors and reply.blob == BlobReference.from_bytes(packed_tensors):
                return cls(reply, packed_tensors)
        return None
