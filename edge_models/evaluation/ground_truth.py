"""The ground truth of an untrimmed recording: its spans, the gaps between them, and unscored intervals."""

import bisect
import math
from collections.abc import Sequence

from edge_models.evaluation.segment_matching import LabelledSpan
from edge_models.schema import UNKNOWN
from edge_models.video.source import TimeSpan


class GroundTruth:
    """The correct labels at each time of one recording.

    In a span, its label is correct, and where spans overlap, any of their labels. In a gap, `idle` and
    `unknown` are. A gap belongs to the span that ends it, and the last gap to the span that starts it, so
    that each is scored in one split only. An excluded span and its gaps are not scored.
    """

    def __init__(
        self, spans: Sequence[LabelledSpan], excluded_spans: Sequence[TimeSpan], idle_label: str
    ) -> None:
        """Index `spans`, which take precedence where they overlap `excluded_spans`."""
        self._spans = sorted(spans, key=lambda span: span.start_s)
        starts_s = {span.start_s for span in spans}
        ends_s = {span.end_s for span in spans}
        # The correct labels are constant from each boundary to the next.
        self._boundaries_s = sorted({-math.inf}.union(starts_s, ends_s, *excluded_spans))
        self._correct_labels: list[frozenset[str]] = []
        for start_s, end_s in zip(self._boundaries_s, [*self._boundaries_s[1:], math.inf], strict=True):
            labels = frozenset(span.label for span in spans if span.start_s <= start_s < span.end_s)
            is_excluded = any(span[0] <= start_s < span[1] for span in excluded_spans)
            owns_gap = start_s in ends_s if end_s == math.inf else end_s in starts_s
            if not labels and not is_excluded and owns_gap:
                labels = frozenset((idle_label, UNKNOWN))
            self._correct_labels.append(labels)

    def get_correct_labels(self, time_s: float) -> frozenset[str]:
        """Return the labels that are correct at `time_s`. The set is empty if that time is not scored."""
        return self._correct_labels[bisect.bisect_right(self._boundaries_s, time_s) - 1]

    def is_scored(self, time_s: float) -> bool:
        """Return whether the ground truth at `time_s` is known."""
        return bool(self.get_correct_labels(time_s))

    def merge_spans(self, min_gap_s: float) -> list[LabelledSpan]:
        """Return the spans, with those of one label joined if they are under `min_gap_s` seconds apart."""
        spans_by_label: dict[str, list[LabelledSpan]] = {}
        for span in self._spans:
            merged = spans_by_label.setdefault(span.label, [])
            if merged and span.start_s - merged[-1].end_s < min_gap_s:
                merged[-1] = merged[-1]._replace(end_s=max(merged[-1].end_s, span.end_s))
            else:
                merged.append(span)
        return [span for merged in spans_by_label.values() for span in merged]
