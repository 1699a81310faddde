"""Learning curves: one metric of each method, averaged over its seeds."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from vla_rl.errors import InputError, unknown
from vla_rl.reports.methods.columns import Column, find_columns
from vla_rl.reports.methods.grouping import Grouping, check_order, counted_once, in_order, twin_of
from vla_rl.reports.parts import SHIFTED
from vla_rl.reports.runs import LEARNING, Run, is_number
from vla_rl.runs.cost import training_hours
from vla_rl.runs.json_lines import Row
from vla_rl.utils.statistics import Spread, margin_of_mean

Axis = Literal["steps", "env_steps", "hours"]
AXES: dict[Axis, str] = {"steps": "Training steps", "env_steps": "Simulator steps", "hours": "Hours of training"}
SUCCESS = "eval/success_rate"
_SEVERITY = "shifts.eval_severity"


class Series(NamedTuple):
    x: np.ndarray  # increasing
    y: np.ndarray


class Curve(NamedTuple):
    method: str
    scenes: str  # on which the metric was measured. Empty for a metric of training
    runs: list[Run]
    x: np.ndarray
    mean: np.ndarray
    margin: np.ndarray | None  # None for a single run

    @property
    def is_level(self) -> bool:
        """An evaluation has one value, which holds at any step."""
        return all(run.command not in LEARNING for run in self.runs)


class Curves(NamedTuple):
    panels: dict[str, list[Curve]]  # by the title of a suite under one protocol
    notes: list[str]


def mean_curves(
    grouping: Grouping,
    metric: str = SUCCESS,
    x: Axis = "steps",
    spread: Spread = "ci",
    smooth: int = 1,
    order: Sequence[str] = (),
) -> Curves:
    logged = {key: None for run in grouping.runs for row in run.metrics for key in row if is_number(row[key])}
    if not logged:
        raise InputError("None of these runs has logged a step. Name run folders that have a metrics.jsonl.")
    if metric not in logged:
        raise unknown("metric", metric, logged)
    series = {run: _series(run, metric, x, smooth) for run in grouping.runs}
    left_out = {run: why for run, own in series.items() if (why := _why_left_out(run, own, metric, x))}
    if not (runs := [run for run in series if run not in left_out]):
        raise InputError(f"There is nothing to draw. {' '.join(left_out.values())}")
    notes = [*grouping.notes, *(f"Left out: {why}" for why in left_out.values())]

    columns = find_columns(runs, {run: run.latest for run in runs if run.latest})
    check_order(order, [*(name for c in columns.values() for name in (c.title, c.suite)), *grouping.names.values()])
    groups: dict[Column, dict[tuple[str, str], list[Run]]] = defaultdict(lambda: defaultdict(list))
    learning = {grouping.names[run] for run in runs if run.command in LEARNING}
    for run in in_order(runs, order, lambda run: [grouping.names[run]]):
        name = grouping.names[run]
        name += " (evaluation)" * (run.command not in LEARNING and name in learning)  # its step 0 is no start
        seeds = groups[columns[run]][name, _scenes(run, metric)]
        if twin := twin_of(run, seeds):
            notes.append(counted_once(run, twin))
        else:
            seeds.append(run)
    panels: dict[str, list[Curve]] = {}
    for column in in_order(dict.fromkeys(columns.values()), order, lambda column: (column.title, column.suite)):
        panels[column.title] = []
        for (method, scenes), seeds in groups[column].items():
            curve = Curve(method, scenes, seeds, *average([series[run] for run in seeds], spread))
            panels[column.title] += [curve] * bool(len(curve.x))
            notes += _shortened(curve, {run: series[run] for run in seeds})
        notes += _unlike(column.title, panels[column.title], x)
    if not any(panels.values()):
        raise InputError(f"There is nothing to draw. {' '.join(notes)}")
    return Curves({title: curves for title, curves in panels.items() if curves}, notes)


def average(seeds: Sequence[Series], spread: Spread) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The positions, mean and margin, where every seed has a value: a mean over fewer would jump as each one ends.

    Between its own points, a seed is interpolated linearly.
    """
    x = np.unique(np.concatenate([seed.x for seed in seeds]))
    x = x[(x >= max(seed.x[0] for seed in seeds)) & (x <= min(seed.x[-1] for seed in seeds))]
    values = np.array([np.interp(x, *seed) for seed in seeds])
    return x, values.mean(axis=0), margin_of_mean(values, spread) if len(seeds) > 1 else None


