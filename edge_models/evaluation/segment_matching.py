"""Debouncing a stream's predictions into segments, and matching those to ground-truth spans."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from edge_models.evaluation.results import SegmentMetrics
from edge_models.inference.segments import Segment, SegmentDebouncer
from edge_models.schema import IDLE
from edge_models.video.source import TimeSpan

# The temporal intersection over union from which a segment matches a span with its label.
MIN_IOU = 0.5
# Keeps rounding error from deciding a match at exactly `MIN_IOU`.
_IOU_TOLERANCE = 1e-9


class LabelledSpan(NamedTuple):
    """A time interval with one ground-truth label. `end_s` is exclusive."""

    label: str
    start_s: float
    end_s: float


class SegmentMatcher:
    """Matches the segments of one stream to its action spans, one to one, as each segment ends.

    It stores neither predictions nor segments. `idle` spans are never missed, and `idle` segments are never
    false.
    """

    def __init__(
        self,
        spans: Iterable[LabelledSpan],
        period_s: float,
        idle_label: str = IDLE,
        is_scored: Callable[[float], bool] = lambda time_s: True,
    ) -> None:
        """Create a matcher for predictions that are `period_s` seconds apart.

        Args:
            spans: The ground truth.
            period_s: The interval between two predictions.
            idle_label: The name of the `idle` action.
            is_scored: Whether the ground truth at a time is known. An unmatched segment is false only if
                that holds at its midpoint.
        """
        self._period_s = period_s
        self._idle_label = idle_label
        self._is_scored = is_scored
        self._debouncer = SegmentDebouncer(period_s)
        self._unmatched_spans = [span for span in spans if span.label != idle_label]
        self._onset_delays_s: list[float] = []
        self._false_count = 0
        # When the debouncer reported the start of the active segment.
        self._detection_time_s = 0.0

    def add_prediction(self, time_s: float, label: str, score: float) -> None:
        """Add the stream's next prediction."""
        for segment in self._debouncer.add_prediction(time_s, label, score):
            if segment.ended:
                self._match_segment(segment)
            else:
                self._detection_time_s = time_s

    def end_segment(self) -> None:
        """End the active segment, at a discontinuity or at the end of the stream."""
        for segment in self._debouncer.flush():
            self._match_segment(segment)

    def compute_metrics(self, duration_s: float) -> SegmentMetrics:
        """End the stream, of which `duration_s` seconds were scored, and return its metrics."""
        self.end_segment()
        return SegmentMetrics(
            len(self._unmatched_spans), self._false_count, tuple(self._onset_delays_s), duration_s
        )

    def _match_segment(self, segment: Segment) -> None:
        """Assign an ended `segment` to the unmatched span that it overlaps most, or count it as false."""
        if segment.label == self._idle_label:
            return
        # `end_s` is the time of the last prediction, which lasts for one period.
        interval = (segment.start_s, segment.end_s + self._period_s)
        iou_by_span = {
            span: compute_iou(interval, (span.start_s, span.end_s))
            for span in self._unmatched_spans
            if span.label == segment.label
        }
        best_span = max(iou_by_span, key=iou_by_span.__getitem__, default=None)
        if best_span is not None and iou_by_span[best_span] >= MIN_IOU - _IOU_TOLERANCE:
            self._unmatched_spans.remove(best_span)
            self._onset_delays_s.append(self._detection_time_s - best_span.start_s)
        elif self._is_scored(sum(interval) / 2):
            self._false_count += 1


def compute_iou(first: TimeSpan, second: TimeSpan) -> float:
    """Return the temporal intersection over union. It is negative if there is a gap between the two."""
    starts, ends = zip(first, second, strict=True)
    return float((min(ends) - max(starts)) / (max(ends) - min(starts)))
