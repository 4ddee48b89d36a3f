"""Measure a model's calibration, and how it uses the labels `unknown` and `idle`.

Clips of actions that the model lacks should be `unknown`. A frozen frame of an action should not be `idle`.
Prints one line of JSON.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edge_models.datasets import LabelledVideo, load_labelled_directory
from edge_models.inference.engine import InferenceEngine
from edge_models.inference.stream import Prediction, StreamingRecognizer
from edge_models.model_artifact import Model
from edge_models.schema import IDLE, UNKNOWN, Array, get_first_scored_index, normalize_label
from edge_models.video.reader import sample_frames

CALIBRATION_BIN_COUNT = 10


def predict_scored_windows(recognizer: StreamingRecognizer, video_path: Path) -> list[Prediction]:
    """Stream a video through `recognizer`, and return the predictions from its first scored frame on."""
    predictions = [prediction for _, prediction in recognizer.predict_source(video_path)]
    return predictions[get_first_scored_index(len(predictions)) :]


def predict_frozen_frame(recognizer: StreamingRecognizer, video_path: Path) -> Prediction:
    """Reset `recognizer`, and return its prediction for the middle frame of a video alone."""
    preprocessing = recognizer.get_serving_model().manifest.preprocessing
    frames = [sample.pixels for sample in sample_frames(video_path, preprocessing)]
    recognizer.reset()
    return recognizer.predict_step(frames[len(frames) // 2])


def compute_calibration_error(scores: Array, is_correct: Array) -> float:
    """Return the expected calibration error of top-1 `scores`, over bins of equal width."""
    bin_indices = np.minimum(scores * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    error_sums = np.bincount(bin_indices, weights=scores - is_correct)
    return float(np.abs(error_sums).sum() / len(scores))


def compute_auroc(positive_scores: Sequence[float], negative_scores: Sequence[float]) -> float:
    """Return the probability that a positive scores higher than a negative, counting a tie as half."""
    pair_signs = np.sign(np.subtract.outer(positive_scores, negative_scores))
    return float((pair_signs.mean() + 1) / 2)


def compute_mean_score(predictions: Sequence[Prediction]) -> float:
    """Return the mean top-1 score of `predictions`."""
    return float(np.mean([prediction.score for prediction in predictions]))


def compute_label_fraction(predictions: Sequence[Prediction], label: str) -> float:
    """Return the fraction of `predictions` that have `label`."""
    return float(np.mean([prediction.label == label for prediction in predictions]))


def measure_scores(model: Model, videos: Sequence[LabelledVideo]) -> dict[str, float]:
    """Return the benchmark's results. The open-set metrics need videos of actions that `model` lacks."""
    recognizer = StreamingRecognizer(InferenceEngine(model), model)
    model_labels = {normalize_label(name): name for name in model.label_names}
    # One list of window predictions for each clip. A novel clip shows an action that the model lacks.
    known_clips: list[list[Prediction]] = []
    novel_clips: list[list[Prediction]] = []
    is_correct = []
    frozen_predictions = []
    for video in videos:
        predictions = predict_scored_windows(recognizer, video.path)
        true_label = model_labels.get(normalize_label(video.label))
        if true_label is None:
            novel_clips.append(predictions)
            continue
        known_clips.append(predictions)
        # Compare scores, not labels: the label may be `unknown` or `idle` although the top class is correct.
        is_correct += [prediction.scores[true_label] == prediction.score for prediction in predictions]
        frozen_predictions.append(predict_frozen_frame(recognizer, video.path))

    known_windows = [prediction for clip in known_clips for prediction in clip]
    known_scores = np.array([prediction.score for prediction in known_windows])
    results = {
        "clips": len(known_clips),
        "calibration_error": compute_calibration_error(known_scores, np.array(is_correct)),
        "windows_right": float(np.mean(is_correct)),
        "mean_score": compute_mean_score(known_windows),
        "known_called_unknown": compute_label_fraction(known_windows, UNKNOWN),
        "known_called_idle": compute_label_fraction(known_windows, IDLE),
        "frozen_called_idle": compute_label_fraction(frozen_predictions, IDLE),
    }
    if novel_clips:
        novel_windows = [prediction for clip in novel_clips for prediction in clip]
        results |= {
            "new_clips": len(novel_clips),
            "auroc": compute_auroc(
                [compute_mean_score(clip) for clip in known_clips],
                [compute_mean_score(clip) for clip in novel_clips],
            ),
            "new_called_unknown": compute_label_fraction(novel_windows, UNKNOWN),
        }
    return results


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model directory")
    parser.add_argument("data", type=Path, help="validation videos, in a directory for each action")
    return parser.parse_args()


def main() -> None:
    """Run the benchmark and print its results."""
    arguments = parse_arguments()
    model = Model.load(arguments.model)
    print(json.dumps(measure_scores(model, load_labelled_directory(arguments.data))))


if __name__ == "__main__":
    main()
