"""Backing up, restoring and repairing a cell whose files are damaged."""

import os
import random
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from cefhri.cli import app
from cefhri.operations.backup import back_up_cell, restore_backup
from cefhri.storage.cell import open_clip_store
from cefhri.storage.holdout import HoldoutSplit
from cefhri.storage.process_lock import acquire_process_lock
from cefhri.storage.repair import repair_database
from cefhri.storage.retention import purge_expired_clips
from dev_support.crop_clips import make_crop_clip
from dev_support.synthetic import make_frames
from edge_models.errors import StorageError
from edge_models.video.encoding import encode_mp4

PAGE_BYTES = 4096
CLIP_COUNT = 6
DAMAGES = {
    "deleted": lambda content: None,
    "empty": lambda content: b"",
    "halved": lambda content: content[: len(content) // 2],
    "without its last bytes": lambda content: content[:-7],
    "garbage": lambda content: random.Random(0).randbytes(len(content)),
}


@pytest.fixture(scope="module")
def videos():
    mp4s = [encode_mp4(make_frames("red", 24, seed), 5) for seed in range(CLIP_COUNT - 1)]
    return [*mp4s, make_crop_clip("red", 24).encode(5)]


@pytest.fixture
def store(config, videos):
    """Labelled clips that are 1, 2, ... days old. The last has crops."""
    store = open_clip_store(config, "press")
    for number, mp4 in enumerate(videos, start=1):
        framing = "people" if number == CLIP_COUNT else "frame"
        store.add_clip(mp4, 3.2, 1.6, "red", recorded_at=time.time() - number * 86_400, framing=framing)
    return store


@pytest.fixture
def backup_path(config, store, tmp_path):
    back_up_cell(config, "press", tmp_path / "cell.zip")
    return tmp_path / "cell.zip"


@pytest.fixture
def invoke_command(config_path):
    return lambda *arguments: CliRunner().invoke(app, [*map(str, arguments), "--config", str(config_path)])


def damage_file(path, damage):
    content = damage(path.read_bytes())
    path.unlink()
    if content is not None:
        path.write_bytes(content)


def flip_bit(content):
    return content[:900] + bytes([content[900] ^ 1]) + content[901:]


def read_videos(store):
    return [store.get_video_path(clip.id).read_bytes() for clip in store.list_clips()]


def test_damaged_videos_are_named_left_out_of_a_backup_and_restored(
    store, videos, backup_path, invoke_command
):
    for clip_id, damage in enumerate([DAMAGES["deleted"], DAMAGES["empty"], DAMAGES["halved"], flip_bit], 1):
        damage_file(store.get_video_path(clip_id), damage)
    assert [clip.id for clip in store.select_intact_clips(store.list_clips())] == [5, 6]

    result = invoke_command("backup", backup_path.with_name("worse.zip"))
    assert result.exit_code == 1
    for expected in ("1 is gone", "2 has 0 bytes", "4 does not match", "Saved 2 ", "keep the earlier"):
        assert expected in result.output

    result = invoke_command("restore", backup_path)
    assert (result.exit_code, read_videos(store)) == (0, videos)
    assert "has the backup's 6 labelled clips. Added 0 clips, and replaced 4" in result.output
    assert store.find_damaged_clips(store.list_clips()) == {}


def test_bit_rot_is_known_once_a_backup_has_found_it(config, store, tmp_path):
    path = store.get_video_path(1)
    stat = path.stat()
    damage_file(path, flip_bit)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    expected = {1: "does not match its checksum"}
    assert back_up_cell(config, "press", tmp_path / "cell.zip").damage_by_id == expected
    assert store.find_damaged_clips(store.list_clips()) == expected


def test_a_damaged_member_of_a_backup_costs_only_its_own_clip(config, videos, backup_path, invoke_command):
    backup_path.write_bytes(backup_path.read_bytes().replace(videos[1], flip_bit(videos[1])))
    result = invoke_command("restore", backup_path, "--cell", "new")
    assert (result.exit_code, read_videos(open_clip_store(config, "new"))) == (1, [videos[0], *videos[2:]])
    assert "video of clip 2 cannot be read" in result.output


def test_changes_since_a_backup_stay_unless_they_are_undone(config, store, backup_path, invoke_command):
    purge_expired_clips(store, config.with_overrides(cell={"keep_labelled_days": 5.5}).cell)
    assert invoke_command("clips", "forget", 1).exit_code == 0
    store.set_labels({2: None, 3: "blue", 4: None})
    store.set_labels({5: None}, mark_skipped=True)
    store.capacity_bytes = store.get_disk_usage().total_bytes
    store.add_clip(b"evicts clip 2", 1)
    expected_clips = store.list_clips()
    assert [clip.id for clip in expected_clips] == [3, 4, 5, 7]

    output = invoke_command("restore", backup_path).output
    assert store.list_clips() == expected_clips
    for expected in ("has 0 of the backup's 6", "3 others were forgotten", "3 others were relabelled"):
        assert expected in output
    invoke_command("restore", backup_path, "--undo-changes")
    assert store.count_clips_by_label() == {"red": CLIP_COUNT}


def test_a_second_restore_keeps_metadata_ages_and_tombstones(config, store, backup_path, tmp_path):
    store.remove_clips([1])
    back_up_cell(config, "press", tmp_path / "newer.zip")
    restore_backup(config, tmp_path / "newer.zip", "second")
    back_up_cell(config, "second", tmp_path / "second.zip")
    config = config.with_overrides(cell={"keep_labelled_days": 5.5})
    assert restore_backup(config, tmp_path / "second.zip", "third").expired_count == 1
    assert restore_backup(config, backup_path, "third").deleted_count == 1

    restored_store = open_clip_store(config, "third")
    restored_clips = [
        replace(clip, id=clip.original_id, first_id=None) for clip in restored_store.list_clips()
    ]
    assert restored_clips == store.list_clips()[:-1]
    assert [round(age_s / 86_400) for age_s in restored_store.get_clip_ages().values()] == [2, 3, 4, 5]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_restore_replaces_a_damaged_database_and_keeps_the_key(config, store, backup_path, damage):
    key_path = store.directory / "identity" / "credentials.pem"
    key_path.parent.mkdir()
    key_path.write_text("key")
    store.remove_clips([2])
    expected_clips = [replace(clip, first_id=None) for clip in store.list_clips()]
    damage_file(store.database_path, DAMAGES[damage])
    damaged_content = store.database_path.read_bytes() if damage != "deleted" else None
    with pytest.raises(StorageError, match=r"clips.db is (gone|empty|corrupted).*restore.*clips repair"):
        open_clip_store(config, "press")

    quarantine_path = restore_backup(config, backup_path).repair.quarantine_path
    assert [replace(clip, first_id=None) for clip in store.list_clips()] == expected_clips
    assert (quarantine_path and quarantine_path.read_bytes()) == damaged_content
    assert key_path.read_text() == "key"


@pytest.mark.parametrize("damage", ["deleted", "empty"])
def test_a_lost_database_is_not_created_anew_even_without_videos(config, damage):
    store = open_clip_store(config, "press")
    damage_file(store.database_path, DAMAGES[damage])
    for use_store in (store.list_clips, lambda: open_clip_store(config, "press")):
        with pytest.raises(StorageError, match="clips repair"):
            use_store()


def test_without_a_backup_clips_come_back_from_their_files(
    store, videos, backup_path, config, invoke_command
):
    damage_file(store.database_path, DAMAGES["empty"])
    damage_file(store.get_video_path(1), DAMAGES["halved"])
    os.utime(store.get_video_path(2), (0, 0))
    with acquire_process_lock(store.directory / "recognizer", "A recognizer"):
        assert "already running" in str(invoke_command("clips", "repair").exception)
    assert "5 from their videos alone" in invoke_command("clips", "repair").output
    assert read_videos(store) == videos[1:]
    clip = store.list_clips()[-1]
    assert (clip.id, clip.duration_s, clip.context_duration_s, clip.framing) == (6, 3.2, 1.6, "people")
    assert HoldoutSplit(store).get_trained_clip_ids() == {2, 3, 4, 5, 6}

    invoke_command("clips", "forget", 2)
    restore_backup(config, backup_path)
    assert read_videos(store) == [*videos[2:], videos[0]]
    assert store.count_clips_by_label() == {"red": 5}


def test_any_corrupted_page_is_detected_and_loses_only_its_own_rows(config, store, tmp_path):
    content = store.database_path.read_bytes()
    expected_clips = store.list_clips()
    lossy_page_count = 0
    for offset in range(0, len(content), PAGE_BYTES):
        noise = random.Random(offset).randbytes(PAGE_BYTES)
        store.database_path.write_bytes(content[:offset] + noise + content[offset + PAGE_BYTES :])
        with pytest.raises(StorageError, match="is corrupted"):
            back_up_cell(config, "press", tmp_path / "cell.zip")
        repair_database(store.directory)
        store.check_database()
        assert [clip.id for clip in store.list_clips()] == [clip.id for clip in expected_clips]
        lossy_page_count += store.list_clips() != expected_clips
    assert lossy_page_count == 1
    assert not (tmp_path / "cell.zip").exists()


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [(b"seen_as TEXT", b"seen_at TEXT"), (b"+ new.bytes;", b"- new.bytes;"), (b"people", b"pe\xffple")],
)
def test_corruption_that_leaves_every_page_valid_is_repaired(config, store, old_text, new_text):
    damage_file(store.database_path, lambda content: content.replace(old_text, new_text))
    assert repair_database(store.directory)
    assert len(store.select_intact_clips(store.list_clips())) == CLIP_COUNT


