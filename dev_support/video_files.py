"""Small videos, ROS 2 bags and camera images, written independently of the code that reads them."""

from fractions import Fraction

import av
import cv2
import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

BAYER_PATTERNS = ("rggb", "bggr", "gbrg", "grbg")
RAW_ENCODINGS = [
    *(f"{name}{bits}" for bits in (8, 16) for name in ("rgb", "bgr", "rgba", "bgra", "mono")),
    *(f"bayer_{pattern}{bits}" for bits in (8, 16) for pattern in BAYER_PATTERNS),
    "yuv422",
    "yuv422_yuy2",
    "nv12",
    "nv21",
]

# ITU-R BT.601 with limited range, for RGB from 0 to 1.
_RGB_TO_YUV = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]])
_YUV_OFFSETS = np.array([16, 128, 128])
# Arbitrary values in the bytes that a decoder must ignore.
_ALPHA_FILL = 9
_LOW_BYTE_FILL = 77
_PADDING_FILL = 200


def make_raw_image_fields(rgb, encoding, padding=0, big_endian=False):
    """Return the fields of a sensor_msgs/Image of `rgb`, with `padding` extra bytes after each row."""
    height, width = rgb.shape[:2]
    if encoding.startswith(("nv", "yuv")):
        pixels = _convert_to_yuv(rgb, encoding)
    elif encoding.startswith("bayer"):
        pixels = _convert_to_bayer(rgb, encoding.removeprefix("bayer_").rstrip("168"))
    else:
        pixels = _reorder_channels(rgb, encoding.rstrip("168"))
    rows = pixels.reshape(len(pixels), -1).astype(np.uint8)
    if encoding.endswith("16"):
        words = rows.astype(np.uint16) * 256 + _LOW_BYTE_FILL
        rows = words.astype(">u2" if big_endian else "<u2").view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=_PADDING_FILL)
    return {
        "encoding": encoding,
        "is_bigendian": int(big_endian),
        "data": rows.ravel(),
        "width": width,
        "height": height,
        "step": rows.shape[1],
    }


def make_compressed_image_fields(rgb, suffix=".png"):
    """Return the fields of a sensor_msgs/CompressedImage of `rgb`, in the format of `suffix`."""
    _, encoded = cv2.imencode(suffix, rgb[..., ::-1])
    return {"format": f"rgb8; {suffix[1:]} compressed bgr8", "data": encoded.ravel()}


def get_expected_rgb(rgb, encoding):
    """Return what decoding `make_raw_image_fields(rgb, encoding)` should give. Mono keeps only green."""
    return rgb[..., [1, 1, 1]] if encoding.startswith("mono") else rgb


def write_bag(path, topics, storage="MCAP"):
    """Write a ROS 2 bag of images, and return `path`.

    Args:
        path: The bag's directory.
        topics: For each topic name, a list of (recording time in s, header stamp in s, image fields).
        storage: `MCAP` or `SQLITE3`.
    """
    typestore = get_typestore(Stores.ROS2_JAZZY)
    time_type = typestore.types["builtin_interfaces/msg/Time"]
    header_type = typestore.types["std_msgs/msg/Header"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with Writer(path, version=8, storage_plugin=StoragePlugin[storage]) as bag:
        for topic, images in topics.items():
            _, _, first_fields = images[0]
            type_name = (
                "sensor_msgs/msg/CompressedImage" if "format" in first_fields else "sensor_msgs/msg/Image"
            )
            connection = bag.add_connection(topic, type_name, typestore=typestore)
            for recorded_s, timestamp_s, fields in images:
                stamp = time_type(*divmod(round(timestamp_s * 1e9), 10**9))
                message = typestore.types[type_name](header=header_type(stamp, "camera"), **fields)
                bag.write(connection, round(recorded_s * 1e9), typestore.serialize_cdr(message, type_name))
    return path


def write_timestamped_video(
    path, frames, times_s, codec="libx264", pixel_format="yuv420p", configure_stream=None, **codec_options
):
    """Write RGB `frames` as a video with the presentation times `times_s`, and return `path`.

    `configure_stream` is called with PyAV's stream before the first frame is encoded.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 30, codec_options)
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = pixel_format
        context.time_base = Fraction(1, 30 if path.suffix == ".avi" else 600)
        if configure_stream:
            configure_stream(stream)
        for rgb, time_s in zip(frames, times_s, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
            frame.pts = round(time_s / context.time_base)
            frame.time_base = context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_time_coded_frames(times_s):
    """Return a uniform 32x32 frame for each of `times_s`, whose brightness is ten times that time."""
    return [np.full((32, 32, 3), round(10 * time_s), np.uint8) for time_s in times_s]


def _convert_to_yuv(rgb, encoding):
    """Lay `rgb` out as 4:2:0 or 4:2:2. Each block of pixels takes the chroma of its first pixel."""
    height, width = rgb.shape[:2]
    y, u, v = np.moveaxis((rgb / 255 @ _RGB_TO_YUV.T + _YUV_OFFSETS).round(), 2, 0)
    if encoding.startswith("nv"):
        chroma_planes = (u, v) if encoding == "nv12" else (v, u)
        chroma = np.dstack([plane[::2, ::2] for plane in chroma_planes]).reshape(height // 2, width)
        return np.vstack([y, chroma])
    chroma = np.dstack([u[:, ::2], v[:, ::2]]).reshape(height, width)
    return np.dstack([chroma, y] if encoding == "yuv422" else [y, chroma])


def _convert_to_bayer(rgb, pattern):
    """Sample `rgb` through a Bayer filter whose 2x2 `pattern` is, for example, `rggb`."""
    mosaic = np.zeros_like(rgb[..., 0])
    for index, channel_name in enumerate(pattern):
        row, column = divmod(index, 2)
        mosaic[row::2, column::2] = rgb[row::2, column::2, "rgb".index(channel_name)]
    return mosaic


def _reorder_channels(rgb, channel_order):
    """Arrange the channels of `rgb` in an order such as `bgra`. `mono` is the green channel."""
    red, green, blue = np.moveaxis(rgb, 2, 0)
    if channel_order == "mono":
        return green
    planes = {"r": red, "g": green, "b": blue, "a": np.full_like(red, _ALPHA_FILL)}
    return np.dstack([planes[channel_name] for channel_name in channel_order])
