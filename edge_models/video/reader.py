"""Reading the frames of any video source, either all of them or those that the model receives."""

import functools
import itertools
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_models.errors import VideoError
from edge_models.schema import Array, Sampling
from edge_models.tracking.scene import Scene
from edge_models.video.bit_depth import RECORDING_SAMPLE_COUNT, BitDepthEstimator
from edge_models.video.damage import DamageCounter
from edge_models.video.decoding import convert_to_rgb, decode_frames
from edge_models.video.frame_sampling import TIMESTAMP_ROUNDING_S
from edge_models.video.image_files import file_has_image_markers, read_image
from edge_models.video.preprocessing import FramePreprocessor
from edge_models.video.scene_analysis import SceneAnalyzer
from edge_models.video.source import (
    DEFAULT_FRAME_RATE_HZ,
    SourceFrame,
    VideoSource,
    is_bag,
    is_image_file,
    list_frame_files,
)

PREFETCH_COUNT = 4


class SampledFrame(NamedTuple):
    """One step of the model's input.

    Attributes:
        time_s: The frame's position in its source.
        pixels: uint8 RGB [size, size, 3].
        is_restart: Whether this is the first frame since a discontinuity.
        scene: The people and their crops, or None if the model receives `pixels`.
    """

    time_s: float
    pixels: Array
    is_restart: bool
    scene: Scene | None = None


def read_frames(source: VideoSource, damage: DamageCounter | None = None) -> Iterator[SourceFrame]:
    """Yield every frame in the span of `source`, in constant memory.

    Damaged frames are dropped and counted in `damage`, and one warning at the end gives their number.

    Raises:
        VideoError: The source cannot be read, or the span extends past its end.
    """
    damage = damage or DamageCounter()
    frames = (_read_bag_span if is_bag(source.path) else _read_span)(source, damage)
    if damage.is_exhaustive:
        frames = (frame if frame.is_intact() else _read_eagerly(frame) for frame in frames)
    yield from frames
    damage.log_summary(source)


def _read_eagerly(frame: SourceFrame) -> SourceFrame:
    """Read `frame` now, and return a frame that holds the result."""
    rgb = frame.read()
    return frame._replace(read=lambda: rgb)


def _read_bag_span(source: VideoSource, damage: DamageCounter) -> Iterator[SourceFrame]:
    """Yield the frames in the span of a bag."""
    # Imported here because rosbags is slow to import, and most sources are not bags.
    from edge_models.video.bags import read_bag_frames

    return read_bag_frames(source, damage)


def _read_span(source: VideoSource, damage: DamageCounter) -> Iterator[SourceFrame]:
    """Yield the frames in the span of a video, an image or a directory of frames."""
    start_s, end_s = source.span or (0, math.inf)
    frames = (_read_directory_frames if source.path.is_dir() else _read_file_frames)(source, damage)
    frame_before_span = None
    duration_s = 0.0
    for frame in frames:
        duration_s = frame.time_s
        if source.span and frame.time_s < start_s - TIMESTAMP_ROUNDING_S:
            frame_before_span = frame
        elif frame.time_s < end_s - TIMESTAMP_ROUNDING_S:
            frame_before_span = None
            yield frame
        else:
            # A span that lies between two frames shows the earlier one, unless its own frames are lost.
            if frame_before_span is not None and not damage.frame_count:
                yield frame_before_span
            return
    source.validate_span(duration_s)


def read_first_frame(source: VideoSource) -> Array:
    """Return the first readable frame of `source`, uncropped, or raise `VideoError`."""
    for frame in read_frames(source):
        if (rgb := frame.read()) is not None:
            return rgb
    raise VideoError(
        f"{source} has no frames.", hint="Give a video, a bag, or a directory of numbered images."
    )


def sample_frames(
    source: Path | VideoSource,
    sampling: Sampling,
    analyzer: SceneAnalyzer | None = None,
    damage: DamageCounter | None = None,
) -> Iterator[SampledFrame]:
    """Yield the preprocessed frames that the model receives, repeating those of a slow source.

    People are searched for only with an `analyzer`, which must not have seen another source. Damaged
    frames are counted in `damage`.

    Raises:
        VideoError: The source cannot be read, or has no frames.
    """
    if isinstance(source, Path):
        source = VideoSource(source)
    preprocessor = FramePreprocessor(sampling, source.read_options.region, analyzer)
    damage = damage or DamageCounter()
    has_frames = False
    for frame in read_frames(source, damage):
        preprocessed = preprocessor.process_frame(frame.timestamp_s, frame.read)
        if preprocessed is not None:
            has_frames = True
            sample = SampledFrame(
                frame.time_s, preprocessed.pixels, preprocessed.is_restart, preprocessed.scene
            )
            yield from itertools.repeat(sample, preprocessed.step_count)
    if not has_frames and damage.last_error:
        raise VideoError(f"{source} has only damaged frames. {damage.last_error}")
    if not has_frames:
        hint = "Check its times, which are seconds from the start." if source.span else "Check the path."
        raise VideoError(f"{source} has no frames.", hint=hint)


