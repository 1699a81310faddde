"""Comparisons, as the terminal shows them."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from vla_rl.reports import parts
from vla_rl.reports.comparisons.of_runs import Test
from vla_rl.reports.protocols import spell_difference
from vla_rl.utils.statistics import LEVEL
from vla_rl.utils.text import counted, one_line, points, spell_briefly

_MOST_LISTED, _MOST_TASKS = 20, 100
_HEADER = ["A", "B", "B - A", "95% interval", "gained", "lost", "p", "Holm p"]


def format_comparison(comparison: dict[str, Any]) -> str:
    overall, unpaired, tasks, shifts = (comparison[key] for key in ("overall", "unpaired", "tasks", "shifts"))
    listed = _listed(tasks)
    rows = [(f"{task['task']:<2} {task['name']}", task) for task in listed]
    for group, name in parts.GROUPS.items():
        if test := comparison.get(group):
            rows.append((f"{test['of'].upper()}'s {name} {spell_briefly(test['tasks'])}", test))
    rows += [
        *_labels(comparison)[:_MOST_TASKS],
        ("all, clean scenes" if shifts else "all", overall),
        *_shifts(comparison),
    ]
    lines = [*_sides(comparison), "", *_table(_HEADER, "task", rows), ""]
    if listed is tasks:
        lines += _changed_outcomes("Gained (A failed, B succeeded)", comparison["gained"])
        lines += _changed_outcomes("Lost (A succeeded, B failed)", comparison["lost"])
    else:
        lines.append(_only_significant(tasks))
    above = [sum(task[side] > 0 for task in tasks) for side in "ab"]
    lines.append(f"Tasks above 0%: {above[0]:,} of {len(tasks):,} in A, and {above[1]:,} in B.")
    if unpaired:
        lines.append(
            f"Left out of both success rates, as A or B did not score them: {counted(len(unpaired), 'episode')}"
        )
        lines += _first([_why_unpaired(episode) for episode in unpaired])
    for side, count in comparison["unshared"].items():
        if count:
            lines.append(f"Left out, as only {side.upper()} has their task or trial: {counted(count, 'episode')}")
    lines += [*comparison["warnings"], "", _verdict(overall, "p")]
    lines += [f"Under the {test['kind']} shift: {_verdict(test, 'p_holm' if shifts[1:] else 'p')}" for test in shifts]
    lines.append(
        "That holds for these two policies, and says nothing of other seeds. For a single task, go by the Holm p."
    )
    return "\n".join(map(one_line, lines))


def format_robustness(comparison: dict[str, Any]) -> str:
    lines, header = _sides(comparison), ["clean", "shifted", "change", *_HEADER[3:]]
    if comparison["shifts"]:
        lines += ["", *_table(header, "", _shifts(comparison)), "Each episode is paired with its clean scene."]
    if overall := comparison["overall"]:
        lines += ["", *_table(header[:4], "", [*_labels(comparison)[:_MOST_TASKS], ("all", overall)])]
        clean, shifted = (counted(overall["episodes"][side], "episode") for side in "ab")
        lines.append(f"Shifted tasks ({shifted}) are set against their originals ({clean}), without pairing episodes.")
    return "\n".join(map(one_line, [*lines, *comparison["warnings"]]))


def format_methods(comparison: dict[str, Any]) -> str:
    suites, names = comparison["suites"], comparison["methods"]
    lines, verdicts = [f"{side.upper()}: {name}" for side, name in names.items()], []
    for suite in suites:
        runs, tasks = suite["runs"], suite["tasks"]
        lines += ["", suite["suite"]]
        lines += [
            f"{side.upper()}'s runs: " + ", ".join(f"{r['success_rate']:.1%}" for r in runs[side]) for side in "ab"
        ]
        rows = [(f"{task['task']:<2} {task['name']}", task) for task in _listed(tasks)]
        rows += [(part["part"], part) for part in suite["parts"][:_MOST_TASKS]]
        overall = {key: value for key, value in suite.items() if key != "p_holm" or suites[1:]}
        lines += _table([*_HEADER[:4], *_HEADER[6:]], "task", [*rows, ("all", overall)])
        lines += [_only_significant(tasks)] * (len(tasks) > _MOST_TASKS)
        finding, p = _finding(suite, "p_holm" if suites[1:] else "p")
        over = f"{len(runs['a'])} and {len(runs['b'])} runs on {counted(suite['scenes'], 'scene')}"
        verdicts.append(f"{suite['suite']}: " * bool(suites[1:]) + f"{finding} over {over}, {p}.")
        for side in (side for side in "ab" if len(runs[side]) == 1):
            verdicts.append(f"{side.upper()} has one run, so that holds for this one policy, and not for other seeds.")
    lines += ["", *comparison["warnings"], "", *verdicts]
    lines.append("The test covers the variation between seeds and between scenes. For a task, go by the Holm p.")
    return "\n".join(map(one_line, lines))


def _listed(tasks: list[Test]) -> list[Test]:
    return tasks if len(tasks) <= _MOST_TASKS else [task for task in tasks if task["p_holm"] < LEVEL][:_MOST_TASKS]


def _only_significant(tasks: list[Test]) -> str:
    return f"Of the {len(tasks):,} tasks, only those that differ significantly are listed. --json has all."


def _sides(comparison: dict[str, Any]) -> list[str]:
    sides = "a" if "tasks" not in comparison and comparison["a"] == comparison["b"] else "ab"
    lines = [f"{side.upper()}: {_describe(comparison[side], bool(comparison['shifts']))}" for side in sides]
    a, b = (_protocol(comparison[side]) for side in "ab")
    lines += [f"Protocol: {a}"] if a == b else [f"Protocol of A: {a}", f"Protocol of B: {b}"]
    return lines + [f"   {spell_difference(key, pair['a'], pair['b'])}" for key, pair in comparison["settings"].items()]


def _describe(side: dict[str, Any], has_shifts: bool) -> str:
    weights, seen = side["checkpoint"], side["shifts_in_training"]
    scored = f"at step {weights['step']}" if weights["step"] else f"of {weights['path']}"
    shifts = f"trained under shifts ({', '.join(seen)})" if seen else "trained without shifts" * has_shifts
    return ", ".join(filter(None, (side["path"], scored, side["leak"], shifts)))


def _protocol(side: dict[str, Any]) -> str:
    departures = f" ({', '.join(side['departures'])})" if side["departures"] else ""
    return f"{side['protocol']}{departures}, on {side['suite']}"


def _labels(comparison: dict[str, Any]) -> list[tuple[str, Test]]:
    return [(f"{test['label']}: {test['value']}", test) for test in comparison["labels"]]


def _shifts(comparison: dict[str, Any]) -> list[tuple[str, Test]]:
    return [(parts.title(parts.SHIFTED + test["kind"]), test) for test in comparison["shifts"]]


def _table(header: list[str], corner: str, tests: Sequence[tuple[str, Test]]) -> list[str]:
    rows = [(corner, header), *((name, _cells(test)[: len(header)]) for name, test in tests)]
    widths = [max(map(len, column)) for column in zip(*(cells for _, cells in rows), strict=True)]
    return ["  ".join([*map(str.rjust, cells, widths), name]).rstrip() for name, cells in rows]


def _cells(test: Test) -> list[str]:
    low, high = map(points, test["interval"])
    rates = [f"{test['a']:.1%}", f"{test['b']:.1%}", points(test["difference"]), f"{low} to {high}"]
    p_values = [_p(test[key]) if key in test else "" for key in ("p", "p_holm")]
    return [*rates, *(str(test[key]) for key in ("gained", "lost") if key in test), *p_values]


def _p(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _changed_outcomes(title: str, episodes: Iterable[dict[str, int]]) -> list[str]:
    trials = defaultdict(list)
    for episode in episodes:
        trials[episode["task"]].append(str(episode["trial"]))
    lines = [
        f"  task {task}, trial{'s' * (len(found) > 1)} {' '.join(_first(found, ''))}" for task, found in trials.items()
    ]
    return [f"{title}:", *lines] if lines else []


def _first(items: list[str], indent: str = "  ") -> list[str]:
    rest = len(items) - _MOST_LISTED
    return items[:_MOST_LISTED] + [f"{indent}and {rest} more (--json lists all)"] * (rest > 0)


def _why_unpaired(episode: dict[str, Any]) -> str:
    reasons = (f"in {side.upper()}, {textwrap.shorten(episode[side], 100)}" for side in "ab" if episode[side])
    return f"  task {episode['task']}, trial {episode['trial']}: {'; '.join(reasons)}"


def _verdict(test: Test, by: str) -> str:
    finding, p = _finding(test, by)
    return f"{finding} on {counted(test['pairs'], 'paired episode')}, {p} by McNemar's exact test."


def _finding(test: Test, by: str) -> tuple[str, str]:
    """In words, with the p-value that decides it."""
    low, high = map(points, test["interval"])
    finding = f"B is {'better' if test['difference'] > 0 else 'worse'} than A"
    p = "Holm " * (by == "p_holm") + ("p < 0.001" if test[by] < 0.001 else f"p = {_p(test[by])}")
    size = f"{points(test['difference'])} points ({low} to {high})"
    return f"{finding if test[by] < LEVEL else 'No difference is shown'}: {size}", p
