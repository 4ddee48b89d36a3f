"""Reading a `.db3` storage file, which may be truncated, have damaged pages, or have a write-ahead log."""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import apsw
import numpy as np

from edge_models.errors import VideoError
from edge_models.video.rosbag.storage import StorageIndex, StoredMessage, Topic

WAL_SUFFIX = "-wal"

# After a damaged page, this many row ids are tried one by one. Then the step doubles.
_LINEAR_PROBE_COUNT = 2000
_MAX_ROW_ID = 2**40
_LOST_ROW_ID = -1
_READ_ERRORS = (apsw.Error, UnicodeDecodeError)


class SqliteIndex(StorageIndex):
    """The time and the row id of each message in a `.db3` file."""

    def __init__(self, path: Path) -> None:
        """Index the file at `path`, or raise `VideoError` if its topics cannot be read."""
        super().__init__()
        # By topic id, alternating times and row ids.
        rows: dict[int, array[int]] = defaultdict(lambda: array("q"))
        try:
            with closing(_open_database(path)) as database:
                topic_rows: Any = database.execute("SELECT id, name, type FROM topics")
                topics = {key: Topic(str(name), str(type_name)) for key, name, type_name in topic_rows}
                self._read_definitions(database)
                for row in _scan_messages(database):
                    if isinstance(row, int):
                        _add_lost_rows(rows, row)
                    elif row[1] in topics:
                        rows[row[1]].extend((row[2], row[0]))
        except _READ_ERRORS as error:
            raise VideoError(str(error)) from error
        self._rows: dict[Topic, np.ndarray[Any, Any]] = {}
        for topic in {topics[key] for key in rows}:
            pairs = np.concatenate([rows[key] for key in rows if topics[key] == topic]).reshape(-1, 2)
            self._rows[topic] = pairs[np.argsort(pairs[:, 0], kind="stable")]
            self.message_counts[topic] = len(pairs)
        if times_ns := [int(pairs[index, 0]) for pairs in self._rows.values() for index in (0, -1)]:
            self.time_range_ns = (min(times_ns), max(times_ns))

    def read_messages(self, path: Path, topic: Topic, start_ns: int, stop_ns: int) -> Iterator[StoredMessage]:
        """Read each message by its row id, so that a damaged row does not affect the next."""
        if topic not in self._rows:
            return
        pairs = self._rows[topic]
        start, stop = (bisect.bisect_left(pairs[:, 0], time_ns, key=int) for time_ns in (start_ns, stop_ns))
        with closing(_open_database(path)) as database:
            for time_ns, row_id in pairs[start:stop].tolist():
                data = None
                with suppress(*_READ_ERRORS):
                    data = database.execute("SELECT data FROM messages WHERE id = ?", (row_id,)).get
                yield StoredMessage(time_ns, data if isinstance(data, bytes) else None)

    def _read_definitions(self, database: apsw.Connection) -> None:
        """Fill `definitions`. Humble's files have no such table."""
        query = "SELECT topic_type, encoded_message_definition FROM message_definitions WHERE encoding = ?"
        with suppress(*_READ_ERRORS):
            self.definitions = {str(name): str(text) for name, text in database.execute(query, ("ros2msg",))}


def _open_database(path: Path) -> apsw.Connection:
    """Open `path` without writing to its directory."""
    # `immutable` ignores the write-ahead log, which has a killed recorder's last messages. An exclusive
    # connection without file locks reads that log, and needs no shared-memory file.
    has_log = path.with_name(path.name + WAL_SUFFIX).is_file()
    database = apsw.Connection(
        f"{path.absolute().as_uri()}?{'vfs=unix-none' if has_log else 'immutable=1'}",
        flags=apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI,
    )
    database.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
    # Otherwise SQLite rejects a file that is shorter than its header says.
    database.config(apsw.SQLITE_DBCONFIG_WRITABLE_SCHEMA, 1)
    database.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
    return database


def _scan_messages(database: apsw.Connection) -> Iterator[tuple[int, int, int] | int]:
    """Yield the id, topic id and time of each readable row, and the row count of each damaged range."""
    query = "SELECT id, topic_id, timestamp FROM messages WHERE id > ? ORDER BY id"
    last_id = skipped_count = 0
    while last_id + skipped_count < _MAX_ROW_ID:
        try:
            rows: Any = database.execute(query, (last_id + skipped_count,))
            for row_id, topic_id, time_ns in rows:
                if row_id <= last_id or not isinstance(time_ns, int):
                    continue
                if skipped_count:
                    yield min(row_id - last_id - 1, skipped_count)
                last_id, skipped_count = row_id, 0
                yield row_id, topic_id, time_ns
            break
        except (apsw.CorruptError, apsw.IOError, UnicodeDecodeError):
            skipped_count += 1 if skipped_count < _LINEAR_PROBE_COUNT else skipped_count
    if skipped_count:
        # The number of rows after the last readable one is unknown.
        yield 1


def _add_lost_rows(rows: "dict[int, array[int]]", lost_count: int) -> None:
    """Append a placeholder for each of `lost_count` rows, shared among the topics as the earlier rows are."""
    total_length = sum(map(len, rows.values()))
    for values in rows.values():
        values.extend([values[-2], _LOST_ROW_ID] * max(1, round(lost_count * len(values) / total_length)))
