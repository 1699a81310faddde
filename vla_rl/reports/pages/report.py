"""One HTML page about some runs. It is self-contained: no scripts and no network requests."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.reports import protocols
from vla_rl.reports.exposure import leak, task_groups, validation_warnings
from vla_rl.reports.generalisation import Part, parts_by_title
from vla_rl.reports.pages.charts import Chart, Line, Point, series
from vla_rl.reports.pages.failures import Failures
from vla_rl.reports.pages.videos import MOST_VIDEOS, gather_videos
from vla_rl.reports.pages.writing import write_html
from vla_rl.reports.parts import ALL, GROUPS, MOST_TASKS, SHIFTED, TASK_METRIC, metric_prefix
from vla_rl.reports.results import Task
from vla_rl.reports.runs import TRAINED, Run, is_number, read_run
from vla_rl.runs.json_lines import Row
from vla_rl.utils import text
from vla_rl.utils.limits import MIB

VIDEO_MIB = 12  # email encoding adds a third, and 20 MB is a common limit

_MOST_CHARTS = 24  # of one suite
_VALIDATION = ("eval/success_rate", "eval/interval_low", "eval/interval_high")
_TEST = ("test/success_rate", "test/interval_low", "test/interval_high")  # where validations are on held-out scenes
_PHASES = {  # each one's name, and the keys of the time in which the simulators and the policy were busy
    "time/rollout": ("rollout", "time/simulator", "time/inference"),
    "time/loading": ("loading",),
    "time/update": ("update",),
    "time/eval": ("evaluation", "time/eval_simulator", "time/eval_inference"),
}
_DIAGNOSTICS = {
    "update/entropy": "Entropy, in nats",
    "update/approx_kl": "Approximate KL of an update",
    "update/clip_fraction": "Clip fraction",
    "update/grad_norm": "Gradient norm",
    "critic/explained_variance": "Explained variance of the critic",
    "update/value_loss": "Value loss",
    "update/logprob_mismatch": "Log-probability mismatch",
    "groups/kept": "Groups kept",
}
_SETBACKS = {
    "update/skipped": "Optimiser steps left out, as their loss or gradient was not finite",
    "groups/faulted": "Groups given up after faults",
    "rollout/faulted": "Training episodes given up after faults",
    "rollout/skipped": "Training episodes on scenes that cannot be run",
    "groups/skipped": "Groups on scenes that cannot be run",
}


class Phase(NamedTuple):
    name: str
    seconds: float
    busy: list[float]  # the fractions of it in which the simulators and the policy were busy


class Panel(NamedTuple):
    """One part of the evaluations of one suite."""

    title: str
    chart: Chart | None
    runs: list[tuple["Summary", Part]]


class Summary:
    """What the page shows for one run."""

    def __init__(self, number: int, run: Run, parts: dict[str, Part]) -> None:
        self.number, self.run, self.parts, metrics = number, run, parts, run.metrics
        self.change = parts[ALL].change if parts else None
        scored = run.latest.checkpoint.step if run.latest else 0
        self.step = max([scored, *(row["step"] for row in metrics)])
        self.title = protocols.titled(run.suite, run.latest)
        # Whether its validations are on other scenes than the scored ones.
        self.holds_out = any(row.get("eval/held_out") or _TEST[0] in row for row in metrics)
        first = series(metrics[:1], *(_TEST if self.holds_out else _VALIDATION))
        self.start = first[0] if scored and first and first[0].step == 0 else None  # if there is a later score
        self.best = next(iter(series([row for row in metrics if row["step"] == run.best_step], *_VALIDATION)), None)
        self.groups = {name: parts[name].score for name in GROUPS.values() if name in parts}
        self.actions = next((point.value for point in series(metrics[-1:], "env_steps")), None)
        self.phases = [
            Phase(name, seconds, [min(_total(run, part) / seconds, 1) for part in busy if _total(run, part)])
            for key, (name, *busy) in _PHASES.items()
            if (seconds := _total(run, key)) > 0
        ]
        self.seconds = sum(phase.seconds for phase in self.phases)
        self.fault_kinds = Counter(str(fault.get("kind")) for fault in run.faults).most_common()


def write_report(runs: Sequence[Path], file: Path) -> None:
    """For a job that is ending, and so still holds its folder's lock."""
    write_page([read_run(folder, folder.name, has_ended=True) for folder in runs], file, VIDEO_MIB)


