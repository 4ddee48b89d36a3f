"""The videos that the demo's camera nodes play in a loop."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from cefhri.demo import workcell
from edge_models.schema import Array
from edge_models.video.encoding import encode_mp4
from edge_models.video.reader import read_frames
from edge_models.video.source import VideoSource

_MAX_CLIP_COUNT = 20
_MAX_SIDE_PIXELS = 640


def write_synthetic_video(path: Path, cell_index: int) -> None:
    """Render the video of the cell `cell_index`, in its room. The last cell's starts with no worker."""
    frames = workcell.render_camera_loop(cell_index, starts_idle=cell_index == workcell.ROOM_COUNT - 1)
    path.write_bytes(encode_mp4(frames, workcell.FRAME_RATE_HZ))


def write_clip_sequence(path: Path, clip_paths: Sequence[Path], rate_hz: float, seed: int) -> None:
    """Concatenate a random sample of `clip_paths` at `rate_hz`, and write it to `path`.

    The frames are not preprocessed, because the person detector needs their aspect ratio and resolution.
    """
    sampled_paths = random.Random(seed).sample(clip_paths, min(_MAX_CLIP_COUNT, len(clip_paths)))
    path.write_bytes(encode_mp4(_concatenate_clips(sampled_paths, rate_hz), rate_hz))


def _concatenate_clips(clip_paths: Sequence[Path], rate_hz: float) -> Iterator[Array]:
    """Yield each clip `workcell.LIVE_REPEAT_COUNT` times, letterboxed to the first clip's frame size."""
    frame_size = None
    for clip_path in clip_paths:
        frames = []
        for rgb in _resample_clip(clip_path, rate_hz):
            frame_size = frame_size or _choose_frame_size(rgb)
            frames.append(_letterbox_frame(rgb, *frame_size))
        yield from frames * workcell.LIVE_REPEAT_COUNT


def _resample_clip(path: Path, rate_hz: float) -> Iterator[Array]:
    """Yield the frames of `path` at `rate_hz`, by dropping or repeating frames."""
    output_count = 0
    for frame in read_frames(VideoSource(path)):
        # The margin absorbs the rounding of timestamps.
        repeat_count = int(frame.time_s * rate_hz + 0.01) + 1 - output_count
        if repeat_count > 0 and (rgb := frame.read()) is not None:
            output_count += repeat_count
            yield from [rgb] * repeat_count


def _choose_frame_size(rgb: Array) -> tuple[int, int]:
    """Return an even width and height with the aspect ratio of `rgb`, of at most `_MAX_SIDE_PIXELS`."""
    height, width = rgb.shape[:2]
    scale = min(1, _MAX_SIDE_PIXELS / max(height, width))
    return 2 * max(1, round(width * scale / 2)), 2 * max(1, round(height * scale / 2))


def _letterbox_frame(rgb: Array, width: int, height: int) -> Array:
    """Resize `rgb` to fit `width` and `height` with its aspect ratio, and pad it with black."""
    scale = min(width / rgb.shape[1], height / rgb.shape[0])
    inner_height, inner_width = (max(1, round(side * scale)) for side in rgb.shape[:2])
    top, left = (height - inner_height) // 2, (width - inner_width) // 2
    frame = np.zeros((height, width, 3), np.uint8)
    frame[top : top + inner_height, left : left + inner_width] = cv2.resize(
        rgb, (inner_width, inner_height), interpolation=cv2.INTER_AREA
    )
    return frame
