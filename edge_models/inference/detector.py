"""The built-in person detector: DETR, run by ONNX Runtime on a thread of its own."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from edge_models.errors import DeviceError
from edge_models.export.build_cache import ensure_detector_built
from edge_models.export.graph_io import DETECTOR_IMAGE_INPUT
from edge_models.inference.backend_factory import create_default_backend
from edge_models.roi import FULL_FRAME, Region
from edge_models.schema import Array, Precision, RuntimeConfig
from edge_models.tracking.boxes import (
    compute_containment,
    compute_iou,
    convert_to_fractions,
    fit_box_inside,
    get_box_center,
    get_box_size,
    get_image_size,
)
from edge_models.tracking.detection import CONFIDENT_SCORE, Detection, DetectionRequest
from edge_models.tracking.framing import is_at_frame_edge
from edge_models.video.resizing import resize_to_area

# The pixel counts of the input: for a whole frame, which is 448x256 at 16:9, and for a closer look.
FRAME_PIXEL_COUNT = 448 * 256
ZOOM_PIXEL_COUNT = 288 * 288
# The sides are multiples of the stride of the feature map, which finds more people than padded sides do.
INPUT_STRIDE = 32
# A closer look covers this multiple of a box's longer side.
ZOOM_WINDOW_SCALE = 1.5
# And at least this fraction of the frame's shorter side. A greatly enlarged gripper can look like a person.
MIN_ZOOM_WINDOW_FRACTION = 0.4
# It is worth its cost if it enlarges the box by this factor.
MIN_ZOOM_FACTOR = 1.2
MAX_ZOOM_COUNT = 2
MIN_SCORE = 0.3
# A small person who bends or spreads both arms can score this low. If nobody else is found, that is checked.
MIN_CANDIDATE_SCORE = 0.01
# At this resolution DETR often answers twice for one person, or for a part of one.
MAX_DUPLICATE_IOU = 0.6
MAX_DUPLICATE_CONTAINMENT = 0.85
# A confident detection with this IoU explains an expected box.
MIN_EXPLAINING_IOU = 0.1


class PersonDetector:
    """A `DetectionSource` that any number of streams may share.

    Attributes:
        precision: int8 on a CPU unless fp32 is asked for, and fp32 on a GPU.
    """

    is_costly = True

    def __init__(self, source: str, runtime: RuntimeConfig) -> None:
        """Load the checkpoint `source`, a Hugging Face name or an absolute path, building its graph once.

        Raises:
            ModelError: The checkpoint cannot be found or used.
            DeviceError: The device cannot be used.
        """
        backend = create_default_backend()
        device = backend.select_device(runtime)
        self.precision: Precision = "int8" if device == "cpu" and runtime.precision != "fp32" else "fp32"
        graph_directory = ensure_detector_built(source, self.precision)
        try:
            self._run_graph = backend.open_detector(graph_directory, device)
        except Exception as error:  # An inference library's errors need not have a common base class.
            message = backend.describe_failure("The person detector", error)
            raise DeviceError(message, hint=backend.get_failure_hint(device, graph_directory)) from error
        self._executor = ThreadPoolExecutor(1, "detector")

    def submit_request(self, request: DetectionRequest) -> Future[list[Detection]]:
        """Run `detect_people` on the detector's thread."""
        return self._executor.submit(self.detect_people, request.rgb, request.expected_boxes)

    def detect_people(self, rgb: Array, expected_boxes: Sequence[Region] = ()) -> list[Detection]:
        """Search the whole of `rgb`, and then look more closely where a person is expected or doubtful."""
        detections = self._search_window(rgb, FULL_FRAME, FRAME_PIXEL_COUNT)
        has_person = any(detection.score >= CONFIDENT_SCORE for detection in detections)
        min_score = MIN_SCORE if has_person else MIN_CANDIDATE_SCORE
        # DETR gives low scores to slivers along the edges of any image.
        doubtful_boxes = [
            box
            for box, score in detections
            if min_score <= score < CONFIDENT_SCORE and not is_at_frame_edge(box)
        ]
        zoom_count = 0
        for box in (*expected_boxes, *doubtful_boxes[:1]):
            window = _compute_zoom_window(box, get_image_size(rgb))
            if zoom_count < MAX_ZOOM_COUNT and window is not None and not _is_explained(box, detections):
                zoom_count += 1
                zoomed = self._search_window(rgb, window, ZOOM_PIXEL_COUNT)
                # Anybody else in the window is cut off by it.
                central = [found for found in zoomed if compute_iou(np.array(found.box), np.array(box)) > 0]
                detections = _remove_duplicates(detections + central)
        return [detection for detection in detections if detection.score >= MIN_SCORE]

    def _search_window(self, rgb: Array, window: Region, pixel_count: int) -> list[Detection]:
        """Run the graph on `window` of `rgb`, resized to `pixel_count`. Boxes are in fractions of `rgb`."""
        image = resize_to_area(window.crop(rgb), pixel_count, INPUT_STRIDE)
        scores, boxes = self._run_graph({DETECTOR_IMAGE_INPUT: image[None]})
        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]).clip(0, 1)
        return _remove_duplicates(
            [
                Detection(window.map_from_inside(Region(*corners[index].tolist())), float(scores[index]))
                for index in np.flatnonzero(scores >= MIN_CANDIDATE_SCORE)
            ]
        )


def get_shared_detector(source: str, runtime: RuntimeConfig) -> PersonDetector:
    """Return this process's detector for `source`, loading it on first use."""
    return _load_detector(source, runtime.device, runtime.precision)


@functools.lru_cache(maxsize=1)
def _load_detector(source: str, device: str, precision: str) -> PersonDetector:
    return PersonDetector(source, RuntimeConfig.model_validate({"device": device, "precision": precision}))


def _compute_zoom_window(box: Region, image_size: Array) -> Region | None:
    """Return the square around `box` to look at more closely, or None if that would not enlarge it."""
    pixel_box = np.array(box) * np.tile(image_size, 2)
    side = max(ZOOM_WINDOW_SCALE * get_box_size(pixel_box).max(), MIN_ZOOM_WINDOW_FRACTION * image_size.min())
    if (MIN_ZOOM_FACTOR * side) ** 2 / ZOOM_PIXEL_COUNT > image_size.prod() / FRAME_PIXEL_COUNT:
        return None
    return convert_to_fractions(fit_box_inside(get_box_center(pixel_box), side, image_size), image_size)


def _is_explained(box: Region, detections: Sequence[Detection]) -> bool:
    """Return whether a confident detection overlaps `box`."""
    return any(
        score >= CONFIDENT_SCORE and compute_iou(np.array(box), np.array(detected_box)) > MIN_EXPLAINING_IOU
        for detected_box, score in detections
    )


def _remove_duplicates(detections: Sequence[Detection]) -> list[Detection]:
    """Return `detections` by falling score, without those that repeat a better one or lie inside it."""
    kept: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: -detection.score):
        box = np.array(detection.box)
        if all(
            compute_iou(box, np.array(better.box)) <= MAX_DUPLICATE_IOU
            and compute_containment(box, np.array(better.box)) <= MAX_DUPLICATE_CONTAINMENT
            for better in kept
        ):
            kept.append(detection)
    return kept
