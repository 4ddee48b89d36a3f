"""Classifying a file whose suffix is not one of `MEDIA_SUFFIXES` by its content."""

import codecs
import re
from pathlib import Path
from typing import Literal

# Documents, arrays, audio, and the thumbnails and low-resolution copies that cameras write beside a video.
# fmt: off
_STRAY_SUFFIXES = {
    ".aac", ".db", ".doc", ".docx", ".flac", ".flo", ".ico", ".lnk", ".lrf", ".lrv", ".m4a", ".mat", ".mp3",
    ".npy", ".npz", ".odp", ".ods", ".odt", ".onnx", ".parquet", ".pdf", ".pickle", ".pkl", ".ppt", ".pptx",
    ".pt", ".pth", ".pyc", ".safetensors", ".thm", ".wav", ".xls", ".xlsx",
}
# fmt: on
_SNIFFED_BYTES = 4096
# Control characters that no text file has.
_BINARY_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Uncompressed video, whose pixels may all be printable bytes.
_Y4M_SIGNATURE = b"YUV4MPEG2"


def describe_access_error(path: Path) -> str | None:
    """Return why a path from `find_unlisted_files` may hide recordings, or None if it is an ordinary file."""
    if path.is_symlink() and not path.exists():
        return f"{path} links to {path.readlink()}, which does not exist."
    return f"{path} cannot be listed. Check its permissions." if path.is_dir() else None


def classify_unlisted_file(path: Path) -> Literal["video", "stray", "unknown"]:
    """Return whether `path` is a video, a stray file such as a README, or of an unknown format."""
    if path.suffix.lower() in _STRAY_SUFFIXES or not path.is_file():
        return "stray"
    try:
        with path.open("rb") as file:
            head = file.read(_SNIFFED_BYTES)
    except OSError:
        return "unknown"
    # Text never reaches FFmpeg, which would render it as video, or follow it as a playlist.
    is_text = head.startswith(_UTF16_MARKS) or not _BINARY_BYTE.search(head)
    if is_text and not head.startswith(_Y4M_SIGNATURE):
        return "stray"
    # Imported here because FFmpeg is slow to import, and most datasets have no such file.
    from edge_models.video.containers import contains_video

    return "video" if contains_video(path) else "unknown"
