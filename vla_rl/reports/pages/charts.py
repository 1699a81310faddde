"""Line charts, as positions in percent of the plot. The page renders them in SVG at any width."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from vla_rl.reports.runs import LARGEST, is_number
from vla_rl.runs.json_lines import Row

_MOST_POINTS, _MOST_MARKS = 400, 40
_MARKS_ONLY = ("test", "best")


class Point(NamedTuple):
    step: float
    value: float
    low: float | None = None
    high: float | None = None


class Line(NamedTuple):
    run: int  # chooses the colour
    label: str
    points: list[Point]
    style: str = "solid"  # or another class of report.css. "level" is a horizontal line, for a score without steps

    @property
    def is_joined(self) -> bool:
        return self.style not in _MARKS_ONLY


class Chart:
    """`steps` and `values` are the ticks of its axes."""

    def __init__(self, title: str, lines: Sequence[Line], is_share: bool = False, end: int = 1) -> None:
        """Its steps reach at least to `end`."""
        self.title, self.is_share = title, is_share
        self.lines = [line for line in lines if line.points]
        points = [point for line in self.lines for point in line.points] or [Point(0, 0)]
        self._end = max(end, 1, *(point.step for point in points))
        self.steps = [step for step in ticks(0, self._end, 6) if step <= self._end and step == int(step)]
        values = [point.value for point in points]
        self.values = [0, 0.25, 0.5, 0.75, 1] if self.is_share else ticks(min(values), max(values), 4)

    def x(self, step: float) -> float:
        return round(100 * step / self._end, 2)

    def y(self, value: float) -> float:
        low, high = self.values[0], self.values[-1]
        return round(100 * (high - min(max(value, low), high)) / (high - low), 2)

    def label(self, value: float) -> str:
        return f"{value:.0%}" if self.is_share else f"{value:.4g}"

    def marks(self, line: Line) -> list[Point]:
        """Dots for a lone point, and for the main lines while they have room."""
        has_room = all(len(other.points) <= _MOST_MARKS for other in self.lines if other.style == "solid")
        is_lone = line.style != "level" and len(line.points) == 1
        return line.points if (line.style == "solid" and has_room) or is_lone or not line.is_joined else []

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x(point.step)},{self.y(point.value)}" for point in self._drawn(line))

    def band(self, line: Line) -> str:
        edges = [(p.step, p.low, p.high) for p in self._drawn(line) if p.low is not None and p.high is not None]
        outline = [(step, high) for step, _, high in edges] + [(step, low) for step, low, _ in reversed(edges)]
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in outline)

    def _drawn(self, line: Line) -> list[Point]:
        if line.style == "level":
            return [line.points[0]._replace(step=step) for step in (0, self._end)]
        return line.points


def series(rows: Sequence[Row], *keys: str) -> list[Point]:
    """A metric, or a metric and the ends of its interval. In a long one, neighbours are averaged."""
    found = [[row.get(key) for key in ("step", *keys)] for row in rows]
    whole: list[list[Any]] = [values for values in found if all(map(is_number, values))]
    size = math.ceil(len(whole) / _MOST_POINTS) or 1
    return [Point(*map(fmean, zip(*whole[i : i + size], strict=True))) for i in range(0, len(whole), size)]


def ticks(low: float, high: float, most_gaps: int) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    if high - low <= max(1e-3 * abs(high), 1 / LARGEST):  # flat, as far as the labels could show
        margin = abs(high) / 10 if abs(high) > 1 / LARGEST else 1
        low, high = (max(low - margin, 0) if low >= 0 else low - margin), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / most_gaps))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * most_gaps >= high - low)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
