"""The geometry of the plant page's charts, which its template draws as SVG."""

from collections.abc import Sequence
from typing import NamedTuple

# The edges of the plot area, in the coordinates of the SVG viewBox.
LEFT = 62
RIGHT = 490
TOP = 10
BOTTOM = 150


class ChartPoint(NamedTuple):
    """The SVG coordinates of a value, and its index in the series."""

    x: float
    y: float
    value_index: int


def compute_points(values: Sequence[float], max_value: float) -> list[ChartPoint]:
    """Space `values` evenly along the x axis, on a y axis that runs from 0 to `max_value`."""
    column_width = compute_column_width(len(values))
    points = []
    for index, value in enumerate(values):
        x = LEFT + (index + 0.5) * column_width
        y = compute_y(value / max_value)
        points.append(ChartPoint(round(x, 1), round(y, 1), index))
    return points


def compute_column_width(value_count: int) -> float:
    """Return the horizontal space for each value of a series of `value_count`."""
    return (RIGHT - LEFT) / max(value_count, 1)


def compute_y(fraction: float) -> float:
    """Return the y coordinate at `fraction` of the plot area's height, measured from its bottom."""
    return BOTTOM - fraction * (BOTTOM - TOP)