def _rows(run: Run, metric: str) -> list[Row]:
    """A run that validated on held-out scenes at some steps, and on the scored ones at others, shows the former."""
    rows = [row for row in run.metrics if is_number(row.get(metric))]
    return [row for row in rows if row.get("eval/held_out") and metric.startswith("eval/")] or rows


def _series(run: Run, metric: str, x: Axis, smooth: int) -> Series:
    at = _positions(run, x)
    points = {at[row["step"]]: row[metric] for row in _rows(run, metric) if row["step"] in at}
    values = [points[position] for position in sorted(points)]
    smoothed = [np.mean(values[max(end - smooth, 0) : end]) for end in range(1, len(values) + 1)]
    return Series(np.array(sorted(points), float), np.array(smoothed))


def _positions(run: Run, x: Axis) -> dict[int, float]:
    """By step."""
    if x == "hours":
        hours = itertools.accumulate(map(training_hours, run.metrics))
        return {row["step"]: total for row, total in zip(run.metrics, hours, strict=True) if total or not row["step"]}
    key = "step" if x == "steps" else x
    return {row["step"]: row[key] for row in run.metrics if is_number(row.get(key))}


def _why_left_out(run: Run, series: Series, metric: str, x: Axis) -> str | None:
    if not _rows(run, metric):
        return " ".join(run.damage) or f"{run.name} has not logged {metric}."
    if not len(series.x):
        return f"{run.name} records no {AXES[x].lower()}."
    if _scenes(run, metric) and not run.latest:
        return f"{run.name} has no results yet, so its protocol is unknown."
    return None


def _scenes(run: Run, metric: str) -> str:
    if not metric.startswith(("eval/", "test/")):
        return ""
    if metric == "eval/train_success_rate":
        return "training scenes"
    is_held_out = metric.startswith("eval/") and _rows(run, metric)[0].get("eval/held_out")
    severity = run.latest.shift_settings.get(_SEVERITY) if run.latest and SHIFTED in metric else None
    return f"{'held-out' if is_held_out else 'scored'} scenes" + f" at severity {severity}" * (severity is not None)


def _shortened(curve: Curve, seeds: dict[Run, Series]) -> Iterator[str]:
    if not len(curve.x):
        yield f"Left out: the runs of {curve.method} have no range in common."
        return
    ends = {run: run.metrics[-1]["step"] for run in seeds}
    for run in seeds:
        if seeds[run].x[-1] == curve.x[-1] and ends[run] < max(ends.values()):
            yield f"{curve.method}: the curve ends with {run.name}, at its step {ends[run]} of {max(ends.values())}."
    if unfinished := [run.name for run in seeds if run.state != "finished"]:
        yield f"{curve.method}: not finished, and drawn as far as logged: {', '.join(unfinished)}."


def _unlike(title: str, curves: Sequence[Curve], x: Axis) -> Iterator[str]:
    if len(scenes := dict.fromkeys(curve.scenes for curve in curves)) > 1:
        yield f"{title}: the curves were measured on different scenes ({', '.join(scenes)})."
    trained = [run for curve in curves if not curve.is_level for run in curve.runs]
    if x == "hours" and len({f"{run.settings.get('device')} {run.settings.get('ranks')}" for run in trained}) > 1:
        yield f"{title}: the runs differ in device or ranks, so their hours are not alike."
