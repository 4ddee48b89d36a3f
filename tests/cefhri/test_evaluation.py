import shutil

import pytest

import cefhri
from dev_support.cli import invoke_cli_json
from dev_support.models import randomize_model
from dev_support.synthetic import make_frames, write_video
from edge_models.schema import WINDOW_LENGTH

# With the default settings, it classifies the synthetic videos as close-ups.
pytestmark = pytest.mark.usefixtures("rectangle_detector")


@pytest.fixture
def model_directory(base_model, tmp_path):
    randomize_model(base_model, 1).save(tmp_path / "model")
    return tmp_path / "model"


def test_evaluate_returns_the_figures_of_the_command(model_directory, val_dir, tmp_path, capfd):
    data_directory = shutil.copytree(val_dir, tmp_path / "data")
    (data_directory / "red" / "corrupted.mp4").write_text("not a video")
    write_video(data_directory / "purple" / "clip.mp4", make_frames("red"))

    result = cefhri.evaluate(str(model_directory), str(data_directory))
    assert capfd.readouterr() == ("", "")

    (record,) = invoke_cli_json("evaluate", data_directory, "--model", model_directory)
    assert isinstance(result, cefhri.EvaluationResult)
    assert (result.clip_count, len(result.skipped)) == (12, 2)
    assert record == {
        "decision_accuracy": result.decision_accuracy,
        "unknown_fraction": result.unknown_fraction,
        "decisions": 36,
        "segments": None,
        "accuracy": result.accuracy,
        "clips": result.clip_count,
        "skipped": [{"path": str(path), "reason": reason} for path, reason in result.skipped],
        "by_label": {
            label: {"correct": result.correct_by_label[label], "clips": clip_count}
            for label, clip_count in result.total_by_label.items()
        },
        "precision": result.precision,
        "recall": result.recall,
        "f1": result.f1,
    }


@pytest.mark.parametrize("unknown_below", [None, 0, 1])
def test_decision_metrics_count_the_published_labels(model_directory, val_dir, config, unknown_below):
    config = config.with_overrides(cell={"unknown_below": unknown_below})
    recognizer = cefhri.Recognizer.from_pretrained(model_directory, config)
    label_pairs = [
        (path.parent.name, prediction.label)
        for path in val_dir.glob("*/*.mp4")
        for prediction in recognizer.predict_video(path)[WINDOW_LENGTH - 1 :]
    ]
    result = cefhri.evaluate(model_directory, val_dir, config=config)
    assert result.decision_count == len(label_pairs)
    assert result.decisions.correct == sum(true_label == label for true_label, label in label_pairs)
    assert result.decisions.unknown == sum(label == "unknown" for _, label in label_pairs)


def test_evaluate_reports_progress(model_directory, val_dir):
    item_counts = []

    def track_progress(items, description):
        item_counts.append(len(items))
        return items

    cefhri.evaluate(model_directory, val_dir, track_progress=track_progress)
    assert item_counts == [12]


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"model": "missing"}, cefhri.ModelError),
        ({"data": "missing"}, cefhri.DatasetError),
        ({"data": None}, cefhri.InvalidArgumentError),
        ({"config": "missing.yaml"}, cefhri.ConfigError),
        ({"region": "nowhere"}, cefhri.InvalidArgumentError),
        ({"backbone": 1}, cefhri.InvalidArgumentError),
    ],
)
def test_evaluate_raises_documented_errors(model_directory, val_dir, options, error_type):
    with pytest.raises(error_type):
        cefhri.evaluate(**{"model": model_directory, "data": val_dir} | options)


def test_a_dataset_without_a_known_label_is_an_error(model_directory, tmp_path):
    write_video(tmp_path / "data" / "purple" / "clip.mp4", make_frames("red"))
    with pytest.raises(cefhri.DatasetError, match="None of the videos"):
        cefhri.evaluate(model_directory, tmp_path / "data")
