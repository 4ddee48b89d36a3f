"""Deleting the shared-memory segments of killed nodes."""

from pathlib import Path

import psutil
from sensor_msgs.msg import Image

from cefhri_ros.transport.shared_memory import SEGMENT_BYTES, delete_orphaned_segments
from dev_support.synthetic import make_frames, write_video


def test_a_segment_is_deleted_only_after_its_node_has_died(probe, tmp_path):
    images = probe.collect_messages(Image, "image")
    process = probe.start_node("camera", "--source", write_video(tmp_path / "red.mp4", make_frames("red")))
    probe.wait_until(lambda: images)
    open_paths = [file.path for file in psutil.Process(process.pid).open_files()]
    (lock_path,) = [Path(path) for path in open_paths if path.endswith("_el") and "_port" not in path]
    segment_path = lock_path.with_name(lock_path.name.removesuffix("_el"))
    delete_orphaned_segments()
    assert segment_path.exists()

    process.kill()
    process.wait()
    probe.start_node("monitor")
    probe.wait_until(lambda: not segment_path.exists() and not lock_path.exists())


def test_small_segments_and_other_files_are_kept(tmp_path):
    sizes = {"fastdds_" + "a" * 16: SEGMENT_BYTES, "fastdds_" + "b" * 16: 1 << 19, "frames": SEGMENT_BYTES}
    for name, size in sizes.items():
        (tmp_path / f"{name}_el").touch()
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    delete_orphaned_segments(tmp_path)
    assert [(tmp_path / name).exists() for name in sizes] == [False, True, True]
