"""The retention clock: the time by which clips expire. Setting the system clock does not change it.

Within one boot it follows the kernel's uptime. Only the system clock can tell how long the machine was off,
so a plausible downtime is added to the age of the clips that were stored before it.
"""

import logging
import sqlite3
import time
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import NamedTuple

SECONDS_PER_DAY = 86_400
# 2020-01-01. An earlier timestamp is from a clock that had not been set.
MIN_VALID_TIME_S = 1_577_836_800
# A long weekend. A longer downtime cannot be told from a jump of the system clock.
MAX_DOWNTIME_S = 4 * SECONDS_PER_DAY
# A machine without a clock battery gets the time this soon after it starts, which reveals its downtime.
SYNCHRONIZATION_PERIOD_S = 3600
MIN_JUMP_S = 60

log = logging.getLogger(__name__)


class SystemTime(NamedTuple):
    """The Unix time, the kernel's id of this boot, and the time since that boot, suspension included."""

    wall_time_s: float
    boot_id: str
    uptime_s: float


@dataclass
class _ClockState:
    """The row of the table `retention_clock`.

    Attributes:
        time_s: The retention time at the last update.
        wall_time_s: The Unix time at that update. None in a new store.
        boot_id: The boot of that update.
        uptime_s: The uptime at that update.
        boot_time_s: The retention time at the first update of that boot.
        boot_wall_time_s: The Unix time up to which the downtime before that boot has been counted.
        long_downtime_at_s: The `boot_time_s` after the last downtime above `MAX_DOWNTIME_S`.
    """

    time_s: float
    wall_time_s: float | None
    boot_id: str
    uptime_s: float
    boot_time_s: float
    boot_wall_time_s: float | None
    long_downtime_at_s: float | None


def read_system_time() -> SystemTime:
    """Read the system's clocks. Without /proc, every call appears to be in a new boot."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return SystemTime(time.time(), boot_id, float(Path("/proc/uptime").read_text().split()[0]))
    except OSError:
        return SystemTime(time.time(), str(time.monotonic_ns()), 0.0)


def estimate_age(timestamp_s: float) -> float:
    """Return the time since the Unix time `timestamp_s`, or 0 if that is invalid or in the future."""
    return max(0.0, time.time() - timestamp_s) if timestamp_s >= MIN_VALID_TIME_S else 0.0


def backdate_migrated_clips(connection: sqlite3.Connection, last_write_time_s: float) -> None:
    """Age the clips of a newly migrated store up to its last write, the Unix time `last_write_time_s`.

    The migration measures ages from the newest clip. In a cell that has not recorded since, the rest would
    pass for a long downtime, which does not count. Once the clock has advanced, this changes nothing.
    """
    select_gap = "SELECT max(0, ? - wall_time_s) FROM retention_clock WHERE boot_id = '' AND wall_time_s"
    age_clips = "UPDATE clips SET stored_at_s = stored_at_s - ? WHERE recorded_at >= ?"
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for (gap_s,) in connection.execute(select_gap, [min(last_write_time_s, time.time())]).fetchall():
            connection.execute(age_clips, (gap_s, MIN_VALID_TIME_S))
            connection.execute("UPDATE retention_clock SET wall_time_s = wall_time_s + ?", [gap_s])


def advance_clock(connection: sqlite3.Connection) -> float:
    """Update the retention clock in the caller's write transaction, and return its time in seconds."""
    previous = _ClockState(*connection.execute("SELECT * FROM retention_clock").fetchone())
    now = read_system_time()
    state = replace(previous, **now._asdict())
    if now.boot_id != previous.boot_id or now.uptime_s < previous.uptime_s or previous.wall_time_s is None:
        # The increment separates the clips of this boot from the earlier ones.
        state.time_s = state.boot_time_s = previous.time_s + 1
        state.boot_wall_time_s = previous.wall_time_s
        _count_downtime(connection, state, now.wall_time_s)
    else:
        elapsed_s = now.uptime_s - previous.uptime_s
        state.time_s += elapsed_s
        jump_s = now.wall_time_s - previous.wall_time_s - elapsed_s
        if abs(jump_s) >= MIN_JUMP_S:
            log.warning(
                "The system clock jumped by %s. Clips expire by elapsed time.", _format_offset(jump_s)
            )
            if state.time_s - state.boot_time_s < SYNCHRONIZATION_PERIOD_S:
                _count_downtime(connection, state, now.wall_time_s)
    connection.execute("DELETE FROM retention_clock")
    connection.execute("INSERT INTO retention_clock VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(state))
    return state.time_s


def _count_downtime(connection: sqlite3.Connection, state: _ClockState, wall_time_s: float) -> None:
    """Age the clips of earlier boots by the downtime that `wall_time_s` implies, if it is plausible."""
    if state.boot_wall_time_s is None:
        return
    downtime_s = wall_time_s - (state.time_s - state.boot_time_s) - state.boot_wall_time_s
    if 0 <= downtime_s <= MAX_DOWNTIME_S:
        _age_clips(connection, downtime_s, state.boot_time_s)
        state.boot_wall_time_s += downtime_s
        return
    if abs(downtime_s) >= MIN_JUMP_S:
        log.warning(
            "The system clock moved by %s while the machine was off. It may have jumped, so that time "
            "does not count towards the expiry of clips.",
            _format_offset(downtime_s),
        )
    if downtime_s > 0 and state.long_downtime_at_s != state.boot_time_s:
        # Each clip is exempt from one long downtime, so that it expires even if the cell is rarely on.
        if state.long_downtime_at_s is not None:
            _age_clips(connection, MAX_DOWNTIME_S, state.long_downtime_at_s)
        state.long_downtime_at_s = state.boot_time_s


def _age_clips(connection: sqlite3.Connection, duration_s: float, before_s: float) -> None:
    """Move the retention and grace periods that began before the retention time `before_s` further back."""
    for column in ("stored_at_s", "grace_start_s"):
        connection.execute(
            f"UPDATE clips SET {column} = {column} - ? WHERE {column} < ?", (duration_s, before_s)
        )


def _format_offset(offset_s: float) -> str:
    """Format a signed offset in days, or in minutes if it is under a day."""
    if abs(offset_s) >= SECONDS_PER_DAY:
        return f"{offset_s / SECONDS_PER_DAY:+.1f} days"
    return f"{offset_s / 60:+.0f} minutes"