def sample_at_interval(
    source: VideoSource, sampling: Sampling, interval_s: float
) -> Iterator[tuple[float, Array]]:
    """Yield the time and the preprocessed pixels of the first readable frame in every `interval_s` seconds.

    This serves models of single images, so it ignores `sampling.sample_rate_hz` and never repeats a frame.

    Raises:
        VideoError: The source cannot be read, or has no frames.
    """
    preprocessor = FramePreprocessor(sampling, source.read_options.region)
    if is_image_file(source.path):
        yield 0, preprocessor.transform_image(read_image(source.path))
        return
    last_interval_index = None
    for frame in read_frames(source):
        interval_index = math.floor((frame.time_s + TIMESTAMP_ROUNDING_S) / interval_s)
        if interval_index != last_interval_index and (rgb := frame.read()) is not None:
            last_interval_index = interval_index
            yield frame.time_s, preprocessor.transform_image(rgb)
    if last_interval_index is None:
        raise VideoError(
            f"{source} has no frames.", hint="Give an image, a video, a bag or a directory of frames."
        )


def load_clip(source: Path | VideoSource, sampling: Sampling) -> Array:
    """Load all the preprocessed frames of `source` as uint8 RGB [time, size, size, 3]."""
    return np.stack([sample.pixels for sample in sample_frames(source, sampling)])


def read_chunks(
    source: Path | VideoSource, sampling: Sampling, max_duration_s: float
) -> Iterator[list[Array]]:
    """Yield the preprocessed frames of `source` in consecutive lists of at most `max_duration_s` seconds."""
    frames = (sample.pixels for sample in sample_frames(source, sampling))
    chunk_length = round(max_duration_s * sampling.sample_rate_hz)
    while chunk := list(itertools.islice(frames, chunk_length)):
        yield chunk


def prefetch_frames(samples: Iterator[SampledFrame]) -> Iterator[SampledFrame]:
    """Yield `samples`, decoding up to `PREFETCH_COUNT` ahead on another thread.

    Decoding 1080p takes longer than recognising it. FFmpeg's own frame threads are no substitute, because
    they hide the error at the end of a truncated file.
    """
    with ThreadPoolExecutor(1, "decoder") as executor:
        pending = deque(executor.submit(next, samples, None) for _ in range(PREFETCH_COUNT))
        while sample := pending.popleft().result():
            pending.append(executor.submit(next, samples, None))
            yield sample


def _read_file_frames(source: VideoSource, damage: DamageCounter) -> Iterator[SourceFrame]:
    """Yield the frames of a video or image file, from the start of its span or somewhat earlier."""
    for time_s, frame in decode_frames(source.path, source.span, source.read_options.frame_rate_hz, damage):
        yield SourceFrame(time_s, time_s, functools.partial(convert_to_rgb, frame))


def _read_directory_frames(source: VideoSource, damage: DamageCounter) -> Iterator[SourceFrame]:
    """Yield the numbered images of a directory as frames. Their names must follow a single pattern."""
    paths_by_pattern = defaultdict(list)
    for path in list_frame_files(source.path):
        name_pattern = re.sub(r"\d+", "#", path.stem.casefold())
        # Tools that extract optical flow write it beside the frames.
        if not name_pattern.startswith("flow"):
            paths_by_pattern[name_pattern].append(path)
    if len(paths_by_pattern) > 1:
        first_pattern, second_pattern, *_ = paths_by_pattern
        raise VideoError(
            f"{source} holds frames named {first_pattern} and {second_pattern}.",
            hint="Keep one series in it.",
        )
    frame_rate_hz = source.read_options.frame_rate_hz or DEFAULT_FRAME_RATE_HZ
    paths = list(itertools.chain(*paths_by_pattern.values()))
    estimator = _estimate_bit_depth(paths)
    for index, path in enumerate(paths):
        time_s = index / frame_rate_hz
        read_pixels = functools.partial(damage.try_decode, functools.partial(read_image, path, estimator))
        yield SourceFrame(time_s, time_s, read_pixels, functools.partial(file_has_image_markers, path))


def _estimate_bit_depth(paths: list[Path]) -> BitDepthEstimator:
    """Return an estimator that has seen a sample of `paths`, so that all spans are scaled alike."""
    estimator = BitDepthEstimator()
    for path in paths[:: -max(1, len(paths) // RECORDING_SAMPLE_COUNT)]:
        if path.suffix.lower() in (".jpg", ".jpeg"):
            break
        with suppress(VideoError):
            read_image(path, estimator)
            if estimator.bit_depth is None:
                break
    return estimator
