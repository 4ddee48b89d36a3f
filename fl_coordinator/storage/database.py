"""The base class of the coordinator's SQLite databases, with schema migrations and corruption checks."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from fl_coordinator.errors import RegistryError
from fl_coordinator.storage.files import flush_directory

_BUSY_TIMEOUT_S = 30
_RESTORE_HINT = "Stop the coordinator, and restore it from a backup with `cefhri restore`."

Migrations = Mapping[int, Sequence[str]]
"""For each `user_version` from 1 up, the SQL statements that upgrade the previous version to it."""


class CorruptedDatabaseError(RegistryError):
    """A database that once existed is missing, truncated or corrupted."""


def is_corruption_error(error: sqlite3.DatabaseError, path: Path) -> bool:
    """Return whether `error`, from the database at `path`, means that the file's content is invalid."""
    # SQLITE_CORRUPT and SQLITE_NOTADB have no subclass, and Python 3.10 gives no error code.
    if type(error) is sqlite3.DatabaseError:
        return True
    # SQLite does not write to a file whose header has an unknown write version.
    if "readonly database" in str(error):
        return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return str(error).startswith(("Could not decode", "unsupported file format"))


def find_integrity_error(connection: sqlite3.Connection, path: Path) -> str | None:
    """Read the whole database at `path`, and return its first inconsistency, or None if it has none."""
    ((result,),) = connection.execute("PRAGMA integrity_check(1)").fetchall()
    if result != "ok":
        return str(result.splitlines()[-1])
    # The check ignores the header's write version, so a write that changes nothing tests it.
    try:
        connection.execute("PRAGMA incremental_vacuum").fetchall()
    except sqlite3.OperationalError as error:
        return str(error) if is_corruption_error(error, path) else None
    return None


def get_marker_path(database_path: Path) -> Path:
    """Return the path of the file whose existence shows that the database was once created."""
    return database_path.with_suffix(".mark")


