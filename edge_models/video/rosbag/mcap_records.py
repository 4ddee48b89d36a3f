"""Parsing the records of an MCAP file, and resynchronizing after damaged ones."""

import mmap
import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import lz4.frame  # type: ignore[import-untyped]

from edge_models.video.rosbag.storage import zstd

MAGIC = b"\x89MCAP0\r\n"
# Opcodes. The format reserves 0, which stands for a damaged byte range here.
DAMAGED, FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, MESSAGE_INDEX, CHUNK_INDEX = 0, 2, 3, 4, 5, 6, 7, 8
STATISTICS, DATA_END = 11, 15
RECORD_HEADER = struct.Struct("<BQ")
PARSE_ERRORS = (struct.error, ValueError, OverflowError)

_CHUNK_HEADER = struct.Struct("<QQQI")
_MESSAGE_HEADER = struct.Struct("<HIQQ")
_MIN_RECORD_BYTES = 4
# A known opcode, and a length below 4 GiB.
_RECORD_START = re.compile(rb"(?=[\x02-\x0f]....\x00{4})", re.DOTALL)
# A candidate is a record if this many follow each other from it, or they reach the end.
_RESYNC_RECORD_COUNT = 3
_MAX_CHUNK_DURATION_NS = 24 * 3600 * 10**9

Buffer = bytes | memoryview | mmap.mmap


class Record(NamedTuple):
    """A record's opcode, and its byte range with the header."""

    opcode: int
    start: int
    stop: int

    def get_content(self, buffer: bytes | memoryview) -> memoryview:
        """Return the bytes after the header, without copying them."""
        return memoryview(buffer)[self.start + RECORD_HEADER.size : self.stop]


class Message(NamedTuple):
    """A message. If it was lost, `data` is None, and `channel_id` may be too."""

    channel_id: int | None
    time_ns: int
    data: memoryview | None


class FieldReader:
    """Reads consecutive fields of a record. Its methods raise one of `PARSE_ERRORS` past the end."""

    def __init__(self, content: Buffer, offset: int = 0) -> None:
        self.offset = offset
        self._content = content

    def read_values(self, layout: str) -> tuple[int, ...]:
        """Read the integers that the `struct` format `layout` describes."""
        values = struct.unpack_from(layout, self._content, self.offset)
        self.offset += struct.calcsize(layout)
        return values

    def read_bytes(self) -> bytes:
        """Read a field that starts with its 32-bit length."""
        (length,) = self.read_values("<I")
        self.offset += length
        if self.offset > len(self._content):
            raise ValueError(f"A field of {length} bytes exceeds its record.")
        return bytes(self._content[self.offset - length : self.offset])


def iter_records(buffer: Buffer, start: int = 0) -> Iterator[Record]:
    """Yield the records from `start`, and a `DAMAGED` one for each range that has none.

    A chunk that the end of `buffer` cuts off is yielded up to there.
    """
    while start < len(buffer):
        record = _parse_header(buffer, start)
        if record is None or (record.stop > len(buffer) and record.opcode != CHUNK):
            candidates = (match.start() for match in _RECORD_START.finditer(buffer, start + 1))
            stop = next((offset for offset in candidates if _is_record_start(buffer, offset)), len(buffer))
            record = Record(DAMAGED, start, stop)
        yield record._replace(stop=min(record.stop, len(buffer)))
        start = record.stop


