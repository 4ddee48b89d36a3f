"""The model registry: the plant's versions, which of them is served, and its training runs."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from fl_coordinator.errors import ProtocolError, RegistryError
from fl_coordinator.protocol.messages import BlobReference, ModelVersion
from fl_coordinator.protocol.wire_model import WireModel
from fl_coordinator.storage.database import Database, Migrations, get_marker_path, open_connection
from fl_coordinator.storage.files import write_file_atomically
from fl_coordinator.storage.reports import RunOutcome, RunReport

# SQLite stores no value over 1 GB, and the checkpoint of a full fine-tuning run is larger.
_CHECKPOINT_ROW_BYTES = 1 << 28

# The keys of the table `settings`, whose values are JSON.
_SELECTION_KEY = "choice"
_REQUEST_KEY = "request"
_VACUUMED_KEY = "vacuumed"

# A window's runs are consecutive, so only this many of the latest runs are searched for them.
_MAX_RUNS_PER_WINDOW = 100

# `nights` has a row for each run that has ended, and `unfinished` holds the active run's checkpoint.
_MIGRATIONS: Migrations = {
    1: (
        """CREATE TABLE IF NOT EXISTS nights (
            id INTEGER PRIMARY KEY, outcome TEXT NOT NULL, window TEXT, version INTEGER UNIQUE,
            report TEXT NOT NULL
        )""",
        "CREATE TABLE IF NOT EXISTS versions (number INTEGER PRIMARY KEY, tensors BLOB NOT NULL)",
        "CREATE TABLE IF NOT EXISTS unfinished (piece INTEGER PRIMARY KEY, bytes BLOB NOT NULL)",
        "CREATE TABLE IF NOT EXISTS settings (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    ),
}


class VersionSelection(WireModel):
    """Which model version the clients are to serve."""

    number: int = 0
    is_manual: bool = Field(False, alias="by_hand")
    """Whether an operator selected it. Clients then install it without evaluating it."""
    is_pinned: bool = Field(False, alias="pinned")
    """Whether it stays selected when a training run promotes a newer version."""
    pending_number: int | None = Field(None, alias="waiting")
    """A version that passed the promotion gate while this one was pinned."""


@dataclass(frozen=True)
class StoredVersion:
    """A promoted version, with the report of the run that produced it, and its tensors."""

    version: ModelVersion
    report: RunReport
    packed_tensors: bytes


class ModelRegistry(Database):
    """The file `registry.db`. Each method that writes is one transaction.

    Its marker file holds the highest version number that was ever used, and so outlasts the loss of the
    database or its replacement by an older backup.
    """

    migrations = _MIGRATIONS
    recovery_hint = "Without one, run `cefhri models reset`."
    dependent_filenames = ("overview.json",)

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Both need disk space and are repeated at the next opening, so a failure must not prevent reading.
        with suppress(OSError):
            self.reserve_version_number(self._get_newest_version_number())
        with suppress(sqlite3.OperationalError):
            self._vacuum_once()

    def verify_integrity(self) -> None:
        """Verify the file's structure, and the served version's checksum."""
        super().verify_integrity()
        self.get_version(self.get_selection().number)

    def copy_to(self, path: Path) -> None:
        """Write a copy to `path` without the active run's checkpoint, which has sums of clips' features."""
        super().copy_to(path)
        with closing(open_connection(path)) as connection:
            connection.executescript("DELETE FROM unfinished; VACUUM")

    # Requested and active runs

    def request_run(self, deadline_s: float) -> None:
        """Ask the coordinator to start a run now, or to skip it if it cannot by Unix time `deadline_s`."""
        self._set_setting(_REQUEST_KEY, deadline_s)

    def get_run_request_deadline_s(self) -> float | None:
        """Return the `deadline_s` of the pending `request_run`, or None if there is none."""
        deadline_s: float | None = self._get_setting(_REQUEST_KEY)
        return deadline_s

    def save_checkpoint(self, data: bytes) -> None:
        """Replace the active run's checkpoint with `data`, and clear any pending request."""
        offsets = range(0, len(data), _CHECKPOINT_ROW_BYTES)
        rows = (memoryview(data)[offset : offset + _CHECKPOINT_ROW_BYTES] for offset in offsets)
        with self.begin_transaction():
            self._connection.execute("DELETE FROM unfinished")
            self._connection.executemany("INSERT INTO unfinished VALUES (?, ?)", enumerate(rows))
            self._set_setting(_REQUEST_KEY, None)

    def load_checkpoint(self) -> bytes:
        """Return the active run's checkpoint, which is empty if no run is active."""
        rows = self._fetch_rows("SELECT bytes FROM unfinished ORDER BY piece")
        return b"".join(data for (data,) in rows)

    def has_active_run(self) -> bool:
        """Return whether a run has saved a checkpoint and has not ended."""
        return bool(self._fetch_rows("SELECT count(*) FROM unfinished")[0][0])

    # Runs that have ended

    def record_run(self, report: RunReport, packed_tensors: bytes | None = None) -> None:
        """End a run: store `report`, delete the checkpoint, and store and select any new version.

        `packed_tensors` are those of `report.version`, and are required if it is set.
        """
        version_number = report.version.number if report.version else None
        row = (report.outcome, report.window_name, version_number, report.encode().decode())
        with self.begin_transaction():
            self._connection.execute("INSERT INTO nights VALUES (NULL, ?, ?, ?, ?)", row)
            self._connection.execute("DELETE FROM unfinished")
            # A stale run that fails when the coordinator restarts does not fulfil a pending request.
            if report.outcome != "failed":
                self._set_setting(_REQUEST_KEY, None)
            if version_number is not None:
                query = "INSERT INTO versions VALUES (?, ?)"
                self._connection.execute(query, (version_number, packed_tensors))
                self._select_promoted_version(version_number, report.baseline_version)
        # The run is committed, and the next opening repeats this if it fails.
        with suppress(OSError):
            self.reserve_version_number(version_number or 0)

    def list_run_numbers(self, *outcomes: RunOutcome, limit: int = -1) -> list[int]:
        """Return the numbers of the recorded runs, newest first. With `outcomes`, only of such runs.

        A negative `limit` returns all of them.
        """
        condition = f"WHERE outcome IN ({', '.join('?' * len(outcomes))})" if outcomes else ""
        query = f"SELECT id FROM nights {condition} ORDER BY id DESC LIMIT ?"
        return [run_number for (run_number,) in self._fetch_rows(query, (*outcomes, limit))]

    def get_report(self, run_number: int) -> RunReport:
        """Return the report of a run that `list_run_numbers` lists."""
        rows = self._fetch_rows("SELECT report FROM nights WHERE id = ?", (run_number,))
        return self._decode_report(rows[0][0])

    def get_last_report(self, *outcomes: RunOutcome) -> RunReport | None:
        """Return the newest report, or None if there is none. With `outcomes`, that of such a run."""
        return next(map(self.get_report, self.list_run_numbers(*outcomes, limit=1)), None)

    def iter_reports(self, *outcomes: RunOutcome) -> Iterator[RunReport]:
        """Iterate lazily over the reports, newest first. With `outcomes`, only over those of such runs."""
        return map(self.get_report, self.list_run_numbers(*outcomes))

    def count_runs_by_outcome(self) -> dict[str, int]:
        """Return the number of recorded runs for each outcome that has occurred. It reads every run's row."""
        return dict(self._fetch_rows("SELECT outcome, count(*) FROM nights GROUP BY outcome"))

    def get_window_outcomes(self, window_name: str) -> set[str]:
        """Return the outcomes of the runs that started in a recent occurrence of the training window."""
        query = "SELECT outcome FROM nights WHERE id > (SELECT max(id) FROM nights) - ? AND window = ?"
        return {outcome for (outcome,) in self._fetch_rows(query, (_MAX_RUNS_PER_WINDOW, window_name))}

    def clear_windows_from(self, window_name: str) -> None:
        """Remove the recent runs of `window_name` and of all later windows from `get_window_outcomes`."""
        condition = "WHERE id > (SELECT max(id) FROM nights) - ? AND window >= ?"
        parameters = (_MAX_RUNS_PER_WINDOW, window_name)
        if self._fetch_rows(f"SELECT 1 FROM nights {condition}", parameters):
            with self.begin_transaction():
                self._connection.execute(f"UPDATE nights SET window = NULL {condition}", parameters)

    # Versions

    def get_next_version_number(self) -> int:
        """Return the number that the next promoted version gets, which is above every reserved one."""
        return max(self._get_newest_version_number(), self._read_reserved_number()) + 1

    def reserve_version_number(self, number: int) -> None:
        """Record that `number` has been used, so that no later version gets it or a lower one."""
        if number > self._read_reserved_number():
            write_file_atomically(get_marker_path(self.path), b"%d\n" % number)

    def get_version(self, number: int) -> StoredVersion | None:
        """Return version `number`, or None for version 0, the base model that only the clients have.

        Raises:
            RegistryError: If there is no such version, or its tensors are corrupted.
        """
        query = "SELECT report, tensors FROM nights JOIN versions ON version = number WHERE number = ?"
        for report_json, packed_tensors in self._fetch_rows(query, (number,)):
            report = self._decode_report(report_json)
            if not report.version or BlobReference.from_bytes(packed_tensors) != report.version.weights.blob:
                raise self._create_corruption_error(f"version {number} does not match its checksum")
            return StoredVersion(report.version, report, packed_tensors)
        if number != 0:
            raise RegistryError(f"There is no model version {number}.", hint="See `cefhri models list`.")
        return None

    def get_selection(self) -> VersionSelection:
        """Return which version is served. In a new registry, it is version 0."""
        return VersionSelection.model_validate(self._get_setting(_SELECTION_KEY) or {})

    def roll_back_version(self, number: int | None = None) -> VersionSelection:
        """Select version `number`, by default the one that the served version replaced. A pin moves to it.

        Raises:
            RegistryError: If there is no such version.
        """
        with self.begin_transaction():
            selection = self.get_selection()
            if number is None:
                served_model = self.get_version(selection.number)
                if served_model is None:
                    raise RegistryError("Version 0 is served, and there is none before it.")
                number = served_model.report.baseline_version
            return self._select_manually(number, is_pinned=selection.is_pinned)

    def pin_version(self, number: int | None = None) -> VersionSelection:
        """Select version `number`, by default the served one, and keep it when later runs promote others.

        Raises:
            RegistryError: If there is no such version.
        """
        with self.begin_transaction():
            selection = self.get_selection()
            if number is not None and number != selection.number:
                return self._select_manually(number, is_pinned=True)
            # Unless `number` is given, a client that has rejected the served version keeps rejecting it.
            is_manual = selection.is_manual or number is not None
            changes = {"is_pinned": True, "is_manual": is_manual}
            return self._save_selection(selection.model_copy(update=changes))

    def unpin_version(self) -> VersionSelection:
        """Remove the pin, and select the version that passed the promotion gate meanwhile, if any."""
        with self.begin_transaction():
            selection = self.get_selection()
            if selection.pending_number:
                return self._save_selection(VersionSelection(number=selection.pending_number))
            return self._save_selection(selection.model_copy(update={"is_pinned": False}))

    def _vacuum_once(self) -> None:
        """Remove the deleted checkpoints that a writer without `secure_delete` has left in free pages."""
        if not self._get_setting(_VACUUMED_KEY):
            with self._report_corruption():
                self._connection.execute("VACUUM")
            self._set_setting(_VACUUMED_KEY, True)

    def _decode_report(self, report_json: str) -> RunReport:
        """Parse a stored report, or raise CorruptedDatabaseError."""
        try:
            return RunReport.decode(report_json)
        except ProtocolError as error:
            raise self._create_corruption_error("a night's report is invalid") from error

    def _get_newest_version_number(self) -> int:
        """Return the highest number of a version in the database, or 0 if there is none."""
        return int(self._fetch_rows("SELECT coalesce(max(version), 0) FROM nights")[0][0])

    def _read_reserved_number(self) -> int:
        """Return the version number in the marker file, or 0 if it has none."""
        try:
            return int(get_marker_path(self.path).read_bytes())
        except (FileNotFoundError, ValueError):
            return 0

    def _select_promoted_version(self, number: int, baseline_number: int) -> None:
        """Select a new version, or make it pending under a pin, unless its baseline is no longer served."""
        selection = self.get_selection()
        if selection.number != baseline_number:
            return
        if selection.is_pinned:
            self._save_selection(selection.model_copy(update={"pending_number": number}))
        else:
            self._save_selection(VersionSelection(number=number))

    def _select_manually(self, number: int, *, is_pinned: bool) -> VersionSelection:
        """Select version `number` on an operator's behalf. Raise RegistryError if it does not exist."""
        self.get_version(number)
        return self._save_selection(VersionSelection(number=number, is_manual=True, is_pinned=is_pinned))

    def _save_selection(self, selection: VersionSelection) -> VersionSelection:
        """Store `selection`, and return it."""
        self._set_setting(_SELECTION_KEY, selection.model_dump())
        return selection

    def _get_setting(self, key: str) -> Any:
        """Return the decoded value of `key` in the table `settings`, or None if it is absent."""
        rows = self._fetch_rows("SELECT value FROM settings WHERE key = ?", (key,))
        try:
            return json.loads(rows[0][0]) if rows else None
        except ValueError as error:
            raise self._create_corruption_error(f"the setting {key!r} is not JSON") from error

    def _set_setting(self, key: str, value: object) -> None:
        """Store `value` as JSON under `key` in the table `settings`."""
        with self.begin_transaction():
            self._connection.execute("REPLACE INTO settings VALUES (?, ?)", (key, json.dumps(value)))
