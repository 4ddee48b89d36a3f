"""Videos whose frames show their own index, for checking which frames a reader returns."""

import io
from fractions import Fraction

import av
import numpy as np

RATE_HZ = 25
KEYFRAME_INTERVAL = 25
_BIT_COUNT = 12
_CODEC_OPTIONS = {
    "libx264": {"x264-params": f"keyint={KEYFRAME_INTERVAL}:scenecut=0:threads=1"},
    "libx265": {"x265-params": f"keyint={KEYFRAME_INTERVAL}:scenecut=0:log-level=none:pools=none"},
    "mpeg2video": {"g": str(KEYFRAME_INTERVAL), "bf": "2", "qmax": "4"},
}


def make_numbered_frame(index, height=32):
    """Return a frame of 192 x `height` pixels whose black and white bars are the bits of `index`."""
    bits = (index >> np.arange(_BIT_COUNT)) & 1
    return np.tile((255 * bits).astype(np.uint8).repeat(16)[None, :, None], (height, 1, 3))


def read_frame_index(rgb):
    """Return the index that a frame from `make_numbered_frame` shows, at any size."""
    columns = ((np.arange(_BIT_COUNT) + 0.5) * rgb.shape[1] / _BIT_COUNT).astype(int)
    return int((rgb[:, columns].mean(axis=(0, 2)) > 127) @ (1 << np.arange(_BIT_COUNT)))


def add_video_stream(container, codec="libx264", height=32, **codec_options):
    """Add a stream for numbered frames to an output `container`, and return it."""
    stream = container.add_stream(codec, RATE_HZ, _CODEC_OPTIONS.get(codec, {}) | codec_options)
    context = stream.codec_context
    context.height, context.width = make_numbered_frame(0, height).shape[:2]
    context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    return stream


def encode_frame(stream, index, pts):
    """Return the packets that encoding frame `index` completes. `pts` is in frame periods."""
    frame = av.VideoFrame.from_ndarray(
        make_numbered_frame(index, stream.codec_context.height), format="rgb24"
    )
    frame.pts, frame.time_base = pts, Fraction(1, RATE_HZ)
    return stream.encode(frame)


def encode_video(container_format, indices, codec="libx264", pts=None, height=32, **container_options):
    """Return a file of the frames `indices`, at the times `pts` in frame periods, or else from 0."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container_format, container_options=container_options) as container:
        stream = add_video_stream(container, codec, height)
        for index, frame_pts in zip(indices, pts or range(len(indices)), strict=True):
            container.mux(encode_frame(stream, index, frame_pts))
        container.mux(stream.encode())
    return buffer.getvalue()


def damage_packet(content, packet_index):
    """Return the video file `content`, with the data of one packet overwritten by zeros."""
    with av.open(io.BytesIO(content)) as container:
        data = [bytes(packet) for packet in container.demux(video=0) if packet.size][packet_index]
    assert content.count(data) == 1
    return content.replace(data, bytes(len(data)))
