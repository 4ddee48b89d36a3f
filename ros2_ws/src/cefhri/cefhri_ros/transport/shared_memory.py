"""Deleting the Fast DDS shared-memory segments of nodes that were killed."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
# The `segment_size` of this package's profiles. Fast DDS's default segments and its ports are far smaller.
SEGMENT_BYTES = 32 << 20
# Fast DDS 2 uses the first prefix, and Fast DDS 3 the second.
_SEGMENT_PATTERNS = tuple(prefix + "[0-9a-f]" * 16 for prefix in ("fastrtps_", "fastdds_"))


def delete_orphaned_segments(directory: Path = SHARED_MEMORY_DIRECTORY) -> None:
    """Delete this user's segments of at least `SEGMENT_BYTES` in `directory` whose process has ended.

    Each would otherwise occupy memory until a reboot, so restarts would fill a container's /dev/shm. A
    process locks `<segment>_el` before it creates the segment, and holds the lock for as long as it runs.
    """
    for segment_path in [path for pattern in _SEGMENT_PATTERNS for path in directory.glob(pattern)]:
        lock_path = segment_path.with_name(f"{segment_path.name}_el")
        # The lock is held, or another node has deleted the files.
        with suppress(OSError):
            status = segment_path.stat()
            if status.st_uid == os.geteuid() and status.st_size >= SEGMENT_BYTES:
                with lock_path.open("rb") as lock_file:
                    fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    segment_path.unlink()
                    lock_path.unlink()
