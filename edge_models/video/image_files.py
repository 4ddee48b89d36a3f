"""Reading an image file as a viewer displays it.

This uses OpenCV, because FFmpeg ignores some mirrored EXIF orientations and accepts a truncated JPEG.
"""

import os
from pathlib import Path

import cv2
import numpy as np

from edge_models import MAX_PIXELS
from edge_models.errors import VideoError
from edge_models.schema import Array
from edge_models.video.bit_depth import BitDepthEstimator

_JPEG_SIGNATURE = b"\xff\xd8"
# How a complete JPEG and a complete PNG start and end.
_MARKERS = ((_JPEG_SIGNATURE + b"\xff", b"\xff\xd9"), (b"\x89PNG", b"IEND\xaeB`\x82"))
_MARKER_BYTES = 8


def has_image_markers(data: bytes | Array) -> bool:
    """Return whether `data` starts and ends like a complete JPEG or PNG."""
    head, tail = bytes(data[:_MARKER_BYTES]), bytes(data[-_MARKER_BYTES:])
    return any(head.startswith(start) and tail.endswith(end) for start, end in _MARKERS)


def file_has_image_markers(path: Path) -> bool:
    """Return whether the file at `path` is readable and `has_image_markers`."""
    try:
        with path.open("rb") as file:
            head = file.read(_MARKER_BYTES)
            file.seek(-_MARKER_BYTES, os.SEEK_END)
            return has_image_markers(head + file.read())
    except OSError:
        return False


def read_image(path: Path, estimator: BitDepthEstimator | None = None) -> Array:
    """Read an image as uint8 RGB [height, width, 3], in its EXIF orientation and white where transparent.

    `estimator` scales the 16-bit images of one sequence. Without it, each is scaled by its own bit depth.

    Raises:
        VideoError: The file is unreadable, corrupted, too large or in an unsupported format.
    """
    try:
        encoded = np.fromfile(path, np.uint8)
        bgr = cv2.imdecode(encoded, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    except OSError as error:
        raise VideoError(
            f"{path} cannot be read ({error.strerror}).", hint="Check its permissions."
        ) from error
    except cv2.error:
        bgr = None
    if bgr is not None and bgr.dtype == np.uint16:
        bgr = (estimator or BitDepthEstimator()).convert_to_uint8(bgr)
    elif bgr is not None and bgr.dtype != np.uint8:
        # OpenCV converts some floating-point formats itself.
        bgr = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    if bgr is None:
        raise VideoError(
            f"{path} cannot be read as an image: it is damaged, over {MAX_PIXELS:,} pixels, or in a format "
            "such as HEIC.",
            hint="Save it again as JPEG or PNG.",
        )
    # A JPEG has no alpha channel, so it needs no second decoding.
    if encoded[:2].tobytes() != _JPEG_SIGNATURE:
        stored = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)
        if stored is not None and stored.shape[2:] == (4,):
            bgr = _composite_on_white(stored, bgr)
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)


def _composite_on_white(stored_bgra: Array, oriented_bgr: Array) -> Array:
    """Blend `oriented_bgr` onto white, using the alpha channel of the same image as stored.

    OpenCV either keeps the alpha channel or applies the EXIF orientation, never both. The orientation is
    therefore recovered as the rotation or reflection of `stored_bgra` whose colours match best.
    """
    if stored_bgra.dtype == np.uint16:
        stored_bgra = cv2.convertScaleAbs(stored_bgra, alpha=1 / 257)
    if stored_bgra.dtype != np.uint8 or stored_bgra[..., 3].min() == 255:
        return oriented_bgr
    orientations = (
        np.rot90(image, quarter_turns)
        for image in (stored_bgra, stored_bgra[::-1])
        for quarter_turns in range(4)
    )
    candidates = (image for image in orientations if image.shape[:2] == oriented_bgr.shape[:2])
    oriented_bgra = min(candidates, key=lambda image: cv2.absdiff(image[..., :3].copy(), oriented_bgr).sum())
    opacity = oriented_bgra[..., 3:] / np.float32(255)
    blended: Array = (oriented_bgr * opacity + 255 * (1 - opacity)).round().astype(np.uint8)
    return blended
