"""`table`, `plot`, `compare` and `replay`, for Python callers. The arguments are those commands' options."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vla_rl.api.overrides import as_overrides
from vla_rl.api.process import call_in_subprocess
from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError
from vla_rl.reports.comparisons import of_runs
from vla_rl.reports.comparisons.of_methods import compare_methods
from vla_rl.reports.comparisons.of_shifts import clean_against_shifted
from vla_rl.reports.comparisons.text import format_comparison, format_methods, format_robustness
from vla_rl.reports.plots.figure import write_figure
from vla_rl.reports.runs import read_run
from vla_rl.reports.tables.table import make_table
from vla_rl.utils import console
from vla_rl.utils.text import one_line

PathLike = str | os.PathLike[str]
Runs = Sequence[PathLike] | Mapping[str, Sequence[PathLike]]  # the latter by the name of their method


def table(runs: Runs, *, format: str = "markdown", **options: Any) -> str:
    """Methods by suites, with the mean over seeds. The options are `layout`, `spread` and `order`."""
    made = make_table(*_unnamed_and_named(runs), format=format, **options)
    for note in made.notes if format == "csv" else ():  # the other formats have room for them
        console.warn(one_line(note))
    return made.text


def plot(runs: Runs, file: PathLike, **options: Any) -> Path:
    """Mean curves over seeds, as .pdf, .svg or .png. The options are `metric`, `x`, `spread`, `smooth` and `order`."""
    unnamed, named = _unnamed_and_named(runs)
    for note in write_figure(unnamed, file, named, **options):
        console.say(one_line(note))
    return expand_home(file)


def compare(runs: Runs, *, shifts: bool = False) -> dict[str, Any]:
    """Two runs, or the seeds of two methods. Returns what `vla-rl compare --json` prints."""
    return json.loads(json.dumps(compare_runs(*_unnamed_and_named(runs), shifts)[0]))


def compare_runs(
    paths: Sequence[PathLike], methods: Mapping[str, Sequence[PathLike]] | None, shifts: bool
) -> tuple[dict[str, Any], str]:
    """The comparison, and its text."""
    if methods or len(paths) > 2:
        if shifts:
            raise InputError("--shifts takes one run or two. For several seeds, use `vla-rl table --generalisation`.")
        found = compare_methods(paths, methods)
        return found, format_methods(found)
    if len(paths) < (1 if shifts else 2):
        raise InputError(
            "compare takes two runs. To set one run's clean scenes against its shifted ones, add --shifts."
        )
    runs = [read_run(path, str(path)) for path in map(expand_home, paths)]
    test, spell = (clean_against_shifted, format_robustness) if shifts else (of_runs.compare, format_comparison)
    found = test(runs[0], runs[-1])
    return found, spell(found)


def replay(run: PathLike, overrides: Mapping[str, Any] | None = None, **options: Any) -> Path:
    """Runs evaluated episodes again, and returns their page.

    The options are `task`, `trial`, `failures`, `shift`, `split`, `checkpoints`, `limit` and `output`.
    """
    return Path(call_in_subprocess(_replay_here, run, as_overrides(overrides), options))


def _replay_here(run: str, overrides: dict[str, Any], options: dict[str, Any]) -> str:
    from vla_rl.driver.replay import replay  # only the job's process needs the driver

    return str(replay(run, overrides=overrides, **options))


def _unnamed_and_named(runs: Runs | PathLike) -> tuple[Sequence[PathLike], Mapping[str, Sequence[PathLike]]]:
    def listed(own: Sequence[PathLike] | PathLike) -> list[PathLike]:
        return [own] if isinstance(own, str | os.PathLike) else list(own)

    return ([], {name: listed(own) for name, own in runs.items()}) if isinstance(runs, Mapping) else (listed(runs), {})
