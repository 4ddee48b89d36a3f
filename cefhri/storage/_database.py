"""Connections and transactions on a cell's clip database. Only `cefhri.storage` may import this module."""

import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from cefhri.storage import paths
from cefhri.storage.database_process import isolatable
from cefhri.storage.migrations import MIGRATIONS, apply_migrations, read_schema_version
from cefhri.storage.retention_clock import backdate_migrated_clips
from cefhri.storage.tombstones import append_tombstones
from edge_models.errors import StorageError
from fl_coordinator.storage.database import find_integrity_error, is_corruption_error

LOCK_TIMEOUT_S = 30
_MAX_PLAUSIBLE_VERSION = 255
_RETENTION_CLOCK_VERSION = 3
# With less free space than this, a failure to create or write the journal means that the disk is full.
_FULL_DISK_BYTES = 1_000_000
# Each table and index has at least one page, so smaller pages shrink the file by more than a migration adds.
_SMALL_PAGE_BYTES = 1024
_SCHEMA_MESSAGES = ("no such", "table clips has no column")
# The text of a table's definition depends on the SQLite version that altered it, so columns are compared.
_SELECT_SCHEMA = """SELECT object.type, object.name, column.name, column.type, column."notnull", column.pk,
    CASE WHEN object.type != 'table' THEN object.sql END
    FROM sqlite_master AS object LEFT JOIN pragma_table_info(object.name) AS column"""

_ResultT = TypeVar("_ResultT")


class CorruptedDatabaseError(StorageError):
    """A cell's clip database is corrupted, empty or missing."""


@dataclass(frozen=True)
class Transaction:
    """An open write transaction.

    Attributes:
        connection: The connection that holds the write lock.
        cell_directory: The directory of the database.
        paths_to_delete: Files to delete after the commit, so that a row never lacks its file.
        tombstones: Keys to append to the tombstone file, unless the transaction raises.
    """

    connection: sqlite3.Connection
    cell_directory: Path
    paths_to_delete: list[Path] = field(default_factory=list)
    tombstones: list[str] = field(default_factory=list)


