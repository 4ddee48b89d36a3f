"""When clips expire, whatever the system clock does."""

import os
import sqlite3
import time
from contextlib import closing

import pytest

from cefhri.config.cell import CellConfig
from cefhri.storage import clip_store, retention_clock
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.migrations import MIGRATIONS
from cefhri.storage.retention import ExpiryWorker, purge_expired_clips
from cefhri.storage.retention_clock import SECONDS_PER_DAY, SystemTime

CONFIG = CellConfig(keep_labelled_days=30)
HOUR = 1 / 24


class Machine:
    """A cell's store on a machine with simulated clocks. All durations are in days."""

    def __init__(self, directory):
        self.now = SystemTime(1_900_000_000.0, "first", 5000.0)
        self.store = ClipStore(directory, capacity_mb=1)

    def add_clip(self, label=None):
        return self.store.add_clip(b"video", 1, label=label, recorded_at=self.now.wall_time_s)

    def set_clock(self, offset_days):
        self.now = self.now._replace(wall_time_s=self.now.wall_time_s + offset_days * SECONDS_PER_DAY)

    def reboot(self, offset_days):
        self.set_clock(offset_days)
        self.now = self.now._replace(boot_id=f"{self.now.boot_id}+", uptime_s=30.0)
        return self.run_for(0)

    def run_for(self, duration_days):
        """Let time pass, purge the expired clips, and return the others' ids."""
        self.set_clock(duration_days)
        self.now = self.now._replace(uptime_s=self.now.uptime_s + duration_days * SECONDS_PER_DAY)
        purge_expired_clips(self.store, CONFIG)
        return list_ids(self.store)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(retention_clock, "read_system_time", lambda: machine.now)
    monkeypatch.setattr(time, "time", lambda: machine.now.wall_time_s)
    return machine


def list_ids(store):
    return [clip.id for clip in store.list_clips()]


def test_unlabelled_clips_expire_by_default_and_labelled_ones_only_if_a_period_is_set(tmp_path):
    store = ClipStore(tmp_path, capacity_mb=1)
    for age_days, label in ((8, None), (8, None), (6, None), (400, "red"), (20, "red")):
        store.add_clip(b"video", 1, label=label, recorded_at=time.time() - age_days * SECONDS_PER_DAY)
    store.set_pseudo_labels({2: "red"})
    purge_expired_clips(store, CellConfig(keep_unlabelled_days=None))
    assert len(list_ids(store)) == 5
    ExpiryWorker(store, CellConfig()).close()
    assert list_ids(store) == [3, 4, 5]
    purge_expired_clips(store, CONFIG)
    assert list_ids(store) == [3, 5]


def test_each_removal_of_a_label_starts_a_grace_period_that_a_clock_jump_does_not_end(machine):
    machine.add_clip("red")
    for _ in range(2):
        machine.store.set_label([1], "red")
        machine.run_for(10)
        machine.store.set_labels({1: None}, mark_skipped=True)
        machine.run_for(0)
        machine.set_clock(8)
        assert machine.run_for(0.9) == [1]
    assert machine.run_for(0.2) == []


@pytest.mark.parametrize("is_across_reboot", [False, True])
@pytest.mark.parametrize("offset_days", [8, 3650, -8, -3650])
def test_a_clock_jump_is_logged_and_neither_hastens_nor_delays_expiry(
    machine, caplog, offset_days, is_across_reboot
):
    machine.add_clip()
    machine.add_clip("red")
    machine.run_for(6)
    (machine.reboot if is_across_reboot else machine.set_clock)(offset_days)
    assert machine.run_for(0.9) == [1, 2]
    assert caplog.text.count(f"{offset_days:+.1f} days") == 1
    assert machine.run_for(0.2) == [2]
    assert machine.run_for(22.8) == [2]
    assert machine.run_for(0.2) == []


@pytest.mark.parametrize("start_s", [0.0, 60.0])
def test_a_clip_from_before_the_clock_was_set_gets_its_whole_period(machine, start_s):
    machine.now = machine.now._replace(wall_time_s=start_s)
    machine.add_clip()
    machine.set_clock(60 * 365)
    assert machine.run_for(6.9) == [1]
    assert machine.store.list_clips()[0].recorded_at == start_s
    assert machine.run_for(0.2) == []


@pytest.mark.parametrize("has_clock_battery", [True, False])
def test_nights_and_weekends_count_on_a_cell_that_is_off_for_them(machine, has_clock_battery):
    machine.add_clip()
    for off_days in (16 * HOUR, 16 * HOUR, 2 + 16 * HOUR, 16 * HOUR):
        machine.run_for(8 * HOUR)
        error_days = 0 if has_clock_battery else -machine.now.wall_time_s / SECONDS_PER_DAY - off_days
        machine.reboot(off_days + error_days)
        early_id = machine.add_clip()
        machine.set_clock(-error_days)
        machine.run_for(0)
    assert machine.store.get_clip_ages()[early_id] < 60
    assert 1 in machine.run_for(0.9)
    assert 1 not in machine.run_for(0.2)


def test_clips_expire_on_a_cell_that_runs_for_an_hour_a_week(machine):
    machine.add_clip()
    remaining_ids = []
    for _ in range(3):
        machine.run_for(HOUR)
        remaining_ids.append(machine.reboot(7 - HOUR))
    assert remaining_ids == [[1], [1], []]


def test_no_clip_can_be_labelled_between_its_selection_and_its_deletion(machine, monkeypatch):
    def label_and_delete(transaction, clip_ids):
        with (
            closing(sqlite3.connect(machine.store.database_path, timeout=0)) as connection,
            pytest.raises(sqlite3.OperationalError, match="locked"),
        ):
            connection.execute("UPDATE clips SET label = 'red'")
        delete_clip_rows(transaction, clip_ids)

    delete_clip_rows = clip_store.delete_clip_rows
    monkeypatch.setattr(clip_store, "delete_clip_rows", label_and_delete)
    machine.add_clip()
    assert machine.run_for(8) == []


@pytest.mark.parametrize(("last_write_age_days", "expected_ids"), [(0, [3]), (20, [2, 3])])
def test_an_upgrade_keeps_the_ages_that_clips_had_at_the_last_write(
    tmp_path, last_write_age_days, expected_ids
):
    def get_past_time_s(age_days):
        return time.time() - age_days * SECONDS_PER_DAY

    insert = "INSERT INTO clips (recorded_at, duration_s, lead_in_s, bytes, routine) VALUES (?, 1, 0, 1, 0)"
    with closing(sqlite3.connect(tmp_path / "clips.db")) as connection, connection:
        connection.executescript(";".join([*MIGRATIONS[1], "PRAGMA user_version = 1"]))
        connection.executemany(insert, [[get_past_time_s(30)], [get_past_time_s(21)], [60]])
    os.utime(tmp_path / "clips.db", (0, get_past_time_s(last_write_age_days)))
    store = ClipStore(tmp_path, capacity_mb=1)
    purge_expired_clips(store, CONFIG)
    assert list_ids(store) == expected_ids


def test_a_quarantined_file_expires_by_elapsed_time_and_not_by_a_clock_jump(machine):
    quarantined_path = machine.store.directory / "clips.db.damaged-1"
    quarantined_path.touch()
    machine.run_for(HOUR)
    machine.set_clock(400)
    machine.run_for(6)
    assert quarantined_path.exists()
    machine.run_for(2)
    assert not quarantined_path.exists()