class Database:
    """An SQLite file that only its owner can access, and that is created or upgraded when it is opened.

    A file that is lost or emptied is never created again implicitly. The `cefhri` command may write to the
    file while the coordinator runs. To change a subclass's schema, add an entry to its `migrations`, and
    leave the released entries as they are.

    Raises:
        CorruptedDatabaseError: From any method, if the file is corrupted, or is missing although it existed.
        RegistryError: If the file has a newer format, or cannot be opened or migrated.
    """

    migrations: ClassVar[Migrations]
    recovery_hint: ClassVar[str]
    """How to continue without the file, if there is no backup."""
    dependent_filenames: ClassVar[tuple[str, ...]]
    """Files in the same directory that are only written once this database exists."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_data_version: int | None = None
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o700)
        evidence_paths = [get_marker_path(path), *map(path.with_name, self.dependent_filenames)]
        # In this order, since another process may create the database and its marker in between.
        if not any(map(Path.exists, evidence_paths)) and not path.exists():
            self.create_file(path)
        self._verify_file()
        try:
            with self._report_corruption():
                self._connection = open_connection(path)
                self._upgrade_schema()
        except sqlite3.DatabaseError as error:
            raise RegistryError(
                f"{path} cannot be opened ({error}).", hint="Check its permissions and free space."
            ) from error
        # A full disk must not prevent reading. The marker is then created by a later call.
        with suppress(OSError):
            get_marker_path(path).touch(0o600, exist_ok=False)

    @classmethod
    def create_file(cls, path: Path) -> None:
        """Create an empty database of format 1 at `path` atomically, unless a file is there."""
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".creating-") as temporary_file:
            with closing(open_connection(Path(temporary_file.name))) as connection:
                statements = ["BEGIN", *cls.migrations[1], "PRAGMA user_version = 1", "COMMIT"]
                connection.executescript(";".join(statements))
            # Unlike a rename, a link does not replace a database that another process has just created.
            with suppress(FileExistsError):
                path.hardlink_to(temporary_file.name)
        flush_directory(path.parent)

    @property
    def format_version(self) -> int:
        """The newest `user_version` that this release supports."""
        return max(self.migrations)

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Hold the write lock, and commit on exit or roll back on an exception. Nested calls share one."""
        if self._connection.in_transaction:
            yield
            return
        with self._report_corruption(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def poll_external_changes(self) -> bool:
        """Return whether another connection has written since the last call. The first call returns True."""
        ((data_version,),) = self._fetch_rows("PRAGMA data_version")
        has_changed: bool = data_version != self._last_data_version
        self._last_data_version = data_version
        return has_changed

    def verify_integrity(self) -> None:
        """Read the whole file, and raise CorruptedDatabaseError if its structure is invalid."""
        self._verify_file()
        with self._report_corruption():
            if cause := find_integrity_error(self._connection, self.path):
                raise self._create_corruption_error(cause)

    def copy_to(self, path: Path) -> None:
        """Verify the database and write a consistent copy to `path`, even while another process writes."""
        self.verify_integrity()
        with closing(open_connection(path)) as destination:
            self._connection.backup(destination)

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()

    def _fetch_rows(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run one read-only query, and return all of its rows."""
        self._verify_file()
        with self._report_corruption():
            return self._connection.execute(query, parameters).fetchall()

    def _verify_file(self) -> None:
        """Raise CorruptedDatabaseError if the file is missing or empty, which SQLite takes for a new one."""
        if not self.path.exists():
            raise self._create_corruption_error("the file is missing")
        if not self.path.stat().st_size:
            raise self._create_corruption_error("the file is empty")

    @contextmanager
    def _report_corruption(self) -> Iterator[None]:
        """Raise CorruptedDatabaseError if SQLite finds the file corrupted within the block."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if is_corruption_error(error, self.path):
                # What follows " with text" is the invalid value, which may be the root key.
                raise self._create_corruption_error(str(error).partition(" with text")[0]) from error
            raise
        except UnicodeDecodeError as error:
            raise self._create_corruption_error("its schema is not UTF-8") from error

    def _create_corruption_error(self, cause: str) -> CorruptedDatabaseError:
        """Return the error for a file that is unusable because of the clause `cause`."""
        return CorruptedDatabaseError(
            f"{self.path} is damaged ({cause}).", hint=f"{_RESTORE_HINT} {self.recovery_hint}"
        )

    def _read_user_version(self) -> int:
        """Return the file's format version."""
        return int(self._fetch_rows("PRAGMA user_version")[0][0])

    def _upgrade_schema(self) -> None:
        """Apply the migrations that the file lacks, in order."""
        stored_version = self._read_user_version()
        if stored_version > self.format_version:
            raise RegistryError(
                f"{self.path} has format {stored_version}, but this cefhri reads {self.format_version}.",
                hint="Upgrade cefhri.",
            )
        if stored_version < 1:
            raise self._create_corruption_error("it has no format version")
        for version in range(stored_version + 1, self.format_version + 1):
            self._apply_migration(version)

    def _apply_migration(self, version: int) -> None:
        """Run the migration to `version` and set `user_version`, in one transaction."""
        try:
            with self.begin_transaction():
                # Another process may have applied it while this one waited for the write lock.
                if self._read_user_version() >= version:
                    return
                for statement in self.migrations[version]:
                    self._connection.execute(statement)
                self._connection.execute(f"PRAGMA user_version = {version}")
        except sqlite3.DatabaseError as error:
            raise RegistryError(
                f"{self.path} cannot be migrated to format {version} ({error}).",
                hint="Check its permissions and free space, or restore it from a backup.",
            ) from error


def open_connection(path: Path) -> sqlite3.Connection:
    """Open a connection whose commits survive a power failure, and whose deletions overwrite the data."""
    connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S)
    # FAST would leave the overflow pages of a deleted blob as they are.
    connection.execute("PRAGMA secure_delete = ON")
    # A commit is the deletion of the rollback journal, and only EXTRA flushes the directory after it.
    connection.execute("PRAGMA synchronous = EXTRA")
    return connection
