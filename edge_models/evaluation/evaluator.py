"""Running models on labelled videos, with a cache that models with the same adapters share."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from edge_models.backbones.licence import warn_if_noncommercial
from edge_models.datasets import LabelledVideo, SkippedFile
from edge_models.errors import DatasetError, InvalidArgumentError, VideoError
from edge_models.evaluation.clips import ClipFeatures, decode_windows, extract_clip_features, score_clip
from edge_models.evaluation.ground_truth import GroundTruth
from edge_models.evaluation.labels import resolve_true_label
from edge_models.evaluation.recordings import score_recording
from edge_models.evaluation.results import DecisionCounts, EvaluationResult, SegmentMetrics
from edge_models.evaluation.segment_matching import LabelledSpan
from edge_models.inference.engine_pool import EnginePool
from edge_models.inference.scene_recognizer import SceneRecognizer
from edge_models.inference.stream import Prediction
from edge_models.model_artifact import Model
from edge_models.schema import Array, Framing, Preprocessing, RuntimeConfig
from edge_models.utils.array_cache import ArrayCache
from edge_models.utils.progress import ProgressTracker, track_silently
from edge_models.video.source import TimeSpan, VideoSource

if TYPE_CHECKING:
    from edge_models.nn.windowed import WindowedNetwork

# Enough for the untrained adapters, the best so far, and the newest.
MAX_CACHED_ADAPTER_SETS = 3
# For each of those sets. The descriptors of clips beyond this are recomputed for each head.
MAX_CACHED_DESCRIPTOR_BYTES = 300_000_000

_FeatureExtractor = Callable[[VideoSource], ClipFeatures]
_Predictor = Callable[[VideoSource], Iterator[tuple[float, Prediction]]]

log = logging.getLogger(__name__)


@dataclass
class Evaluator:
    """Evaluates models on one set of videos. Models that differ only in their head share a pass over them.

    A streaming model runs through the same `SceneRecognizer` as on a cell. A windowed model is scored on
    a few windows of each clip, which PyTorch computes as one batch.

    Attributes:
        videos: The labelled clips.
        runtime: The device, precision and thread count.
        track_progress: Wraps the loop over `videos`.
        window_cache_directory: Caches a windowed model's decoded windows, for evaluating many models.
        unknown_below: The score below which a decision is `unknown`. None uses the head's threshold.
        framing: If set, it replaces each video's setting, so that an untrained model gets it too.
    """

    videos: Sequence[LabelledVideo]
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    track_progress: ProgressTracker = track_silently
    window_cache_directory: Path | None = None
    unknown_below: float | None = None
    framing: Framing | None = None
    # By compatibility hash, adapter hash and what decides the framing, least recently used first.
    _descriptor_caches: dict[tuple[object, ...], dict[VideoSource, ClipFeatures]] = field(
        default_factory=dict, init=False, repr=False
    )
    # By compatibility hash. It holds at most one pool.
    _engine_pools: dict[str, EnginePool] = field(default_factory=dict, init=False, repr=False)

    def evaluate(self, model: Model) -> EvaluationResult:
        """Predict a label for each video. One that is unreadable, or whose label `model` lacks, is skipped.

        Raises:
            DatasetError: Every video was skipped.
        """
        return self._score_clips(model)[0]

    def can_evaluate_recordings(self, model: Model) -> bool:
        """Return whether `model` is a streaming model, and every video is a time span of a recording."""
        return model.family.is_streaming and all(video.span for video in self.videos)

    def evaluate_recordings(
        self, model: Model, excluded_clips: Iterable[VideoSource] = ()
    ) -> EvaluationResult:
        """Evaluate as `evaluate` does, but count decisions and segments over each whole recording.

        The clip metrics need an empty state at the start of each span, so a span is decoded twice: alone, and
        in its recording. Unless `can_evaluate_recordings`, the result is that of `evaluate`.

        Args:
            model: The model to evaluate.
            excluded_clips: Annotated clips that are not in `videos`. Their spans are neither scored nor taken
                for unlabelled gaps, and the same holds for skipped videos.

        Raises:
            DatasetError: Every video was skipped.
        """
        result, true_labels = self._score_clips(model)
        if not self.can_evaluate_recordings(model):
            return result
        idle_label = model.idle_label
        ground_truths = self._build_ground_truths(true_labels, excluded_clips, idle_label)
        predictor = self._create_predictor(model)
        decisions = DecisionCounts()
        segments = SegmentMetrics()
        for source in self.track_progress(list(ground_truths), "Scoring recordings"):
            recording_decisions, recording_segments = score_recording(
                _predict_until_error(predictor, source),
                ground_truths[source],
                model.manifest.preprocessing.sample_rate_hz,
                idle_label,
            )
            decisions += recording_decisions
            segments += recording_segments
        return replace(result, decisions=decisions, segments=segments) if decisions.total else result

    def _score_clips(self, model: Model) -> tuple[EvaluationResult, dict[LabelledVideo, str]]:
        """Score each video from an empty state. Return the result, and each scored video's true label."""
        cache = self._get_descriptor_cache(model)
        descriptor_bytes = sum(features.descriptors.nbytes for features in cache.values())
        result = EvaluationResult()
        true_labels = {}
        with self._open_extractor(model) as extract_features:
            for video in self.track_progress(self.videos, "Scoring"):
                try:
                    true_label = resolve_true_label(model, video.label)
                    features = cache.get(video.source)
                    if features is None:
                        features = extract_features(video.source)
                        descriptor_bytes += features.descriptors.nbytes
                        if descriptor_bytes <= MAX_CACHED_DESCRIPTOR_BYTES:
                            cache[video.source] = features
                    score = score_clip(model, features, true_label, self.unknown_below)
                except (InvalidArgumentError, VideoError) as error:
                    result.skipped.append(SkippedFile(video.path, str(error)))
                    continue
                true_labels[video] = true_label
                result.label_pairs.append((true_label, score.predicted_label))
                result.decisions += score.decisions
        if not result.clip_count:
            raise DatasetError(f"None of the videos could be scored. The first: {result.skipped[0].reason}")
        return result, true_labels

    def _build_ground_truths(
        self, true_labels: dict[LabelledVideo, str], excluded_clips: Iterable[VideoSource], idle_label: str
    ) -> dict[VideoSource, GroundTruth]:
        """Return the ground truth of each whole recording that has a video in `true_labels`."""
        skipped_clips = [video.source for video in self.videos if video not in true_labels]
        excluded_spans: defaultdict[Path, list[TimeSpan]] = defaultdict(list)
        for clip in (*excluded_clips, *skipped_clips):
            if clip.span:
                excluded_spans[clip.path.resolve()].append(clip.span)
        spans_by_recording = defaultdict(list)
        for video, label in true_labels.items():
            assert video.span
            spans_by_recording[video.source._replace(span=None)].append(LabelledSpan(label, *video.span))
        return {
            source: GroundTruth(spans, excluded_spans[source.path.resolve()], idle_label)
            for source, spans in spans_by_recording.items()
        }

    def _get_descriptor_cache(self, model: Model) -> dict[VideoSource, ClipFeatures]:
        """Return the descriptor cache for the adapters of `model`, and evict the least recently used one."""
        # An untrained model's `idle` is overruled in a crop, and that window's descriptor is then not kept.
        framing_key = (
            self.framing if self.framing == "frame" else (self.framing, model.is_trained, model.crop_fraction)
        )
        key = (model.manifest.compatibility_hash, model.adapter_sha256, framing_key)
        cache = self._descriptor_caches.pop(key, {})
        self._descriptor_caches[key] = cache
        if len(self._descriptor_caches) > MAX_CACHED_ADAPTER_SETS:
            del self._descriptor_caches[next(iter(self._descriptor_caches))]
        return cache

    def _create_predictor(self, model: Model) -> _Predictor:
        """Return a function that predicts on a video as a cell would, from an empty temporal state."""
        compatibility_hash = model.manifest.compatibility_hash
        if compatibility_hash not in self._engine_pools:
            max_people = max(video.source.read_options.tracking.max_people for video in self.videos)
            self._engine_pools = {compatibility_hash: EnginePool(model, self.runtime, max_people=max_people)}
        recognizer = SceneRecognizer(self._engine_pools[compatibility_hash], model, self.unknown_below)
        return lambda source: recognizer.predict_source(source, self.framing)

    @contextmanager
    def _open_extractor(self, model: Model) -> Iterator[_FeatureExtractor]:
        """Load `model`, and yield a function that computes the features by which a clip is scored."""
        if model.family.is_streaming:
            predictor = self._create_predictor(model)
            yield lambda source: extract_clip_features(prediction for _, prediction in predictor(source))
            return
        # Imported here because PyTorch takes seconds to load, and a streaming model does not need it.
        from edge_models.nn.factory import get_shared_network

        warn_if_noncommercial(model.manifest.backbone)
        network = cast("WindowedNetwork", get_shared_network(model.manifest, self.runtime))
        preprocessing = model.manifest.preprocessing

        def extract_window_features(source: VideoSource) -> ClipFeatures:
            descriptors = network.compute_window_descriptors(self._load_windows(source, preprocessing))
            return ClipFeatures(descriptors, len(descriptors))

        with network.override_parameters(model.adapter_tensors):
            yield extract_window_features

    def _load_windows(self, source: VideoSource, preprocessing: Preprocessing) -> Array:
        """Return the evaluation windows of `source`, through the window cache if there is one."""
        if self.window_cache_directory is None:
            return decode_windows(source, preprocessing)
        key = hashlib.sha256(repr((source.get_fingerprint(), preprocessing)).encode()).hexdigest()
        cache = ArrayCache(self.window_cache_directory)
        return cache.get_or_compute(key, lambda: decode_windows(source, preprocessing))


def _predict_until_error(predictor: _Predictor, source: VideoSource) -> Iterator[tuple[float, Prediction]]:
    """Yield the predictions for `source`. On a `VideoError`, log a warning and stop."""
    try:
        yield from predictor(source)
    except VideoError as error:
        log.warning("The decisions and segments of %s are scored only up to a read error: %s", source, error)