def write_page(runs: Sequence[Run], file: Path, video_mib: float) -> None:
    summaries = [Summary(number, run, parts) for number, (run, parts) in enumerate(parts_by_title(runs).items())]
    suites: dict[str, list[Summary]] = defaultdict(list)
    for summary in summaries:
        suites[summary.title].append(summary)
    curves = [_success_chart(f"Success on {suite}", group) for suite, group in suites.items()]
    losses = _lines(summaries, "sft/loss", "training", "faint")
    losses += _lines(summaries, "sft/held_out_loss", "held out", "solid")
    curves.append(Chart("Loss on the demonstrations", losses))
    own = {key: key for run in runs for row in run.metrics for key in row if key.startswith("custom/")}
    diagnostics = [Chart(title, _lines(summaries, key, "", "thin")) for key, title in (_DIAGNOSTICS | own).items()]
    write_html(
        file,
        "report",
        "report.html",
        trained=TRAINED,
        summaries=summaries,
        warnings=_warnings(runs),
        curves=[chart for chart in curves if _shows_change(chart)],
        diagnostics=[chart for chart in diagnostics if _shows_change(chart)],
        generalisation={suite: panels for suite, group in suites.items() if (panels := _generalisation(group))},
        most_tasks=MOST_TASKS,
        tasks={suite: rows for suite, group in suites.items() if (rows := _tasks(group))},
        task_charts={suite: charts for suite, group in suites.items() if (charts := _task_charts(group))},
        failures=[(summary, failed) for summary in summaries if (failed := Failures.of(summary.run, file))],
        unseen=set(task_groups(runs[0]).get("unseen_tasks", [])),
        videos=gather_videos(runs, int(video_mib * MIB)),
        video_mib=video_mib,
        most_videos=MOST_VIDEOS,
        settings=_settings(runs),
    )


def _total(run: Run, key: str) -> float:
    return sum(row[key] for row in run.metrics if is_number(row.get(key)))


def _lines(summaries: Sequence[Summary], key: str, label: str, style: str) -> list[Line]:
    return [Line(summary.number, label, series(summary.run.metrics, key), style) for summary in summaries]


def _success_chart(title: str, summaries: Sequence[Summary]) -> Chart:
    # Sampled success is noisy: over several runs it would hide the validations, so it is shown only if they are few.
    trained = [summary for summary in summaries if summary.run.command == "train"]
    sampled = [s for s in trained if len(trained) == 1 or len(series(s.run.metrics, *_VALIDATION)) < 3]
    lines = _lines(sampled, "rollout/success_rate", "training scenes, sampled", "faint")
    for summary in summaries:
        number, metrics = summary.number, summary.run.metrics
        label, style = ("evaluation alone", "level") if summary.run.command == "eval" else ("validation", "solid")
        if summary.holds_out:
            label, style = "validation on held-out scenes", "solid"
        elif style == "solid" and any(other.holds_out for other in summaries):
            label, style = "validation on the scored scenes", "dotted"
        lines.append(Line(number, f"{label}, with 95% interval", series(metrics, *_VALIDATION), style))
        if len(trained) == 1 and style == "solid":
            for (group, name), dashes in zip(GROUPS.items(), ("dashed", "dashed short"), strict=True):
                lines.append(Line(number, f"validation, {name}", series(metrics, f"eval/{group}_success_rate"), dashes))
        lines.append(Line(number, "best checkpoint", [summary.best] if summary.best else [], "best"))
        lines.append(Line(number, "test on the scored scenes, before and after", series(metrics, *_TEST), "test"))
    return Chart(title, lines, is_share=True)


