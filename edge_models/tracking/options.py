"""The settings that say how one camera's people are found, and which of them count."""

from typing import Literal, NamedTuple

from edge_models.schema import Framing
from edge_models.tracking.zones import ZoneMap

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
DEFAULT_MAX_PEOPLE = 4

FramingSetting = Literal["auto", Framing]


class TrackingOptions(NamedTuple):
    """One camera's settings.

    Attributes:
        framing: What the model receives. With `auto`, the model and the detections decide.
        zone_map: Who counts.
        max_people: How many people get a prediction at one time.
        detector: The person detector's Hugging Face name or absolute path.
    """

    framing: FramingSetting = "auto"
    zone_map: ZoneMap = ZoneMap()
    max_people: int = DEFAULT_MAX_PEOPLE
    detector: str = DEFAULT_DETECTOR
