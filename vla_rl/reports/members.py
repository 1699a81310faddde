"""An evaluation that joined several suites, seen as one evaluation of each."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from vla_rl.reports.results import Episode, Member, Results, Unscored

_MOST_NAMES = 5
Scene = TypeVar("Scene", Episode, Unscored)


class View(NamedTuple):
    results: Results  # numbered and described as by an evaluation of this suite alone. Its totals are not its own
    numbers: dict[int, int]  # for each task's index in this suite, its index in the whole evaluation

    @property
    def name(self) -> str:
        return suite_name(self.results.protocol)


def suite_name(protocol: dict[str, Any]) -> str:
    """As a paper would call it. Each RoboTwin task is scored on its own."""
    suite = _briefly([name.rpartition(":")[2] for name in _listed(protocol.get("suite"))])
    task = protocol.get("task", protocol.get("settings", {}).get("env.task"))
    return f"{suite}_{_briefly(_listed(task))}" if task else suite


def _briefly(names: list[str]) -> str:
    return ",".join(names) if len(names) <= _MOST_NAMES else f"{names[0]} and {len(names) - 1} more"


def share_a_suite(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Given the `env.*` settings of two jobs, either of which may join several suites."""
    return all(set(_listed(a.get(key))) & set(_listed(b.get(key))) for key in ("env.suite", "env.task"))


def suite_keys(settings: Mapping[str, Any]) -> set[str]:
    """Names for a job's suites that hold on any machine, such as libero_10, MySuite or robotwin/lift_pot."""
    suites = {name.rpartition(":")[2] for name in _listed(settings.get("env.suite"))}
    tasks = settings.get("env.task")
    return {f"{suite}/{task}" for suite in suites for task in _listed(tasks)} if tasks else suites


def _listed(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else str(value).split(",")


def members(results: Results) -> list[View]:
    if not results.suites:
        return [View(results, {task: task for task, _ in results.scenes})]
    return [view for member in results.suites if (view := _view(results, member)).results.scenes]


def _view(results: Results, member: Member) -> View:
    own, horizons = {task: index for task, (index, _) in member.tasks.items()}, results.horizons
    tasks = [
        t.model_copy(update={"task": own[t.task], "name": member.tasks[t.task][1], "horizon": horizons[t.task]})
        for t in results.tasks
        if t.task in own
    ]
    scenes = {name: renumbered(getattr(results, name), own) for name in ("episodes", "skipped", "unplayed")}
    alone = results.model_copy(update={"protocol": member.protocol, "suites": [], "tasks": tasks, **scenes})
    return View(alone, {index: task for task, index in own.items()})


def renumbered(scenes: Sequence[Scene], numbers: dict[int, int]) -> list[Scene]:
    """Those whose task is among `numbers`, with its new number."""
    return [scene.model_copy(update={"task": numbers[scene.task]}) for scene in scenes if scene.task in numbers]
