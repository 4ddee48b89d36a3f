"""Deciding whether a camera shows a wide shot, whose people are cropped, or a close-up, which stays whole."""

from collections.abc import Sequence

import numpy as np

from edge_models.roi import Region
from edge_models.schema import Array, Framing
from edge_models.tracking.boxes import get_box_area, get_box_size
from edge_models.tracking.detection import Detection
from edge_models.tracking.options import FramingSetting

# Hands score lower than whole people.
MIN_VOTE_SCORE = 0.7
# As fractions of the frame. A standing person of half its height covers 0.06, and a torso or two arms 0.3.
MAX_DISTANT_AREA = 0.12
MIN_CLOSE_UP_AREA = 0.25
# An upright body has this ratio of height to width, and this fraction of the frame's height.
MIN_UPRIGHT_ASPECT_RATIO = 1.4
MIN_UPRIGHT_HEIGHT = 0.45
# A box within this fraction of an edge is cut off by it.
EDGE_MARGIN = 0.03
# Arms reach in from an edge, but so does anybody who walks in. That is therefore weak evidence.
CUT_OFF_VOTE = -0.2
UPRIGHT_VOTE = 0.1
# A camera that has shown one kind for long needs this many votes for the other to change.
MAX_VOTE_SUM = 20


def is_at_frame_edge(box: Region) -> bool:
    """Return whether an edge of the image cuts off `box`."""
    return min(box.left, box.top, 1 - box.right, 1 - box.bottom) < EDGE_MARGIN


def compute_framing_vote(detections: Sequence[Detection], image_size: Array) -> float:
    """Return what one frame's largest person indicates: 1 for a wide shot, down to -1 for a close-up.

    A large, upright body is weak evidence, since both framings serve it. `image_size` is [width, height].
    """
    boxes = [np.array(detection.box) for detection in detections if detection.score >= MIN_VOTE_SCORE]
    if not boxes:
        return 0
    box = max(boxes, key=get_box_area)
    width, height = get_box_size(box) * image_size
    # Two hands on a bench are wider than they are tall.
    is_distant = get_box_area(box) < MAX_DISTANT_AREA and width < MIN_UPRIGHT_ASPECT_RATIO * height
    if is_distant and not is_at_frame_edge(Region(*box)):
        return 1
    if height > MIN_UPRIGHT_ASPECT_RATIO * width and height > MIN_UPRIGHT_HEIGHT * image_size[1]:
        return UPRIGHT_VOTE
    return -1 if get_box_area(box) > MIN_CLOSE_UP_AREA else CUT_OFF_VOTE


class FramingClassifier:
    """Accumulates one camera's votes.

    Attributes:
        framing: The current choice. With `auto` it starts as `people`, so that a machine which moves alone
            is never taken for an action.
        vote_sum: Positive for a wide shot, and negative for a close-up.
    """

    def __init__(self, setting: FramingSetting, vote_sum: float = 0) -> None:
        self.framing: Framing = "frame" if setting == "frame" else "people"
        self.vote_sum = vote_sum
        self._setting = setting

    @property
    def needs_detections(self) -> bool:
        """Whether the detector must run, either to find people or to choose the framing."""
        return self._setting != "frame"

    def add_detections(self, detections: Sequence[Detection], image_size: Array) -> None:
        """Count the vote of one frame's `detections` and, with `auto`, update `framing`."""
        self.vote_sum = min(
            max(self.vote_sum + compute_framing_vote(detections, image_size), -MAX_VOTE_SUM), MAX_VOTE_SUM
        )
        if self._setting == "auto" and abs(self.vote_sum) >= 1:
            self.framing = "people" if self.vote_sum > 0 else "frame"
