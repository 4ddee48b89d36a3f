"""Checking a clip's video against the size and the checksum that the store has recorded."""

import functools
import hashlib
from pathlib import Path

from cefhri.storage.clip import Clip


def compute_checksum(mp4: bytes) -> str:
    """Return the value of `Clip.sha256` for the video `mp4`."""
    return hashlib.sha256(mp4).hexdigest()


def describe_video_damage(clip: Clip, mp4: bytes) -> str | None:
    """Return how `mp4` differs from the video of `clip`, as a predicate, or None if it is intact.

    A clip of format 1 or 2 may have no checksum. Its video is then decoded, which misses some bit flips.
    """
    if len(mp4) != clip.size_bytes:
        return _describe_size_mismatch(clip, len(mp4))
    if clip.sha256 is not None:
        return None if compute_checksum(mp4) == clip.sha256 else "does not match its checksum"
    # Imported lazily, because a coordinator has no video libraries.
    from cefhri.storage.video_files import probe_video

    return None if probe_video(mp4) else "cannot be decoded"


def read_verified_video(clip: Clip, path: Path) -> tuple[bytes | None, str]:
    """Return the video of `clip` from `path`, or else None and how it is damaged."""
    try:
        mp4 = path.read_bytes()
    except OSError as error:
        return None, _describe_read_error(error)
    damage = describe_video_damage(clip, mp4)
    return (None, damage) if damage else (mp4, "")


def describe_file_damage(clip: Clip, path: Path, verified_mtime_ns: int | None) -> str | None:
    """Return how the file at `path` is damaged, or None. It is read only if its mtime has changed.

    Args:
        clip: The clip whose video is at `path`.
        path: The video file.
        verified_mtime_ns: The file's mtime when it was last intact, 0 if it was found damaged, or None.
    """
    try:
        stat = path.stat()
        if stat.st_size != clip.size_bytes:
            return _describe_size_mismatch(clip, stat.st_size)
        if stat.st_mtime_ns == verified_mtime_ns != 0 or (clip.sha256, verified_mtime_ns) == (None, None):
            return None
    except OSError as error:
        return _describe_read_error(error)
    return _verify_file(clip, path, stat.st_ino, stat.st_ctime_ns, verified_mtime_ns)


def _describe_read_error(error: OSError) -> str:
    """Return the predicate for a video file whose reading raised `error`."""
    return "is gone" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"


def _describe_size_mismatch(clip: Clip, size_bytes: int) -> str:
    """Return the predicate for a video of `size_bytes` that should have the size of `clip`."""
    return f"has {size_bytes} bytes, not {clip.size_bytes}"


@functools.lru_cache(maxsize=100_000)
def _verify_file(clip: Clip, path: Path, *_cache_key: int | None) -> str | None:
    """Return how the video of `clip` at `path` is damaged, or None. It is read once for each `_cache_key`."""
    return read_verified_video(clip, path)[1] or None
