"""The one path from a source's frames to the model's input: frame sampling, region, people and resize."""

from collections.abc import Callable
from typing import NamedTuple

from edge_models.roi import FULL_FRAME, Region
from edge_models.schema import Array, Sampling
from edge_models.tracking.scene import Scene
from edge_models.video.frame_sampling import FrameSampler
from edge_models.video.frame_timing import LiveTimeResolver
from edge_models.video.overlay import paint_masks
from edge_models.video.resizing import resize_frame
from edge_models.video.scene_analysis import SceneAnalyzer


class PreprocessedFrame(NamedTuple):
    """A sampled frame, ready for the model.

    Attributes:
        time_s: The time by which the frame was sampled.
        pixels: The whole region, uint8 RGB [size, size, 3]. It shares no memory with the source's frame.
        cropped: The region of interest at the source's resolution, as a view of the source's frame.
        step_count: How many samples the frame represents; more than 1 if the source is slower than the
            sample rate.
        is_restart: Whether this is the first frame since a discontinuity, which resets temporal state.
        sequence_index: Which run of continuous video the frame belongs to, counted from 1.
        scene: The people and their crops, or None if the model receives `pixels`.
    """

    time_s: float
    pixels: Array
    cropped: Array
    step_count: int
    is_restart: bool
    sequence_index: int
    scene: Scene | None = None


class FramePreprocessor:
    """Samples, crops and resizes the frames of one stream, whether a camera, a file or a bag.

    `process_frame` keeps the stream's state, and is not thread-safe. `transform_image` is stateless.

    Attributes:
        timestamp_monitor: Compares the timestamps with the arrival times, for frames that have both.
    """

    def __init__(
        self, sampling: Sampling, region: Region = FULL_FRAME, analyzer: SceneAnalyzer | None = None
    ) -> None:
        """Without an `analyzer`, no people are searched for."""
        self._analyzer = analyzer
        self._size = sampling.size
        self._region = region
        self._sampler = FrameSampler(sampling.sample_rate_hz)
        self._time_resolver = LiveTimeResolver()
        self.timestamp_monitor = self._time_resolver.monitor
        self._unread_step_count = 0
        self._sequence_index = 0
        self._is_restart_pending = False

    @property
    def max_gap_s(self) -> float:
        """The longest interval between two frames that is not a discontinuity."""
        return self._sampler.max_gap_s

    def process_frame(
        self, timestamp_s: float, read_frame: Callable[[], Array | None], arrival_s: float | None = None
    ) -> PreprocessedFrame | None:
        """Preprocess the stream's next frame, or return None if it is not sampled or is unreadable.

        If a read fails, the next frame that is not sampled itself takes its place. If it began a new
        sequence, the next frame that is returned has `is_restart` set.

        Args:
            timestamp_s: The frame's capture time.
            read_frame: Returns the frame as uint8 RGB [height, width, 3], or None to drop it. It is called
                only if the frame is sampled, and its exceptions propagate.
            arrival_s: When a live camera's frame was received. It replaces timestamps that disagree with it.
                With None, the timestamp is trusted.
        """
        time_s = timestamp_s
        if arrival_s is not None:
            time_s = self._time_resolver.resolve_time(timestamp_s, arrival_s)
        step_count, is_restart = self._sampler.select_frame(time_s)
        if is_restart:
            self._sequence_index += 1
            self._is_restart_pending = True
        step_count = self._unread_step_count = step_count or self._unread_step_count
        if not step_count:
            return None
        rgb = read_frame()
        if rgb is None:
            return None
        self._unread_step_count = 0
        cropped = self._region.crop(rgb)
        pixels = resize_frame(cropped, self._size)
        scene = None
        if self._analyzer:
            paint_masks(pixels, self._analyzer.options.zone_map.masks, self._region)
            scene = self._analyzer.analyze_frame(
                cropped, time_s, self._region, is_restart=self._is_restart_pending
            )
        frame = PreprocessedFrame(
            time_s, pixels, cropped, step_count, self._is_restart_pending, self._sequence_index, scene
        )
        self._is_restart_pending = False
        return frame

    def transform_image(self, rgb: Array) -> Array:
        """Crop and resize one image, without sampling: uint8 RGB [height, width, 3] -> [size, size, 3]."""
        return resize_frame(self._region.crop(rgb), self._size)
