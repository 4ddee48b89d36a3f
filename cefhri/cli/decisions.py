"""The lines with which `cefhri evaluate` and `cefhri simulate` begin their output."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cefhri.simulation.simulate import SimulationResult
    from edge_models.evaluation.results import EvaluationResult


def format_decision_metrics(result: "EvaluationResult | SimulationResult") -> list[str]:
    """Format the decision metrics of `result`, and its segment metrics if it has any."""
    lines = [
        f"Decisions: {result.decision_accuracy:.1%} correct and {result.unknown_fraction:.1%} unknown, "
        f"of {result.decision_count}."
    ]
    if result.segments:
        lines.append(f"Segments: {result.segments}.")
    return lines
