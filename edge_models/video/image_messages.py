"""Decoding ROS image messages to uint8 RGB [height, width, 3] arrays, without importing ROS."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from edge_models import MAX_PIXELS
from edge_models.errors import VideoError
from edge_models.schema import Array
from edge_models.video.bit_depth import BitDepthEstimator


class _PixelFormat(NamedTuple):
    """The memory layout of one sensor_msgs/Image encoding.

    Attributes:
        channel_count: Values for each pixel in a row.
        conversion_code: OpenCV's colour conversion to RGB, or None if it is RGB already.
        bytes_per_channel: 1 or 2.
        is_subsampled: Whether horizontal neighbours share their chroma, so that the width must be even.
        is_planar: Whether half as many rows of chroma follow the rows of luma.
    """

    channel_count: int
    conversion_code: int | None
    bytes_per_channel: int = 1
    is_subsampled: bool = False
    is_planar: bool = False


# Each of these has an 8-bit and a 16-bit encoding, such as `rgb8` and `rgb16`.
_BASE_FORMATS = {
    "rgb": _PixelFormat(3, None),
    "bgr": _PixelFormat(3, cv2.COLOR_BGR2RGB),
    "rgba": _PixelFormat(4, cv2.COLOR_RGBA2RGB),
    "bgra": _PixelFormat(4, cv2.COLOR_BGRA2RGB),
    "mono": _PixelFormat(1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": _PixelFormat(1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr": _PixelFormat(1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg": _PixelFormat(1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg": _PixelFormat(1, cv2.COLOR_BayerGRBG2RGB),
}
_PIXEL_FORMATS = {
    **{
        f"{name}{bits}": pixel_format._replace(bytes_per_channel=bits // 8)
        for bits in (8, 16)
        for name, pixel_format in _BASE_FORMATS.items()
    },
    "yuv422": _PixelFormat(2, cv2.COLOR_YUV2RGB_UYVY, is_subsampled=True),
    "uyvy": _PixelFormat(2, cv2.COLOR_YUV2RGB_UYVY, is_subsampled=True),
    "yuv422_yuy2": _PixelFormat(2, cv2.COLOR_YUV2RGB_YUY2, is_subsampled=True),
    "yuyv": _PixelFormat(2, cv2.COLOR_YUV2RGB_YUY2, is_subsampled=True),
    "nv12": _PixelFormat(1, cv2.COLOR_YUV2RGB_NV12, is_subsampled=True, is_planar=True),
    "nv21": _PixelFormat(1, cv2.COLOR_YUV2RGB_NV21, is_subsampled=True, is_planar=True),
}
_DEPTH_ENCODINGS = ("16UC1", "32FC1")


def decode_image_message(message: Any, estimator: BitDepthEstimator | None = None) -> Array:
    """Decode a sensor_msgs/Image or CompressedImage from rclpy or a bag, or raise `VideoError`.

    `estimator` scales the 16-bit images of the message's stream. Without it, their upper 8 bits are used.
    """
    if hasattr(message, "format"):
        return decode_compressed_image(message.data, message.format, estimator)
    return decode_raw_image(
        message.data,
        message.encoding,
        message.width,
        message.height,
        message.step,
        message.is_bigendian,
        estimator,
    )


def decode_raw_image(
    data: bytes,
    encoding: str,
    width: int,
    height: int,
    step: int,
    is_bigendian: int = 0,
    estimator: BitDepthEstimator | None = None,
) -> Array:
    """Decode the fields of a sensor_msgs/Image. `step` is the length of a row in bytes, with any padding.

    Raises:
        VideoError: The encoding is unsupported, the image is too large, or the fields are inconsistent.
    """
    _reject_depth_encoding(encoding)
    pixel_format = _PIXEL_FORMATS.get(encoding)
    if pixel_format is None:
        raise VideoError(
            f"The image encoding is {encoding[:40]!r}.", hint=f"Publish one of: {', '.join(_PIXEL_FORMATS)}."
        )
    if width * height > MAX_PIXELS:
        raise VideoError(
            f"A {width}x{height} image has over {MAX_PIXELS:,} pixels.", hint="Publish a smaller one."
        )
    row_count = height * 3 // 2 if pixel_format.is_planar else height
    row_bytes = width * pixel_format.channel_count * pixel_format.bytes_per_channel
    has_odd_side = (pixel_format.is_subsampled and width % 2) or (pixel_format.is_planar and height % 2)
    if min(width, height) < 2 or step < row_bytes or len(data) < row_count * step or has_odd_side:
        raise VideoError(
            f"A {width}x{height} {encoding} image cannot have step {step} and {len(data)} bytes.",
            hint="Fix the camera driver.",
        )
    pixels: Array = np.frombuffer(data, np.uint8, row_count * step).reshape(row_count, step)[:, :row_bytes]
    if pixel_format.bytes_per_channel == 2:
        pixels = _convert_to_uint8(pixels.view(">u2" if is_bigendian else "<u2"), estimator)
    pixels = pixels.reshape(row_count, width, pixel_format.channel_count)
    if pixel_format.conversion_code is None:
        return pixels
    return cv2.cvtColor(pixels, pixel_format.conversion_code)


def decode_compressed_image(
    data: bytes, format: str = "", estimator: BitDepthEstimator | None = None
) -> Array:
    """Decode the fields of a sensor_msgs/CompressedImage.

    `format` follows image_transport, and begins with the encoding of the image before compression.

    Raises:
        VideoError: The data is a depth image, or not a complete JPEG or PNG within the size limit.
    """
    encoding = format.partition(";")[0].strip()
    _reject_depth_encoding(encoding)
    # image_transport compresses a Bayer mosaic as a greyscale image.
    bayer_format = _PIXEL_FORMATS.get(encoding) if encoding.startswith("bayer") else None
    read_mode = cv2.IMREAD_ANYCOLOR if bayer_format else cv2.IMREAD_COLOR
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), read_mode | cv2.IMREAD_ANYDEPTH)
    except cv2.error:
        pixels = None
    if pixels is None or pixels.dtype not in (np.uint8, np.uint16):
        raise VideoError(
            f"A compressed image is not a complete JPEG or PNG of up to {MAX_PIXELS:,} pixels.",
            hint="Check the camera driver.",
        )
    if pixels.dtype == np.uint16:
        pixels = _convert_to_uint8(pixels, estimator)
    if bayer_format and bayer_format.conversion_code and pixels.ndim == 2:
        return cv2.cvtColor(pixels, bayer_format.conversion_code)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _convert_to_uint8(values: Array, estimator: BitDepthEstimator | None) -> Array:
    """Return the 8 most significant bits of uint16 `values`."""
    return estimator.convert_to_uint8(values) if estimator else (values >> 8).astype(np.uint8)


def _reject_depth_encoding(encoding: str) -> None:
    """Raise `VideoError` if `encoding` is that of a depth image."""
    if encoding in _DEPTH_ENCODINGS:
        raise VideoError(
            f"The image encoding is {encoding!r}, which is depth.", hint="Use the camera's colour topic."
        )
