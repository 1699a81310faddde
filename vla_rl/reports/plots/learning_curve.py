"""The learning curve."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.reports.runs import best_step
from vla_rl.utils.importing import import_matplotlib

_BLUE, _ORANGE, _GREEN, _GREY = "#1f6fd1", "#d9700a", "#12936c", "#9aa1a9"


def plot_learning_curve(metrics: Sequence[dict[str, Any]], title: str, file: Path) -> None:
    """If `file` is in a run folder, that run's best checkpoint is marked."""
    import_matplotlib()
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    def series(*keys: str) -> list[list[float]]:
        return [[row[key] for row in metrics if keys[0] in row] for key in ("step", *keys)]

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*series("rollout/success_rate"), color=_GREY, linewidth=1, label="training scenes, sampled")
    steps, low, high = series("eval/interval_low", "eval/interval_high")
    axes.fill_between(steps, low, high, color=_BLUE, alpha=0.15, linewidth=0)
    scenes = "held-out" if any(row.get("eval/held_out") for row in metrics) else "scored"
    axes.plot(*series("eval/success_rate"), "o-", color=_BLUE, label=f"validation on {scenes} scenes (95% interval)")
    for group, style in (("trained", "--"), ("unseen", ":")):
        if (points := series(f"eval/{group}_tasks_success_rate"))[0]:
            axes.plot(*points, style, color=_GREEN, linewidth=1.5, label=f"validation, {group} tasks")
    best = best_step(file.parent, metrics)
    for step, rate in zip(*series("eval/success_rate"), strict=True):
        if step == best:
            axes.plot(step, rate, "o", color=_BLUE, markersize=14, fillstyle="none", label="best checkpoint")
    tested, rates, lows, highs = np.array(series("test/success_rate", "test/interval_low", "test/interval_high"))
    if len(tested):
        label = "test on scored scenes, before and after"
        axes.errorbar(
            tested, rates, abs(rates - [lows, highs]), fmt="D", color=_ORANGE, capsize=3, label=label, zorder=3
        )
    axes.set(xlabel="training step", ylabel="success", ylim=(-0.02, 1.02))
    axes.set_title(title, loc="left", parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    figure.savefig(file, dpi=120)
