"""The paper's figure: a panel for each suite, with a curve and a band for each method."""

import io
import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, Any

from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError, check_choice
from vla_rl.reports.methods.grouping import Paths, group_runs
from vla_rl.reports.plots.curves import AXES, SUCCESS, Axis, Curve, mean_curves
from vla_rl.utils import disk, limits
from vla_rl.utils.importing import import_matplotlib
from vla_rl.utils.statistics import SPREADS, Spread
from vla_rl.utils.text import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARK = "vla-rl plot"  # distinguishes our figure from a user's own file
# Without a date, the same runs give the same file.
_METADATA: dict[str, dict[str, str | None]] = {
    ".pdf": {"Creator": _MARK, "CreationDate": None},
    ".svg": {"Creator": _MARK, "Date": None},
    ".png": {"Software": _MARK},
}
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": "medium",
    "pdf.fonttype": 42,  # many venues refuse Type 3 fonts
    "svg.fonttype": "none",  # its text stays editable
    "svg.hashsalt": _MARK,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
_MARKERS, _DASHES = "os^DvPX*", ("-", "-.", ":")
_PANEL_INCHES, _LINE_INCHES, _CHARACTERS_PER_INCH = (3.4, 2.6), 0.19, 13
_MARKER_GAP = 0.12  # of a panel's diagonal


