"""Video sources on disk: a video file, an image, a directory of frames or a ROS 2 bag."""

import re
from collections import namedtuple
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edge_models.errors import VideoError
from edge_models.roi import FULL_FRAME, Region
from edge_models.schema import Array
from edge_models.tracking.options import TrackingOptions
from edge_models.utils.files import get_file_fingerprint
from edge_models.video.rosbag.layout import get_storage_suffix, has_metadata, is_bag_directory

# fmt: off
VIDEO_SUFFIXES = {
    ".264", ".265", ".3g2", ".3gp", ".asf", ".avi", ".dav", ".dv", ".f4v", ".flv", ".gif", ".h264", ".h265",
    ".hevc", ".ivf", ".m2t", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg",
    ".mpg", ".mts", ".mxf", ".nut", ".ogv", ".qt", ".ts", ".vob", ".webm", ".wmv", ".y4m",
}
# HEIC cannot be decoded. It is listed so that such a file is reported as skipped, and not silently ignored.
IMAGE_SUFFIXES = {
    ".avif", ".bmp", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
}
# fmt: on
# A ROS 1 bag is not read. It is listed so that it is skipped with that cause.
_ROS1_BAG_SUFFIX = ".bag"
BAG_SUFFIXES = {".db3", ".mcap", _ROS1_BAG_SUFFIX}
MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES | BAG_SUFFIXES

# The frame rates of a directory of frames.
DEFAULT_FRAME_RATE_HZ = 30.0
MIN_FRAME_RATE_HZ = 1
MAX_FRAME_RATE_HZ = 1000
# How far a span may extend past the end of its source. More suggests other units, or another file.
MAX_SPAN_OVERSHOOT_S = 2.0

TimeSpan = tuple[float, float]
"""A start and an end, in seconds."""

# The repr of a fingerprint is hashed into stored cache keys, so this type's name and fields are fixed.
_OptionsFingerprint = namedtuple("Reading", ["region", "topic", "frame_rate_hz"])  # type: ignore[name-match]


class ReadOptions(NamedTuple):
    """The settings for reading a source that its files do not contain.

    Attributes:
        region: The part of each frame that the model receives.
        topic: The image topic to read from a bag that has several.
        frame_rate_hz: The frame rate of a source without usable timestamps. None is `DEFAULT_FRAME_RATE_HZ`
            for a directory of frames, and the rate in the codec's header for a bare stream.
        tracking: How people are found in it.
    """

    region: Region = FULL_FRAME
    topic: str | None = None
    frame_rate_hz: float | None = None
    tracking: TrackingOptions = TrackingOptions()


class VideoSource(NamedTuple):
    """A recording on disk, or a time span of one.

    Attributes:
        path: A video file, an image, a directory of frames or a bag.
        span: In seconds from the first frame, or from a bag's start. None is the whole recording.
        read_options: How to read it.
    """

    path: Path
    span: TimeSpan | None = None
    read_options: ReadOptions = ReadOptions()

    def __str__(self) -> str:
        if self.span is None:
            return str(self.path)
        start_s, end_s = self.span
        return f"{self.path} from {start_s:g} to {end_s:g} s"

    def validate_span(self, duration_s: float) -> None:
        """Raise `VideoError` if the span ends over `MAX_SPAN_OVERSHOOT_S` after `duration_s`."""
        if self.span and self.span[1] > duration_s + MAX_SPAN_OVERSHOOT_S:
            raise VideoError(
                f"{self} goes past its end at {duration_s:g} s.", hint="Give its times in seconds."
            )

    def get_fingerprint(self) -> object:
        """Return a value whose repr changes when the files, the span or the read options do."""
        paths = sorted(self.path.iterdir()) if self.path.is_dir() else [self.path]
        file_fingerprints = [get_file_fingerprint(path) for path in paths]
        options = self.read_options
        fingerprint = (
            file_fingerprints,
            self.span,
            _OptionsFingerprint(options.region, options.topic, options.frame_rate_hz),
        )
        # The default is omitted, so that the keys of stored distilled backbones and windows stay valid.
        return fingerprint if options.tracking == TrackingOptions() else (*fingerprint, options.tracking)


class SourceFrame(NamedTuple):
    """A frame of a source, whose pixels are converted only on demand. Most frames are never read.

    Attributes:
        time_s: Its position, in seconds from the first frame or from a bag's start.
        timestamp_s: What it is sampled by. In a bag this follows the header's stamp where that is
            usable, and may jump back. Elsewhere it equals `time_s`.
        read: Returns uint8 RGB [height, width, 3], or None if the frame is dropped as unreadable.
        is_intact: Returns whether a check that decodes nothing finds the frame undamaged.
    """

    time_s: float
    timestamp_s: float
    read: Callable[[], Array | None]
    is_intact: Callable[[], bool] = lambda: True


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image's suffix and is not a directory. It need not exist."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


def is_bag(path: Path) -> bool:
    """Return whether `path` is a ROS 2 bag's directory, or has the suffix of a bag's storage file."""
    if not path.is_dir():
        return get_storage_suffix(path) is not None
    # Without metadata, a directory that has other recordings too is a collection of them.
    return is_bag_directory(path) and (
        has_metadata(path)
        or not any(child.is_dir() or child.suffix.lower() in VIDEO_SUFFIXES for child in path.iterdir())
    )


def is_ros1_bag(path: Path) -> bool:
    """Return whether `path` has the suffix of a ROS 1 bag."""
    return path.suffix.lower() == _ROS1_BAG_SUFFIX


def list_frame_files(directory: Path) -> list[Path]:
    """List the numbered images directly in `directory`, in natural order (9 before 10)."""
    images = (path for path in directory.iterdir() if is_image_file(path) and not path.name.startswith("."))
    numbered_images = [path for path in images if _get_natural_sort_key(path)]
    return sorted(numbered_images, key=_get_natural_sort_key)


def _get_natural_sort_key(path: Path) -> list[tuple[str, int]]:
    """Split the stem of `path` into (text, number) pairs. The list is empty if the stem has no digit."""
    return [(text, int(digits)) for text, digits in re.findall(r"(\D*)(\d+)", path.stem.casefold())]
