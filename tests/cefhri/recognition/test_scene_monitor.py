import pytest

from cefhri.recognition.scene_monitor import NO_PERSON_TIMEOUT_S, SceneMonitor
from edge_models.roi import FULL_FRAME
from edge_models.tracking.options import TrackingOptions
from edge_models.tracking.scene import Person, Scene

PERSON = Person(1, FULL_FRAME, "", None)


def test_lost_tracks_do_not_count_towards_max_people():
    monitor = SceneMonitor(TrackingOptions(max_people=1))
    monitor.add_scene(Scene((PERSON, PERSON._replace(is_lost=True))), 0.2)
    assert (monitor.people_count, monitor.lost_track_count, monitor.get_warning()) == (1, 1, None)
    monitor.add_scene(Scene((PERSON, PERSON)), 0.2)
    assert "`max_people` is 1" in monitor.get_warning()


def test_whole_frames_are_suggested_from_the_timeout_until_a_person_is_seen():
    monitor = SceneMonitor(TrackingOptions())
    monitor.add_scene(Scene(), NO_PERSON_TIMEOUT_S - 1)
    assert monitor.get_warning() is None
    monitor.add_scene(Scene(), 1)
    assert "`framing: frame`" in monitor.get_warning()
    monitor.add_scene(Scene((PERSON,)), 0.2)
    monitor.add_scene(Scene(), NO_PERSON_TIMEOUT_S)
    assert monitor.get_warning() is None


@pytest.mark.parametrize(
    ("framing", "scene"), [("people", Scene()), ("auto", None), ("auto", Scene(is_known=False))]
)
def test_whole_frames_are_suggested_only_for_empty_scenes_with_auto(framing, scene):
    monitor = SceneMonitor(TrackingOptions(framing))
    monitor.add_scene(scene, NO_PERSON_TIMEOUT_S)
    assert monitor.get_warning() is None
