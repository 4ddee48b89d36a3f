"""The schema of a cell's clip database, as migrations keyed by SQLite's `user_version`.

To change the schema, add an entry to `MIGRATIONS` under the next version. Never edit a released entry.
"""

import sqlite3

_INITIAL_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS clips (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    recorded_at REAL NOT NULL,
    duration_s REAL NOT NULL,
    lead_in_s REAL NOT NULL,
    label TEXT,
    seen_as TEXT,
    bytes INTEGER NOT NULL,
    origin TEXT UNIQUE,
    routine INTEGER NOT NULL,
    model_label TEXT CHECK (model_label IS NULL OR label IS NULL),
    skipped INTEGER NOT NULL DEFAULT 0,
    imported_as TEXT, -- the label that the last import gave it
    cut_from INTEGER, -- the clip that it is a part of
    unlabelled_at REAL -- when a person last took its label off
)""",
    """CREATE TRIGGER IF NOT EXISTS label_taken_off AFTER UPDATE OF label ON clips
    WHEN old.label IS NOT NULL AND new.label IS NULL
    BEGIN UPDATE clips SET unlabelled_at = strftime('%s') WHERE id = new.id; END""",
    "CREATE INDEX IF NOT EXISTS clips_by_label ON clips (label, bytes)",
    "CREATE INDEX IF NOT EXISTS pieces ON clips (cut_from) WHERE cut_from",
    # The query in `eviction` sorts by the same expressions.
    "CREATE INDEX IF NOT EXISTS clips_to_evict ON clips "
    "(coalesce(model_label, unlabelled_at) IS NOT NULL, routine DESC, id) WHERE label IS NULL",
    # One row for each file of cached features.
    "CREATE TABLE IF NOT EXISTS caches (clip INTEGER PRIMARY KEY, key TEXT NOT NULL, bytes INTEGER NOT NULL)",
    # Clip embeddings: `basis` is the compatibility hash, `widths` the group dimensions, and `row` the vector.
    """CREATE TABLE IF NOT EXISTS summaries (
    clip INTEGER PRIMARY KEY, basis TEXT NOT NULL, widths TEXT NOT NULL, row BLOB NOT NULL
)""",
    "CREATE INDEX IF NOT EXISTS summaries_by_basis ON summaries (basis)",
    """CREATE TRIGGER IF NOT EXISTS with_its_summary AFTER DELETE ON clips
    BEGIN DELETE FROM summaries WHERE clip = old.id; END""",
)

# Version 1 stored only whole frames.
_ADD_FRAMING = ("ALTER TABLE clips ADD COLUMN framing TEXT NOT NULL DEFAULT 'frame'",)

_ADD_RECOVERY_COLUMNS = (
    "ALTER TABLE clips ADD COLUMN sha256 TEXT",
    # The video file's mtime when it last matched `sha256`.
    "ALTER TABLE clips ADD COLUMN verified_mtime_ns INTEGER",
    # Whether a repair estimated the row from the video file.
    "ALTER TABLE clips ADD COLUMN estimated INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE clips ADD COLUMN first_id INTEGER",
)

_ADD_STREAM_POSITIONS = (
    "ALTER TABLE clips ADD COLUMN original_key TEXT",
    "ALTER TABLE clips ADD COLUMN stream_id TEXT",
    "ALTER TABLE clips ADD COLUMN stream_time_s REAL",
    # The end of the last forgotten clip of each stream, which its recorder may still have in memory.
    "CREATE TABLE forgotten_streams (stream_id TEXT PRIMARY KEY, end_s REAL NOT NULL)",
    "CREATE TABLE forgotten_count (trained_clips INTEGER NOT NULL)",
    "INSERT INTO forgotten_count VALUES (0)",
)

# `retention_clock._ClockState` describes the table. `stored_at_s` and `grace_start_s` are on that clock.
_ADD_RETENTION_CLOCK = (
    """CREATE TABLE retention_clock (
    time_s REAL NOT NULL, wall_time_s REAL, boot_id TEXT NOT NULL, uptime_s REAL NOT NULL,
    boot_time_s REAL NOT NULL, boot_wall_time_s REAL, long_downtime_at_s REAL
)""",
    """INSERT INTO retention_clock
    SELECT 0, min(max(recorded_at), 0 + strftime('%s')), '', 0, 0, NULL, NULL FROM clips""",
    "ALTER TABLE clips ADD COLUMN stored_at_s REAL NOT NULL DEFAULT 0",
    # A timestamp before 2020 is from a clock that had not been set.
    """UPDATE clips SET stored_at_s = min(0, recorded_at - (SELECT wall_time_s FROM retention_clock))
    WHERE recorded_at >= 1577836800""",
    # NULL from the removal of a label until the next check for expired clips.
    "ALTER TABLE clips ADD COLUMN grace_start_s REAL",
    """CREATE TRIGGER grace_period_restarts AFTER UPDATE OF label ON clips
    WHEN old.label IS NOT NULL AND new.label IS NULL
    BEGIN UPDATE clips SET grace_start_s = NULL WHERE id = new.id; END""",
)

# It replaces learnt.json. A restored span has no clip, and an imported clip has no span.
_ADD_TRAINED_CLIPS = ("CREATE TABLE trained_clips (clip INTEGER UNIQUE, start_s REAL, end_s REAL)",)

# Running totals, so that an insert does not scan every clip.
_ADD_DISK_USAGE = (
    """CREATE TABLE disk_usage (
    labelled_bytes INTEGER NOT NULL, video_bytes INTEGER NOT NULL, cache_bytes INTEGER NOT NULL
)""",
    """INSERT INTO disk_usage
    SELECT total(bytes * (label IS NOT NULL)), total(bytes), (SELECT total(bytes) FROM caches) FROM clips""",
    """CREATE TRIGGER clip_added AFTER INSERT ON clips BEGIN UPDATE disk_usage SET
    labelled_bytes = labelled_bytes + new.bytes * (new.label IS NOT NULL),
    video_bytes = video_bytes + new.bytes; END""",
    """CREATE TRIGGER clip_removed AFTER DELETE ON clips BEGIN UPDATE disk_usage SET
    labelled_bytes = labelled_bytes - old.bytes * (old.label IS NOT NULL),
    video_bytes = video_bytes - old.bytes; END""",
    """CREATE TRIGGER clip_changed AFTER UPDATE OF label, bytes ON clips BEGIN UPDATE disk_usage SET
    labelled_bytes = labelled_bytes + new.bytes * (new.label IS NOT NULL)
        - old.bytes * (old.label IS NOT NULL),
    video_bytes = video_bytes + new.bytes - old.bytes; END""",
    """CREATE TRIGGER cache_added AFTER INSERT ON caches
    BEGIN UPDATE disk_usage SET cache_bytes = cache_bytes + new.bytes; END""",
    """CREATE TRIGGER cache_removed AFTER DELETE ON caches
    BEGIN UPDATE disk_usage SET cache_bytes = cache_bytes - old.bytes; END""",
)

MIGRATIONS: dict[int, tuple[str, ...]] = {
    1: _INITIAL_SCHEMA,
    2: _ADD_FRAMING,
    3: _ADD_RECOVERY_COLUMNS
    + _ADD_STREAM_POSITIONS
    + _ADD_RETENTION_CLOCK
    + _ADD_TRAINED_CLIPS
    + _ADD_DISK_USAGE,
}
"""For each schema version, the statements that upgrade a database from the preceding version."""


def read_schema_version(connection: sqlite3.Connection) -> int:
    """Return the database's `user_version`, which is 0 for a new file."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    return int(version)


def apply_migrations(connection: sqlite3.Connection) -> None:
    """Apply the pending migrations in order, each in one transaction together with its `user_version`.

    A database that is up to date is only read, so opening it takes no write lock.

    Raises:
        sqlite3.Error: A migration failed. It has been rolled back, and the earlier ones remain.
    """
    for version, statements in sorted(MIGRATIONS.items()):
        if read_schema_version(connection) >= version:
            continue
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            # Another process may have migrated while this one waited for the write lock.
            if read_schema_version(connection) < version:
                for statement in statements:
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {version:d}")
