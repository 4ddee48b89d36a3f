"""Formatting a table's measured rows beside the paper's figures, as Markdown."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from rich.filesize import decimal as format_bytes

from cefhri.reproduction.tables import PAPER_DATASETS

_MISSING_VALUE = "-"

_Formatter = Callable[[Any], str]


def format_table(table_name: str, rows: Sequence[dict[str, Any]]) -> str:
    """Format `rows`, as `cefhri reproduce --json` gives them, as a Markdown table with aligned columns."""
    formatted_rows = [_format_row(table_name, row) for row in rows]
    header = list(formatted_rows[0])
    body = [list(row.values()) for row in formatted_rows]
    column_widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    separator = ["-" * width for width in column_widths]
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, column_widths))} |" for line in (header, separator, *body)
    )


def _format_row(table_name: str, row: dict[str, Any]) -> dict[str, str]:
    """Return the text of `row` in each column of the table, by column heading."""

    def format_measured(key: str, formatter: _Formatter) -> str:
        return _format_optional(row.get(key), formatter)

    def format_published(key: str, formatter: _Formatter) -> str:
        return " / ".join(_format_optional(figure, formatter) for figure in row[key].values())

    columns = {
        "Method": row["method"],
        "Alpha": f"{row['alpha']:g}",
        "Cells a round": str(row["cells_per_round"]),
        "Accuracy": _format_accuracy(row),
    }
    if table_name == "V":
        columns["On the cells"] = format_measured("accuracy_on_cells", "{:.1%}".format)
    columns[f"Paper: {' / '.join(PAPER_DATASETS)}"] = format_published("paper_accuracy", "{:.1%}".format)
    columns["Parameters"] = format_measured("trained_parameters", "{:,}".format)
    if table_name in ("II", "III"):
        columns["Paper's, millions"] = format_published(
            "paper_parameters", lambda count: f"{count / 1e6:.2f}"
        )
    columns["Formula"] = format_measured("cost_bytes", format_bytes)
    columns["Sent"] = format_measured("sent_bytes", format_bytes)
    if table_name == "II":
        columns["Rounds to target"] = format_measured("rounds_to_target", str)
        columns["Paper's rounds"] = format_published("paper_rounds", str)
        columns["Formula to target"] = format_measured("cost_bytes_to_target", format_bytes)
        columns["Sent to target"] = format_measured("sent_bytes_to_target", format_bytes)
        columns["Paper's cost"] = format_published("paper_cost_bytes", format_bytes)
    return columns


def _format_accuracy(row: dict[str, Any]) -> str:
    """Format the mean accuracy and its standard deviation over the seeds, or the outcome if there is none."""
    if row["outcome"] != "measured":
        return str(row["outcome"])
    text = f"{row['accuracy']:.1%}"
    if len(row["accuracies"]) > 1:
        text += f" ± {100 * statistics.stdev(row['accuracies']):.1f}"
    return text


def _format_optional(value: object, formatter: _Formatter) -> str:
    """Apply `formatter` to `value`, or return a dash if `value` is None."""
    return _MISSING_VALUE if value is None else formatter(value)
