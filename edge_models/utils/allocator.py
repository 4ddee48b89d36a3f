"""Tuning glibc's malloc so that it reuses frame-sized blocks of memory."""

import ctypes
import platform

# Parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MEBIBYTE = 1024 * 1024


def configure_allocator() -> None:
    """Make malloc keep large freed blocks. Call it at a program's start, since it affects the whole process.

    By default a freed frame is returned to the kernel, and the next one is faulted in page by page.
    For 1080p over ROS, that is three quarters of the cost of receiving a frame.
    """
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MEBIBYTE)
        libc.mallopt(_M_TRIM_THRESHOLD, 96 * _MEBIBYTE)
