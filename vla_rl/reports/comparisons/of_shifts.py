"""Clean against shifted scenes: those of shifts.eval, or a benchmark's shifted copies of a suite's tasks."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vla_rl.errors import InputError
from vla_rl.reports import parts
from vla_rl.reports.comparisons.matching import match, refusal, scored
from vla_rl.reports.comparisons.of_runs import Test, describe_sides, warnings_of, with_holm
from vla_rl.reports.members import View, members, renumbered
from vla_rl.reports.protocols import Differences, differences_in_common
from vla_rl.reports.results import Task
from vla_rl.reports.runs import Run
from vla_rl.utils.statistics import Estimate, unpaired_difference, weighted_rate, wilson_interval
from vla_rl.utils.text import counted


def clean_against_shifted(run_a: Run, run_b: Run) -> dict[str, Any]:
    """Differences are B's shifted scenes minus A's clean ones. docs/outputs.md describes the keys."""
    a, b = scored(run_a), scored(run_b)
    copies = [task for task in b.tasks if task.original]
    if not (b.shifts or copies):
        swap = run_a is not run_b and (a.shifts or any(task.original for task in a.tasks))
        fix = "Name the clean evaluation first." if swap else "Score it with shifts.eval, or on shifted tasks."
        raise InputError(f"{run_b.name} has no shifted scenes. {fix}")
    originals = _originals(run_a, run_b, copies)
    if not (originals or b.shifts):
        wanted = ", ".join(dict.fromkeys(task.original[0] for task in copies if task.original))
        raise InputError(
            f"{run_b.name}'s tasks are shifted copies of those of {wanted}, which {run_a.name} did not score. Score "
            f"the policy on that, and name both evaluations, the clean one first."
        )
    shifts, doubts = _paired(run_a, run_b) if run_a is run_b or not originals else ([], [])
    matched = [task for task in copies if task.task in originals]
    groups = [(*key, set(chosen)) for key, chosen in parts.label_groups(matched).items()]
    warnings = list(warnings_of(run_a, run_b, doubts))
    if len(matched) < len(copies):
        warnings.append(f"Left out, as A lacks their originals: {counted(len(copies) - len(matched), 'shifted task')}.")
    if run_a is not run_b and (a.checkpoint.sha256 is None or a.checkpoint.sha256 != b.checkpoint.sha256):
        warnings.append("A and B scored different weights, so the differences are not those of the shifts alone.")
    return {
        **describe_sides(run_a, run_b),
        "shifts": shifts,
        "labels": [
            {"label": label, "value": value, **_unpaired([t for t in matched if t.task in chosen], originals)}
            for label, value, chosen in groups
        ],
        "overall": _unpaired(matched, originals) if matched else None,
        "warnings": warnings,
    }


def _paired(run_a: Run, run_b: Run) -> tuple[list[Test], list[str]]:
    numbers, doubts = match(run_a, run_b)
    clean, shifts = scored(run_a).episodes, scored(run_b).shifts
    found = {kind: parts.pair(clean, renumbered(scores.episodes, numbers)) for kind, scores in shifts.items()}
    if shifts and not any(found.values()):
        raise InputError(f"No scene was scored in both {run_a.name} and {run_b.name}. Score them on the same tasks.")
    return with_holm([{"kind": k, **parts.paired_test(pairs.values())} for k, pairs in found.items() if pairs]), doubts


def _originals(run_a: Run, run_b: Run, copies: Sequence[Task]) -> dict[int, Task]:
    """For each of B's copies, by its index, A's score on the original."""
    a, b = scored(run_a), scored(run_b)
    found: dict[int, Task] = {}
    in_a = {task.task: task for task in a.tasks}
    for clean, shifted in itertools.product(members(a), members(b) if copies else []):
        tasks = {
            task.task: task.original[1]
            for task in shifted.results.tasks
            if task.original and task.original[0] == clean.name and clean.numbers.get(task.original[1]) in in_a
        }
        if tasks and (differences := _differences(clean, shifted, tasks)):
            raise refusal(run_a, run_b, differences)
        found |= {shifted.numbers[task]: in_a[clean.numbers[original]] for task, original in tasks.items()}
    return found


def _differences(clean: View, shifted: View, tasks: dict[int, int]) -> Differences:
    first, second = clean.results.horizons, shifted.results.horizons
    horizons = ((first[original], second[task]) for task, original in tasks.items())
    other = next((pair for pair in horizons if pair[0] != pair[1]), None)
    return differences_in_common(clean.results, shifted.results) | ({"horizon": other} if other else {})


def _unpaired(copies: Sequence[Task], originals: dict[int, Task]) -> Test:
    """The copies have initial states of their own. Each original counts as much as all its copies together."""
    successes, count = sum(task.successes for task in copies), sum(task.count for task in copies)
    shifted = Estimate(successes / count, wilson_interval(successes, count))
    shares: Counter[int] = Counter()
    for task in copies:
        shares[originals[task.task].task] += task.count
    used = {originals[task.task].task: originals[task.task] for task in copies}.values()
    outcomes = [trial < task.successes for task in used for trial in range(task.count)]
    clean = weighted_rate(outcomes, [shares[task.task] / task.count for task in used for _ in range(task.count)])
    difference, interval = unpaired_difference(clean, shifted)
    episodes = {"a": len(outcomes), "b": count}
    return {"episodes": episodes, "a": clean.value, "b": shifted.value, "difference": difference, "interval": interval}
