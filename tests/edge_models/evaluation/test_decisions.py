"""Decision and segment metrics, on scripted predictions."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edge_models.datasets import DatasetOptions, LabelledVideo, load_dataset
from edge_models.errors import VideoError
from edge_models.evaluation import clips
from edge_models.evaluation.evaluator import Evaluator
from edge_models.evaluation.ground_truth import GroundTruth
from edge_models.evaluation.recordings import score_recording
from edge_models.evaluation.results import DecisionCounts
from edge_models.evaluation.segment_matching import LabelledSpan
from edge_models.inference.segments import LAG_FRAME_COUNT
from edge_models.inference.stream import Prediction
from edge_models.schema import WINDOW_LENGTH, Action

RATE_HZ = 5


def make_prediction(label, descriptor=None):
    return Prediction(label, 1, {}, 0, descriptor)


def make_steps(*runs):
    """Return the timed predictions of a stream that lags behind `runs` of (label, seconds)."""
    labels = [label for label, duration_s in runs for _ in range(duration_s * RATE_HZ)]
    lagged_labels = labels[:1] * LAG_FRAME_COUNT + labels
    return [(index / RATE_HZ, make_prediction(label)) for index, label in enumerate(lagged_labels)]


def stub_predictor(monkeypatch, predict_source):
    monkeypatch.setattr(Evaluator, "_create_predictor", lambda *_: predict_source)


def test_subsampled_descriptors_are_weighted_against_fixed_labels(monkeypatch):
    monkeypatch.setattr(clips, "MAX_SCORED_WINDOWS", 8)
    head = SimpleNamespace(compute_scores=lambda descriptors: descriptors, unknown_threshold=0.5)
    model = SimpleNamespace(head=head, label_names=["a", "b"])
    predictions = [make_prediction("idle")] * (WINDOW_LENGTH - 1) + [make_prediction("unknown")] * 16
    predictions += [make_prediction("", np.array([0.9, 0]))] * 48
    predictions += [make_prediction("", np.array([0.4, 0]))] * 16
    features = clips.extract_clip_features(predictions)
    assert len(features.descriptors) == 8
    assert clips.score_clip(model, features, "a", None) == ("a", DecisionCounts(80, 48, 32))
    assert clips.score_clip(model, features, "a", 0.4) == ("a", DecisionCounts(80, 64, 16))


def test_fixed_labels_are_cached_and_score_an_idle_clip_for_any_head(base_model, monkeypatch):
    sources = []

    def predict_source(source):
        sources.append(source)
        return enumerate(map(make_prediction, ["unknown"] * WINDOW_LENGTH + ["idle"] * 3))

    stub_predictor(monkeypatch, predict_source)
    evaluator = Evaluator([LabelledVideo(Path("empty.mp4"), "Idle")])
    for last_action, expected_label in [
        (Action.from_name("idle"), "idle"),
        (Action(id="idle", name="Waiting"), "Waiting"),
        (Action.from_name("purple"), "idle"),
    ]:
        labels = (*base_model.manifest.labels[:-1], last_action)
        model = replace(base_model, manifest=base_model.manifest.model_copy(update={"labels": labels}))
        result = evaluator.evaluate(model)
        assert result.label_pairs == [(expected_label, expected_label)]
        assert (result.decision_accuracy, result.unknown_fraction) == (0.75, 0.25)
    assert len(sources) == 1


def test_gaps_accept_idle_and_unknown_and_spans_accept_only_their_label():
    spans = [LabelledSpan("a", 2, 4), LabelledSpan("a", 4, 6), LabelledSpan("b", 10, 12)]
    spans.append(LabelledSpan("idle", 12, 14))
    steps = make_steps(("idle", 2), ("a", 4), ("unknown", 2), ("b", 1), ("idle", 1), ("unknown", 4))
    decisions, segments = score_recording(steps, GroundTruth(spans, [], "idle"), RATE_HZ)
    assert decisions == DecisionCounts(total=74, correct=49, unknown=30)
    assert segments.to_dict() == pytest.approx(
        {
            "expected": 2,
            "missed": 1,
            "false": 1,
            "false_per_hour": 3600 / 14.8,
            "median_onset_delay_s": 1.4,
            "duration_s": 14.8,
        }
    )


def test_overlapping_spans_accept_either_label_and_override_an_excluded_span():
    ground_truth = GroundTruth([LabelledSpan("a", 1, 3), LabelledSpan("b", 2, 4)], [(3, 5)], "idle")
    expected_labels = [{"idle", "unknown"}, {"a"}, {"a", "b"}, {"b"}, set(), set()]
    assert [ground_truth.get_correct_labels(time_s) for time_s in range(6)] == expected_labels


def test_repeated_steps_are_one_decision_and_a_discontinuity_ends_the_segment():
    steps = [
        (time_s, make_prediction("a")) for time_s in (0, 1, 2, 3, 20, 21, 22, 23) for _ in range(RATE_HZ)
    ]
    ground_truth = GroundTruth([LabelledSpan("a", 0, 4), LabelledSpan("a", 20, 24)], [], "idle")
    decisions, segments = score_recording(steps, ground_truth, RATE_HZ)
    assert decisions == DecisionCounts(total=8, correct=8)
    assert (segments.matched_count, segments.false_count, segments.duration_s) == (2, 0, 8)


@pytest.mark.parametrize("is_truncated", [False, True])
def test_unselected_and_skipped_spans_are_not_scored(base_model, tmp_path, monkeypatch, caplog, is_truncated):
    (tmp_path / "shift.mp4").touch()
    rows = ["2,4,green,train", "6,8,red,val", "10,12,purple,val", "14,16,,val"]
    csv_path = tmp_path / "spans.csv"
    csv_path.write_text("path,start,end,label,subset\n" + "".join(f"shift.mp4,{row}\n" for row in rows))

    def predict_source(source):
        if source.span:
            yield from make_steps(("red", 2))
            return
        yield from make_steps(("green", 4), ("idle", 2), ("red", 2), ("blue", 10))
        if is_truncated:
            raise VideoError("The file is truncated.")

    stub_predictor(monkeypatch, predict_source)
    dataset = load_dataset(csv_path, DatasetOptions(), "val")
    result = Evaluator(dataset.videos).evaluate_recordings(base_model, dataset.excluded)
    assert result.label_pairs == [("red", "red")]
    assert result.decisions == DecisionCounts(total=20, correct=20)
    assert (result.segments.matched_count, result.segments.missed_count, result.segments.false_count) == (
        1,
        0,
        0,
    )
    assert ("The file is truncated." in caplog.text) == is_truncated
