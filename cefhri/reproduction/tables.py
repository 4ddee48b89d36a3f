"""The rows of each of the paper's tables, with the figures that the paper reports."""

from dataclasses import dataclass, replace
from typing import Literal

from edge_models.errors import InvalidArgumentError

PAPER_BACKBONE = "MCG-NJU/videomae-base-finetuned-kinetics"
PAPER_CELL_COUNT = 16
PAPER_DATASETS = ("COIN", "InHARD", "HRI30")
DEFAULT_TARGET_ACCURACY = 0.8

DatasetMetrics = tuple[float | None, float | None, float | None]
"""A value for each of `PAPER_DATASETS`, or None where the paper gives none."""
_NO_FIGURES: DatasetMetrics = (None, None, None)


@dataclass(frozen=True)
class TableRow:
    """An experiment's settings, and the paper's results for it.

    Attributes:
        name: The method's name in the table.
        recipe: The recipe that implements it, or None if cefhri has no such model.
        paper_accuracy_percent: The paper's accuracy.
        alpha: The concentration of the Dirichlet split.
        participation: The fraction of the cells that train in each round.
        paper_rounds_to_target: The rounds that the paper needed to reach its target accuracy.
        paper_round_cost_mb: The paper's communication cost of each of those rounds.
        dropped_block_count: The number of blocks that are removed from the cells' backbone.
        distillation: Whether the `last` or the `first` blocks are removed before the backbone is distilled.
            With `none`, the last are removed and it is not distilled.
    """

    name: str
    recipe: str | None
    paper_accuracy_percent: DatasetMetrics = _NO_FIGURES
    alpha: float = 0.5
    participation: float = 0.25
    paper_rounds_to_target: DatasetMetrics = _NO_FIGURES
    paper_round_cost_mb: DatasetMetrics = _NO_FIGURES
    dropped_block_count: int = 0
    distillation: Literal["last", "first", "none"] = "last"

    @property
    def paper_metrics(self) -> dict[str, dict[str, float | None]]:
        """The paper's figures as fractions, counts and bytes, by JSON key and then by dataset."""
        parameter_millions = _NO_FIGURES
        if not self.dropped_block_count:
            parameter_millions = _TRAINED_PARAMETER_MILLIONS.get(self.recipe, _NO_FIGURES)
        round_costs = zip(self.paper_rounds_to_target, self.paper_round_cost_mb, strict=True)
        figures_by_key: dict[str, list[float | None]] = {
            "paper_accuracy": [
                None if percent is None else round(percent / 100, 4)
                for percent in self.paper_accuracy_percent
            ],
            "paper_parameters": [
                None if millions is None else round(millions * 1e6) for millions in parameter_millions
            ],
            "paper_rounds": list(self.paper_rounds_to_target),
            "paper_cost_bytes": [
                None if round_count is None or cost_mb is None else round(round_count * cost_mb * 1e6)
                for round_count, cost_mb in round_costs
            ],
        }
        return {
            key: dict(zip(PAPER_DATASETS, figures, strict=True)) for key, figures in figures_by_key.items()
        }


_METHOD_NAMES = {
    "full": "Full fine-tuning",
    "linear": "Linear probing",
    "bias": "Bias tuning",
    "prompt": "Prompt tuning",
    "paper": "CEFHRI",
}
_ALPHAS = (0.1, 0.5, 1.0)
# Keyed by participation and recipe. For each dataset in turn, the accuracy at each of `_ALPHAS`.
_TABLE_I_ACCURACIES = {
    (1.0, "full"): (46.1, 46.9, 47.3, 81.3, 82.4, 83.2, 76.2, 81.5, 87.2),
    (1.0, "linear"): (33.4, 34.1, 34.4, 44.7, 51.2, 55.6, 35.1, 36.6, 42.6),
    (1.0, "bias"): (33.7, 34.6, 34.8, 47.5, 54.2, 60.6, 45.7, 48.8, 50.1),
    (1.0, "prompt"): (36.1, 36.9, 37.1, 69.8, 70.6, 71.1, 67.6, 72.4, 75.8),
    (1.0, "paper"): (44.6, 45.1, 45.8, 80.6, 81.3, 82.1, 73.6, 81.2, 85.8),
    (0.25, "full"): (38.8, 43.9, 45.2, 73.56, 74.4, 77.2, 73.8, 82.6, 85.1),
    (0.25, "linear"): (29.4, 32.6, 32.9, 33.3, 38.8, 42.6, 39.6, 35.6, 34.8),
    (0.25, "bias"): (30.5, 32.9, 33.4, 39.5, 42.2, 48.1, 49.3, 47.6, 45.0),
    (0.25, "prompt"): (32.4, 35.2, 36.5, 63.1, 65.4, 68.8, 64.6, 72.6, 74.7),
    (0.25, "paper"): (38.6, 43.1, 44.2, 72.9, 73.3, 76.5, 73.2, 80.6, 81.5),
}
# Keyed by method name, alpha and participation.
_TABLE_I_ROWS = {
    (_METHOD_NAMES[recipe], alpha, participation): TableRow(
        _METHOD_NAMES[recipe],
        recipe,
        (accuracies[alpha_index], accuracies[alpha_index + 3], accuracies[alpha_index + 6]),
        alpha,
        participation,
    )
    for (participation, recipe), accuracies in _TABLE_I_ACCURACIES.items()
    for alpha_index, alpha in enumerate(_ALPHAS)
}
_CEFHRI_ROW = _TABLE_I_ROWS[_METHOD_NAMES["paper"], 0.5, 0.25]
_FULL_FINE_TUNING_ROW = _TABLE_I_ROWS[_METHOD_NAMES["full"], 0.5, 0.25]

