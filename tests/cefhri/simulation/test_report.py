"""The HTML report of a simulation."""

from pathlib import Path

import pytest

from cefhri.simulation.records import RunResult
from cefhri.simulation.report import MAX_MATRIX_CLASSES, render_report
from cefhri.simulation.results import Comparison, CurvePoint
from edge_models.datasets import LabelledVideo, SkippedFile, create_actions
from edge_models.evaluation.results import DecisionCounts, EvaluationResult, SegmentMetrics
from fl_coordinator.storage.reports import RunReport

MARKUP = "<script>alert(1)</script>"


@pytest.mark.parametrize("class_count", [2, MAX_MATRIX_CLASSES + 1])
def test_names_are_escaped_and_a_large_confusion_matrix_becomes_a_list(class_count):
    names = [f"{MARKUP} {index}" for index in range(class_count)]
    run = RunResult(
        key="",
        report=RunReport(outcome="dropped", detail=MARKUP, input_digests={}),
        evaluation=EvaluationResult(
            [(name, names[0]) for name in names],
            decisions=DecisionCounts(total=10, correct=3, unknown=6),
            segments=SegmentMetrics(missed_count=1, false_count=2, onset_delays_s=(1.4,), duration_s=1800),
        ),
        curve=[CurvePoint(MARKUP, rounds=0, upload_bytes=0, accuracy=0.5)],
        trained_parameters=1,
        uploaded_bytes=[1],
        downloaded_bytes=[1],
        skipped=[SkippedFile(Path(MARKUP), MARKUP)],
    )
    partitions = [[LabelledVideo(Path(), name) for name in names]]
    comparison = Comparison(0.5, 0.25, 0.5, 0.33, alone=[None])

    html = render_report({"split": MARKUP}, create_actions(names), partitions, run, comparison)

    assert "<h1>30.0% of decisions are right" in html
    assert "1 of 2 missed; 4.0 false an hour (2 in 30.0 minutes); median delay from onset 1.4 s" in html
    assert "<script" not in html
    assert "&lt;script&gt;alert(1)&lt;/script&gt; 1" in html
    assert ("Most often mistaken for" in html) == (class_count > MAX_MATRIX_CLASSES)
    assert "pooled in one cell<td>50.0%<td>25.0%<td>50.0%<td>33.0%" in html
