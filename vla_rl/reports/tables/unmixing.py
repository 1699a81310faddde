"""In a table, a mix of suites goes into each suite's own column, if other runs scored those suites without it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vla_rl.reports import parts
from vla_rl.reports.members import View, members, renumbered
from vla_rl.reports.methods.grouping import final_scores
from vla_rl.reports.results import Results
from vla_rl.reports.runs import Run


def unmixed(names: Mapping[Run, str]) -> dict[Run, str]:
    """Each run's method. Such a mix becomes a run for each of its suites, which is never a seed of those others."""
    views = {run: members(results) for run, results in final_scores(names).items()}
    scored_by = defaultdict(list)
    for run, own in views.items():
        for view in own:
            scored_by[view.name].append(run)
    found: dict[Run, str] = {}
    for run, name in names.items():
        others = [other for view in views.get(run, ()) for other in scored_by[view.name] if other.suite != run.suite]
        if others and run.results and run.results.suites:
            name += f" (on {run.suite})" * any(names[other] == name for other in others)
            found |= {_run_of(run, run.results, view): name for view in views[run]}
        else:
            found[run] = name
    return found


def _run_of(mix: Run, whole: Results, view: View) -> Run:
    """It has scores, but no changes since step 0."""
    own = {task: index for index, task in view.numbers.items()}
    shifts = {
        kind: scores.model_copy(update={"episodes": episodes})
        for kind, scores in whole.shifts.items()
        if (episodes := renumbered(scores.episodes, own))
    }
    of_the_mix: dict[str, Any] = dict.fromkeys(("mean_over_suites", *parts.GROUPS)) | {"labels": {}, "since_start": {}}
    totals = dict(parts.group_score(view.results.episodes))
    results = view.results.model_copy(update={**of_the_mix, **totals, "shifts": shifts})
    if training := mix.training:  # train.tasks has the mix's numbers, and each task says whether it was trained on
        training = training.model_copy(update={"settings": training.settings | {"train.tasks": None}})
    return replace(mix, results=results, training=training)
