"""The people in one frame, as the preprocessor hands them to the model."""

from typing import NamedTuple

from edge_models.roi import Region
from edge_models.schema import Array


class PersonCrop(NamedTuple):
    """The model's input for one person in one frame. Regions are fractions of the camera's whole frame.

    Attributes:
        pixels: uint8 RGB [crop_size, crop_size, 3].
        window: The part of the frame that `pixels` show.
        box: The person.
    """

    pixels: Array
    window: Region
    box: Region


class Person(NamedTuple):
    """A tracked person who counts.

    Attributes:
        track_id: From 1. It is not reused while the stream's preprocessor exists.
        box: In fractions of the camera's whole frame. For a lost track, where the person was last seen.
        zone: The name of the zone, or an empty string if the camera has none.
        crop: None if the track is lost, or the person is past the limit on people.
        is_lost: Whether the person has vanished without being seen to leave.
    """

    track_id: int
    box: Region
    zone: str
    crop: PersonCrop | None
    is_lost: bool = False


class Scene(NamedTuple):
    """Who is in a frame.

    Attributes:
        people: In order of priority, so the primary person is first.
        is_known: False while no recent detections exist, or only a doubtful one. No `people` then does not
            mean that nobody is there.
    """

    people: tuple[Person, ...] = ()
    is_known: bool = True
