"""Two evaluations, paired episode by episode."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from vla_rl.errors import InputError
from vla_rl.reports import protocols
from vla_rl.reports.exposure import GROUPS, leak, task_groups
from vla_rl.reports.protocols import policy_differences, protocol_differences, spell_difference
from vla_rl.reports.results import Results
from vla_rl.reports.runs import Run, unfinished
from vla_rl.utils.statistics import LEVEL, holm, mcnemar, paired_interval
from vla_rl.utils.text import counted, one_line, points, spell_briefly

FORMAT_VERSION = 1
_MOST_LISTED = 20


def compare(run_a: Run, run_b: Run) -> dict[str, Any]:
    """Differences are B minus A. docs/outputs.md describes the keys."""
    a, b = _scored(run_a), _scored(run_b)
    if differences := protocol_differences(a, b):
        reasons = "".join(f"  {one_line(spell_difference(key, *pair))}\n" for key, pair in differences.items())
        raise InputError(
            f"{run_a.name} and {run_b.name} were scored under different protocols, so their episodes do not pair up:\n"
            f"{reasons}Score one of them again with `vla-rl eval`, under the other's settings and simulator."
        )
    in_a, in_b = ({(e.task, e.trial): e.success for e in results.episodes} for results in (a, b))
    pairs = {scene: (in_a[scene], in_b[scene]) for scene in sorted(in_a.keys() & in_b.keys())}
    if not pairs:
        raise InputError(f"No episode was scored in both {run_a.name} and {run_b.name}. Finish their evaluations.")
    by_task = defaultdict(list)
    for (task, _), pair in pairs.items():
        by_task[task].append(pair)
    tasks = [{"task": task, "name": a.task_names.get(task, ""), **_test(found)} for task, found in by_task.items()]
    corrected = holm([task["p"] for task in tasks])
    why_a, why_b = _unscored(a), _unscored(b)
    side, groups = ("b", task_groups(run_b)) if task_groups(run_b) else ("a", task_groups(run_a))
    in_groups = {group: [pair for task in chosen for pair in by_task.get(task, [])] for group, chosen in groups.items()}
    doubts = [f"The protocols may differ: {doubt}." for doubt in protocols.doubts(a, b)]
    return {
        "format_version": FORMAT_VERSION,
        "a": _side(run_a, a),
        "b": _side(run_b, b),
        "settings": {key: {"a": pair[0], "b": pair[1]} for key, pair in policy_differences(a, b).items()},
        "overall": _test(list(pairs.values())),
        **{group: {"of": side, "tasks": groups[group], **_test(found)} for group, found in in_groups.items() if found},
        "tasks": [task | {"p_holm": p} for task, p in zip(tasks, corrected, strict=True)],
        "gained": [{"task": task, "trial": trial} for (task, trial), pair in pairs.items() if pair == (False, True)],
        "lost": [{"task": task, "trial": trial} for (task, trial), pair in pairs.items() if pair == (True, False)],
        "unpaired": [
            {"task": task, "trial": trial, "a": why_a.get((task, trial)), "b": why_b.get((task, trial))}
            for task, trial in sorted({*a.scenes, *b.scenes} - pairs.keys())
        ],
        "warnings": [*_warnings("A", run_a, a), *_warnings("B", run_b, b), *doubts],
    }


def _side(run: Run, results: Results) -> dict[str, Any]:
    return {
        "path": str(run.path),
        "checkpoint": results.checkpoint.model_dump(),
        "suite": run.suite,
        "protocol": results.protocol_name,
        "departures": results.departures,
        "leak": leak(run),
    }


def _scored(run: Run) -> Results:
    if results := run.results or run.incomplete:
        return results
    if run.command == "collect":
        raise InputError(f"{run.path} holds collected episodes, and no score. Name a run of eval, train or sft.")
    reason = " ".join(run.damage) or f"{run.path} has no results yet. Finish it, or score it with `vla-rl eval`."
    raise InputError(reason)


def _test(pairs: Sequence[tuple[bool, bool]]) -> dict[str, Any]:
    count, gained, lost = len(pairs), pairs.count((False, True)), pairs.count((True, False))
    return {
        "pairs": count,
        "a": sum(a for a, _ in pairs) / count,
        "b": sum(b for _, b in pairs) / count,
        "difference": (gained - lost) / count,
        "interval": paired_interval(gained, lost, count),
        "gained": gained,
        "lost": lost,
        "p": mcnemar(gained, lost),
    }


def _unscored(results: Results) -> dict[tuple[int, int], str]:
    kinds = {"skipped": results.skipped, "unplayed": results.unplayed}
    return {(one.task, one.trial): f"{kind}: {one.reason}" for kind, absent in kinds.items() for one in absent}


def _warnings(side: str, run: Run, results: Results) -> list[str]:
    found = [*run.damage, *results.warnings]
    if run.state != "finished":
        found.append(unfinished(results))
    return [f"{side}: {warning}" for warning in found]


def format_comparison(comparison: dict[str, Any]) -> str:
    overall, unpaired = comparison["overall"], comparison["unpaired"]
    lines = [f"{side.upper()}: {_describe(comparison[side])}" for side in "ab"]
    a, b = (_protocol(comparison[side]) for side in "ab")
    lines += [f"Protocol: {a}"] if a == b else [f"Protocol of A: {a}", f"Protocol of B: {b}"]
    lines += [f"   {spell_difference(key, pair['a'], pair['b'])}" for key, pair in comparison["settings"].items()]
    rows = [["A", "B", "B - A", "95% interval", "gained", "lost", "p", "Holm p"]]
    groups = {name: comparison[group] for group, name in GROUPS.items() if group in comparison}
    rows += [_cells(test) for test in (*comparison["tasks"], *groups.values(), overall)]
    names = ["task", *(f"{task['task']:<2} {task['name']}" for task in comparison["tasks"])]
    names += [f"{test['of'].upper()}'s {name} {spell_briefly(test['tasks'])}" for name, test in groups.items()]
    names.append("all")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["", *("  ".join([*map(str.rjust, row, widths), name]) for row, name in zip(rows, names, strict=True)), ""]
    lines += _changed_outcomes("Gained (A failed, B succeeded)", comparison["gained"])
    lines += _changed_outcomes("Lost (A succeeded, B failed)", comparison["lost"])
    if unpaired:
        lines.append(
            f"Left out of both success rates, as A or B did not score them: {counted(len(unpaired), 'episode')}"
        )
        lines += _first([_why_unpaired(episode) for episode in unpaired])
    lines += [*comparison["warnings"], *[""] * bool(lines[-1] or comparison["warnings"]), *_verdict(overall)]
    return "\n".join(map(one_line, lines))


def _describe(side: dict[str, Any]) -> str:
    weights = side["checkpoint"]
    scored = f"at step {weights['step']}" if weights["step"] else f"of {weights['path']}"
    return ", ".join(filter(None, (side["path"], scored, side["leak"])))


def _protocol(side: dict[str, Any]) -> str:
    departures = f" ({', '.join(side['departures'])})" if side["departures"] else ""
    return f"{side['protocol']}{departures}, on {side['suite']}"


def _cells(test: dict[str, Any]) -> list[str]:
    low, high = map(points, test["interval"])
    rates = [f"{test['a']:.1%}", f"{test['b']:.1%}", points(test["difference"]), f"{low} to {high}"]
    p_values = [_p(test[key]) if key in test else "" for key in ("p", "p_holm")]
    return [*rates, str(test["gained"]), str(test["lost"]), *p_values]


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


def _verdict(test: dict[str, Any]) -> list[str]:
    low, high = map(points, test["interval"])
    finding = f"B is {'better' if test['difference'] > 0 else 'worse'} than A"
    p = "p < 0.001" if test["p"] < 0.001 else f"p = {_p(test['p'])}"
    return [
        f"{finding if test['p'] < LEVEL else 'No difference is shown'}: {points(test['difference'])} points "
        f"({low} to {high}) on {counted(test['pairs'], 'paired episode')}, {p} by McNemar's exact test.",
        "That holds for these two policies, and says nothing of other seeds. For a single task, go by the Holm p.",
    ]