def test_a_restore_replaces_a_corrupted_checksum(config, store, backup_path):
    checksum = store.list_clips()[0].sha256.encode()
    damage_file(store.database_path, lambda content: content.replace(checksum, checksum[::-1]))
    assert restore_backup(config, backup_path).restored_count == CLIP_COUNT
    assert store.list_clips()[0].sha256.encode() == checksum


def test_quarantined_files_are_deleted_by_forgetting(config, store, invoke_command):
    store.database_path.write_bytes(b"corrupted")
    store.get_video_path(2).write_bytes(b"corrupted")
    repair_database(store.directory)
    purge_expired_clips(store, config.cell)
    assert len(list(store.directory.rglob("*.damaged*"))) == 2
    assert "Also deleted" in invoke_command("clips", "forget", 1).stdout
    assert not list(store.directory.rglob("*.damaged*"))


def test_an_invalid_write_version_in_the_header_is_repaired(config, store, invoke_command):
    damage_file(store.database_path, lambda content: content[:18] + b"\x81" + content[19:])
    with pytest.raises(StorageError, match="is corrupted"):
        store.set_label([1], "blue")
    assert invoke_command("clips", "repair").exit_code == 0
    store.set_label([1], "blue")
    assert store.count_clips_by_label() == {"blue": 1, "red": CLIP_COUNT - 1}


def test_a_replacement_cell_reports_that_trained_clips_were_forgotten(config, store, tmp_path):
    HoldoutSplit(store).mark_trained([1])
    store.remove_clips([1])
    back_up_cell(config, "press", tmp_path / "cell.zip")
    restore_backup(config, tmp_path / "cell.zip", "lathe")
    assert open_clip_store(config, "lathe").count_forgotten_trained_clips() == 1


def test_a_corrupted_disclosure_record_prevents_neither_a_backup_nor_a_restore(config, store, tmp_path):
    for operation in (
        lambda path: back_up_cell(config, "press", path),
        lambda path: restore_backup(config, path),
    ):
        for name in ("summed.json", "summed.copy.json"):
            (store.directory / name).write_text('{"red": [1,')
        assert operation(tmp_path / "cell.zip").damage_by_id == {}
