"""Loading stored clips as a model's input, with wide shots that were stored whole cropped to their person."""

import functools
import itertools

from cefhri.config.cell import CellConfig
from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.stored_framing import restore_aspect_ratio, survey_stored_clips
from edge_models.errors import VideoError
from edge_models.inference.framing_policy import create_scene_analyzer
from edge_models.roi import FULL_FRAME
from edge_models.schema import Array, Framing, Manifest
from edge_models.tracking.framing import FramingClassifier
from edge_models.tracking.options import TrackingOptions
from edge_models.tracking.scene import PersonCrop
from edge_models.video.person_clips import ClipFrames, load_stored_clip

# A clip stays whole unless its primary person is visible in this fraction of its frames.
MIN_VISIBLE_FRACTION = 0.5


class ClipLoader:
    """Loads the clips of one store.

    A cell whose model knows only whole frames stores whole frames, as every cell did in format version 1. If
    they show a wide shot, the next model learns from crops of them, with no new labels.
    The files never change.
    """

    def __init__(self, clip_store: ClipStore, manifest: Manifest, cell_config: CellConfig) -> None:
        self._clip_store = clip_store
        self._manifest = manifest
        self._config = cell_config
        # Zones are left out, since a stored frame says neither which camera nor which region it shows.
        self._options = TrackingOptions(detector=cell_config.detector)
        self._cropping_results: dict[int, Framing] = {}
        self._survey_clips = functools.lru_cache(maxsize=1)(
            lambda clip_ids: survey_stored_clips(clip_store, clip_ids, manifest, cell_config)
        )
        self._surveyed_clip_ids: tuple[int, ...] | None = None

    def select_surveyed_clips(self) -> None:
        """Make `should_crop` depend on the whole-frame clips that are labelled now."""
        labelled_clips = self._clip_store.list_clips(labelled=True)
        self._surveyed_clip_ids = tuple(clip.id for clip in labelled_clips if clip.framing == "frame")

    def should_crop(self, clip: Clip) -> bool:
        """Return whether `load_clip` looks for a person in the whole frames of `clip`."""
        if self._surveyed_clip_ids is None:
            self.select_surveyed_clips()
        return clip.framing == "frame" and self._survey_clips(self._surveyed_clip_ids) == "people"

    def load_clip(self, clip: Clip, *, allow_cropping: bool = True) -> ClipFrames:
        """Decode all frames of `clip`, context frames included, or raise VideoError."""
        path = self._clip_store.get_video_path(clip.id)
        if clip.framing == "people" and not self._manifest.family.follows_people:
            raise VideoError("It is a crop of a person, and this recipe's model receives whole frames.")
        frames = load_stored_clip(path, self._manifest.preprocessing, clip.framing)
        if allow_cropping and self.should_crop(clip):
            frames = self._crop_primary_person(frames.pixels) or frames
            self._cropping_results[clip.id] = frames.framing
        return frames

    def get_framing(self, clip: Clip) -> Framing:
        """Return the framing of what `load_clip` gives for `clip`."""
        if not self.should_crop(clip):
            return clip.framing
        return self._cropping_results.get(clip.id) or self.load_clip(clip).framing

    def _crop_primary_person(self, frames: Array) -> ClipFrames | None:
        """Return a crop for each of `frames`, or None if they show a close-up or hardly anybody."""
        classifier = FramingClassifier("auto")
        analyzer = create_scene_analyzer(self._manifest, classifier, self._options, self._config)
        crops: list[PersonCrop | None] = []
        for index, frame in enumerate(frames):
            time_s = index / self._manifest.preprocessing.sample_rate_hz
            scene = analyzer.analyze_frame(
                restore_aspect_ratio(frame), time_s, FULL_FRAME, is_restart=index == 0
            )
            crops.append(scene.people[0].crop if scene and scene.people else None)
        visible_crops = [crop for crop in crops if crop]
        if classifier.framing == "frame" or len(visible_crops) < MIN_VISIBLE_FRACTION * len(frames):
            return None
        # The frame count is kept, so that the context frames stay where the store says.
        filled_crops = itertools.accumulate(crops, lambda last, crop: crop or last, initial=visible_crops[0])
        return ClipFrames.from_crops([crop for crop in filled_crops if crop][1:])