class Block:
    """The contents of consecutive records, usually one chunk and its message indexes.

    Attributes:
        messages: In file order, followed by those that were lost.
        declarations: The opcode and the content of each schema and channel.
        times_ns: Times that messages are known to have had, which include the first and the last.
    """

    def __init__(self, data: bytes) -> None:
        self.messages: list[Message] = []
        self.declarations: list[tuple[int, bytes]] = []
        self.times_ns: list[int] = []
        self._indexes: list[memoryview] = []
        self._is_damaged = self._is_tail_damaged = False
        self._add_records(data, None)
        if self._is_damaged:
            self._add_lost_messages()

    def _add_records(self, data: bytes | memoryview, chunk_times_ns: range | None) -> None:
        """Add the records of the file or, with `chunk_times_ns`, of a chunk."""
        for record in iter_records(data):
            content = record.get_content(data)
            try:
                if record.opcode == MESSAGE:
                    channel_id, _, time_ns, _ = _MESSAGE_HEADER.unpack_from(content)
                    if chunk_times_ns is not None and time_ns not in chunk_times_ns:
                        raise ValueError(f"The message at {time_ns} ns is outside its chunk's times.")
                    self.messages.append(Message(channel_id, time_ns, content[_MESSAGE_HEADER.size :]))
                    self.times_ns.append(time_ns)
                elif record.opcode == CHUNK and chunk_times_ns is None:
                    self._add_chunk(content)
                elif record.opcode == MESSAGE_INDEX:
                    self._indexes.append(content)
                    self._is_tail_damaged = False
                elif record.opcode in (SCHEMA, CHANNEL):
                    self.declarations.append((record.opcode, bytes(content)))
                elif record.opcode == DAMAGED:
                    self._is_damaged = self._is_tail_damaged = True
            except PARSE_ERRORS:
                self._is_damaged = True

    def _add_chunk(self, content: memoryview) -> None:
        """Add the records of a chunk, or those before the cut if it is truncated."""
        reader = FieldReader(content)
        start_ns, end_ns, byte_count, checksum = reader.read_values(_CHUNK_HEADER.format)
        compression = reader.read_bytes()
        (stored_byte_count,) = reader.read_values("<Q")
        records: bytes | memoryview = content[reader.offset :]
        is_truncated = len(records) < stored_byte_count
        self._is_damaged |= is_truncated
        if start_ns and 0 <= end_ns - start_ns < _MAX_CHUNK_DURATION_NS:
            self.times_ns += [start_ns, end_ns]
        # Damage to uncompressed records is confined to their messages, so the checksum does not reject them.
        if compression:
            records = _decompress(records, compression)
            if not is_truncated and (len(records) != byte_count or checksum not in (0, zlib.crc32(records))):
                raise ValueError("The chunk's size or checksum is wrong.")
        self._add_records(records, range(start_ns, end_ns + 1))

    def _add_lost_messages(self) -> None:
        """Add the messages that only the indexes have, or one unknown message for damage without an index."""
        missing: Counter[tuple[int, int]] = Counter()
        for index in self._indexes:
            with suppress(*PARSE_ERRORS):
                reader = FieldReader(index)
                (channel_id,) = reader.read_values("<H")
                entries = struct.iter_unpack("<QQ", reader.read_bytes())
                missing.update((channel_id, time_ns) for time_ns, _ in entries)
        if not missing or self._is_tail_damaged:
            self.messages.append(Message(None, max(self.times_ns, default=0), None))
        missing.subtract((message.channel_id or 0, message.time_ns) for message in self.messages)
        self.messages += [Message(channel_id, time_ns, None) for channel_id, time_ns in missing.elements()]


def _parse_header(buffer: Buffer, start: int) -> Record | None:
    """Return the record at `start`, which may extend past `buffer`, or None if its header is invalid."""
    with suppress(*PARSE_ERRORS):
        opcode, length = RECORD_HEADER.unpack_from(buffer, start)
        record = Record(opcode, start, start + RECORD_HEADER.size + length)
        if opcode == CHUNK:
            # A chunk repeats its length, which distinguishes a truncated one from a damaged header.
            reader = FieldReader(buffer, start + RECORD_HEADER.size + _CHUNK_HEADER.size)
            reader.offset += reader.read_values("<I")[0] + 4
            (stored_byte_count,) = reader.read_values("<Q")
            return record if reader.offset + stored_byte_count == record.stop else None
        if opcode != DAMAGED and length >= _MIN_RECORD_BYTES:
            return record
    return None


def _is_record_start(buffer: Buffer, start: int) -> bool:
    """Return whether valid records follow each other from `start`."""
    for index in range(_RESYNC_RECORD_COUNT):
        if not _RECORD_START.match(buffer, start) or not (record := _parse_header(buffer, start)):
            return False
        if record.opcode == CHUNK:
            return True
        if record.stop >= len(buffer):
            return index > 0 or record.stop == len(buffer)
        start = record.stop
    return True


def _decompress(data: bytes | memoryview, compression: bytes) -> bytes:
    """Decompress as much of a chunk's records as `data` holds, or raise `ValueError`."""
    try:
        if compression == b"zstd":
            return bytes(zstd.ZstdDecompressor().decompress(data))
        if compression == b"lz4":
            return bytes(lz4.frame.LZ4FrameDecompressor().decompress(bytes(data)))
    except (zstd.ZstdError, RuntimeError) as error:
        raise ValueError(f"The chunk cannot be decompressed ({error}).") from error
    raise ValueError(f"The chunk's compression is {compression!r}.")
