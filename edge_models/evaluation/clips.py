"""Scoring a trimmed clip: selecting its predictions, and applying a head to their descriptors."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge_models.evaluation.results import DecisionCounts
from edge_models.inference.decision_rule import select_label
from edge_models.inference.stream import Prediction
from edge_models.model_artifact import Model
from edge_models.schema import IDLE, UNKNOWN, WINDOW_LENGTH, Array, Preprocessing, get_first_scored_index
from edge_models.video.reader import read_chunks
from edge_models.video.source import VideoSource
from edge_models.video.windows import select_evaluation_windows

# For each clip, with a streaming model.
MAX_SCORED_WINDOWS = 2000
# With a windowed model, a clip is read in chunks of this duration, and at most so many windows are scored.
CHUNK_DURATION_S = 60
MAX_WINDOWED_MODEL_WINDOWS = 16


@dataclass(frozen=True)
class ClipFeatures:
    """The part of a clip's scored predictions that does not depend on the head.

    Attributes:
        descriptors: The head's inputs, [windows, features], subsampled for a long clip. It may be empty.
        descriptor_count: The number of predictions that had a descriptor, before subsampling.
        fixed_label_counts: The number of predictions without a descriptor, by label.
    """

    descriptors: Array
    descriptor_count: int
    fixed_label_counts: Counter[str] = field(default_factory=Counter)


class ClipScore(NamedTuple):
    """A clip's predicted label, and the counts of its decisions."""

    predicted_label: str
    decisions: DecisionCounts


def extract_clip_features(predictions: Iterable[Prediction]) -> ClipFeatures:
    """Reduce the predictions at all of a clip's frames to those that score it, in bounded memory.

    They are those of its full windows, or of its last frame if it is shorter than a window.
    """
    remaining = iter(predictions)
    first_window = list(itertools.islice(remaining, WINDOW_LENGTH))
    scored_predictions = itertools.chain(first_window[get_first_scored_index(len(first_window)) :], remaining)
    fixed_label_counts: Counter[str] = Counter()

    def iterate_descriptors() -> Iterator[Array]:
        for prediction in scored_predictions:
            if prediction.descriptor is None:
                fixed_label_counts[prediction.label] += 1
            else:
                yield prediction.descriptor

    descriptors, descriptor_count = _subsample_evenly(iterate_descriptors(), MAX_SCORED_WINDOWS)
    return ClipFeatures(descriptors, descriptor_count, fixed_label_counts)


def score_clip(
    model: Model, features: ClipFeatures, true_label: str, unknown_below: float | None
) -> ClipScore:
    """Apply the head of `model` to `features`, and compare each decision with `true_label`.

    The predicted label has the highest mean score. Without descriptors, it is the most frequent fixed label.
    """
    label_counts: defaultdict[str, float] = defaultdict(float)
    for label, count in features.fixed_label_counts.items():
        label_counts[model.idle_label if label == IDLE else label] += count
    if features.descriptor_count:
        scores = model.head.compute_scores(features.descriptors)
        predicted_label = model.label_names[predict_clip_class(scores)]
        for label, count in Counter(select_label(model, row, unknown_below) for row in scores).items():
            label_counts[label] += count * features.descriptor_count / len(scores)
    else:
        predicted_label = max(label_counts, key=label_counts.__getitem__)
    decisions = DecisionCounts(
        total=features.descriptor_count + features.fixed_label_counts.total(),
        correct=label_counts[true_label],
        unknown=label_counts[UNKNOWN],
    )
    return ClipScore(predicted_label, decisions)


def predict_clip_class(scores: Array) -> int:
    """Return the class index with the highest mean of `scores` [windows, classes]."""
    return int(scores.mean(axis=0).argmax())


def decode_windows(source: VideoSource, preprocessing: Preprocessing) -> Array:
    """Decode the windows [windows, time, size, size, 3] on which a windowed model scores `source`."""
    # Each window is copied, so that it does not keep the other windows of its chunk in memory.
    windows = (
        window.copy()
        for chunk in read_chunks(source, preprocessing, CHUNK_DURATION_S)
        for window in select_evaluation_windows(np.stack(chunk))
    )
    return _subsample_evenly(windows, MAX_WINDOWED_MODEL_WINDOWS)[0]


def _subsample_evenly(arrays: Iterable[Array], max_count: int) -> tuple[Array, int]:
    """Stack all `arrays`, or evenly spaced ones if there are over `max_count`, in bounded memory.

    Returns:
        The stack, and the number of `arrays`.
    """
    selected: list[Array] = []
    stride = 1
    array_count = 0
    for array_count, array in enumerate(arrays, 1):
        if (array_count - 1) % stride == 0:
            selected.append(array)
        if len(selected) > max_count:
            selected = selected[::2]
            stride *= 2
    return np.stack(selected) if selected else np.empty((0, 0), np.float32), array_count
