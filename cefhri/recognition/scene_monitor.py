"""Statistics of one camera's scenes, for its diagnostics."""

from edge_models.tracking.options import TrackingOptions
from edge_models.tracking.scene import Scene

# With `framing: auto`, a camera that has shown no person in this much video may be a close-up.
NO_PERSON_TIMEOUT_S = 30 * 60


class SceneMonitor:
    """Counts the people in a camera's scenes. One thread adds scenes, and any other may read.

    Attributes:
        is_scene_known: False if the latest scene had no recent detections.
        people_count: The people who count in the latest scene, without lost tracks.
        lost_track_count: The lost tracks in the latest scene.
    """

    def __init__(self, options: TrackingOptions) -> None:
        self.is_scene_known = True
        self.people_count = 0
        self.lost_track_count = 0
        self._options = options
        self._has_seen_person = False
        self._is_following_people = False
        self._searched_duration_s = 0.0

    def add_scene(self, scene: Scene | None, duration_s: float) -> None:
        """Add a `scene` that represents `duration_s` of video. None is a frame whose people are not found."""
        people = scene.people if scene else ()
        self.is_scene_known = scene is None or scene.is_known
        self.people_count = sum(not person.is_lost for person in people)
        self.lost_track_count = sum(person.is_lost for person in people)
        self._has_seen_person |= bool(people)
        self._is_following_people = scene is not None
        if scene and scene.is_known:
            self._searched_duration_s += duration_s

    def get_warning(self) -> str | None:
        """Return a message if a setting does not suit the camera's scenes, or else None."""
        people_count, max_people = self.people_count, self._options.max_people
        if people_count > max_people:
            return (
                f"{people_count} people are in view, and `max_people` is {max_people}. "
                "The others are `unknown`. Raise it, or set `zones` or `masks`."
            )
        has_timed_out = not self._has_seen_person and self._searched_duration_s >= NO_PERSON_TIMEOUT_S
        if has_timed_out and self._is_following_people and self._options.framing == "auto":
            return (
                f"No person has been seen in {NO_PERSON_TIMEOUT_S // 60} minutes, so every decision was "
                "`idle`. If this camera sees only hands, set `framing: frame`; otherwise `framing: people`."
            )
        return None
