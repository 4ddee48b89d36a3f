"""The `people` topic, its annotations and its diagnostics, with a fake person detector."""

from concurrent.futures import Future

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from sensor_msgs.msg import Image

from cefhri.recognition import scene_monitor
from cefhri_ros.transport.messages import create_image_message
from edge_models.inference import framing_policy
from edge_models.roi import Region
from edge_models.tracking.detection import Detection
from edge_models.video import overlay
from edge_models.video.image_messages import decode_image_message

FRAME = np.full((200, 400, 3), 120, np.uint8)


class FakeDetector:
    """A `DetectionSource` that returns `boxes`, raises `error`, or never completes if `boxes` is None."""

    is_costly = False

    def __init__(self):
        self.boxes = []
        self.error = None

    def submit_request(self, request):
        future = Future()
        if self.error:
            future.set_exception(self.error)
        elif self.boxes is not None:
            future.set_result([Detection(box, 1) for box in self.boxes])
        return future


@pytest.fixture
def detector(monkeypatch):
    fake_detector = FakeDetector()
    monkeypatch.setattr(framing_policy, "get_shared_detector", lambda *_: fake_detector)
    return fake_detector


def test_people_are_published_drawn_and_counted(probe, start_session, detector):
    zones = {"bench": [0.75, 0, 1, 1], "floor": [0, 0, 1, 1]}
    annotated_images = probe.collect_messages(Image, "image_annotated")
    harness = start_session(region=[0.5, 0, 1, 1], zones=zones, max_people=1, unknown_below=0)
    detector.boxes = [Region(0.1, 0.4, 0.3, 0.9), Region(0.6, 0.4, 0.8, 0.9)]
    action, message = harness.predict_people([FRAME])

    primary, other = message.people
    assert message.is_known
    assert (primary.track_id, primary.zone) == (2, "bench")
    assert (primary.label, primary.score) == (action.label, action.score)
    assert list(primary.box) == pytest.approx([0.8, 0.4, 0.9, 0.9])
    assert (other.track_id, other.zone, other.label) == (1, "floor", "unknown")

    annotated_rgb = decode_image_message(probe.wait_until(lambda: annotated_images)[0])
    assert tuple(annotated_rgb[150, 120]) == overlay.PRIMARY_PERSON_COLOR
    assert tuple(annotated_rgb[150, 20]) == overlay.OTHER_PERSON_COLOR
    assert tuple(annotated_rgb[150, 100]) == overlay.ZONE_COLOR

    status = harness.get_status()
    assert status.level == DiagnosticStatus.WARN
    assert "`max_people` is 1" in status.message
    values = {pair.key: pair.value for pair in status.values}
    assert (values["framing"], values["people"], values["lost_tracks"]) == ("people", "2", "0")


def test_an_empty_cell_differs_from_one_without_detections(start_session, detector, monkeypatch):
    harness = start_session(framing="auto")
    action, message = harness.predict_people([FRAME])
    assert (action.label, message.is_known, list(message.people)) == ("idle", True, [])
    assert harness.get_status().level == DiagnosticStatus.OK
    monkeypatch.setattr(scene_monitor, "NO_PERSON_TIMEOUT_S", 0.3)
    harness.predict_people([FRAME])
    assert "`framing: frame`" in harness.get_status().message

    detector.boxes = None
    action, message = harness.predict_people([FRAME] * 27)
    assert (action.label, message.is_known, list(message.people)) == ("unknown", False, [])
    assert "no recent result" in harness.get_status().message


def test_a_detector_exception_is_reported_and_recognition_resumes(probe, start_session, detector, caplog):
    harness = start_session()
    detector.error = RuntimeError("out of memory")
    harness.camera.publish(create_image_message(FRAME, probe.make_next_header()))
    probe.wait_until(lambda: "RuntimeError: out of memory" in harness.get_status().message)
    assert harness.get_status().level == DiagnosticStatus.ERROR
    assert "RuntimeError: out of memory" in caplog.text

    detector.error = None
    assert harness.predict_people([FRAME])[0].label == "idle"
