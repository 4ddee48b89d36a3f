"""The interface between the tracker and whatever finds people."""

from concurrent.futures import Future
from typing import NamedTuple, Protocol

from edge_models.roi import Region
from edge_models.schema import Array

CONFIDENT_SCORE = 0.9
"""A detection with this score starts a track. A weaker one can only continue a track."""
PROBABLE_SCORE = 0.7
"""A detection with this score continues a track without limit, and keeps a cell from counting as empty."""


class Detection(NamedTuple):
    """A person's box, in fractions of the searched image, and the probability that it is a person."""

    box: Region
    score: float


class DetectionRequest(NamedTuple):
    """A frame to search for people.

    Attributes:
        time_s: The frame's time.
        rgb: Its region of interest at the source's resolution. Nothing else writes to it.
        expected_boxes: Where a person may be, most important first. A detector may look more closely there.
    """

    time_s: float
    rgb: Array
    expected_boxes: tuple[Region, ...] = ()


class DetectionSource(Protocol):
    """A person detector, or a stream of another program's detections."""

    @property
    def is_costly(self) -> bool:
        """Whether a request takes computation, so that the tracker should ask only when it must."""

    def submit_request(self, request: DetectionRequest) -> Future[list[Detection]]:
        """Start the search of one frame. The future need never complete."""
