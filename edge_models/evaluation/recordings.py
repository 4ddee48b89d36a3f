"""Scoring the decisions and the segments of a whole untrimmed recording."""

import itertools
from collections import deque
from collections.abc import Iterable

from edge_models.evaluation.ground_truth import GroundTruth
from edge_models.evaluation.results import DecisionCounts, SegmentMetrics
from edge_models.evaluation.segment_matching import SegmentMatcher
from edge_models.inference.segments import DEBOUNCE_COUNT, LAG_FRAME_COUNT
from edge_models.inference.stream import Prediction
from edge_models.schema import IDLE, UNKNOWN
from edge_models.video.frame_sampling import TIMESTAMP_ROUNDING_S, FrameSampler


def score_recording(
    predictions: Iterable[tuple[float, Prediction]],
    ground_truth: GroundTruth,
    sample_rate_hz: float,
    idle_label: str = IDLE,
) -> tuple[DecisionCounts, SegmentMetrics]:
    """Score a recording's `predictions` as a cell would publish them, in constant memory.

    A decision is compared with the ground truth `LAG_FRAME_COUNT` periods earlier, which is the correction
    that `SegmentDebouncer` applies to a segment's times.

    Args:
        predictions: The time in seconds and the prediction of each step.
        ground_truth: The recording's annotations.
        sample_rate_hz: The model's sample rate.
        idle_label: The name of the model's `idle` action.
    """
    period_s = 1 / sample_rate_hz
    max_gap_s = FrameSampler(sample_rate_hz).max_gap_s
    # The debouncer cannot end a segment in a shorter gap.
    spans = ground_truth.merge_spans(DEBOUNCE_COUNT * period_s - TIMESTAMP_ROUNDING_S)
    matcher = SegmentMatcher(spans, period_s, idle_label, ground_truth.is_scored)
    decisions = DecisionCounts()
    scored_step_count = 0
    previous_time_s = None
    sequence_start_s = 0.0
    for time_s, steps in itertools.groupby(predictions, key=lambda step: step[0]):
        # A frame of a slow source runs for several steps, and a cell publishes only the last.
        step_count, (_, prediction) = deque(enumerate(steps, 1), maxlen=1).pop()
        if previous_time_s is None or not 0 <= time_s - previous_time_s <= max_gap_s:
            matcher.end_segment()
            sequence_start_s = time_s
        previous_time_s = time_s
        label = idle_label if prediction.label == IDLE else prediction.label
        matcher.add_prediction(time_s, label, prediction.score)
        action_time_s = max(sequence_start_s, time_s - LAG_FRAME_COUNT * period_s)
        if correct_labels := ground_truth.get_correct_labels(action_time_s + TIMESTAMP_ROUNDING_S):
            decisions += DecisionCounts(1, int(label in correct_labels), int(label == UNKNOWN))
            scored_step_count += step_count
    return decisions, matcher.compute_metrics(scored_step_count * period_s)
