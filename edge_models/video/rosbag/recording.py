"""A bag's storage files as one recording, with or without its metadata."""

import functools
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from edge_models.errors import VideoError
from edge_models.utils.files import get_file_fingerprint
from edge_models.video.rosbag import layout
from edge_models.video.rosbag.mcap_storage import McapIndex
from edge_models.video.rosbag.sqlite_storage import WAL_SUFFIX, SqliteIndex
from edge_models.video.rosbag.storage import StorageIndex, StoredMessage, Topic, zstd

# The longest interval between the last message of a split and the first of the next.
MAX_SPLIT_GAP_NS = 2 * 10**9

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_DECOMPRESSION_BLOCK_BYTES = 2**16

log = logging.getLogger(__name__)


class _Decompressor:
    """Gives the path of a storage file's uncompressed data. It keeps the last temporary copy."""

    def __init__(self) -> None:
        self._source: Path | None = None
        self._copy: Any = None

    def get_plain_path(self, path: Path) -> Path:
        """Return `path`, or if it is compressed a copy of its contents up to any damage."""
        if path.suffix.lower() != layout.COMPRESSED_SUFFIX:
            return path
        if path != self._source:
            self.close()
            self._copy = tempfile.NamedTemporaryFile(prefix="cefhri-bag-")  # noqa: SIM115
            with suppress(EOFError, zstd.ZstdError), zstd.open(path) as compressed:
                while data := compressed.read1(_DECOMPRESSION_BLOCK_BYTES):
                    self._copy.write(data)
            self._copy.flush()
            self._source = path
        return Path(self._copy.name)

    def close(self) -> None:
        """Delete the temporary copy."""
        if self._copy:
            self._copy.close()
        self._source = self._copy = None


class Recording:
    """The readable messages of a bag's directory, or of one storage file. Call `close` after use.

    Attributes:
        message_counts: The number of messages on each topic.
        definitions: By type name, the `.msg` text with its dependencies, if the bag has it.
        start_ns: When the first message of any topic was recorded.
        end_ns: When the last one was.
    """

    def __init__(self, path: Path) -> None:
        """Index the bag at `path`.

        Raises:
            VideoError: It has no readable storage file.
            OSError: Its directory cannot be listed.
        """
        self.message_counts: Counter[Topic] = Counter()
        self.definitions: dict[str, str] = {}
        self._decompressor = _Decompressor()
        self._indexes: dict[Path, StorageIndex] = {}
        paths, start_ns = _list_splits(path) if path.is_dir() else ([path], None)
        causes = {}
        for storage_path in paths:
            index = _load_index(storage_path)
            if isinstance(index, str):
                causes[storage_path] = index
            elif index.time_range_ns:
                self._indexes[storage_path] = index
                self.message_counts += index.message_counts
                self.definitions |= index.definitions
        if causes and not self._indexes:
            raise VideoError(
                f"{path} cannot be read as a ROS 2 bag ({next(iter(causes.values()))}).",
                hint="Check it with `ros2 bag info`.",
            )
        for storage_path, cause in causes.items():
            log.warning("%s is left out of its bag, since it cannot be read (%s).", storage_path, cause)
        times_ns = [time_ns for index in self._indexes.values() for time_ns in index.time_range_ns or ()]
        self.start_ns = min(times_ns, default=0)
        self.end_ns = max(times_ns, default=0)
        # Spans count from the original start, also if the first split has been lost.
        if start_ns and (not paths or paths[0] in causes or layout.parse_split_name(paths[0].name)[1]):
            self.start_ns = min(self.start_ns, start_ns)

    def read_messages(self, topic: Topic, start_ns: int, stop_ns: int) -> Iterator[StoredMessage]:
        """Yield the uncompressed messages of `topic` from `start_ns` to before `stop_ns`."""
        for path, index in self._indexes.items():
            first_ns, last_ns = index.time_range_ns or (0, 0)
            if index.message_counts[topic] and first_ns < stop_ns and last_ns >= start_ns:
                plain_path = self._decompressor.get_plain_path(path)
                yield from map(_decompress_message, index.read_messages(plain_path, topic, start_ns, stop_ns))

    def close(self) -> None:
        """Delete the temporary files."""
        self._decompressor.close()


def are_consecutive(first_path: Path, second_path: Path) -> bool:
    """Return whether one storage file starts where another ends. One without messages is a killed split."""
    first, second = (
        None if isinstance(index, str) else index.time_range_ns
        for index in map(_load_index, (first_path, second_path))
    )
    if first and second:
        return first[0] < second[0] and abs(second[0] - first[1]) <= MAX_SPLIT_GAP_NS
    return first is not None


def _list_splits(directory: Path) -> tuple[list[Path], int | None]:
    """Return the storage files of the bag in `directory`, and its start time if its metadata is valid."""
    paths = layout.list_storage_files(directory)
    try:
        text = (directory / layout.METADATA_NAME).read_bytes()
        metadata = yaml.safe_load(text)["rosbag2_bagfile_information"]
        listed = {layout.parse_split_name(Path(name).name) for name in metadata["relative_file_paths"]}
        start_ns = int(metadata["starting_time"]["nanoseconds_since_epoch"])
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError):
        return paths, None
    # Later splits than the listed ones belong to the bag, and a file of another name does not.
    prefixes = {prefix for prefix, _ in listed}
    paths = [path for path in paths if layout.parse_split_name(path.name)[0] in prefixes] or paths
    if len(paths) < len(listed):
        log.warning("%s has %d of the %d files that its metadata lists.", directory, len(paths), len(listed))
    return paths, start_ns


def _load_index(path: Path) -> StorageIndex | str:
    """Return the index of a storage file, or why it cannot be read."""
    log_path = path.with_name(path.name + WAL_SUFFIX)
    return _build_index(path, (get_file_fingerprint(path), get_file_fingerprint(log_path)))


@functools.lru_cache(maxsize=512)
def _build_index(path: Path, fingerprint: object) -> StorageIndex | str:
    """Index `path`. The cache keeps each span of a recording from scanning its files again."""
    index_type = McapIndex if layout.get_storage_suffix(path) == ".mcap" else SqliteIndex
    decompressor = _Decompressor()
    try:
        return index_type(decompressor.get_plain_path(path))
    except (VideoError, OSError) as error:
        return str(error)
    finally:
        decompressor.close()


def _decompress_message(message: StoredMessage) -> StoredMessage:
    """Undo rosbag2's per-message compression. Serialized messages never start with Zstandard's magic."""
    if not message.data or not message.data.startswith(_ZSTD_MAGIC):
        return message
    try:
        return message._replace(data=zstd.decompress(message.data))
    except zstd.ZstdError:
        return message._replace(data=None)
