"""Encoding frames as video."""

import io
from collections.abc import Iterable
from fractions import Fraction

import av

from edge_models.schema import Array

# A constant quantizer (qp), because x264's constant quality mode (crf) gives different bytes on each run.
_X264_OPTIONS = {"qp": "14", "preset": "veryfast", "threads": "1"}


def encode_mp4(frames: Iterable[Array], rate_hz: float, comment: str | None = None) -> bytes:
    """Encode uint8 RGB `frames`, all of one even size, as an H.264 MP4 that browsers play."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        if comment:
            container.metadata["comment"] = comment
        rate = Fraction(rate_hz).limit_denominator(1000)
        stream = container.add_stream("libx264", rate, dict(_X264_OPTIONS))
        for index, rgb in enumerate(frames):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = rgb.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()
