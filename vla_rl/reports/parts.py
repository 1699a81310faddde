"""The parts of an evaluation that get scores of their own, and how each changed in training.

A part's key is "all", "trained_tasks", "unseen_tasks", "by_LABEL/VALUE" or "shifted/KIND".
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from vla_rl.reports.results import Change, Episode, GroupScore, Scores, SuccessRate, Task
from vla_rl.utils.statistics import LEVEL, holm, mcnemar, paired_interval, weighted_rate, wilson_interval
from vla_rl.utils.text import slug

ALL, SHIFTED = "all", "shifted/"
GROUPS = {"trained_tasks": "trained tasks", "unseen_tasks": "unseen tasks"}
SUITE = "suite"  # the label whose values also get an unweighted mean, as in papers
# The values of the label "shift" in LIBERO-Pro and in LIBERO-Plus, in the order of their papers' columns.
_SHIFTS = ("object", "swap", "lan", "task", "camera", "robot", "language", "light", "background", "noise", "layout")
TASK_METRIC = "eval/task_success/"  # followed by its index and its name
MOST_TASKS = 200  # that get a metric each. LIBERO-Plus has thousands, with one episode each

Pairs = dict[tuple[int, int], tuple[bool, bool]]  # for each (task, trial), its outcomes in two evaluations


def label_key(label: str, value: str) -> str:
    return f"by_{label}/{value}"


def title(key: str) -> str:
    kind, _, value = key.partition("/")
    if key.startswith(SHIFTED):
        return f"{value} shift"
    return f"{kind.removeprefix('by_')}: {value}" if value else GROUPS.get(key, key)


def metric_prefix(key: str) -> str:
    """What stands between "eval/" and the name of each of a part's metrics."""
    return "" if key == ALL else f"{key}_" if key in GROUPS else f"{key}/"


def label_groups(tasks: Sequence[Task]) -> dict[tuple[str, str], list[int]]:
    """The tasks with each value of each label. A value that all tasks share tells nothing, and is left out."""
    found: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for task in tasks:
        for label, value in task.labels.items():
            found[label][value].append(task.task)
    if shifts := found.get("shift"):
        found["shift"] = {kind: shifts[kind] for kind in (*_SHIFTS, *shifts) if kind in shifts}
    groups = {(label, value): chosen for label, values in found.items() for value, chosen in values.items()}
    return {key: chosen for key, chosen in groups.items() if len(chosen) < len(tasks)}


def trained_groups(tasks: Sequence[Task]) -> dict[str, list[int]]:
    """The tasks by the keys of `GROUPS`, if there are both kinds."""
    trained, unseen = ([task.task for task in tasks if task.trained is side] for side in (True, False))
    return {"trained_tasks": trained, "unseen_tasks": unseen} if trained and unseen else {}


def task_parts(tasks: Sequence[Task]) -> dict[str, list[int]]:
    return trained_groups(tasks) | {label_key(*key): chosen for key, chosen in label_groups(tasks).items()}


def split(scores: Scores) -> dict[str, list[Episode]]:
    groups = task_parts(scores.tasks)
    by_task = defaultdict(list)
    for episode in scores.episodes:
        by_task[episode.task].append(episode)
    parts = {key: [episode for task in tasks for episode in by_task[task]] for key, tasks in groups.items()}
    shifted = {SHIFTED + kind: under.episodes for kind, under in scores.shifts.items()}
    return {ALL: scores.episodes} | {key: episodes for key, episodes in parts.items() if episodes} | shifted


def group_score(episodes: Sequence[Episode]) -> GroupScore:
    return GroupScore.of([episode.success for episode in episodes], tasks_above_zero=above_zero(episodes))


def above_zero(episodes: Sequence[Episode]) -> float:
    return len({episode.task for episode in episodes if episode.success}) / len({episode.task for episode in episodes})


