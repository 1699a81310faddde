"""What every speed benchmark returns."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Row:
    measure: str
    values: Sequence[float]  # one per repeat; a ratio is of two things that were timed side by side in that repeat
    unit: str = "times"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""  # the absolute figures behind it

    @property
    def median(self) -> float:
        return median(self.values)

    @property
    def met(self) -> bool | None:
        """None for a row without a target."""
        if self.at_least is None and self.at_most is None:
            return None
        return (self.at_least or 0) <= self.median <= (self.at_most or float("inf"))

    @property
    def target(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        return ", ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)


def measure(part: str, repeats: int) -> list[Row]:
    return importlib.import_module(f"benchmarks.speed.{part}").measure(repeats)


def table(rows: Sequence[Row]) -> str:
    lines = ["| Measure | Median | Range | Target | Absolute figures |", "|---|---|---|---|---|"]
    for row in rows:
        spread = f"{min(row.values):.3g} to {max(row.values):.3g}" if len(row.values) > 1 else "one run"
        target = row.target + (", **missed**" if row.met is False else "")
        lines.append(f"| {row.measure} | {row.median:.3g} {row.unit} | {spread} | {target} | {row.detail} |")
    return "\n".join(lines)
