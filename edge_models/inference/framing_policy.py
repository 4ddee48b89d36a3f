"""Choosing between people and whole frames: for a model on one stream, and for a set of videos."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from edge_models.errors import DeviceError, ModelError, VideoError
from edge_models.inference.detector import get_shared_detector
from edge_models.model_artifact import Model
from edge_models.schema import Array, Framing, Manifest, RuntimeConfig
from edge_models.tracking.boxes import get_image_size
from edge_models.tracking.detection import DetectionSource
from edge_models.tracking.framing import PRIOR_VOTE_SUM, FramingClassifier, compute_framing_vote
from edge_models.tracking.options import TrackingOptions
from edge_models.video.reader import read_frames
from edge_models.video.scene_analysis import SceneAnalyzer
from edge_models.video.source import VideoSource

SURVEYED_VIDEO_COUNT = 16
# The frame that is surveyed, since people often walk into a clip.
SURVEYED_TIME_S = 1.0
# A set is a wide shot if its mean vote exceeds this.
MIN_WIDE_SHOT_VOTE = 0.25
# With this fraction of crops, a model's few whole frames are clips in which nobody was found.
CROP_MODEL_FRACTION = 0.9

log = logging.getLogger(__name__)


def create_framing_classifier(
    model: Model, options: TrackingOptions, *, expects_close_up: bool = False
) -> FramingClassifier:
    """Create the classifier for a stream that `model` serves.

    With `auto`, a model that has learned only from whole frames gets whole frames, and needs no detector.
    Otherwise zones imply people, and `expects_close_up` starts the stream with whole frames.
    """
    has_only_frames = model.is_trained and not model.crop_fraction
    if not model.family.follows_people or (options.framing == "auto" and has_only_frames):
        return FramingClassifier("frame")
    if options.framing == "auto" and options.zone_map.zones:
        return FramingClassifier("people")
    if expects_close_up:
        return FramingClassifier(options.framing, -PRIOR_VOTE_SUM)
    # One person near the lens must not take a model that knows only crops to whole frames.
    return FramingClassifier(
        options.framing, PRIOR_VOTE_SUM if model.crop_fraction >= CROP_MODEL_FRACTION else 0
    )


def create_scene_analyzer(
    manifest: Manifest,
    classifier: FramingClassifier,
    options: TrackingOptions,
    runtime: RuntimeConfig,
    *,
    is_live: bool = False,
    detection_source: DetectionSource | None = None,
) -> SceneAnalyzer:
    """Create the analyzer of one stream. Without a `detection_source`, it loads the detector on first use."""
    return SceneAnalyzer(
        lambda: detection_source or get_shared_detector(options.detector, runtime),
        classifier,
        options,
        manifest.preprocessing.get_size("people"),
        is_live=is_live,
    )


def survey_framing(
    sources: Sequence[VideoSource],
    manifest: Manifest,
    runtime: RuntimeConfig,
    restore_image: Callable[[Array], Array] = lambda rgb: rgb,
) -> Framing:
    """Return the framing in which the model of `manifest` should learn from `sources`.

    The first source's options apply. With `auto`, one frame each of a few evenly spaced sources votes, after
    `restore_image`. If the detector cannot be loaded, a warning is logged and the frames stay whole.
    """
    if not sources or not manifest.family.follows_people:
        return "frame"
    options = sources[0].read_options.tracking
    if options.framing != "auto":
        return options.framing
    if options.zone_map.zones:
        return "people"
    try:
        detector = get_shared_detector(options.detector, runtime)
    except (DeviceError, ModelError) as error:
        log.warning("The model learns from whole frames, since there is no person detector. %s", error)
        return "frame"
    sample_count = min(len(sources), SURVEYED_VIDEO_COUNT)
    images = (
        _read_surveyed_image(sources[index * len(sources) // sample_count]) for index in range(sample_count)
    )
    restored_images = (restore_image(rgb) for rgb in images if rgb is not None)
    votes = [
        compute_framing_vote(detector.detect_people(rgb), get_image_size(rgb)) for rgb in restored_images
    ]
    return "people" if sum(votes) > MIN_WIDE_SHOT_VOTE * len(votes) else "frame"


def _read_surveyed_image(source: VideoSource) -> Array | None:
    """Return the region of the frame `SURVEYED_TIME_S` into `source`, or of its last. None if unreadable."""
    with suppress(VideoError):
        start_s = source.span[0] if source.span else 0
        selected_frame = None
        for selected_frame in read_frames(source):
            if selected_frame.time_s >= start_s + SURVEYED_TIME_S:
                break
        if selected_frame and (rgb := selected_frame.read()) is not None:
            return source.read_options.region.crop(rgb)
    return None
