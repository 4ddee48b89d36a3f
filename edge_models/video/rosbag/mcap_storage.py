"""Reading an MCAP storage file, by its summary or, if that is missing or damaged, by a scan."""

import heapq
import itertools
import mmap
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from edge_models.errors import VideoError
from edge_models.video.rosbag import mcap_records as mcap
from edge_models.video.rosbag.storage import StorageIndex, StoredMessage, Topic

# Records outside chunks are read in blocks of about this size.
_MAX_BLOCK_BYTES = 4 * 2**20
# The footer record, and the closing magic.
_TRAILER = struct.Struct("<BQQQI8s")


class _BlockRange(NamedTuple):
    """The times and the byte range of a block. `channel_ids` is empty if its channels are unknown."""

    start_ns: int
    end_ns: int
    start: int
    stop: int
    channel_ids: frozenset[int | None] = frozenset()


class McapIndex(StorageIndex):
    """The topics and the blocks of an MCAP file."""

    def __init__(self, path: Path) -> None:
        """Index the file at `path`, or raise `VideoError` if it is not MCAP."""
        super().__init__()
        self._type_names: dict[int, str] = {}
        self._topics: dict[int | None, Topic] = {}
        self._blocks: list[_BlockRange] = []
        with path.open("rb") as file:
            if file.read(len(mcap.MAGIC)) != mcap.MAGIC:
                raise VideoError("it does not start as an MCAP file does")
            try:
                counts = self._read_summary(file)
            except mcap.PARSE_ERRORS:
                counts = self._scan_file(file)
        self._blocks.sort()
        for channel_id, topic in self._topics.items():
            self.message_counts[topic] += counts[channel_id]

    def read_messages(self, path: Path, topic: Topic, start_ns: int, stop_ns: int) -> Iterator[StoredMessage]:
        """Merge the blocks that overlap the time range, reading each only when its first message is due."""
        channel_ids = {None} | {key for key, candidate in self._topics.items() if candidate == topic}
        heap: list[tuple[int, int, bytes | None]] = []
        sequence_numbers = itertools.count()
        with path.open("rb") as file:
            for block in self._blocks:
                has_topic = not block.channel_ids or block.channel_ids & channel_ids
                if not has_topic or block.end_ns < start_ns or block.start_ns >= stop_ns:
                    continue
                while heap and heap[0][0] <= block.start_ns:
                    time_ns, _, data = heapq.heappop(heap)
                    yield StoredMessage(time_ns, data)
                for message in _read_block(file, block.start, block.stop).messages:
                    time_ns = min(max(message.time_ns, block.start_ns), block.end_ns)
                    if message.channel_id in channel_ids and start_ns <= time_ns < stop_ns:
                        data = None if message.data is None else bytes(message.data)
                        heapq.heappush(heap, (time_ns, next(sequence_numbers), data))
        for time_ns, _, data in sorted(heap):
            yield StoredMessage(time_ns, data)

    def _read_summary(self, file: BinaryIO) -> Counter[int | None]:
        """Index the chunks, and return each channel's message count. Raise if the summary is unusable."""
        trailer_start = file.seek(max(0, file.seek(0, 2) - _TRAILER.size))
        trailer = file.read()
        opcode, _, summary_start, _, checksum, magic = _TRAILER.unpack(trailer)
        if (opcode, magic) != (mcap.FOOTER, mcap.MAGIC) or not 0 < summary_start < trailer_start:
            raise ValueError("The file has no summary.")
        file.seek(summary_start)
        summary = file.read(trailer_start - summary_start)
        if checksum not in (0, zlib.crc32(trailer[: -4 - len(magic)], zlib.crc32(summary))):
            raise ValueError("The summary's checksum is wrong.")
        counts: Counter[int | None] = Counter()
        chunk_count = 0
        for record in mcap.iter_records(summary):
            content = record.get_content(summary)
            reader = mcap.FieldReader(content)
            if record.opcode == mcap.DAMAGED:
                raise ValueError("The summary is damaged.")
            if record.opcode == mcap.CHUNK_INDEX:
                start_ns, end_ns, start, length = reader.read_values("<QQQQ")
                channel_ids = frozenset(key for key, _ in struct.iter_unpack("<HQ", reader.read_bytes()))
                stop = min(start + length + reader.read_values("<Q")[0], summary_start)
                self._blocks.append(_BlockRange(start_ns, end_ns, min(start, stop), stop, channel_ids))
            elif record.opcode == mcap.STATISTICS:
                *_, chunk_count, start_ns, end_ns = reader.read_values("<QHIIIIQQ")
                self.time_range_ns = (start_ns, end_ns)
                counts.update(dict(struct.iter_unpack("<HQ", reader.read_bytes())))
            else:
                self._add_declaration(record.opcode, bytes(content))
        if not counts.total() or not 0 < chunk_count == len(self._blocks) or counts.keys() - self._topics:
            raise ValueError("The summary is incomplete.")
        self._validate_blocks()
        return counts

    def _validate_blocks(self) -> None:
        """Raise `ValueError` if the summary contradicts itself. Its checksum is optional."""
        byte_ranges = sorted((block.start, block.stop) for block in self._blocks)
        if any(not earlier[0] < earlier[1] <= later[0] for earlier, later in itertools.pairwise(byte_ranges)):
            raise ValueError("The summary's chunks overlap.")
        times_ns = {time_ns for block in self._blocks for time_ns in (block.start_ns, block.end_ns)}
        if not times_ns.issuperset(self.time_range_ns or ()):
            raise ValueError("The summary's time range is not that of its chunks.")

    def _scan_file(self, file: BinaryIO) -> Counter[int | None]:
        """Index the file by reading all of it, and return each channel's message count."""
        self._blocks, self.time_range_ns = [], None
        counts: Counter[int | None] = Counter()
        times_ns: list[int] = []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
            byte_ranges = list(_group_records(mcap.iter_records(buffer, len(mcap.MAGIC))))
        for start, stop in byte_ranges:
            block = _read_block(file, start, stop)
            for opcode, content in block.declarations:
                with suppress(*mcap.PARSE_ERRORS):
                    self._add_declaration(opcode, content)
            # The lost messages of a block without times are placed at the end of the previous block.
            times_ns = block.times_ns or times_ns[-1:]
            if block.messages and times_ns:
                channel_counts = Counter(message.channel_id for message in block.messages)
                counts += channel_counts
                self._blocks.append(
                    _BlockRange(min(times_ns), max(times_ns), start, stop, frozenset(channel_counts))
                )
        if self._blocks:
            self.time_range_ns = (min(self._blocks).start_ns, max(block.end_ns for block in self._blocks))
        return counts

    def _add_declaration(self, opcode: int, content: bytes) -> None:
        """Add a schema or a channel, and ignore any other record."""
        reader = mcap.FieldReader(content)
        if opcode == mcap.SCHEMA:
            (schema_id,) = reader.read_values("<H")
            type_name = self._type_names[schema_id] = reader.read_bytes().decode()
            if reader.read_bytes() == b"ros2msg":
                self.definitions[type_name] = reader.read_bytes().decode(errors="replace")
        elif opcode == mcap.CHANNEL:
            channel_id, schema_id = reader.read_values("<HH")
            self._topics[channel_id] = Topic(
                reader.read_bytes().decode(), self._type_names.get(schema_id, "")
            )


def _group_records(records: Iterable[mcap.Record]) -> Iterator[tuple[int, int]]:
    """Yield the byte range of each block in the data section. A message index stays with its chunk."""
    start = stop = len(mcap.MAGIC)
    for record in records:
        if record.opcode in (mcap.DATA_END, mcap.FOOTER):
            break
        is_full = stop - start > _MAX_BLOCK_BYTES and record.opcode != mcap.MESSAGE_INDEX
        if record.opcode == mcap.CHUNK or is_full:
            yield start, stop
            start = record.start
        # A damaged range may be the rest of a large file, and its bytes are not needed.
        is_damaged = record.opcode == mcap.DAMAGED
        stop = min(record.stop, record.start + 2 * _MAX_BLOCK_BYTES) if is_damaged else record.stop
    yield start, stop


def _read_block(file: BinaryIO, start: int, stop: int) -> mcap.Block:
    """Read and parse a byte range of `file`."""
    file.seek(start)
    return mcap.Block(file.read(stop - start))
