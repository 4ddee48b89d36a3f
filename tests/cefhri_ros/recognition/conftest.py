"""A `RecognitionSession` in the test's own process, where a detector can be replaced."""

import pytest
from cefhri_msgs.msg import People
from sensor_msgs.msg import Image

from cefhri.config.settings import load_config
from cefhri_ros.recognition.session import RecognitionSession
from dev_support.synthetic import write_config


class SessionHarness:
    """Runs a session on the probe's node, and acts as its camera."""

    def __init__(self, probe, config):
        self.session = RecognitionSession(probe.node, config, probe.cell)
        self._probe = probe
        self._people_messages = probe.collect_messages(People, "people")
        self.camera = probe.node.create_publisher(Image, "image", 10)
        self.session.subscribe()
        probe.wait_until(self.camera.get_subscription_count)

    def predict_people(self, frames):
        """Publish `frames`, and return the `Action` and the `People` of the last one."""
        action = self._probe.predict_frames(self.camera, frames)[-1]
        messages = self._people_messages
        self._probe.wait_until(lambda: messages and messages[-1].header == action.header)
        return action, messages[-1]

    def get_status(self):
        """Return the camera's diagnostic status."""
        return self.session.collect_statuses()[0]


@pytest.fixture
def start_session(probe, backbone, tmp_path):
    """A function that returns a `SessionHarness` for the given `cell` settings, with `framing: people`."""
    harnesses = []

    def create_harness(**cell_settings):
        config_path = write_config(tmp_path, backbone, cell={"framing": "people", **cell_settings})
        harnesses.append(SessionHarness(probe, load_config(config_path)))
        return harnesses[-1]

    yield create_harness
    for harness in harnesses:
        harness.session.close()
