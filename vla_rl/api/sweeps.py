"""Runs a grid, continues it where it stopped, and sums it up in a table and a report."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from vla_rl.api import commands, jobs
from vla_rl.api.grid import Axes, Point, expand
from vla_rl.api.overrides import as_overrides, is_sequence
from vla_rl.api.process import call_in_subprocess
from vla_rl.api.run import Run
from vla_rl.errors import InputError, RunError
from vla_rl.reports.pages.report import VIDEO_MIB, write_page
from vla_rl.reports.runs import read_run, read_runs
from vla_rl.reports.tables.table import make_table
from vla_rl.runs.folder import PAGE, TABLE, RunFolder
from vla_rl.runs.length import refuse_shorter_run
from vla_rl.runs.lock import FolderInUse, is_in_use, lock_folder
from vla_rl.utils import console
from vla_rl.utils.disk import write_whole


def sweep(
    recipes: jobs.Recipe | Iterable[jobs.Recipe],
    grid: Mapping[str, Iterable[Any]],
    overrides: Mapping[str, Any],
    *,
    job: Literal["train", "eval", "sft"] = "train",
) -> list[Run]:
    """Runs each recipe with each combination of `grid`'s values. All runs share `overrides`, which has output_dir."""
    axes = {key: [value] for key, value in as_overrides(overrides).items()}
    for key, values in grid.items():
        if key in axes:
            raise InputError(f"{key} is both in the grid and in the overrides. Keep one.")
        if not is_sequence(values):
            raise InputError(f"The grid needs a list of values for {key}, and not {values!r}.")
        axes[key] = [as_overrides({key: value})[key] for value in values]
    names = [os.fspath(name) for name in ([recipes] if isinstance(recipes, str | os.PathLike) else recipes)]
    # Its checks import the user's plugins, which the caller's process would keep after they are edited.
    return [Run(Path(folder)) for folder in call_in_subprocess(_sweep_here, job, names, axes)]


def _sweep_here(job: str, recipes: Sequence[str], axes: Axes) -> list[str]:
    planned = Sweep(job, recipes, axes)
    planned.run()
    return [str(point.folder) for point in planned.points]


class Sweep:
    """It keeps no record of its own: each run's folder says which settings it has, and how far it has come."""

    def __init__(self, job: str, recipes: Sequence[str], axes: Axes) -> None:
        if job not in ("train", "eval", "sft"):
            raise InputError(f"A sweep's job is train, eval or sft, and not {job!r}.")
        self._job_name, self._command = job, "eval --val-only" if job == "eval" else job
        self.points = expand(recipes, axes, job)
        self.folder = self.points[0].folder.parent
        if RunFolder(self.folder).has_results():
            raise InputError(f"output_dir={self.folder} holds a single run. Choose a new folder for the sweep.")

    def check(self) -> list[str]:
        """Dry runs, so that the last run is not refused hours after the first began. Returns their warnings."""
        warnings: list[str] = []
        for point in self.points:
            try:
                planned, own = commands.check(self._command, point.config)
                warnings += own
                refuse_shorter_run(RunFolder(point.folder), planned, self._job_name)
            except InputError as error:
                raise InputError(f"{point.folder.name}: {error}") from None
        return list(dict.fromkeys(warnings))

    def state(self, point: Point) -> str:
        if is_in_use(point.folder):
            return "running"
        return read_run(point.folder, "").state if RunFolder(point.folder).has_results() else "new"

    def run(self) -> None:
        """One run at a time. Earlier runs come first, since their jobs refuse a folder that has other settings."""
        self.check()
        ordered = sorted(self.points, key=lambda point: {"finished": 0, "new": 2}.get(self.state(point), 1))
        failures = []
        for number, point in enumerate(ordered, 1):
            console.say(f"Run {number} of {len(ordered)}: {point.folder.name}")
            is_new = self.state(point) == "new"
            try:
                jobs.start(self._command, point.recipe, point.overrides)
            except (InputError, RunError) as error:
                if isinstance(error, InputError) and not is_new:
                    raise
                console.warn(f"{point.folder.name} failed: {error}")
                failures.append(f"{point.folder.name}: {error}")
        if len(failures) < len(ordered):
            self._sum_up()
        if failures:
            raise RunError(f"{len(failures)} of {len(ordered)} runs failed, and can be tried again. {failures[0]}")

    def run_one(self, index: int) -> None:
        """For a task of a job array. The task that finishes last sums the sweep up."""
        if not 0 <= index < len(self.points):
            raise InputError(f"The sweep has no run {index}. Its runs are 0 to {len(self.points) - 1}.")
        jobs.start(self._command, self.points[index].recipe, self.points[index].overrides)
        if left := [str(i) for i, point in enumerate(self.points) if self.state(point) != "finished"]:
            return console.say(f"The table and the report wait for these runs: {','.join(left)}")
        with contextlib.suppress(FolderInUse), lock_folder(self.folder):  # two tasks may finish together
            self.run()

    def _sum_up(self) -> None:
        folders = [point.folder for point in self.points if self.state(point) != "new"]
        table = make_table(folders).text
        write_whole(self.folder / TABLE, table + "\n")
        write_page(read_runs(folders), self.folder / PAGE, VIDEO_MIB)
        console.say(f"\n{table}\n\nThe runs, {TABLE} and {PAGE} are in {self.folder}")