# From Table II, by recipe.
_ROUNDS_TO_TARGET: dict[str | None, DatasetMetrics] = {"full": (20, 14, 21), "paper": (35, 38, 37)}
_ROUND_COST_MB: dict[str | None, DatasetMetrics] = {
    "full": (5390, 5380, 5390),
    "paper": (85.12, 76.80, 77.44),
}
# From Tables II and III, by recipe. None is X3D-S.
_TRAINED_PARAMETER_MILLIONS: dict[str | None, DatasetMetrics] = {
    "full": (86.36, 86.23, 86.25),
    "linear": (0.13, 0.01, 0.01),
    "bias": (0.23, 0.10, 0.10),
    "prompt": (0.20, 0.08, 0.09),
    "paper": (1.33, 1.20, 1.21),
    None: (3.34, 3.00, 3.03),
}
# From Table V: the accuracy on InHARD and HRI30, by the number of dropped blocks.
_DISTILLED_ACCURACIES = {1: (72.3, 79.8), 2: (71.8, 79.1), 3: (70.1, 77.5), 4: (67.3, 72.1)}
# The paper gives no figures for its two ablations, and does not say how many blocks they dropped.
_ABLATION_BLOCK_COUNT = 2

TABLES = {
    "I": list(_TABLE_I_ROWS.values()),
    "II": [
        replace(
            row,
            paper_rounds_to_target=_ROUNDS_TO_TARGET.get(row.recipe, _NO_FIGURES),
            paper_round_cost_mb=_ROUND_COST_MB.get(row.recipe, _NO_FIGURES),
        )
        for row in _TABLE_I_ROWS.values()
        if row.alpha == 0.5 and row.participation == 1
    ],
    "III": [TableRow("X3D-S", None, (15.9, 26.9, 30.8)), _CEFHRI_ROW],
    "IV": [
        TableRow("AdaptFormer", "adaptformer", (None, 55.9, 60.7)),
        TableRow("Sequential adapter", "sequential", (None, 52.1, 57.1)),
        _CEFHRI_ROW,
    ],
    "V": [
        _CEFHRI_ROW,
        *(
            TableRow(
                f"Last {block_count} dropped", "paper", (None, *accuracies), dropped_block_count=block_count
            )
            for block_count, accuracies in _DISTILLED_ACCURACIES.items()
        ),
        TableRow(
            f"Last {_ABLATION_BLOCK_COUNT}, not distilled",
            "paper",
            dropped_block_count=_ABLATION_BLOCK_COUNT,
            distillation="none",
        ),
        TableRow(
            f"First {_ABLATION_BLOCK_COUNT} dropped",
            "paper",
            dropped_block_count=_ABLATION_BLOCK_COUNT,
            distillation="first",
        ),
    ],
    # The paper's Figure 5.
    "scratch": [_FULL_FINE_TUNING_ROW, TableRow("From scratch", "scratch")],
}
_TABLE_NAMES_BY_NUMBER = {"1": "I", "2": "II", "3": "III", "4": "IV", "5": "V"}


def resolve_table_name(text: str) -> str:
    """Return the key of `TABLES` that `text` gives in any letter case, or as an Arabic numeral.

    Raises:
        InvalidArgumentError: `text` names no table.
    """
    table_names = {name.casefold(): name for name in TABLES} | _TABLE_NAMES_BY_NUMBER
    if text.casefold() not in table_names:
        raise InvalidArgumentError(f"There is no table {text!r}.", hint=f"Use one of: {', '.join(TABLES)}.")
    return table_names[text.casefold()]


def select_rows(table_name: str, alpha: float | None, participation: float | None) -> list[TableRow]:
    """Return the table's rows at the given `alpha` and `participation`. None keeps each row's own value.

    A row that is moved to other values keeps no published accuracy or rounds of its own. It gets the accuracy
    that Table I gives for the new values, if there is one.
    """
    selected_rows: dict[tuple[str, float, float], TableRow] = {}
    for row in TABLES[table_name]:
        row_alpha = alpha or row.alpha
        row_participation = participation or row.participation
        key = (row.name, row_alpha, row_participation)
        if row_alpha == row.alpha and row_participation == row.participation:
            selected_rows[key] = row
        elif key not in selected_rows:
            table_i_row = _TABLE_I_ROWS.get(key)
            selected_rows[key] = replace(
                row,
                alpha=row_alpha,
                participation=row_participation,
                paper_accuracy_percent=table_i_row.paper_accuracy_percent if table_i_row else _NO_FIGURES,
                paper_rounds_to_target=_NO_FIGURES,
            )
    return list(selected_rows.values())
