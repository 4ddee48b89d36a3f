"""Measure segment detection on one long stream of labelled clips, static gaps and unrelated clips.

The stream is a synthetic composite, not a camera's recording. Prints one line of JSON.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from edge_models.datasets import LabelledVideo, load_labelled_directory
from edge_models.evaluation.segment_matching import LabelledSpan, SegmentMatcher
from edge_models.inference.engine import InferenceEngine
from edge_models.inference.stream import Prediction, StreamingRecognizer
from edge_models.model_artifact import Model
from edge_models.schema import IDLE, UNKNOWN, WINDOW_LENGTH, Array, Manifest, find_action
from edge_models.video.reader import load_clip

STATIC_GAP_FRAME_COUNTS = range(10, 21)
# The standard deviation of the sensor noise in a static gap, in 8-bit pixel values.
SENSOR_NOISE_STD = 2.0
# Whether an unrelated clip and a static gap precede an action's clip. The three cases are equally likely.
SEPARATOR_CASES = ((False, True), (True, False), (True, True))
# The ground-truth label of a clip that shows none of the model's actions.
UNRELATED = "unrelated"


class LabelledFrames(NamedTuple):
    """A clip's ground-truth label, and its frames as uint8 [time, size, size, 3]."""

    label: str
    frames: Array


class GroundTruthSpan(NamedTuple):
    """The frames of the stream that have one ground-truth label. `stop_index` is exclusive."""

    label: str
    start_index: int
    stop_index: int


def generate_clip_sequence(
    manifest: Manifest,
    action_videos: Sequence[LabelledVideo],
    unrelated_videos: Sequence[LabelledVideo],
    background_path: Path,
    seed: int,
) -> Iterator[LabelledFrames]:
    """Yield `action_videos` in random order, each after an unrelated clip, a static gap, or both.

    A static gap repeats the image at `background_path`, with Gaussian sensor noise.
    """
    rng = np.random.default_rng(seed)
    preprocessing = manifest.preprocessing
    background = load_clip(background_path, preprocessing)[0]
    for index in rng.permutation(len(action_videos)).tolist():
        has_unrelated_clip, has_static_gap = SEPARATOR_CASES[rng.integers(len(SEPARATOR_CASES))]
        if has_unrelated_clip:
            unrelated_video = unrelated_videos[int(rng.integers(len(unrelated_videos)))]
            yield LabelledFrames(UNRELATED, load_clip(unrelated_video.path, preprocessing))
        if has_static_gap:
            frame_count = rng.choice(STATIC_GAP_FRAME_COUNTS)
            noise = rng.normal(0, SENSOR_NOISE_STD, (frame_count, *background.shape))
            yield LabelledFrames(IDLE, (background + noise).clip(0, 255).astype(np.uint8))
        video = action_videos[index]
        action = find_action(manifest.labels, video.label)
        yield LabelledFrames(action.name, load_clip(video.path, preprocessing))


def concatenate_clips(
    clips: Iterable[LabelledFrames], fade_frame_count: int
) -> tuple[list[Array], list[GroundTruthSpan]]:
    """Join `clips` with a linear cross-fade, and return the stream's frames and each clip's span.

    Adjacent clips overlap by `fade_frame_count` frames. Their spans meet in the middle of the overlap.
    """
    stream: list[Array] = []
    start_indices = []
    labels = []
    for label, frames in clips:
        overlap_count = min(fade_frame_count, len(stream))
        overlap_start = len(stream) - overlap_count
        for offset in range(overlap_count):
            weight = (offset + 1) / (overlap_count + 1)
            index = overlap_start + offset
            stream[index] = cv2.addWeighted(stream[index], 1 - weight, frames[offset], weight, 0)
        start_indices.append(len(stream) - overlap_count // 2)
        labels.append(label)
        stream.extend(frames[overlap_count:])
    stop_indices = [*start_indices[1:], len(stream)]
    return stream, list(map(GroundTruthSpan, labels, start_indices, stop_indices))


def compute_label_fraction(
    predictions: Sequence[Prediction], spans: Sequence[GroundTruthSpan], true_label: str, predicted_label: str
) -> float:
    """Return the fraction of the predictions in spans of `true_label` that have `predicted_label`.

    A span's first `WINDOW_LENGTH` frames and its last frame are excluded, since they see an adjacent clip.
    """
    label_counts = Counter(
        prediction.label
        for span in spans
        if span.label == true_label
        for prediction in predictions[span.start_index + WINDOW_LENGTH : span.stop_index - 1]
    )
    return label_counts[predicted_label] / label_counts.total()


def measure_segments(
    predictions: Sequence[Prediction], spans: Sequence[GroundTruthSpan], sample_rate_hz: float
) -> dict[str, float | None]:
    """Return the benchmark's results, given one prediction for each frame of the stream."""
    action_spans = [
        LabelledSpan(label, start_index / sample_rate_hz, stop_index / sample_rate_hz)
        for label, start_index, stop_index in spans
        if label != UNRELATED
    ]
    matcher = SegmentMatcher(action_spans, 1 / sample_rate_hz)
    for frame_index, prediction in enumerate(predictions):
        matcher.add_prediction(frame_index / sample_rate_hz, prediction.label, prediction.score)
    metrics = matcher.compute_metrics(len(predictions) / sample_rate_hz)
    segment_count = metrics.matched_count + metrics.false_count
    return {
        "f1": 2 * metrics.matched_count / (segment_count + metrics.expected_count),
        "actions": metrics.expected_count,
        "segments": segment_count,
        "matched": metrics.matched_count,
        "median_delay_s": metrics.median_onset_delay_s,
        "false_segments_an_hour": metrics.false_per_hour,
        "minutes": len(predictions) / sample_rate_hz / 60,
        "still_called_idle": compute_label_fraction(predictions, spans, IDLE, IDLE),
        "unrelated_called_unknown": compute_label_fraction(predictions, spans, UNRELATED, UNKNOWN),
    }


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model directory")
    parser.add_argument("data", type=Path, help="validation videos, in a directory for each action")
    parser.add_argument("--still", type=Path, required=True, help="an image of an empty scene")
    parser.add_argument("--other", type=Path, required=True, help="directories of videos of other actions")
    parser.add_argument("--fade", type=int, default=2, help="the length of each cross-fade, in frames")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the stream's order and noise")
    return parser.parse_args()


def main() -> None:
    """Run the benchmark and print its results."""
    arguments = parse_arguments()
    model = Model.load(arguments.model)
    action_videos = load_labelled_directory(arguments.data)
    unrelated_videos = load_labelled_directory(arguments.other)
    clips = generate_clip_sequence(
        model.manifest, action_videos, unrelated_videos, arguments.still, arguments.seed
    )
    frames, spans = concatenate_clips(clips, arguments.fade)
    recognizer = StreamingRecognizer(InferenceEngine(model), model)
    predictions = [recognizer.predict_step(frame) for frame in frames]
    print(json.dumps(measure_segments(predictions, spans, model.manifest.preprocessing.sample_rate_hz)))


if __name__ == "__main__":
    main()