def write_figure(
    runs: Paths,
    files: Paths | str | os.PathLike[str],
    methods: Mapping[str, Paths] | None = None,
    *,
    metric: str = SUCCESS,
    x: Axis = "steps",
    spread: Spread = "ci",
    smooth: int = 1,
    order: Sequence[str] = (),
) -> list[str]:
    """Writes one figure to each file, and returns its notes. `methods` and `order` are as in `make_table`."""
    check_choice("x axis", x, AXES)
    check_choice("spread", spread, SPREADS)
    if smooth < 1:
        raise InputError("--smooth is a number of values to average. Give 1 or more.")
    targets = [_checked(expand_home(file)) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    panels, notes = mean_curves(group_runs(runs, methods, by_algorithm=True), metric, x, spread, smooth, order)
    import_matplotlib()
    import matplotlib

    with matplotlib.rc_context(_STYLE):
        figure = _draw(panels, metric, x, spread, smooth)
        for file in targets:
            _save(figure, file)
    return notes


def _checked(file: Path) -> Path:
    if file.suffix.lower() not in _METADATA:
        raise InputError(f"Cannot tell the format of {file}. End its name in .pdf, .svg or .png.")
    if os.path.lexists(file) and not _is_ours(file):
        raise InputError(f"{file} exists, and vla-rl plot did not write it. Choose another file with --output.")
    return file


def _is_ours(file: Path) -> bool:
    """A paper that includes one of our PDFs carries its metadata too, under pdfTeX's keys."""
    try:
        content = limits.read_limited(file, 64 * limits.MIB) if file.is_file() else b"a folder"
    except (InputError, OSError):
        return False
    return not content or (_MARK.encode() in content and b"/PTEX." not in content)


def _save(figure: "Figure", file: Path) -> None:
    content, suffix = io.BytesIO(), file.suffix.lower()
    figure.savefig(content, format=suffix[1:], metadata=_METADATA[suffix], dpi=200)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write {file}: {disk.reason(error)}. Choose another file with --output.") from None


def _draw(panels: dict[str, list[Curve]], metric: str, x: Axis, spread: Spread, smooth: int) -> "Figure":
    from matplotlib.figure import Figure

    curves = [curve for own in panels.values() for curve in own]
    alike: dict[tuple[str, str], list[Curve]] = defaultdict(list)
    for curve in curves:
        alike[curve.method, curve.scenes].append(curve)
    scenes = mode(curve.scenes for curve in curves)  # the axis names these, and the legend any others
    columns = len(panels) if len(panels) < 4 else min(math.ceil(math.sqrt(len(panels))), 5)
    rows, width = math.ceil(len(panels) / columns), _PANEL_INCHES[0] * columns
    room = int(width * _CHARACTERS_PER_INCH)
    labels = [_fitted(_label(own, scenes), room - 4) for own in alike.values()]
    across = min(max(room // (max(map(len, labels)) + 7), 1), len(labels))
    caption = [f"Mean and {SPREADS[spread]} over n runs."] * any(curve.margin is not None for curve in curves)
    caption += [f"Moving average of {smooth} values."] * (smooth > 1)
    title = _fitted(" ".join(caption), room + 6)
    lines = math.ceil(len(labels) / across) + sum(text.count("\n") for text in (*labels, title)) + bool(title)

    figure = Figure(figsize=(width, rows * _PANEL_INCHES[1] + lines * _LINE_INCHES), layout="constrained")
    handles, is_share = {}, _is_share(metric)
    for index, (name, own) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for curve in own:
            key = curve.method, curve.scenes
            handles[key] = _draw_curve(axes, curve, list(alike).index(key), is_share)
        axes.set(title=_fitted(name, 40), xlabel=AXES[x])
        if index % columns == 0:
            axes.set_ylabel(_fitted(_quantity(metric, scenes), 32))
        _style(axes, x, is_share)
    legend = figure.legend(
        [handles[key] for key in alike],
        ["name"] * len(labels),  # matplotlib would drop a label that starts with _
        loc="outside lower center",
        ncols=across,
        frameon=False,
        title=title or None,
        title_fontsize="small",
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return figure


def _draw_curve(axes: "Axes", curve: Curve, number: int, is_share: bool) -> Any:
    """A method has the same colour and marker in every panel. The markers tell them apart in grey print."""
    colour, scale = _COLOURS[number % len(_COLOURS)], 100 if is_share else 1
    mean, margin = scale * curve.mean, None if curve.margin is None else scale * curve.margin
    band: dict[str, Any] = {"color": colour, "alpha": 0.18, "linewidth": 0}
    if curve.is_level:
        if margin is not None:
            axes.axhspan(mean[0] - margin[0], mean[0] + margin[0], **band)
        return axes.axhline(mean[0], color=colour, linestyle="--", linewidth=1.2)
    if margin is not None and len(mean) > 1:
        axes.fill_between(curve.x, mean - margin, mean + margin, **band)
    elif margin is not None:
        axes.vlines(curve.x, mean - margin, mean + margin, color=colour, alpha=band["alpha"], linewidth=6)
    return axes.plot(
        curve.x,
        mean,
        color=colour,
        linestyle=_DASHES[number // len(_COLOURS) % len(_DASHES)],
        linewidth=1.4,
        marker=_MARKERS[number % len(_MARKERS)],
        markersize=3.5,
        markevery=_MARKER_GAP if len(mean) > 1 else None,
        clip_on=False,
    )[0]


def _style(axes: "Axes", x: Axis, is_share: bool) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set_xlim(left=0)
    if is_share:
        axes.set_ylim(0, 100)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=x != "hours"))
    if x == "env_steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)


def _label(curves: Sequence[Curve], usual_scenes: str) -> str:
    """For one method's curves, in all panels."""
    first, sizes = curves[0], sorted({len(curve.runs) for curve in curves})
    count = f" (n={sizes[0]}{f' to {sizes[-1]}' * (len(sizes) > 1)})"
    return (
        first.method
        + f", on {first.scenes}" * (first.scenes != usual_scenes)
        + count * (not first.is_level or sizes != [1])
    )


def _is_share(metric: str) -> bool:
    return metric.endswith(("success_rate", "mean_over_suites"))


def _quantity(metric: str, scenes: str) -> str:
    names = {SUCCESS: "Success", "test/success_rate": "Success", "rollout/success_rate": "Success in training"}
    return names.get(metric, metric) + f" on {scenes}" * bool(scenes) + " (%)" * _is_share(metric)


def _fitted(text: str, width: int) -> str:
    return textwrap.fill(one_line(text).encode(errors="replace").decode(), width)  # a name need not be Unicode
