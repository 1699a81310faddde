"""The learning curve."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl.importing import import_matplotlib

_BLUE, _GREY = "#1f6fd1", "#9aa1a9"


def draw_learning_curve(metrics: Sequence[dict[str, Any]], title: str, file: Path) -> None:
    import_matplotlib()
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    def series(*keys: str) -> list[list[float]]:
        return [[row[key] for row in metrics if keys[0] in row] for key in ("step", *keys)]

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*series("rollout/success_rate"), color=_GREY, linewidth=1, label="training scenes, sampled")
    steps, low, high = series("eval/interval_low", "eval/interval_high")
    axes.fill_between(steps, low, high, color=_BLUE, alpha=0.15, linewidth=0)
    axes.plot(*series("eval/success_rate"), "o-", color=_BLUE, label="validation scenes (95% interval)")
    axes.set(xlabel="training step", ylabel="success", ylim=(-0.02, 1.02))
    axes.set_title(title, loc="left", parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=120)
