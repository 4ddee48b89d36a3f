"""The result of an evaluation, and its metrics."""

import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge_models.datasets import SkippedFile


@dataclass(frozen=True)
class DecisionCounts:
    """Counts of published decisions. For a subsampled clip, `correct` and `unknown` are estimates.

    Attributes:
        total: The number of scored decisions.
        correct: The number with a correct label.
        unknown: The number with the label `unknown`.
    """

    total: int = 0
    correct: float = 0
    unknown: float = 0

    def __add__(self, other: "DecisionCounts") -> "DecisionCounts":
        return DecisionCounts(
            self.total + other.total, self.correct + other.correct, self.unknown + other.unknown
        )


@dataclass(frozen=True)
class SegmentMetrics:
    """How the segments that a cell would publish match the action spans of untrimmed recordings.

    Attributes:
        missed_count: The number of action spans that no segment matches.
        false_count: The number of action segments that match no span.
        onset_delays_s: For each matched span, the time from its start until its segment was first published.
        duration_s: The scored duration of the recordings.
    """

    missed_count: int = 0
    false_count: int = 0
    onset_delays_s: tuple[float, ...] = ()
    duration_s: float = 0

    def __add__(self, other: "SegmentMetrics") -> "SegmentMetrics":
        return SegmentMetrics(
            self.missed_count + other.missed_count,
            self.false_count + other.false_count,
            self.onset_delays_s + other.onset_delays_s,
            self.duration_s + other.duration_s,
        )

    @property
    def matched_count(self) -> int:
        """The number of action spans that a segment matches."""
        return len(self.onset_delays_s)

    @property
    def expected_count(self) -> int:
        """The number of action spans."""
        return self.matched_count + self.missed_count

    @property
    def false_per_hour(self) -> float:
        """The number of false segments in an hour of scored video."""
        return 3600 * self.false_count / self.duration_s if self.duration_s else 0.0

    @property
    def median_onset_delay_s(self) -> float | None:
        """The median of `onset_delays_s`, or None if no span was matched."""
        return statistics.median(self.onset_delays_s) if self.onset_delays_s else None

    def to_dict(self) -> dict[str, float | None]:
        """Return the `segments` object of the commands' JSON."""
        return {
            "expected": self.expected_count,
            "missed": self.missed_count,
            "false": self.false_count,
            "false_per_hour": self.false_per_hour,
            "median_onset_delay_s": self.median_onset_delay_s,
            "duration_s": self.duration_s,
        }

    def __str__(self) -> str:
        delay_s = self.median_onset_delay_s
        delay_text = "" if delay_s is None else f"; median delay from onset {delay_s:.1f} s"
        return (
            f"{self.missed_count} of {self.expected_count} missed; {self.false_per_hour:.1f} false an hour "
            f"({self.false_count} in {self.duration_s / 60:.1f} minutes){delay_text}"
        )


class WeightedMetrics(NamedTuple):
    """Per-class metrics, averaged with each class's true clip count as its weight.

    The weighted recall therefore equals the accuracy.
    """

    precision: float
    recall: float
    f1: float

    def __str__(self) -> str:
        return f"precision {self.precision:.1%}, recall {self.recall:.1%}, F1 {self.f1:.1%}"


@dataclass
class EvaluationResult:
    """The predictions of one model on a set of clips, and the metrics that follow from them.

    Attributes:
        label_pairs: The true label and the predicted label of each scored clip.
        skipped: The files that were not scored, each with the reason.
        decisions: The decision counts of the clips, or of whole recordings if `segments` is not None.
        segments: The segment metrics, or None unless whole recordings were scored.
    """

    label_pairs: list[tuple[str, str]] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
    decisions: DecisionCounts = field(default_factory=DecisionCounts)
    segments: SegmentMetrics | None = None

    @property
    def decision_count(self) -> int:
        """The number of scored decisions."""
        return self.decisions.total

    @property
    def decision_accuracy(self) -> float:
        """The fraction of the decisions that are correct. `unknown` is wrong, except in an unlabelled gap."""
        return self.decisions.correct / max(1, self.decision_count)

    @property
    def unknown_fraction(self) -> float:
        """The fraction of the decisions that are `unknown`."""
        return self.decisions.unknown / max(1, self.decision_count)

    @property
    def total_by_label(self) -> Counter[str]:
        """The number of scored clips with each true label."""
        return Counter(true_label for true_label, _ in self.label_pairs)

    @property
    def correct_by_label(self) -> Counter[str]:
        """The number of correctly predicted clips with each true label."""
        return Counter(true_label for true_label, predicted in self.label_pairs if true_label == predicted)

    @property
    def clip_count(self) -> int:
        """The number of scored clips."""
        return len(self.label_pairs)

    @property
    def accuracy(self) -> float:
        """The fraction of the scored clips that were predicted correctly."""
        return self.correct_by_label.total() / self.clip_count

    @property
    def weighted_metrics(self) -> WeightedMetrics:
        """The weighted precision, recall and F1 score."""
        correct_counts = self.correct_by_label
        predicted_counts = Counter(predicted for _, predicted in self.label_pairs)
        weighted_terms = []
        for label, true_count in self.total_by_label.items():
            predicted_count = predicted_counts[label]
            # Of precision, recall and F1. A label that is never predicted gets a precision of 0 / 1.
            denominators = np.array([max(1, predicted_count), true_count, (true_count + predicted_count) / 2])
            weighted_terms.append(true_count * correct_counts[label] / denominators)
        return WeightedMetrics(*(np.sum(weighted_terms, axis=0) / self.clip_count).tolist())

    @property
    def precision(self) -> float:
        """The weighted precision."""
        return self.weighted_metrics.precision

    @property
    def recall(self) -> float:
        """The weighted recall."""
        return self.weighted_metrics.recall

    @property
    def f1(self) -> float:
        """The weighted F1 score."""
        return self.weighted_metrics.f1