def _generalisation(summaries: Sequence[Summary]) -> list[Panel]:
    """Empty if it would only repeat the summary."""
    keys = {title: part.key for summary in summaries for title, part in summary.parts.items()}
    if len(keys) < 2 and not any(summary.change for summary in summaries):
        return []
    has_shifts = any(key.startswith(SHIFTED) for key in keys.values())
    panels: list[Panel] = []
    for title, key in keys.items():
        runs = [(summary, summary.parts[title]) for summary in summaries if title in summary.parts]
        name = title if key != ALL else "all tasks, clean scenes" if has_shifts else "all tasks"
        metrics = [metric.replace("/", f"/{metric_prefix(key)}") for metric in _VALIDATION]
        lines = [_curve(summary, metrics) for summary, _ in runs]
        chart = Chart(name[0].upper() + name[1:], lines, is_share=True)
        is_drawn = len(keys) > 1 and len(panels) < _MOST_CHARTS and _shows_change(chart)
        panels.append(Panel(chart.title, chart if is_drawn else None, runs))
    return panels


def _curve(summary: Summary, keys: Sequence[str]) -> Line:
    """An earlier release logged no interval for a part."""
    points = series(summary.run.metrics, *keys)
    if len(points) < len(rates := series(summary.run.metrics, keys[0])):
        points = rates
    return Line(summary.number, "", points, "level" if summary.run.command == "eval" else "solid")


def _shows_change(chart: Chart) -> bool:
    return len({point.step for line in chart.lines for point in line.points}) > 1


def _tasks(summaries: Sequence[Summary]) -> dict[tuple[int, str], list[tuple[Summary, Task]]]:
    rows = defaultdict(list)
    for summary in summaries:
        for task in summary.run.latest.tasks if summary.run.latest else []:
            rows[task.task, task.name].append((summary, task))
    return dict(sorted(rows.items()))


def _task_charts(summaries: Sequence[Summary]) -> list[Chart]:
    names = dict(_tasks(summaries).keys())
    lines: dict[int, list[Line]] = defaultdict(list)
    for summary in summaries:
        for task, points in _task_curves(summary.run.metrics).items():
            lines[task].append(Line(summary.number, "", points, "level" if summary.run.command == "eval" else "solid"))
    charts = (Chart(f"{task} {names.get(task, '')}", lines[task], is_share=True) for task in sorted(lines))
    return list(filter(_shows_change, charts))[:MOST_TASKS]


def _task_curves(metrics: Sequence[Row]) -> dict[int, list[Point]]:
    """By the task's index."""
    keys = {key: re.match(rf"{TASK_METRIC}(\d{{1,9}})_", key) for key in {key for row in metrics for key in row}}
    return {int(match[1]): series(metrics, key) for key, match in keys.items() if match}


def _warnings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each warning once, with the runs that it is about."""
    found: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        for warning in dict.fromkeys(_warnings_of(run)):
            found[warning].append(run.name)
    for suite in dict.fromkeys(run.suite for run in runs):
        scored = [(run.name, run.latest) for run in runs if run.latest and run.suite == suite]
        for (first, a), (other, b) in itertools.product(scored[:1], scored[1:]):
            if mismatch := protocols.explain_mismatch(first, a, other, b):
                found[mismatch] = []
            else:
                found |= {f"The protocols of {first} and {other} may differ: {d}.": [] for d in protocols.doubts(a, b)}
    return found


def _warnings_of(run: Run) -> list[str]:
    found = [f"Left out of this page: {damage}" for damage in run.damage]
    if results := run.latest:
        if mark := leak(run):
            found.append(f"The score may overstate success on new scenes: {mark}.")
        found += [*validation_warnings(run), *results.warnings]
        for what, unscored in (("skipped", results.skipped), ("given up after faults", results.given_up)):
            if unscored:
                first = unscored[0]
                found.append(
                    f"{text.counted(len(unscored), 'validation episode')} {what}, and not scored. The first is task "
                    f"{first.task}, trial {first.trial}: {first.reason}"
                )
    found += [f"{what}: {count:,.0f}." for key, what in _SETBACKS.items() if (count := _total(run, key))]
    for change in run.changes:
        before, now = (text.spell(change.get(when)) for when in ("before", "now"))
        found.append(f"{change.get('key')} was changed from {before} to {now} when the run was continued.")
    return found


def _settings(runs: Sequence[Run]) -> dict[str, dict[str, list[Any]]]:
    """Each run's value by key, for the keys on which they differ and for those on which they agree."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in ("output_dir", "protocol"))
    values = {key: [run.settings.get(key) for run in runs] for key in keys}
    same = {key: row for key, row in values.items() if all(value == row[0] for value in row)}
    return {"same": same, "different": {key: row for key, row in values.items() if key not in same}}
