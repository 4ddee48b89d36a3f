"""Selecting the rows of the paper's tables."""

from cefhri.reproduction.tables import PAPER_DATASETS, TABLES, select_rows


def get_hri30_accuracies(rows):
    return [row.paper_accuracy_percent[PAPER_DATASETS.index("HRI30")] for row in rows]


def test_each_table_has_the_papers_row_count():
    assert [len(select_rows(name, None, None)) for name in TABLES] == [30, 5, 2, 3, 7, 2]


def test_a_filtered_table_keeps_only_the_published_figures_for_that_setting():
    assert get_hri30_accuracies(select_rows("I", 0.1, 0.25)) == [73.8, 39.6, 49.3, 64.6, 73.2]
    assert select_rows("II", None, 0.25)[0].paper_rounds_to_target == (None, None, None)
    assert get_hri30_accuracies(select_rows("IV", 1.0, None)) == [None, None, 81.5]
