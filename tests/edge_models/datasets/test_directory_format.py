"""Datasets with one directory for each action."""

import os
import shutil

from dev_support.numbered_videos import encode_video
from edge_models.datasets import DatasetOptions, group_by_subset, load_dataset, load_labelled_directory


def list_paths_and_labels(videos, root):
    return [(str(video.path.relative_to(root)), video.label) for video in videos]


def test_action_directory_holds_videos_bags_and_directories_of_frames(tmp_path, create_files, caplog):
    create_files(tmp_path, "a/1.MP4", "a/day 2/x.mov", "b/loose.mcap")
    create_files(tmp_path, "b/bag/metadata.yaml", "b/bag/bag_0.db3", "b/bag/bag_1.db3")
    create_files(tmp_path, "c/take1/1.jpg", "c/take1/2.jpg", "c/week/take2/img_001.png")
    create_files(tmp_path, "notes.txt", "a/1/001.jpg", "a/thumbs/9.jpg")
    create_files(tmp_path, "__MACOSX/a/1.mp4", "a/._1.MP4", "a/@eaDir/1.MP4/SYNOPHOTO_FILM_1.mp4")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert list_paths_and_labels(load_dataset(tmp_path, DatasetOptions()).videos, tmp_path) == [
        ("a/1.MP4", "a"),
        ("a/day 2/x.mov", "a"),
        ("b/bag", "b"),
        ("b/loose.mcap", "b"),
        ("c/take1", "c"),
        ("c/week/take2", "c"),
    ]
    assert "give --frame-rate" in caplog.text


def test_train_and_val_directories_are_subsets_and_not_actions(tmp_path, create_files):
    create_files(tmp_path, "Train/a/1.mp4", "test/a/2.mp4", "val/b/3.mp4")
    expected = {
        "train": [("Train/a/1.mp4", "a")],
        "val": [("val/b/3.mp4", "b")],
        "test": [("test/a/2.mp4", "a")],
    }
    for split in ("train", "val"):
        videos = load_dataset(tmp_path, DatasetOptions(), split).videos
        assert list_paths_and_labels(videos, tmp_path) == expected[split]
    groups = group_by_subset(load_dataset(tmp_path, DatasetOptions()))
    assert {name: list_paths_and_labels(group.videos, tmp_path) for name, group in groups.items()} == expected


def test_images_among_videos_are_not_clips(val_dir, tmp_path, create_files, caplog):
    root = shutil.copytree(val_dir, tmp_path / "val")
    expected = load_labelled_directory(root)
    create_files(root, "logo.png", "red/s00_1.jpg", "red/small/s00_1.jpg")
    create_files(root, "Thumbnails/s00_1.jpg", "new/Cover.JPG")
    assert load_labelled_directory(root) == expected
    assert "red/s00_1.jpg (1 such in all) is not used, since it is an image among videos" in caplog.text


def test_one_action_may_have_images_while_another_has_videos(tmp_path, create_files):
    create_files(tmp_path, "idle/1.JPG", "idle/folder.jpg", "idle/.2.jpg", "wave/1.mp4", "wave_/1.png")
    paths = [str(video.path.relative_to(tmp_path)) for video in load_labelled_directory(tmp_path)]
    assert paths == ["idle/1.JPG", "wave/1.mp4", "wave_/1.png"]


def test_files_of_any_suffix_are_read_or_named_unless_they_are_stray(tmp_path, create_files):
    create_files(tmp_path, "train/a/1.mp4", "train/unlabelled.mp4", "val/a/2.mp4", "unlabelled.mkv")
    contents = {
        "dump.bin": encode_video("h264", range(3)),
        "no suffix": encode_video("mp4", range(3)),
        "camera.svo": b"\0\1\2" * 100,
        "README": "Filmed in Köln.\n".encode("latin-1") * 100,
        "notes.txt": "Notes".encode("utf-16"),
        "index.m3u8": b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n1.mp4\n",
        "Thumbs.db": b"\0\1",
        ".DS_Store": b"\0\1",
    }
    for name, content in contents.items():
        (tmp_path / "train" / "a" / name).write_bytes(content)
    train = load_dataset(tmp_path, DatasetOptions(), "train")
    assert [video.path.name for video in train.videos] == ["1.mp4", "dump.bin", "no suffix"]
    assert [file.path.name for file in train.skipped] == ["camera.svo", "unlabelled.mp4", "unlabelled.mkv"]
    val = load_dataset(tmp_path, DatasetOptions(), "val")
    assert [file.path.name for file in val.skipped] == ["unlabelled.mkv"]


def test_directories_that_link_to_each_other_are_entered_once(tmp_path, create_files):
    create_files(tmp_path, "data/a/1.mp4", "archive/2.mp4")
    (tmp_path / "data/a/old").symlink_to(tmp_path / "archive")
    (tmp_path / "archive/new").symlink_to(tmp_path / "data/a")
    videos = load_labelled_directory(tmp_path / "data")
    assert list_paths_and_labels(videos, tmp_path / "data") == [("a/1.mp4", "a"), ("a/old/2.mp4", "a")]


def test_dangling_links_and_unreadable_directories_are_skipped(tmp_path, create_files, monkeypatch):
    create_files(tmp_path, "a/1.mp4", "a/locked/2.mp4")
    for name in ("a/share", "b"):
        (tmp_path / name).symlink_to(tmp_path / "unmounted")
    # Permissions do not apply to root, who runs the tests in a container.
    check_access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "locked" and check_access(path, mode))
    reasons = [file.reason for file in load_dataset(tmp_path, DatasetOptions()).skipped]
    assert reasons == [
        f"{tmp_path}/a/locked cannot be listed. Check its permissions.",
        f"{tmp_path}/a/share links to {tmp_path}/unmounted, which does not exist.",
        f"{tmp_path}/b links to {tmp_path}/unmounted, which does not exist.",
    ]
