"""Two evaluations, paired episode by episode."""

from collections.abc import Iterator
from typing import Any

from vla_rl.errors import InputError
from vla_rl.reports import parts
from vla_rl.reports.comparisons.matching import match, scored, shared_shifts
from vla_rl.reports.exposure import leak, task_groups
from vla_rl.reports.members import renumbered
from vla_rl.reports.protocols import policy_differences, spell_difference
from vla_rl.reports.results import Results, Task
from vla_rl.reports.runs import Run, unfinished
from vla_rl.utils.statistics import holm

FORMAT_VERSION = 1
Test = dict[str, Any]


def compare(run_a: Run, run_b: Run) -> dict[str, Any]:
    """Differences are B minus A, and tasks have A's numbers. docs/outputs.md describes the keys."""
    a, b = scored(run_a), scored(run_b)
    numbers, doubts = match(run_a, run_b)
    pairs = parts.pair(a.episodes, renumbered(b.episodes, numbers))
    if not pairs:
        raise InputError(
            f"No episode was scored in both {run_a.name} and {run_b.name}. Finish their evaluations, or score them on "
            "the same tasks."
        )
    by_task, names = parts.pairs_by_task(pairs), a.task_names

    def test_of(tasks: list[int]) -> Test:
        return parts.paired_test(pair for task in tasks for pair in by_task[task])

    side, groups = ("b", task_groups(run_b)) if task_groups(run_b) else ("a", task_groups(run_a))
    in_a = numbers if side == "b" else {task: task for task in by_task}
    groups = {group: [in_a[task] for task in chosen if in_a.get(task) in by_task] for group, chosen in groups.items()}
    labelled = parts.label_groups([task for task in _labelled(a, b, numbers) if task.task in by_task])
    shifted = {
        k: parts.pair(a.shifts[k].episodes, renumbered(b.shifts[k].episodes, numbers)) for k in shared_shifts(a, b)
    }
    planned = set(a.scenes) & {(numbers[task], trial) for task, trial in b.scenes if task in numbers}
    why_a, why_b = _unscored(a, {task: task for task in numbers.values()}), _unscored(b, numbers)
    return {
        **describe_sides(run_a, run_b),
        "overall": parts.paired_test(pairs.values()),
        **{group: {"of": side, "tasks": chosen, **test_of(chosen)} for group, chosen in groups.items() if chosen},
        "labels": with_holm([{"label": key, "value": v, **test_of(chosen)} for (key, v), chosen in labelled.items()]),
        "shifts": with_holm(
            [{"kind": k, **parts.paired_test(found.values())} for k, found in shifted.items() if found]
        ),
        "tasks": with_holm([{"task": task, "name": names.get(task, ""), **test_of([task])} for task in by_task]),
        "gained": [{"task": task, "trial": trial} for (task, trial), pair in pairs.items() if pair == (False, True)],
        "lost": [{"task": task, "trial": trial} for (task, trial), pair in pairs.items() if pair == (True, False)],
        "unpaired": [
            {"task": task, "trial": trial, "a": why_a.get((task, trial)), "b": why_b.get((task, trial))}
            for task, trial in sorted(planned - pairs.keys())
        ],
        "unshared": {"a": len(a.scenes) - len(planned), "b": len(b.scenes) - len(planned)},
        "warnings": [*warnings_of(run_a, run_b, doubts), *_unshared_shifts(a, b)],
    }


def with_holm(tests: list[Test]) -> list[Test]:
    return [test | {"p_holm": p} for test, p in zip(tests, holm([test["p"] for test in tests]), strict=True)]


def describe_sides(run_a: Run, run_b: Run) -> dict[str, Any]:
    differences = policy_differences(scored(run_a), scored(run_b))
    return {
        "format_version": FORMAT_VERSION,
        "a": _side(run_a),
        "b": _side(run_b),
        "settings": {key: {"a": pair[0], "b": pair[1]} for key, pair in differences.items()},
    }


def _side(run: Run) -> dict[str, Any]:
    results = scored(run)
    return {
        "path": str(run.path),
        "checkpoint": results.checkpoint.model_dump(),
        "suite": run.suite,
        "protocol": results.protocol_name,
        "departures": results.departures,
        "leak": leak(run),
        "shifts_in_training": results.shifts_in_training,
    }


def _labelled(a: Results, b: Results, numbers: dict[int, int]) -> list[Task]:
    """A's tasks, with the labels of both sides."""
    of_b = {numbers[task.task]: task.labels for task in b.tasks if task.task in numbers}
    return [task.model_copy(update={"labels": of_b.get(task.task, {}) | task.labels}) for task in a.tasks]


def _unscored(results: Results, numbers: dict[int, int]) -> dict[tuple[int, int], str]:
    kinds = {"skipped": renumbered(results.skipped, numbers), "unplayed": renumbered(results.unplayed, numbers)}
    return {(one.task, one.trial): f"{kind}: {one.reason}" for kind, absent in kinds.items() for one in absent}


def warnings_of(run_a: Run, run_b: Run, doubts: list[str]) -> Iterator[str]:
    for side, run in {"A": run_a}.items() if run_a is run_b else {"A": run_a, "B": run_b}.items():
        results = scored(run)
        for warning in [*run.damage, *results.warnings, *[unfinished(results)] * (run.state != "finished")]:
            yield f"{side}: {warning}"
    yield from (f"The protocols may differ: {doubt}." for doubt in doubts)


def _unshared_shifts(a: Results, b: Results) -> Iterator[str]:
    if a.shifts.keys() & b.shifts.keys() and not shared_shifts(a, b):
        reason = spell_difference("", a.shift_settings, b.shift_settings).removeprefix(".")
        yield f"The shifted scenes are left out, as their draws differ ({reason})."
    for side, one, other in (("A", a, b), ("B", b, a)):
        if kinds := [kind for kind in one.shifts if kind not in other.shifts]:
            yield f"Left out, as only {side} was scored under them: the shifts {', '.join(kinds)}."
