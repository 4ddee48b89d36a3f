"""Synthetic wide shots in which people are textured rectangles, and a `DetectionSource` that finds them."""

from concurrent.futures import Future

import cv2
import numpy as np

from dev_support.synthetic import COLORS
from edge_models.roi import FULL_FRAME, Region
from edge_models.schema import Sampling
from edge_models.tracking.detection import Detection
from edge_models.tracking.framing import FramingClassifier
from edge_models.tracking.options import TrackingOptions
from edge_models.video.preprocessing import FramePreprocessor
from edge_models.video.scene_analysis import SceneAnalyzer

WIDTH, HEIGHT = 480, 270
PERSON_WIDTH, PERSON_HEIGHT = 40, 96
RATE_HZ = 5
CROP_SIZE = 64

_MACHINE_COLOR = (230, 230, 20)
# A pixel belongs to a person if one channel exceeds both others by this many levels.
_MIN_CHANNEL_MARGIN = 35
_MIN_DETECTED_AREA_FRACTION = 0.004


def _create_texture(seed, width, height, color, min_gain):
    """Return uint8 RGB [height, width, 3]: `color` with a random gain in each block of 8 pixels a side."""
    gains = np.random.default_rng(seed).uniform(min_gain, 1, (height // 8, width // 8, 1))
    return cv2.resize((gains * color).astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST)


_BACKGROUND = _create_texture(0, WIDTH, HEIGHT, (140, 140, 140), 0.8)
_BODIES = {
    color: _create_texture(seed, PERSON_WIDTH, PERSON_HEIGHT, COLORS[color], 0.5)
    for seed, color in enumerate(COLORS, 1)
}


def render_scene(frame_index=0, *, has_machine=False, **centers):
    """Return uint8 RGB [HEIGHT, WIDTH, 3] with a person at each of `centers`, (x, y) in pixels by colour.

    Later people occlude earlier ones, and a centre of None is omitted. Each person's legs change with
    `frame_index`, and so does the position of the yellow machine at the top.
    """
    frame = _BACKGROUND.copy()
    if has_machine:
        left = 150 + 25 * (frame_index % 6)
        frame[10:60, left : left + 60] = _MACHINE_COLOR
    for color, center in centers.items():
        if center is None:
            continue
        body = _BODIES[color].copy()
        body[-24:] = np.roll(body[-24:], 8 * frame_index, axis=1)
        translation = np.column_stack([np.eye(2), np.subtract(center, (PERSON_WIDTH / 2, PERSON_HEIGHT / 2))])
        cv2.warpAffine(body, translation, (WIDTH, HEIGHT), frame, cv2.INTER_NEAREST, cv2.BORDER_TRANSPARENT)
    return frame


def render_scenes(duration_s, *, has_machine=False, **paths):
    """Return `duration_s` of frames at `RATE_HZ`. A path is a centre, or a function from seconds to one."""
    return [
        render_scene(
            index,
            has_machine=has_machine,
            **{color: path(index / RATE_HZ) if callable(path) else path for color, path in paths.items()},
        )
        for index in range(round(duration_s * RATE_HZ))
    ]


def compute_person_box(x, y):
    """Return the box of the person whose centre is at pixel (`x`, `y`), in fractions of the frame."""
    left, top = x - PERSON_WIDTH / 2, y - PERSON_HEIGHT / 2
    return Region(left / WIDTH, top / HEIGHT, (left + PERSON_WIDTH) / WIDTH, (top + PERSON_HEIGHT) / HEIGHT)


def compute_color_mask(rgb, color):
    """Return which pixels of `rgb` have `color`, a key of `COLORS`."""
    channels = list(cv2.split(rgb))
    own_channel = channels.pop(list(COLORS).index(color))
    return cv2.subtract(own_channel, cv2.max(*channels)) > _MIN_CHANNEL_MARGIN


class RectangleDetector:
    """A replacement for `PersonDetector` that finds at most one person of each of `COLORS`.

    Attributes:
        latency_s: If not 0, a request completes only in a call of `advance_clock` that is this much later.
        request_times_s: The time of each request.
    """

    is_costly = True

    def __init__(self):
        self.latency_s = 0
        self.request_times_s = []
        self._pending_requests = []

    def detect_people(self, rgb, expected_boxes=()):
        """Return the bounding box of each colour in `rgb`."""
        height, width = rgb.shape[:2]
        detections = []
        for color in COLORS:
            left, top, box_width, box_height = cv2.boundingRect(compute_color_mask(rgb, color).view(np.uint8))
            if box_width * box_height >= _MIN_DETECTED_AREA_FRACTION * width * height:
                box = left / width, top / height, (left + box_width) / width, (top + box_height) / height
                detections.append(Detection(Region(*box), 0.99))
        return detections

    def submit_request(self, request):
        """Return a future of the detections in `request`."""
        future = Future()
        self.request_times_s.append(request.time_s)
        self._pending_requests.append((request, future))
        self.advance_clock(request.time_s)
        return future

    def advance_clock(self, time_s):
        """Complete the requests that are at least `latency_s` older than `time_s`."""
        while self._pending_requests and self._pending_requests[0][0].time_s + self.latency_s <= time_s:
            request, future = self._pending_requests.pop(0)
            future.set_result(self.detect_people(request.rgb))


class SceneStream:
    """A live stream at `RATE_HZ` through the preprocessor. `options` are fields of `TrackingOptions`."""

    def __init__(self, region=FULL_FRAME, crop_size=CROP_SIZE, **options):
        self.detector = RectangleDetector()
        tracking_options = TrackingOptions(**options)
        classifier = FramingClassifier(tracking_options.framing)
        analyzer = SceneAnalyzer(lambda: self.detector, classifier, tracking_options, crop_size, is_live=True)
        self._preprocessor = FramePreprocessor(
            Sampling(sample_rate_hz=RATE_HZ, size=crop_size), region, analyzer
        )
        self._frame_count = 0

    def process_frame(self, rgb):
        """Return the `PreprocessedFrame` for the next frame."""
        time_s = self._frame_count / RATE_HZ
        self._frame_count += 1
        self.detector.advance_clock(time_s)
        return self._preprocessor.process_frame(time_s, lambda: rgb)

    def analyze_frames(self, frames):
        """Return the `Scene` of each of the next `frames`."""
        return [self.process_frame(rgb).scene for rgb in frames]
