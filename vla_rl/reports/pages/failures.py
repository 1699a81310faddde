"""For the report: which episodes of a run failed, and where to watch them."""

import os
import shlex
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from vla_rl.reports.results import Episode, Results
from vla_rl.reports.runs import Run
from vla_rl.runs.folder import GROUPS, REPLAYS

_PAGES = {REPLAYS: "Replays", GROUPS: "Recorded training groups"}


class FailedTask(NamedTuple):
    task: int
    name: str
    trials: list[int]
    timed_out: int  # how many of them ran until the horizon


class Failures(NamedTuple):
    tasks: list[FailedTask]  # the one with the most failures first
    command: str | None  # that replays them
    pages: dict[str, dict[str, str]]  # by title, and then by name: addresses that are relative to the report

    @classmethod
    def of(cls, run: Run, report: Path) -> "Failures | None":
        """None if there is nothing to show."""
        tasks = _failed_tasks(run.latest) if run.latest else []
        if run.folder is None:
            return cls(tasks, None, {}) if tasks else None
        pages = {title: links for name, title in _PAGES.items() if (links := _links(run.folder / name, report))}
        command = shlex.join(["vla-rl", "replay", str(run.path.absolute()), "--failures"])
        return cls(tasks, command, pages) if tasks or pages else None

    @property
    def episodes(self) -> int:
        return sum(len(task.trials) for task in self.tasks)


def _failed_tasks(results: Results) -> list[FailedTask]:
    failed: dict[int, list[Episode]] = defaultdict(list)
    for episode in results.episodes:
        if not episode.success:
            failed[episode.task].append(episode)
    names, horizons = results.task_names, results.horizons
    rows = [
        FailedTask(task, names.get(task, ""), [e.trial for e in own], sum(e.steps == horizons.get(task) for e in own))
        for task, own in failed.items()
    ]
    return sorted(rows, key=lambda row: -len(row.trials))


def _links(folder: Path, report: Path) -> dict[str, str]:
    pages = sorted(folder.glob("*.html"))
    return {page.stem: quote(os.fsencode(os.path.relpath(page, report.parent))) for page in pages}
