"""Video sources."""

import os

from edge_models.tracking.options import TrackingOptions
from edge_models.video.source import ReadOptions, VideoSource


def test_fingerprint_repr_is_stable_because_stored_cache_keys_hash_it(tmp_path):
    path = tmp_path.resolve() / "a.mp4"
    path.write_bytes(b"abc")
    os.utime(path, ns=(5, 7))
    fingerprint = VideoSource(path, (1.0, 2.5), ReadOptions(topic="raw")).get_fingerprint()
    assert repr(fingerprint) == (
        f"([({path!r}, 3, 7)], (1.0, 2.5), "
        "Reading(region=Region(left=0, top=0, right=1, bottom=1), topic='raw', frame_rate_hz=None))"
    )


def test_fingerprint_depends_on_the_tracking_options(tmp_path):
    read_options = [ReadOptions(tracking=TrackingOptions(framing)) for framing in ("auto", "people", "frame")]
    assert (
        len({repr(VideoSource(tmp_path, None, options).get_fingerprint()) for options in read_options}) == 3
    )
