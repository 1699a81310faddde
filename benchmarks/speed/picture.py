"""Each row that has a target, as a bar against that target."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.rows import Row
from vla_rl.utils.importing import import_matplotlib


def draw(rows: Sequence[Row], file: Path) -> None:
    import_matplotlib()
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.met is not None]
    figure = Figure((9, 0.8 + 0.38 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        shares = sorted(value / row.at_least if row.at_least else row.at_most / value for value in row.values)
        middle = row.median / row.at_least if row.at_least else row.at_most / row.median
        axes.barh(place, middle, 0.6, color="#2a6fc9" if row.met else "#d9822b")
        axes.plot([shares[0], shares[-1]], [place, place], color="black", linewidth=1)
        axes.annotate(f"{row.median:.3g} {row.unit}", (shares[-1], place), (4, -3), textcoords="offset points", size=8)
    axes.axvline(1, color="black", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(rows)), [textwrap.fill(row.measure, 60) for row in rows], size=8)
    axes.set_xlabel("Median and range against the target, which is 1. Further right is better")
    axes.margins(0.12, 0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=100)