class ClipDatabase:
    """The SQLite file in a cell's directory, which the constructor creates or migrates.

    Each call opens its own connection, so any thread or process may use the database. Every method raises
    CorruptedDatabaseError if it reads a corrupted page, or if the file is gone.

    Raises:
        StorageError: The schema is newer than this release.
    """

    def __init__(self, cell_directory: Path) -> None:
        self.path = cell_directory / paths.CLIP_DATABASE
        self._create_or_migrate()

    @contextmanager
    def open_connection(self, *, is_migrating: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield a new connection, and close it on exit. It never creates the file."""
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(uri, timeout=LOCK_TIMEOUT_S, uri=True)) as connection:
                # Otherwise the embedding of a deleted clip would remain in the file's free pages.
                connection.execute("PRAGMA secure_delete = ON")
                # Unlinking the journal is the commit. Only EXTRA syncs the directory afterwards.
                connection.execute("PRAGMA synchronous = EXTRA")
                connection.execute("PRAGMA temp_store = MEMORY")
                yield connection
        except UnicodeDecodeError as error:
            raise self._create_corruption_error("is corrupted (its schema is not UTF-8)") from error
        except sqlite3.DatabaseError as error:
            if not self.path.exists():
                raise self._create_corruption_error("is gone") from error
            if "no such table" in str(error) and not self.path.stat().st_size:
                raise self._create_corruption_error("is empty") from error
            has_other_schema = not is_migrating and str(error).startswith(_SCHEMA_MESSAGES)
            if has_other_schema or is_corruption_error(error, self.path):
                raise self._create_corruption_error(f"is corrupted ({error})") from error
            raise

    @contextmanager
    def begin_transaction(self, *, journal_in_memory: bool = False) -> Iterator[Transaction]:
        """Yield a write transaction, which commits on exit or rolls back on an exception."""
        with self.open_connection() as connection, connection:
            if journal_in_memory:
                connection.execute("PRAGMA journal_mode = MEMORY")
            connection.execute("BEGIN IMMEDIATE")
            transaction = Transaction(connection, self.path.parent)
            yield transaction
            # On a full disk this fails, and is repeated after the files have been deleted.
            with suppress(OSError):
                _flush_tombstones(transaction)
        for path in transaction.paths_to_delete:
            path.unlink(missing_ok=True)
        _flush_tombstones(transaction)

    def run_deletion(self, delete: Callable[[Transaction], _ResultT]) -> _ResultT:
        """Return the result of `delete` in a write transaction, even if the disk is full.

        Without room for the journal, `delete` runs again with the journal in memory. Only that commit is not
        atomic under a power cut.
        """
        try:
            with self.begin_transaction() as transaction:
                return delete(transaction)
        except sqlite3.OperationalError as error:
            if not self._is_full_disk_error(error):
                raise
        with self.begin_transaction(journal_in_memory=True) as transaction:
            return delete(transaction)

    @isolatable
    def fetch_rows(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run one read-only query and return all of its rows."""
        with self.open_connection() as connection:
            return connection.execute(query, parameters).fetchall()

    def check_integrity(self) -> None:
        """Read every page and index, and raise CorruptedDatabaseError if one, or the schema, is invalid."""
        with self.open_connection() as connection:
            if cause := find_integrity_error(connection, self.path):
                raise self._create_corruption_error(f"is corrupted ({cause})")
        with closing(sqlite3.connect(":memory:")) as new_database:
            apply_migrations(new_database)
            if set(new_database.execute(_SELECT_SCHEMA)) - set(self.fetch_rows(_SELECT_SCHEMA)):
                raise self._create_corruption_error("is corrupted (its schema has changed)")

    @isolatable
    def _create_or_migrate(self) -> None:
        """Create the database in a new cell, or validate an existing one, and apply its migrations."""
        directory = self.path.parent
        # Read before the version, because another process may be creating the database.
        was_created = paths.has_clip_data(directory)
        if not was_created and not self.path.exists():
            # `Path.touch` would close a descriptor of the file, which releases this process's locks on it.
            sqlite3.connect(self.path).close()
        with self.open_connection(is_migrating=True) as connection:
            # Also read first, because a migration by another process changes it.
            last_write_time_s = self.path.stat().st_mtime
            version = read_schema_version(connection)
            # A new database would reuse the clip ids, and so overwrite the videos.
            if version <= 0 and was_created:
                raise self._create_corruption_error("is empty")
            if version > _MAX_PLAUSIBLE_VERSION:
                raise self._create_corruption_error(f"is corrupted (its format is {version})")
            if version > max(MIGRATIONS):
                raise StorageError(
                    f"{directory} has clip format {version}, and this cefhri reads up to {max(MIGRATIONS)}.",
                    hint="Upgrade cefhri.",
                )
            (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
            # SQLite notices missing pages, but pads a partial one with zeros.
            if self.path.stat().st_size % page_bytes:
                raise self._create_corruption_error("is corrupted (its last page is truncated)")
            self._apply_migrations(connection)
            if 0 < version < _RETENTION_CLOCK_VERSION:
                backdate_migrated_clips(connection, last_write_time_s)
        if not (directory / paths.TOMBSTONE_FILE).exists():
            with suppress(OSError):
                append_tombstones(directory, [])

    def _apply_migrations(self, connection: sqlite3.Connection) -> None:
        """Apply the pending migrations. On a full disk, first compact the file, without a journal on disk."""
        try:
            apply_migrations(connection)
        except sqlite3.OperationalError as error:
            if not self._is_full_disk_error(error):
                raise
            connection.execute("PRAGMA journal_mode = MEMORY")
            connection.executescript(f"PRAGMA page_size = {_SMALL_PAGE_BYTES}; VACUUM")
            apply_migrations(connection)

    def _is_full_disk_error(self, error: sqlite3.OperationalError) -> bool:
        """Return whether a write raised `error` for lack of space."""
        is_disk_full = shutil.disk_usage(self.path.parent).free < _FULL_DISK_BYTES
        return "locked" not in str(error) and (is_disk_full or "is full" in str(error))

    def _create_corruption_error(self, condition: str) -> CorruptedDatabaseError:
        """Return the error that says `condition` of the file, and how to recover."""
        return CorruptedDatabaseError(
            f"{self.path} {condition}.",
            hint=f"Stop the cell. Then run `cefhri restore` with its backup, or without one "
            f"`cefhri clips repair --cell {self.path.parent.name}`.",
        )


def _flush_tombstones(transaction: Transaction) -> None:
    """Move the pending tombstones of `transaction` to the tombstone file."""
    if transaction.tombstones:
        append_tombstones(transaction.cell_directory, transaction.tombstones)
        transaction.tombstones.clear()
