"""Reading rows from the leaf pages of a corrupted SQLite file. Only `cefhri.storage` may import this module.

SQLite reaches a row only through the file's header and the table's interior pages, and Python has no binding
to its recovery extension. The layout is that of "Database File Format" in SQLite's documentation.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_MAGIC = b"SQLite format 3\0"
_DEFAULT_PAGE_BYTES = 4096
_TABLE_LEAF_TYPE = 13
_LEAF_HEADER_BYTES = 8
# A payload that leaves less of its page than this continues on overflow pages.
_MIN_SPARE_BYTES = 35
_INTEGER_BYTES_BY_SERIAL_TYPE = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS_BY_SERIAL_TYPE = {0: None, 8: 0, 9: 1}
_FLOAT_SERIAL_TYPE = 7
_FIRST_BLOB_SERIAL_TYPE = 12


def iter_leaf_rows(path: Path) -> Iterator[tuple[int, list[Any]]]:
    """Yield the row id and the values of each readable row of any table, except rows that overflow a page."""
    with path.open("rb") as file:
        header = file.read(len(_MAGIC) + 2)
        page_bytes = int.from_bytes(header[len(_MAGIC) :], "big")
        if not header.startswith(_MAGIC) or page_bytes < 512 or page_bytes.bit_count() != 1:
            page_bytes = _DEFAULT_PAGE_BYTES
        # The first page has only the schema.
        file.seek(page_bytes)
        while page := file.read(page_bytes):
            if page[0] != _TABLE_LEAF_TYPE:
                continue
            cell_count = int.from_bytes(page[3:5], "big")
            for pointer in range(_LEAF_HEADER_BYTES, min(_LEAF_HEADER_BYTES + 2 * cell_count, len(page)), 2):
                with suppress(IndexError, ValueError, struct.error):
                    yield _parse_cell(page, int.from_bytes(page[pointer : pointer + 2], "big"), page_bytes)


def _parse_cell(page: bytes, offset: int, page_bytes: int) -> tuple[int, list[Any]]:
    """Return the row id and the values of the cell at `offset`, or raise if it is malformed."""
    payload_bytes, offset = _read_varint(page, offset)
    row_id, offset = _read_varint(page, offset)
    payload = page[offset : offset + payload_bytes]
    if len(payload) != payload_bytes or payload_bytes > page_bytes - _MIN_SPARE_BYTES:
        raise ValueError(f"The payload of {payload_bytes} bytes is not within the page.")
    header_bytes, header_offset = _read_varint(payload, 0)
    values = []
    value_offset = header_bytes
    while header_offset < header_bytes:
        serial_type, header_offset = _read_varint(payload, header_offset)
        value, value_offset = _read_value(payload, value_offset, serial_type)
        values.append(value)
    if value_offset != payload_bytes:
        raise ValueError(f"The values take {value_offset} bytes; expected {payload_bytes}.")
    return row_id, values


def _read_value(payload: bytes, offset: int, serial_type: int) -> tuple[Any, int]:
    """Return the value of `serial_type` at `offset`, and the offset after it."""
    if serial_type in _CONSTANTS_BY_SERIAL_TYPE:
        return _CONSTANTS_BY_SERIAL_TYPE[serial_type], offset
    if serial_type == _FLOAT_SERIAL_TYPE:
        return struct.unpack_from(">d", payload, offset)[0], offset + 8
    if serial_type in _INTEGER_BYTES_BY_SERIAL_TYPE:
        end = offset + _INTEGER_BYTES_BY_SERIAL_TYPE[serial_type]
        return int.from_bytes(payload[offset:end], "big", signed=True), end
    if serial_type < _FIRST_BLOB_SERIAL_TYPE:
        raise ValueError(f"The serial type {serial_type} is reserved.")
    length, is_text = divmod(serial_type - _FIRST_BLOB_SERIAL_TYPE, 2)
    content = payload[offset : offset + length]
    return content.decode() if is_text else content, offset + length


def _read_varint(content: bytes, offset: int) -> tuple[int, int]:
    """Return the variable-length integer at `offset`, and the offset after it. It must fit into 56 bits."""
    value = 0
    for index in range(offset, offset + 8):
        value = value << 7 | content[index] & 0x7F
        if content[index] < 0x80:
            return value, index + 1
    raise ValueError(f"The integer at offset {offset} is too long.")
