"""Running a `cefhri` command in a child process, and measuring its wall time and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

DEFAULT_POLL_INTERVAL_S = 0.005


def profile_command(
    *arguments: object,
    stdout: IO[str] | int = subprocess.DEVNULL,
    poll_interval_s: float = DEFAULT_POLL_INTERVAL_S,
    on_poll: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Run `cefhri` with `arguments`, and return its `seconds` and its `peak_mb` of resident memory.

    Memory is polled, because the kernel's high-water mark for a child starts at its parent's.

    Args:
        *arguments: The command's name and arguments, each converted with `str`.
        stdout: Receives the command's standard output.
        poll_interval_s: The time between two samples of memory.
        on_poll: Called at the end of each interval.

    Raises:
        SystemExit: The command failed. The message is its standard error.
    """
    command = [sys.executable, "-m", "cefhri", *map(str, arguments)]
    peak_resident_kb = 0
    with tempfile.TemporaryFile("w+") as stderr:
        start_time_s = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        while process.poll() is None:
            peak_resident_kb = max(peak_resident_kb, _read_resident_kb(process.pid))
            time.sleep(poll_interval_s)
            on_poll()
        if process.returncode:
            stderr.seek(0)
            raise SystemExit(stderr.read())
    wall_time_s = time.perf_counter() - start_time_s
    return {"seconds": round(wall_time_s, 2), "peak_mb": round(peak_resident_kb / 1000)}


def _read_resident_kb(pid: int) -> int:
    """Return the current resident set size of the process `pid`, in units of 1,000 bytes."""
    resident_page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return resident_page_count * os.sysconf("SC_PAGE_SIZE") // 1000
