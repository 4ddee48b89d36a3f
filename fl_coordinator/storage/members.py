"""The certificate authority's database: its root credentials, and the plant's members."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Literal

from fl_coordinator.storage.database import Database, Migrations

Role = Literal["cell", "reader"]

_MIGRATIONS: Migrations = {
    1: (
        "CREATE TABLE IF NOT EXISTS root (id INTEGER PRIMARY KEY CHECK (id = 1), pem BLOB NOT NULL)",
        """CREATE TABLE IF NOT EXISTS members (
            name TEXT NOT NULL, role TEXT NOT NULL, user TEXT PRIMARY KEY, expires INTEGER NOT NULL,
            certificate TEXT NOT NULL, revoked REAL
        )""",
        "CREATE UNIQUE INDEX IF NOT EXISTS one_key_each ON members (name) WHERE revoked IS NULL",
    ),
}
_SELECT_ACTIVE_MEMBERS = "SELECT name, role, user, expires, certificate FROM members WHERE revoked IS NULL"


@dataclass(frozen=True)
class Member:
    """An enrolled cell, or a reader of the cells' predictions."""

    name: str
    role: Role
    key_fingerprint: str
    """Its username at the broker. With `name` as the username, a replaced key would keep its access."""
    expiry_s: int
    """When its certificate expires, as Unix time."""
    certificate: str
    """Its certificate and the root certificate, as PEM."""


class MemberStore(Database):
    """The file `authority.db`. A revoked member keeps its row, so that its key cannot be enrolled again."""

    migrations = _MIGRATIONS
    recovery_hint = (
        "Without one, move its directory away, run `cefhri init`, copy registry.db back, and enrol every "
        "cell again."
    )
    dependent_filenames = ("registry.db",)

    def initialize_root(self, pem: bytes) -> None:
        """Store the root key and certificate, unless the database already has them."""
        with self.begin_transaction():
            self._connection.execute("INSERT OR IGNORE INTO root VALUES (1, ?)", (pem,))

    def get_root_pem(self) -> bytes | None:
        """Return the root key and certificate, or None before `initialize_root`."""
        rows = self._fetch_rows("SELECT pem FROM root")
        return rows[0][0] if rows else None

    def list_members(self) -> list[Member]:
        """Return the members that are not revoked, sorted by name."""
        return [Member(*row) for row in self._fetch_rows(f"{_SELECT_ACTIVE_MEMBERS} ORDER BY name")]

    def find_member(self, name: str) -> Member | None:
        """Return the member called `name`, or None if there is none or it is revoked."""
        rows = self._fetch_rows(f"{_SELECT_ACTIVE_MEMBERS} AND name = ?", (name,))
        return Member(*rows[0]) if rows else None

    def list_expiring_cells(self, before_s: float) -> list[Member]:
        """Return the cells that are not revoked and whose certificates expire before Unix time `before_s`."""
        query = f"{_SELECT_ACTIVE_MEMBERS} AND role = 'cell' AND expires < ?"
        return [Member(*row) for row in self._fetch_rows(query, (before_s,))]

    def has_key(self, key_fingerprint: str) -> bool:
        """Return whether any member, even a revoked one, has the key with this fingerprint."""
        query = "SELECT count(*) FROM members WHERE user = ?"
        return bool(self._fetch_rows(query, (key_fingerprint,))[0][0])

    def add_member(self, member: Member) -> None:
        """Insert `member`, whose key must be new and whose name must not be in use."""
        with self.begin_transaction():
            self._connection.execute("INSERT INTO members VALUES (?, ?, ?, ?, ?, NULL)", astuple(member))

    def mark_revoked(self, name: str, wall_time_s: float) -> bool:
        """Record that the member `name` was revoked at `wall_time_s`, and return whether there was one."""
        query = "UPDATE members SET revoked = ? WHERE name = ? AND revoked IS NULL"
        with self.begin_transaction():
            return self._connection.execute(query, (wall_time_s, name)).rowcount > 0

    def update_certificates(self, members: Sequence[Member]) -> None:
        """Store the certificates and expiry times of `members`, which are matched by key fingerprint."""
        if not members:
            return
        rows = [(member.expiry_s, member.certificate, member.key_fingerprint) for member in members]
        query = "UPDATE members SET expires = ?, certificate = ? WHERE user = ?"
        with self.begin_transaction():
            self._connection.executemany(query, rows)
