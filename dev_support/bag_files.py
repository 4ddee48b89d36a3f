"""ROS 2 bags with control over their chunks and times, and video packets as camera drivers publish them."""

from fractions import Fraction

import av
import numpy as np
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from dev_support.video_files import make_compressed_image_fields

EPOCH_S = 1_700_000_000
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
COMPRESSED_VIDEO = "foxglove_msgs/msg/CompressedVideo"
MESSAGE_DEFINITIONS = {
    FFMPEG_PACKET: "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\n"
    "uint8 flags\nbool is_bigendian\nuint8[] data\n",
    COMPRESSED_VIDEO: "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format\n",
}
KEY_FRAME_INTERVAL = 10
# The brightness of a frame is this many times its index.
INDEX_STEP = 4

_ENCODER_OPTIONS = {
    "libx264": lambda b_frames: {"x264-params": f"bframes={b_frames}:b-adapt=0:scenecut=0:qp=10"},
    "libx265": lambda b_frames: {
        "x265-params": f"bframes={b_frames}:scenecut=0:open-gop=0:qp=10:log-level=none:pools=none"
    },
    "libvpx-vp9": lambda b_frames: {"lag-in-frames": "0", "lossless": "1", "deadline": "realtime"},
}


def make_indexed_frame(index, size=16):
    """Return a uniform frame from which `get_frame_index` recovers `index`, which is below 64."""
    return np.full((size, size, 3), index * INDEX_STEP, np.uint8)


def get_frame_index(rgb):
    """Return the index that `make_indexed_frame` was given."""
    return round(rgb.mean() / INDEX_STEP)


def make_image_entries(indices, rate_hz=10):
    """Return the entries of `write_camera_bag` for indexed PNG frames, recorded when they were stamped."""
    return [
        (EPOCH_S + index / rate_hz,) * 2 + (make_compressed_image_fields(make_indexed_frame(index)),)
        for index in indices
    ]


def encode_packets(frames, encoder="libx264", b_frames=0, pixel_format="rgb24", gop_size=KEY_FRAME_INTERVAL):
    """Encode `frames`, and return each packet as (frame index, bytes), in decoding order."""
    codec = av.CodecContext.create(encoder, "w")
    video_frames = [av.VideoFrame.from_ndarray(pixels, format=pixel_format) for pixels in frames]
    codec.width, codec.height = video_frames[0].width, video_frames[0].height
    codec.pix_fmt, codec.time_base, codec.gop_size = "yuv420p", Fraction(1, 25), gop_size
    codec.options = _ENCODER_OPTIONS[encoder](b_frames)
    for index, frame in enumerate(video_frames):
        frame.pts = index
    return [(packet.pts, bytes(packet)) for frame in [*video_frames, None] for packet in codec.encode(frame)]


def make_packet_fields(type_name, data, encoding):
    """Return the fields of a message of `type_name` that holds one packet, without its stamp."""
    fields = {"data": np.frombuffer(data, np.uint8)}
    if type_name != FFMPEG_PACKET:
        return fields | {"format": encoding}
    return fields | {
        "width": 0,
        "height": 0,
        "encoding": encoding,
        "pts": 0,
        "flags": 0,
        "is_bigendian": False,
    }


def write_camera_bag(
    path,
    entries,
    type_name=COMPRESSED_IMAGE,
    *,
    storage="MCAP",
    compression="NONE",
    chunk_length=5,
    definition=None,
    has_clock=False,
):
    """Write a bag with the topic `/camera`, and return the path of its storage file.

    Args:
        path: The bag's directory.
        entries: For each message, its recording time in s, its stamp in s and its other fields.
        type_name: The ROS type of the messages.
        storage: `MCAP` or `SQLITE3`.
        compression: `NONE`, `FILE`, `MESSAGE` or, for MCAP's chunks, `STORAGE`.
        chunk_length: The number of messages in each MCAP chunk.
        definition: Replaces the type's entry in `MESSAGE_DEFINITIONS`.
        has_clock: Whether to add a message on `/clock`.
    """
    typestore = get_typestore(Stores.ROS2_JAZZY)
    if definition := definition or MESSAGE_DEFINITIONS.get(type_name):
        typestore.register(get_types_from_msg(definition, type_name))
    types = typestore.types
    writer = Writer(path, version=8, storage_plugin=StoragePlugin[storage])
    if compression != "NONE":
        writer.set_compression(CompressionMode[compression], CompressionFormat.ZSTD)
    with writer:
        connection = writer.add_connection("/camera", type_name, typestore=typestore)
        if has_clock:
            clock = writer.add_connection("/clock", "rosgraph_msgs/msg/Clock", typestore=typestore)
            writer.write(clock, _to_nanoseconds(entries[0][0]), b"\0\1" + bytes(10))
        for index, (recorded_s, timestamp_s, fields) in enumerate(entries):
            if storage == "MCAP" and index and index % chunk_length == 0:
                writer.storage.close_chunk()
            stamp = types["builtin_interfaces/msg/Time"](*divmod(_to_nanoseconds(timestamp_s), 10**9))
            if type_name == COMPRESSED_VIDEO:
                message = types[type_name](timestamp=stamp, frame_id="camera", **fields)
            else:
                message = types[type_name](header=types["std_msgs/msg/Header"](stamp, "camera"), **fields)
            writer.write(connection, _to_nanoseconds(recorded_s), typestore.serialize_cdr(message, type_name))
    return next(path.glob(f"{path.name}.*"))


def _to_nanoseconds(time_s):
    """Convert `time_s`, rounded to a microsecond because a float has no more precision at `EPOCH_S`."""
    return round(time_s * 1e6) * 1000