def mean_over_suites(episodes: Sequence[Episode], tasks: Sequence[Task]) -> SuccessRate | None:
    """Each suite counts the same, however many episodes it has."""
    suite_of = {task.task: task.labels.get(SUITE) for task in tasks}
    sizes = Counter(suite_of.get(episode.task) for episode in episodes)
    if len(sizes) < 2 or None in sizes:
        return None
    outcomes = [episode.success for episode in episodes]
    rate, interval = weighted_rate(outcomes, [1 / sizes[suite_of[episode.task]] for episode in episodes])
    return SuccessRate(success_rate=rate, interval=interval, successes=sum(outcomes), count=len(outcomes))


def pair(a: Iterable[Episode], b: Iterable[Episode]) -> Pairs:
    in_a, in_b = ({(episode.task, episode.trial): episode.success for episode in side} for side in (a, b))
    return {scene: (in_a[scene], in_b[scene]) for scene in sorted(in_a.keys() & in_b.keys())}


def pairs_by_task(pairs: Pairs) -> dict[int, list[tuple[bool, bool]]]:
    found = defaultdict(list)
    for (task, _), outcomes in pairs.items():
        found[task].append(outcomes)
    return dict(found)


def paired_test(outcomes: Iterable[tuple[bool, bool]]) -> dict[str, Any]:
    counts = Counter(outcomes)
    count, gained, lost, kept = counts.total(), counts[False, True], counts[True, False], counts[True, True]
    return {
        "pairs": count,
        "a": (kept + lost) / count,
        "b": (kept + gained) / count,
        "difference": (gained - lost) / count,
        "interval": paired_interval(gained, lost, count),
        "gained": gained,
        "lost": lost,
        "p": mcnemar(gained, lost),
    }


def change(pairs: Pairs) -> Change:
    whole = paired_test(pairs.values())
    tasks = {task: paired_test(outcomes) for task, outcomes in pairs_by_task(pairs).items()}
    corrected = dict(zip(tasks, holm([test["p"] for test in tasks.values()]), strict=True))
    solved = sum(before for before, _ in pairs.values())
    return Change(
        before=whole.pop("a"),
        after=whole.pop("b"),
        **whole,
        forgetting=whole["lost"] / solved if solved else None,
        forgetting_interval=wilson_interval(whole["lost"], solved) if solved else None,
        tasks_above_zero=tuple(sum(test[side] > 0 for test in tasks.values()) / len(tasks) for side in "ab"),
        worse_tasks=[task for task, test in tasks.items() if test["difference"] < 0 and corrected[task] < LEVEL],
    )


def changes(before: Scores, after: Scores) -> dict[str, Change]:
    """For each part of `after`. Both must come from one run, under the same settings."""
    earlier = {SHIFTED + kind: under.episodes for kind, under in before.shifts.items()}
    paired = {
        key: pair(earlier.get(key, []) if key.startswith(SHIFTED) else before.episodes, episodes)
        for key, episodes in split(after).items()
    }
    return {key: change(pairs) for key, pairs in paired.items() if pairs}


def metrics(prefix: str, scores: Scores) -> dict[str, float]:
    """The keys of metrics.jsonl."""
    found: dict[str, float | None] = {}
    for key, episodes in split(scores).items():
        score = group_score(episodes)
        values = {"success_rate": score.success_rate, "tasks_above_zero": score.tasks_above_zero}
        values["interval_low"], values["interval_high"] = score.interval
        if since := scores.since_start.get(key):
            values |= {"change": since.difference, "forgetting": since.forgetting}
            values["change_low"], values["change_high"] = since.interval
        found |= {metric_prefix(key) + name: value for name, value in values.items()}
    found["mean_over_suites"] = scores.mean_over_suites.success_rate if scores.mean_over_suites else None
    found["train_success_rate"] = scores.training_scenes.success_rate if scores.training_scenes else None
    found["mean_success_rate"] = scores.mean_success_rate
    return {f"{prefix}/{name}": value for name, value in found.items() if value is not None}


def task_metrics(scores: Scores) -> dict[str, float]:
    tasks = scores.tasks if 1 < len(scores.tasks) <= MOST_TASKS else []
    return {f"{TASK_METRIC}{task.task}_{slug(task.name)}": task.success_rate for task in tasks}
