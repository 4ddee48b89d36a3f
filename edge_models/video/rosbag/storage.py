"""What the readers of a bag's two storage formats have in common."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["StorageIndex", "StoredMessage", "Topic", "zstd"]


class Topic(NamedTuple):
    """A topic's name, and the ROS type of its messages."""

    name: str
    type_name: str


class StoredMessage(NamedTuple):
    """A serialized message, and when it was recorded. `data` is None if it was lost to damage."""

    time_ns: int
    data: bytes | None


class StorageIndex(ABC):
    """The contents of one storage file. It keeps no file open, so it may be cached.

    Attributes:
        message_counts: The number of messages on each topic.
        definitions: By type name, the `.msg` text with its dependencies, if the file has it.
        time_range_ns: When the first and the last message of any topic were recorded. None without any.
    """

    def __init__(self) -> None:
        self.message_counts: Counter[Topic] = Counter()
        self.definitions: dict[str, str] = {}
        self.time_range_ns: tuple[int, int] | None = None

    @abstractmethod
    def read_messages(self, path: Path, topic: Topic, start_ns: int, stop_ns: int) -> Iterator[StoredMessage]:
        """Yield the messages of `topic` from `start_ns` to before `stop_ns`, in the order of their times.

        `path` is the indexed file.
        """
