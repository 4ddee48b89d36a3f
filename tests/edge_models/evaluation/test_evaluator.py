import pytest

from dev_support.models import randomize_model
from dev_support.synthetic import make_frames, write_video
from edge_models.datasets import load_labelled_directory
from edge_models.evaluation.evaluator import MAX_CACHED_ADAPTER_SETS, Evaluator
from edge_models.evaluation.results import EvaluationResult
from edge_models.inference.scene_recognizer import SceneRecognizer


def test_precision_recall_and_f1_are_weighted_by_true_clip_counts():
    """`c` is never predicted, and `d` is predicted but never true."""
    result = EvaluationResult(list(zip("aaaaabbbcc", "aaabdbbaaa", strict=True)))
    # a: 3 correct of 6 predicted and 5 true. b: 2 correct of 3 predicted and 3 true.
    assert result.weighted_metrics._asdict() == pytest.approx(
        {
            "precision": 0.5 * 3 / 6 + 0.3 * 2 / 3,
            "recall": 0.5 * 3 / 5 + 0.3 * 2 / 3,
            "f1": 0.5 * 6 / 11 + 0.3 * 2 / 3,
        }
    )
    assert (result.precision, result.recall, result.f1) == result.weighted_metrics


def test_descriptors_are_cached_for_the_most_recently_used_adapters(base_model, tmp_path, monkeypatch):
    write_video(tmp_path / "red" / "clip.mp4", make_frames("red"))
    evaluator = Evaluator(load_labelled_directory(tmp_path), framing="frame")
    models = [randomize_model(base_model, seed, seed) for seed in range(MAX_CACHED_ADAPTER_SETS + 1)]
    computed_versions = []
    predict_source = SceneRecognizer.predict_source

    def record_call(stream, source, framing):
        computed_versions.append(stream.get_model_version())
        return predict_source(stream, source, framing)

    monkeypatch.setattr(SceneRecognizer, "predict_source", record_call)
    for version in (0, 1, 2, 0, 3, 0, 1):
        evaluator.evaluate(models[version])
    assert computed_versions == [0, 1, 2, 3, 1]
