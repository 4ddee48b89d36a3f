"""Conversions between ROS messages and the values of the `cefhri` package."""

import array

from builtin_interfaces.msg import Time
from cefhri_msgs import msg
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from edge_models.inference.segments import Segment
from edge_models.inference.stream import Prediction
from edge_models.schema import UNKNOWN, Array


def stamp_to_seconds(stamp: Time) -> float:
    """Convert a ROS timestamp to seconds."""
    return float(stamp.sec + stamp.nanosec / 1e9)


def seconds_to_stamp(time_s: float) -> Time:
    """Convert seconds to a ROS timestamp, rounded to a microsecond."""
    seconds, microseconds = divmod(round(time_s * 1e6), 1_000_000)
    return Time(sec=seconds, nanosec=microseconds * 1000)


def create_image_message(rgb: Array, header: Header) -> Image:
    """Create an `rgb8` image message from uint8 RGB [height, width, 3]."""
    height, width = rgb.shape[:2]
    # Humble validates `bytes` one element at a time, but accepts an `array` without a check.
    data = array.array("B")
    data.frombytes(rgb.ravel().data)
    return Image(header=header, height=height, width=width, encoding="rgb8", step=3 * width, data=data)


def create_action_message(prediction: Prediction, header: Header) -> msg.Action:
    """Create the message for `prediction`. `header` is that of the frame that it was made for."""
    return msg.Action(
        header=header,
        label=prediction.label,
        score=prediction.score,
        results=[msg.ClassScore(class_id=label, score=score) for label, score in prediction.scores.items()],
        model_version=prediction.model_version,
    )


def create_people_message(prediction: Prediction, header: Header) -> msg.People:
    """Create the message for the people of `prediction`. `header` is that of its frame."""
    people = [
        msg.Person(
            track_id=person.track_id,
            box=[float(edge) for edge in person.box],
            zone=person.zone,
            label=person.prediction.label,
            score=person.prediction.score,
        )
        for person in prediction.people
    ]
    # Without people, the label is idle for an empty scene and `unknown` if there are no recent detections.
    is_known = bool(people) or prediction.label != UNKNOWN
    return msg.People(header=header, is_known=is_known, people=people, model_version=prediction.model_version)


def create_segment_message(segment: Segment) -> msg.Segment:
    """Create the message for the start or the end of `segment`."""
    return msg.Segment(
        label=segment.label,
        start=seconds_to_stamp(segment.start_s),
        end=seconds_to_stamp(segment.end_s),
        score=segment.score,
        ended=segment.ended,
    )
