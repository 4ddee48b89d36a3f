"""Matching debounced segments to ground-truth spans."""

import numpy as np
import pytest

from edge_models.evaluation.segment_matching import LabelledSpan, SegmentMatcher
from edge_models.inference.segments import DEBOUNCE_COUNT, LAG_FRAME_COUNT, SegmentDebouncer

PERIOD_S = 0.2


def generate_runs(rng, min_length):
    """Return the labels of 30 random runs, and each run's label and frame indices."""
    labels = ["idle"] * 10
    runs = []
    for _ in range(30):
        label = str(rng.choice(sorted({"a", "b", "idle", "unknown"} - {labels[-1]})))
        length = int(rng.integers(min_length, 20))
        if label != "unknown":
            runs.append((label, range(len(labels), len(labels) + length)))
        labels += [label] * length
    return labels, runs


def match_labels(labels, runs):
    spans = [LabelledSpan(label, frames.start * PERIOD_S, frames.stop * PERIOD_S) for label, frames in runs]
    matcher = SegmentMatcher(spans, PERIOD_S)
    for index, label in enumerate(labels):
        matcher.add_prediction(index * PERIOD_S, label, 1)
    return matcher.compute_metrics(len(labels) * PERIOD_S)


@pytest.mark.parametrize("seed", range(5))
def test_lagged_ground_truth_matches_every_span(seed):
    labels, runs = generate_runs(np.random.default_rng(seed), DEBOUNCE_COUNT)
    metrics = match_labels(["idle"] * LAG_FRAME_COUNT + labels, runs)
    assert (metrics.missed_count, metrics.false_count) == (0, 0)
    expected_delay_s = (LAG_FRAME_COUNT + DEBOUNCE_COUNT - 1) * PERIOD_S
    action_count = sum(label != "idle" for label, _ in runs)
    assert metrics.onset_delays_s == pytest.approx([expected_delay_s] * action_count)


@pytest.mark.parametrize("seed", range(20))
def test_noisy_predictions_agree_with_matching_by_sets_of_frames(seed):
    rng = np.random.default_rng(seed)
    labels, runs = generate_runs(rng, min_length=1)
    labels = ["idle"] * int(rng.integers(10)) + labels
    labels = [str(rng.choice(["a", "b", "unknown"])) if rng.random() < 0.15 else label for label in labels]
    debouncer = SegmentDebouncer(period_s=1)
    events = [
        event for index, label in enumerate(labels) for event in debouncer.add_prediction(index, label, 1)
    ]
    segments = [
        (event.label, set(range(event.start_s, event.end_s + 1)))
        for event in events + debouncer.flush()
        if event.ended and event.label != "idle"
    ]
    action_runs = [(label, set(frames)) for label, frames in runs if label != "idle"]
    matches = [
        (run_index, segment_index)
        for run_index, (label, frames) in enumerate(action_runs)
        for segment_index, (segment_label, segment_frames) in enumerate(segments)
        if label == segment_label and 2 * len(frames & segment_frames) >= len(frames | segment_frames)
    ]
    matched_count = len({run_index for run_index, _ in matches})

    metrics = match_labels(labels, runs)
    assert metrics.matched_count == matched_count
    assert metrics.missed_count == len(action_runs) - matched_count
    assert metrics.false_count == len(segments) - matched_count
