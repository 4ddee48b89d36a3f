"""Deleting the entries of the build cache that are no longer used.

An entry is a directory named `KIND-INPUT_DIGEST-CODE_DIGEST`, and its modification time is its last use.
"""

import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from edge_models.utils.files import TEMPORARY_PREFIX

MAX_ENTRIES_PER_KIND = 30
# Not zero, so that two installations which share the cache do not delete each other's entries.
MAX_UNUSED_OUTDATED_S = 86_400

# `$CEFHRI_CACHE` may name a directory that holds other things, so nothing else is touched.
_ENTRY_NAME = re.compile(
    r"(?P<kind>model|detector|int8|fp16|fp32)-[0-9a-f]{16}(-(?P<code_digest>[0-9a-f]{8}))?"
)


def lock_entry(entry_directory: Path, timeout_s: float = -1) -> FileLock:
    """Return the lock that is held while an entry is built or deleted. A negative `timeout_s` is none."""
    return FileLock(f"{entry_directory}.lock", timeout=timeout_s)


def delete_unused_entries(current_entry: Path) -> None:
    """Delete other code's unused entries, and the least recently used ones of `current_entry`'s kind.

    The entries of this code do not expire by time, so that a jump of the clock causes no rebuild.
    """
    kind, _, code_digest = current_entry.name.split("-")
    last_uses_s = {}
    for entry in current_entry.parent.iterdir():
        match = _ENTRY_NAME.fullmatch(entry.name)
        if not match or entry == current_entry:
            continue
        # Another process may be deleting the entry.
        with suppress(FileNotFoundError):
            last_use_s = entry.stat().st_mtime
            if match["code_digest"] != code_digest:
                if time.time() - last_use_s > MAX_UNUSED_OUTDATED_S:
                    _delete_entry(entry)
            elif match["kind"] == kind:
                last_uses_s[entry] = last_use_s
    for entry in sorted(last_uses_s, key=last_uses_s.__getitem__, reverse=True)[MAX_ENTRIES_PER_KIND - 1 :]:
        _delete_entry(entry)


def _delete_entry(entry: Path) -> None:
    """Delete `entry` and its lock file. It is renamed first, so that no partial entry is ever visible."""
    # Another process may be using or deleting the entry, and another user may own it.
    with (
        suppress(Timeout, OSError),
        lock_entry(entry, timeout_s=0) as lock,
        tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=entry.parent) as temporary_directory,
    ):
        entry.rename(Path(temporary_directory, entry.name))
        Path(lock.lock_file).unlink()
