"""When to run a costly detector."""

from collections.abc import Sequence

from edge_models.tracking.track import Track

# Intervals in seconds. With nobody in view the ViT rests, and the next person must be noticed quickly.
EMPTY_INTERVAL_S = 0.4
UNCERTAIN_INTERVAL_S = 0.8
TRACKING_INTERVAL_S = 1.4
# An unchanged image is searched only so that the tracks stay confirmed.
STATIC_INTERVAL_S = 3.0
# A close-up is searched only to notice that the camera now shows a wide shot.
CLOSE_UP_INTERVAL_S = 3.0


def choose_detection_interval(tracks: Sequence[Track], *, has_changed: bool) -> float:
    """Return the time to leave between two searches. `has_changed` is whether the image has changed."""
    visible_tracks = [track for track in tracks if not track.is_lost]
    # A track that has just left the frame, or was missed once, is settled by the next search.
    if any(track.is_lost != bool(track.miss_count) for track in tracks):
        return EMPTY_INTERVAL_S
    if any(track.is_match_poor for track in visible_tracks):
        return UNCERTAIN_INTERVAL_S
    if not has_changed:
        return STATIC_INTERVAL_S
    return TRACKING_INTERVAL_S if visible_tracks else EMPTY_INTERVAL_S
