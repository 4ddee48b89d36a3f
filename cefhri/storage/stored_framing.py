"""Telling whether the clips that a cell has stored as whole frames show a wide shot."""

from collections.abc import Sequence

import cv2

from cefhri.config.cell import CellConfig
from cefhri.storage.clip_store import ClipStore
from edge_models.inference.framing_policy import survey_framing
from edge_models.schema import Array, Framing, Manifest
from edge_models.tracking.options import TrackingOptions
from edge_models.video.source import ReadOptions, VideoSource

# A stored frame is square, and its camera's aspect ratio is not stored. Most cameras have this one.
ASSUMED_ASPECT_RATIO = 16 / 9


def survey_stored_clips(
    clip_store: ClipStore, clip_ids: Sequence[int], manifest: Manifest, cell_config: CellConfig
) -> Framing:
    """Return the framing that the whole-frame clips with `clip_ids` call for.

    A clip does not say which camera it is from, so one camera that is set to `frame` decides for all.
    """
    settings = {cell_config.get_tracking_options(camera).framing for camera in cell_config.effective_cameras}
    if "frame" in settings:
        return "frame"
    options = TrackingOptions("auto" if "auto" in settings else "people", detector=cell_config.detector)
    sources = [
        VideoSource(clip_store.get_video_path(key), None, ReadOptions(tracking=options)) for key in clip_ids
    ]
    return survey_framing(sources, manifest, cell_config, restore_aspect_ratio)


def has_only_close_ups(clip_store: ClipStore, manifest: Manifest, cell_config: CellConfig) -> bool:
    """Return whether the cell has labelled clips, and all are whole frames that show no wide shot."""
    clips = clip_store.list_clips(labelled=True)
    if {clip.framing for clip in clips} != {"frame"}:
        return False
    return survey_stored_clips(clip_store, [clip.id for clip in clips], manifest, cell_config) == "frame"


def restore_aspect_ratio(frame: Array) -> Array:
    """Stretch a stored square `frame` to `ASSUMED_ASPECT_RATIO`, and enlarge it so that crops are smooth."""
    return cv2.resize(frame, None, fx=2 * ASSUMED_ASPECT_RATIO, fy=2, interpolation=cv2.INTER_CUBIC)
