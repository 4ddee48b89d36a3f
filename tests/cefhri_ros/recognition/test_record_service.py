"""Pausing recording, across restarts of the recognizer."""

import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from std_srvs.srv import SetBool

from cefhri.config.settings import load_config
from cefhri.storage.recording_pause import PAUSE_FILENAME, is_recording_paused
from cefhri_ros.recognition.session import RecognitionSession
from dev_support.synthetic import write_config


@pytest.fixture
def restart_session(probe, backbone, tmp_path):
    """A function that replaces the session, and returns a function that gets its `clip buffer` status."""
    sessions = []

    def replace_session(**cell_settings):
        if sessions:
            sessions.pop().close()
        config = load_config(write_config(tmp_path, backbone, cell=cell_settings))
        sessions.append(RecognitionSession(probe.node, config, probe.cell))
        return lambda: next(s for s in sessions[0].collect_statuses() if s.name.endswith("clip buffer"))

    yield replace_session
    sessions.pop().close()


def test_a_pause_lasts_until_the_service_resumes(probe, restart_session):
    assert restart_session()().message == "Recording."
    assert probe.call_service(SetBool, "record", data=False).success
    assert restart_session()().message == "Recording is paused."
    assert probe.call_service(SetBool, "record", data=True).success
    assert restart_session(record=False)().message == "Recording is paused."
    assert restart_session()().message == "Recording."


def test_recording_is_paused_if_its_state_cannot_be_stored(probe, config, restart_session, monkeypatch):
    get_status = restart_session()
    pause_path = config.get_cell_directory(probe.cell) / PAUSE_FILENAME

    def raise_disk_full(path):
        raise OSError(28, "No space left on device", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(type(pause_path), "touch", raise_disk_full)
        assert not probe.call_service(SetBool, "record", data=False).success
    assert get_status().level == DiagnosticStatus.WARN
    assert "paused, and may resume at a restart" in get_status().message

    pause_path.mkdir()
    get_status = restart_session()
    assert get_status().message == "Recording is paused."
    assert not probe.call_service(SetBool, "record", data=True).success
    assert f"cannot be resumed. {pause_path}" in get_status().message


def test_an_unreadable_state_is_a_pause(tmp_path):
    assert not is_recording_paused(tmp_path)
    (tmp_path / PAUSE_FILENAME).symlink_to("missing")
    assert is_recording_paused(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    assert is_recording_paused(tmp_path / "loop")
