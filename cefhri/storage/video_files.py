"""Decoding and cutting a stored clip's video at its own size and frame rate, without a model's manifest."""

import io
import json
from typing import NamedTuple

import av
import numpy as np

from edge_models.errors import VideoError
from edge_models.schema import Framing
from edge_models.video.person_clips import ClipFrames


class VideoProperties(NamedTuple):
    """What a clip's file says about the clip."""

    frame_count: int
    rate_hz: float
    framing: Framing


def probe_video(mp4: bytes) -> VideoProperties | None:
    """Return the properties of a clip's video, or None unless every frame decodes."""
    try:
        frames, rate_hz = decode_video(mp4)
    except VideoError:
        return None
    return VideoProperties(len(frames.pixels), rate_hz, frames.framing)


def cut_video(mp4: bytes, start_s: float, end_s: float) -> bytes:
    """Return a clip's video with only its frames and boxes from `start_s` to `end_s`, or raise VideoError."""
    frames, rate_hz = decode_video(mp4)
    kept_frames = frames.slice_frames(round(start_s * rate_hz), round(end_s * rate_hz))
    if not len(kept_frames.pixels):
        raise VideoError(f"The video has no frames from {start_s:g} s to {end_s:g} s.")
    return kept_frames.encode(rate_hz)


def decode_video(mp4: bytes) -> tuple[ClipFrames, float]:
    """Return the frames and the frame rate of a video from `ClipFrames.encode`, or raise VideoError."""
    try:
        with av.open(io.BytesIO(mp4), "r", format="mp4") as container:
            stream = container.streams.video[0]
            # Otherwise the decoder conceals errors.
            stream.codec_context.options = {"err_detect": "explode"}
            pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])
            rate_hz = float(stream.guessed_rate or 1)
            if len(pixels) < stream.frames:
                raise VideoError(f"The video has {len(pixels)} of its {stream.frames} frames.")
            if "comment" not in container.metadata:
                return ClipFrames(pixels), rate_hz
            geometry = json.loads(container.metadata["comment"])
            return ClipFrames(pixels, np.array(geometry["windows"]), np.array(geometry["boxes"])), rate_hz
    except (av.FFmpegError, OSError, LookupError, TypeError, ValueError) as error:
        raise VideoError(f"The video cannot be decoded ({error}).") from error
