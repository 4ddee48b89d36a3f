"""Checking the system clock, the free disk space and the clip database."""

import ctypes
import os
import shutil
import time
from datetime import datetime
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.doctor.findings import Finding, Findings
from cefhri.storage import paths as storage_paths
from cefhri.storage.clip_index import ClipIndex

# How far a file's modification time may lie in the future. A network disk's clock may be slightly ahead.
MAX_CLOCK_SKEW_S = 300
COORDINATOR_REQUIRED_BYTES = 1_000_000_000
# Enough for the ONNX graphs of the default backbone, and for building them.
BUILD_CACHE_REQUIRED_BYTES = 1_500_000_000

# The state that adjtimex(2) returns for an unsynchronized clock.
_TIME_ERROR = 5
# More than the size of `struct timex` on any platform.
_TIMEX_BYTES = 512
_CLOCK_HINT = (
    "Run `sudo timedatectl set-ntp true`. Without internet, point chrony at a time server in the plant."
)


def check_clock(config: Config) -> Findings:
    """Check that the clock is synchronized, and is not behind the stored data or cefhri's installation."""
    tzinfo = config.night.tzinfo
    now = datetime.now(tzinfo).astimezone(tzinfo).strftime("%Y-%m-%d %H:%M %Z")
    paths = [*(config.data_dir / config.plant).glob("*/*"), Path(__file__)]
    if max(path.stat().st_mtime for path in paths) > time.time() + MAX_CLOCK_SKEW_S:
        yield Finding(
            "fail", f"It is {now}, which is before some of cefhri's files were written.", _CLOCK_HINT
        )
    elif _is_clock_synchronized():
        yield Finding("ok", f"It is {now}, and synchronised.")
    else:
        yield Finding(
            "warn", f"It is {now}, unsynchronised. Nights and the deletion of clips go by it.", _CLOCK_HINT
        )


def check_coordinator_disk(config: Config) -> Findings:
    """Check that the coordinator's directory is writable and has enough free space."""
    hint = "Free some space, or move `data_dir`."
    yield _check_free_space(config.coordinator_directory, COORDINATOR_REQUIRED_BYTES, hint)


def check_cell_disk(config: Config, cell: str) -> Findings:
    """Check that the clip buffer of `cell` and the build cache are writable, and have space to grow."""
    # Imported here because a coordinator's installation lacks its dependencies.
    from edge_models.export.build_cache import get_cache_directory

    cell_directory = config.get_cell_directory(cell)
    used_bytes = _sum_file_sizes(cell_directory / "clips") + _sum_file_sizes(cell_directory / "cache")
    hint = "Free some space, lower `cell.buffer_mb`, or move `data_dir`."
    yield _check_free_space(cell_directory, config.cell.buffer_mb * 1e6 - used_bytes, hint)

    cache_directory = get_cache_directory()
    required_bytes = BUILD_CACHE_REQUIRED_BYTES - _sum_file_sizes(cache_directory)
    yield _check_free_space(cache_directory, required_bytes, "Free some space, or set CEFHRI_CACHE.")


def check_clip_database(config: Config, cell: str) -> Findings:
    """Check the integrity of the clip database of `cell`, without creating one."""
    cell_directory = config.get_cell_directory(cell)
    database_path = cell_directory / storage_paths.CLIP_DATABASE
    if not (database_path.exists() or storage_paths.has_clip_data(cell_directory)):
        yield Finding("ok", "There are no clips yet.")
        return
    ClipIndex(cell_directory).check_database()
    yield Finding("ok", f"{database_path} is intact.")


def _is_clock_synchronized() -> bool:
    """Ask the kernel whether NTP has synchronized the clock."""
    # A zeroed `struct timex` makes the call a pure query.
    clock_state = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES))
    return clock_state not in (_TIME_ERROR, -1)


def _sum_file_sizes(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`, which need not exist."""
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def _check_free_space(directory: Path, required_bytes: float, hint: str) -> Finding:
    """Check that `directory`, or its nearest existing ancestor, is writable and has `required_bytes` free."""
    existing_path = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)):
        return Finding(
            "fail", f"{existing_path} is not a writable directory.", "Run as its owner, or `chown` it."
        )
    free_bytes = shutil.disk_usage(existing_path).free
    message = f"{directory} has {free_bytes / 1e9:.1f} GB free"
    if free_bytes < required_bytes:
        return Finding("fail", f"{message}, and may come to need {required_bytes / 1e9:.1f} GB.", hint)
    return Finding("ok", f"{message}.")
