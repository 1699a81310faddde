"""Two methods, each with several seeds, on the scenes that all of their runs scored."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vla_rl.errors import InputError
from vla_rl.reports import parts
from vla_rl.reports.comparisons.matching import scored, shared_shifts
from vla_rl.reports.comparisons.of_runs import FORMAT_VERSION, Test, with_holm
from vla_rl.reports.exposure import task_groups
from vla_rl.reports.methods.columns import Column, protocol_notes
from vla_rl.reports.methods.grouping import Paths, final, final_scores, group_runs, score_methods, why_unscored
from vla_rl.reports.methods.notes import mixtures, run_warnings
from vla_rl.reports.protocols import explain_mismatch
from vla_rl.reports.results import Scores
from vla_rl.reports.runs import Run
from vla_rl.utils.statistics import difference_of_methods
from vla_rl.utils.text import counted

_MOST_NAMES = 10


class Outcomes:
    """Of A's runs and B's, on the scenes that all of them scored."""

    def __init__(self, a: Sequence[Scores], b: Sequence[Scores]) -> None:
        runs = [{(one.task, one.trial): one.success for one in scores.episodes} for scores in (*a, *b)]
        scenes = sorted(set(runs[0]).intersection(*runs))
        self.count, self.left_out = len(scenes), len(set(runs[0]).union(*runs)) - len(scenes)
        self._sides = np.split(np.array([[run[scene] for scene in scenes] for run in runs]), [len(a)])
        self.by_task: dict[int, list[int]] = defaultdict(list)
        for index, (task, _) in enumerate(scenes):
            self.by_task[task].append(index)

    def test(self, tasks: Iterable[int] | None = None) -> Test | None:
        """None if none of these tasks has a scene."""
        chosen = [index for task in (self.by_task if tasks is None else tasks) for index in self.by_task.get(task, ())]
        if not chosen:
            return None
        a, b = (side[:, chosen] for side in self._sides)
        (difference, interval), p = difference_of_methods(a, b)
        rates = {"a": float(a.mean()), "b": float(b.mean()), "difference": difference, "interval": interval}
        return {"scenes": len(chosen), **rates, "p": p}


def compare_methods(runs: Paths, methods: Mapping[str, Paths] | None = None) -> dict[str, Any]:
    """The runs are grouped as in `make_table`, and A is the method that comes first. docs/outputs.md has the keys."""
    grouping = group_runs(runs, methods)
    if unscored := [why_unscored(run) for run in grouping.runs if not final(run)]:
        raise InputError(f"{' '.join(unscored)} Leaving out a seed could bias the comparison, so that is up to you.")
    cells, columns, notes = score_methods(grouping.names)
    if len(cells) != 2:
        raise InputError(
            f"compare takes two runs, or the runs of two methods. These are of {counted(len(cells), 'method')}: "
            f"{'; '.join(list(cells)[:_MOST_NAMES])}. To see more side by side, use `vla-rl table`."
        )
    (name_a, a), (name_b, b) = cells.items()
    _check_protocols(columns)
    if not (shared := [column for column in columns if column in a and column in b]):
        raise InputError(f"{name_a} and {name_b} were scored on different suites. Score both on the same one.")
    notes += [f"Left out: only one method has {column.title}." for column in columns if column not in shared]
    suites = [_compare(column, list(a[column].scores), list(b[column].scores), notes) for column in shared]
    warnings = run_warnings(final_scores(grouping.runs), len(grouping.runs))
    return {
        "format_version": FORMAT_VERSION,
        "methods": {"a": name_a, "b": name_b},
        "suites": with_holm(suites),
        "warnings": [*protocol_notes(shared), *grouping.notes, *notes, *mixtures(cells, grouping.given), *warnings],
    }


def _check_protocols(columns: Sequence[Column]) -> None:
    first: dict[str, Run] = {}
    for column in columns:
        run = next(iter(column.scores))
        if (other := first.setdefault(column.suite, run)) is not run:
            reason = explain_mismatch(other.name, scored(other), run.name, scored(run))
            reason = reason or f"{other.name} and {run.name} were scored under different protocols."
            raise InputError(f"{reason} Score them under the same settings with `vla-rl eval`.")


def _compare(column: Column, a: Sequence[Run], b: Sequence[Run], notes: list[str]) -> Test:
    if len(a) == len(b) == 1:
        raise InputError(
            f"Each method has one run on {column.title}, which says nothing of other seeds. To compare those two "
            f"policies, give only {a[0].name} and {b[0].name}, without --method."
        )
    clean = Outcomes(*([scored(run) for run in side] for side in (a, b)))
    if (overall := clean.test()) is None:
        raise InputError(f"No scene of {column.title} was scored in all runs. Score them again with `vla-rl eval`.")
    if clean.left_out:
        notes.append(f"{column.title}: left out, as not all runs scored them: {counted(clean.left_out, 'scene')}.")
    evaluations = [scored(run) for run in (*a, *b)]
    kinds = dict.fromkeys(kind for results in evaluations for kind in results.shifts)
    shifts = [kind for kind in kinds if all(kind in shared_shifts(evaluations[0], other) for other in evaluations)]
    if unshared := [kind for kind in kinds if kind not in shifts]:
        why = "not all runs were scored under them at one severity"
        notes.append(f"{column.title}: left out, as {why}: the shifts {', '.join(unshared)}.")
    names = scored(a[0]).task_names
    return {
        "suite": column.title,
        "runs": {side: [_describe(run) for run in runs] for side, runs in (("a", a), ("b", b))},
        **overall,
        "parts": with_holm([{"part": title, **test} for title, test in _parts(a, b, clean, shifts) if test]),
        "tasks": with_holm([{"task": t, "name": names[t], **test} for t in clean.by_task if (test := clean.test([t]))]),
    }


def _describe(run: Run) -> dict[str, Any]:
    return {"path": str(run.path), "success_rate": scored(run).success_rate, "commit": scored(run).commit}


def _parts(a: Sequence[Run], b: Sequence[Run], clean: Outcomes, shifts: list[str]) -> Iterator[tuple[str, Test | None]]:
    """As for two runs, the trained and the unseen tasks are B's, or else A's."""
    side, groups = ("B", task_groups(b[0])) if task_groups(b[0]) else ("A", task_groups(a[0]))
    for group, tasks in groups.items():
        yield f"{side}'s {parts.title(group)}", clean.test(tasks)
    for key, tasks in (parts.label_groups(scored(a[0]).tasks) | parts.label_groups(scored(b[0]).tasks)).items():
        yield parts.title(parts.label_key(*key)), clean.test(tasks)
    for kind in shifts:
        shifted = Outcomes(*([scored(run).shifts[kind] for run in runs] for runs in (a, b)))
        yield parts.title(parts.SHIFTED + kind), shifted.test()
