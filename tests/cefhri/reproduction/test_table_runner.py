"""Measuring the rows of the paper's tables."""

from dataclasses import replace

import pytest

from cefhri.reproduction.table_runner import TableRunner
from cefhri.reproduction.tables import TABLES, select_rows
from cefhri.simulation.experiment import open_experiment_runner
from edge_models.datasets import load_labelled_directory, load_unlabelled_directory


@pytest.fixture
def table_runner(paper_config, train_dir, val_dir, tmp_path):
    with open_experiment_runner(tmp_path / "runs", load_labelled_directory(val_dir), paper_config) as runner:
        yield TableRunner(
            experiment_runner=runner,
            config=paper_config,
            training_videos=load_labelled_directory(train_dir),
            cell_count=2,
            seeds=range(1),
            target_accuracy=0.9,
            distillation_sources=load_unlabelled_directory(val_dir),
            distillation_epochs=1,
        )


def test_table_two_counts_the_cost_until_the_target_is_first_reached(table_runner):
    row = select_rows("II", None, None)[-1]
    reached = replace(table_runner, target_accuracy=0.3).measure_row(row, record_curve=True)
    unreached = replace(table_runner, target_accuracy=1.01).measure_row(row, record_curve=True)

    assert (reached.rounds_to_target, reached.cost_bytes_to_target) == (1, reached.cost_bytes / 2)
    assert 0 < reached.sent_bytes_to_target < reached.sent_bytes
    assert (unreached.rounds_to_target, unreached.accuracy) == (None, reached.accuracy)
    assert row.paper_metrics["paper_cost_bytes"]["HRI30"] == 37 * 77_440_000


def test_table_five_trains_on_the_student_and_evaluates_on_the_teacher(table_runner, monkeypatch):
    evaluator = table_runner.experiment_runner.evaluator
    evaluate = evaluator.evaluate
    evaluated_models = []

    def record_and_evaluate(model):
        evaluated_models.append(model)
        return evaluate(model)

    monkeypatch.setattr(evaluator, "evaluate", record_and_evaluate)
    measurement = table_runner.measure_row(TABLES["V"][3], record_curve=False)

    adapter_names = [
        sorted(name for name in model.adapter_tensors if name.endswith(".up")) for model in evaluated_models
    ]
    assert adapter_names == [["adapters.0.up", "adapters.1.up"], ["adapters.3.up", "adapters.4.up"]]
    expected_accuracies = [evaluate(model).accuracy for model in evaluated_models]
    assert [measurement.accuracy_on_cells, measurement.accuracy] == expected_accuracies
